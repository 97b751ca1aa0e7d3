"""Lines a file's keys up with a model's, across the wrappers that either was in."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

import torch

from ckptmgr.errors import MismatchError, join_truncated
from ckptmgr.objects.fsdp import FLAT, views
from ckptmgr.objects.internals import own_children, own_tensors, unsaved_names
from ckptmgr.objects.wrappers import unwrap
from ckptmgr.serialization.lazy import LazyTensor, is_tensor

T = TypeVar("T")

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# DDP adds this prefix, but a real child may be called `module` too.
_MODULE = re.compile(r"(?<![^.])module\.")


def shapes_in(module: torch.nn.Module, prefix: str = "") -> dict[str, torch.Size]:
    """Return the shapes of a module's tensors by their bare keys. No other rank takes part."""
    part = unwrap(module)
    left_out = {FLAT, *unsaved_names(part)}
    found = {}
    for name, tensor in (*views(part).items(), *own_tensors(part)):
        if name not in left_out:
            is_lazy = torch.nn.parameter.is_lazy(tensor)
            found[prefix + name] = torch.Size() if is_lazy else tensor.shape
    for name, child in own_children(part).items():
        if child is not None:
            found |= shapes_in(child, f"{prefix}{name}.")
    return found


def without_wrappers(key: str) -> str:
    """Return a key without the parts that nothing but a wrapper adds."""
    return _WRAPPERS.sub("", key)


def unwrapped(keys: Iterable[str], live: Collection[str] = ()) -> dict[str, str]:
    """Return what each of a file's keys would be without the wrappers around the whole model."""
    names = {key: without_wrappers(key) for key in keys}
    while names and all(name.startswith("module.") for name in names.values()):
        if all(name in live for name in names.values()):
            break
        names = {key: name.removeprefix("module.") for key, name in names.items()}
    return names


def under(names: Mapping[str, str], prefix: str) -> dict[str, str]:
    """Return the names below a prefix, without it."""
    start = without_wrappers(prefix.rstrip(".") + ".")
    for spelling in (start, _MODULE.sub("", start)):
        found = {}
        for key, name in names.items():
            if name.startswith(spelling):
                found[key] = name.removeprefix(spelling)
        if found:
            return found
    return {}


def selected(names: dict[str, str], prefix: str | None, location: str) -> dict[str, str]:
    """Return the names below the prefix that a user gave, if any. It must select some."""
    if not prefix:
        return names
    found = under(names, prefix)
    if found:
        return found
    starts = dict.fromkeys(name.partition(".")[0] for name in names.values())
    raise MismatchError(
        f"No key in {location} has the prefix {prefix!r}. They begin with "
        f"{join_truncated(starts, 12)}."
    )


def aligned(names: Mapping[str, str], live: Collection[str]) -> dict[str, str]:
    """Match keys with unused keys of the model that differ only by an inner `module.`."""
    unused = set(live) - set(names.values())
    spare = Counter(map(_bare, unused))
    claims = Counter(_bare(name) for name in names.values() if name not in live)
    homes = {}
    for key in unused:
        bare = _bare(key)
        if spare[bare] == 1 and claims[bare] == 1:
            homes[bare] = key
    matched = dict(names)
    for key, name in names.items():
        if name not in live:
            matched[key] = homes.get(_bare(name), name)
    return matched


def with_ties(values: Mapping[str, T], live: Mapping[str, object]) -> dict[str, T]:
    """Add the other names of tied weights, which many writers store once."""
    by_tensor = {id(live[key]): values[key] for key in values if is_tensor(live.get(key))}
    twins = {key: by_tensor[id(tensor)] for key, tensor in live.items() if id(tensor) in by_tensor}
    return twins | dict(values)


def fits(saved: object, live: object) -> bool:
    """Tell whether a saved value has the shape of a model's. Extra state may have any."""
    if not isinstance(live, torch.Tensor):
        return True
    if not isinstance(saved, LazyTensor | torch.Tensor):
        return False
    return torch.nn.parameter.is_lazy(live) or saved.shape == live.shape


def _bare(key: str) -> str:
    return _MODULE.sub("", key)
