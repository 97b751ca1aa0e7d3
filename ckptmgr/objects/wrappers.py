"""Sees through the wrappers that hold no state of their own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from torch import nn

from ckptmgr.objects.fsdp import WRAPPED
from ckptmgr.objects.internals import own_children

T = TypeVar("T")

Parts = list[tuple[str, nn.Module]]
"""The modules of a tree without their wrappers, each with the prefix of its bare keys."""

# By name, because importing some of these classes takes seconds.
_WRAPPED_ATTRIBUTE = {
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": WRAPPED,
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": (
        "_checkpoint_wrapped_module"
    ),
    "deepspeed.runtime.engine.DeepSpeedEngine": "module",
    "deepspeed.runtime.base_optimizer.DeepSpeedOptimizer": "optimizer",
    "accelerate.optimizer.AcceleratedOptimizer": "optimizer",
    "accelerate.scheduler.AcceleratedScheduler": "scheduler",
}
_wrapped_attribute_by_type: dict[type, str | None] = {}


def unwrap(value: T) -> T:
    """Return what lies inside any stack of data-parallel, compile and other such wrappers."""
    kind = type(value)
    if kind not in _wrapped_attribute_by_type:
        _wrapped_attribute_by_type[kind] = _wrapped_attribute(kind)
    attribute = _wrapped_attribute_by_type[kind]
    if attribute is None:
        return value
    inner: T = getattr(value, attribute)
    return unwrap(inner)


def is_stateful(value: object) -> bool:
    """Tell whether an object has `state_dict` and `load_state_dict`."""
    if isinstance(value, type):
        return False
    # A dict may answer for any attribute, with a new item or a KeyError.
    owner = type(value) if isinstance(value, Mapping) else value
    return all(callable(getattr(owner, name, None)) for name in ("state_dict", "load_state_dict"))


def parts(module: nn.Module) -> Parts:
    """Return each module of a tree once, parents first."""
    root = unwrap(module)
    found = [("", root)]
    seen = {id(root)}
    for prefix, part in found:  # it grows meanwhile
        for name, child in own_children(part).items():
            inner = unwrap(child)
            if inner is not None and id(inner) not in seen:
                seen.add(id(inner))
                found.append((f"{prefix}{name}.", inner))
    return found


@contextmanager
def bare(module: nn.Module) -> Iterator[nn.Module]:
    """Take the wrappers out of a module tree for a moment, at any depth.

    Editing keys instead would mistake a child that is really called `module`.
    """
    swapped: list[tuple[dict[str, nn.Module | None], str, nn.Module | None]] = []
    try:
        for _, part in parts(module):
            children = own_children(part)
            for name, child in list(children.items()):
                inner = unwrap(child)
                if inner is not child:
                    swapped.append((children, name, child))
                    children[name] = inner
        yield unwrap(module)
    finally:
        for children, name, child in swapped:
            children[name] = child


def _wrapped_attribute(kind: type) -> str | None:
    for each in kind.__mro__:
        name = f"{each.__module__}.{each.__name__}"
        if name in _WRAPPED_ATTRIBUTE:
            return _WRAPPED_ATTRIBUTE[name]
    return None
