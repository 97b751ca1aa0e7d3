"""The train and eval modes of a module tree, on which the meaning of its weights may depend."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn

from ckptmgr.objects.metadata import Modes
from ckptmgr.objects.module_tree import all_modules
from ckptmgr.objects.overrides import overrides, standing_in
from ckptmgr.objects.wrappers import Parts, parts


def modes_of(found: Parts) -> dict[str, bool]:
    """Return the modes of a tree's modules."""
    _, root = found[0]
    modes = {"": root.training}
    if any(part.training != root.training for _, part in found):
        for prefix, part in found:
            if part.training != mode_at(modes, prefix):
                modes[prefix] = part.training
    return modes


def mode_at(modes: Modes, prefix: str) -> bool:
    """Tell whether the module with this prefix is in train mode."""
    while prefix not in modes:
        prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
    return modes[prefix]


@contextmanager
def in_modes(module: nn.Module, modes: Modes | None) -> Iterator[None]:
    """Put a tree in other modes for a moment. `train` may change weights, as some adapters' do."""
    before = modes_of(parts(module))
    if not modes or modes == before:
        yield
        return
    try:
        _switch(module, modes)
        yield
    finally:
        _switch(module, before)


def _switch(module: nn.Module, modes: Modes) -> None:
    stand_ins: list[tuple[nn.Module, object]] = []
    for part in all_modules(module):
        if overrides(part, "train") and not _takes_a_mode(part):
            stand_ins.append((part, partial(nn.Module.train, part)))
    with standing_in("train", stand_ins):
        for prefix, part in parts(module):
            mode = mode_at(modes, prefix)
            if part.training != mode:
                part.train(mode)


def _takes_a_mode(module: nn.Module) -> bool:
    """Tell whether `train` sets the mode. A class may use that name for its training loop."""
    try:
        bound = inspect.signature(module.train).bind(True)
    except (TypeError, ValueError):
        return False
    first = next(iter(bound.signature.parameters.values()))
    return (
        first.name == "mode"
        or first.kind is first.VAR_POSITIONAL
        or first.annotation in (bool, "bool")
        or isinstance(first.default, bool)
    )
