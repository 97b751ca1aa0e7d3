"""Sees through the wrappers that hold no state of their own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import nn

from ckptmgr.objects.fsdp import WRAPPED
from ckptmgr.objects.internals import own_children

T = TypeVar("T")

# By name, because importing some of these classes takes seconds.
_WRAPPED_ATTRIBUTE = {
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": WRAPPED,
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": (
        "_checkpoint_wrapped_module"
    ),
    "accelerate.optimizer.AcceleratedOptimizer": "optimizer",
    "accelerate.scheduler.AcceleratedScheduler": "scheduler",
}
_wrapped_attribute_by_type: dict[type, str | None] = {}


def unwrap(value: T) -> T:
    """Return what lies inside any stack of data-parallel, compile and other such wrappers."""
    kind = type(value)
    if kind not in _wrapped_attribute_by_type:
        found = (_WRAPPED_ATTRIBUTE.get(f"{c.__module__}.{c.__name__}") for c in kind.__mro__)
        _wrapped_attribute_by_type[kind] = next(filter(None, found), None)
    attribute = _wrapped_attribute_by_type[kind]
    return unwrap(getattr(value, attribute)) if attribute else value


def parts(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return each module of a tree once, parents first, with the prefix of its bare keys."""
    found, seen = [("", root := unwrap(module))], {id(root)}
    for prefix, part in found:
        for name, child in own_children(part).items():
            if child is not None and id(inner := unwrap(child)) not in seen:
                seen.add(id(inner))
                found.append((f"{prefix}{name}.", inner))
    return found


@contextmanager
def bare(module: nn.Module) -> Iterator[nn.Module]:
    """Take the wrappers out of a module tree for a moment, at any depth.

    Editing keys instead would mistake a child that is really called `module`.
    """
    root = unwrap(module)
    swapped: list[tuple[dict[str, nn.Module | None], str, nn.Module]] = []
    pending, seen = [root], {id(root)}
    try:
        while pending:
            children = own_children(pending.pop())
            for name, child in list(children.items()):
                if child is None:
                    continue
                if (inner := unwrap(child)) is not child:
                    swapped.append((children, name, child))
                    children[name] = inner
                if id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner)
        yield root
    finally:
        for children, name, child in swapped:
            children[name] = child
