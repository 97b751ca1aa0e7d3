"""Tensors that a wrapper is told to ignore, such as experts, which may differ from rank to rank.

If they do differ, the module's entry in the file has the lowest rank's values. The other ranks'
values, and their optimizer state, are stored with each rank's own state under `local`.
"""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import xxhash

from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.index.shards import is_a, is_sharded
from ckptmgr.index.tensors import checksums, why_unsavable
from ckptmgr.objects.fsdp import is_managed
from ckptmgr.objects.metadata import LOCAL, ObjectMetadata
from ckptmgr.objects.module_state import live_state
from ckptmgr.objects.module_tree import all_modules, all_parameters, named_buffers, named_tensors
from ckptmgr.serialization.plain import map_tensors, tensors_in

LocalKey = tuple[str, str]
"""A module's name, and a key of its state."""


def ignored_keys(root: torch.nn.Module) -> set[str]:
    """Return the keys of a module's state that DDP or FSDP leaves to each rank."""
    ids: set[int] = set()
    for module in all_modules(root):
        attributes = vars(module)
        if names := attributes.get("_ddp_params_and_buffers_to_ignore"):
            ids |= _ids(module, names)
        if names := attributes.get("parameters_to_ignore"):
            ids |= _ids(module.get_submodule("module"), names)
        ids |= {*map(id, attributes.get("_ignored_params", ()))}
        for ignored in attributes.get("_ignored_modules", ()):
            ids |= {*map(id, dict(named_buffers(ignored)).values())}
        if is_managed(module) and is_a(module, "FSDPModule"):
            ids |= {*map(id, all_parameters(module))}  # FSDP2 shards all that it does not ignore
    state = live_state(root) if ids else {}
    return {key for key, value in state.items() if id(value) in ids and not is_sharded(value)}


def local_digests(
    modules: Mapping[str, torch.nn.Module],
    values: Mapping[str, Any],
    about: Mapping[str, ObjectMetadata],
    averages: Collection[str],
) -> dict[LocalKey, bytes]:
    """Return a digest of each ignored tensor together with its optimizer state."""
    ignored = {name: ignored_keys(module) for name, module in modules.items()}
    for name in averages:
        ignored[name] |= ignored.get("model", set())
    held = {(n, key): [values[n][key]] for n in ignored for key in ignored[n] if key in values[n]}
    for name, key, number in _optimized(about, held):
        if _is_by_parameter(values[name]):
            held[key].append(values[name]["state"].get(number))
    tensors = [t for _, t in tensors_in([*held.values()]) if not why_unsavable(t)]
    sums = dict(zip(map(id, tensors), checksums(t.to_dense() for t in tensors), strict=True))
    shown = map_tensors(held, None, lambda tensor, _: sums.get(id(tensor)))
    return {key: xxhash.xxh3_128_digest(repr(value).encode()) for key, value in shown.items()}


def differing(digests: Mapping[int, Mapping[LocalKey, bytes]]) -> dict[LocalKey, int]:
    """Return each key whose digest differs among ranks, with the lowest rank that has it."""
    first: dict[LocalKey, int] = {}
    found = {
        key
        for rank, each in digests.items()
        for key, digest in each.items()
        if digests[first.setdefault(key, rank)][key] != digest
    }
    return {key: first[key] for key in sorted(found)}


def set_apart(
    keys: Mapping[LocalKey, int],
    values: dict[str, Any],
    about: dict[str, ObjectMetadata],
    rank: int,
) -> dict[str, Any]:
    """Note which captured values are local. Take out and return those that a lower rank has too."""
    local: dict[str, Any] = {}
    for (name, key), first in keys.items():
        if key in values.get(name, ()):
            about[name].setdefault(LOCAL, []).append(key)
            if rank != first:
                local.setdefault(name, {})[key] = values[name][key]
                values[name][key] = None
    for name, (module, key), number in _optimized(about, keys):
        require_plain_layout(name, values[name])
        about[name].setdefault(LOCAL, []).append(parameter := f"{module}.{key}")
        if rank != keys[module, key]:
            state = values[name]["state"].pop(number, None)
            local.setdefault(name, {"state": {}})["state"][parameter] = state
    return local


def require_plain_layout(name: str, value: object) -> None:
    """Raise unless an optimizer's state can be told apart by parameter."""
    if not _is_by_parameter(value):
        raise CheckpointError(
            f"Cannot save {name}: its parameters differ by rank, and its state_dict does not have "
            f"torch's layout. Register it under a name in rank_state={{...}} instead."
        )


def _is_by_parameter(value: object) -> bool:
    return isinstance(value, dict) and {"state", "param_groups"} <= value.keys()


def with_local(value: Any, metadata: ObjectMetadata, local: Mapping[str, Any]) -> object:
    """Return an object's saved value with one rank's local values in place of rank 0's."""
    if "names" not in metadata:
        result = copy.copy(value)
        result.update(local)
        return result
    numbers = dict(numbered(value, metadata))
    state = value["state"] | {numbers[name]: each for name, each in local["state"].items()}
    return {**value, "state": {number: each for number, each in state.items() if each is not None}}


def only_rank_0s(location: str, keys: Collection[str]) -> str:
    """Return the warning for weights that are used without the other ranks' local values."""
    return (
        f"In {location}, {join_truncated(keys)} differed from rank to rank, and these weights have "
        "only rank 0's. To get the others, resume on as many ranks as saved it."
    )


def numbered(value: Any, metadata: ObjectMetadata) -> Iterator[tuple[str | None, int]]:
    """Yield the name of each of an optimizer's parameters, with the key of its state."""
    for names, group in zip(metadata["names"], value["param_groups"], strict=True):
        yield from zip(names, group["params"], strict=True)


def _optimized(
    about: Mapping[str, ObjectMetadata], keys: Collection[LocalKey]
) -> Iterator[tuple[str, LocalKey, int]]:
    by_name = {f"{module}.{key}": (module, key) for module, key in keys}
    for name, metadata in about.items() if by_name else ():
        parameters = (each for group in metadata.get("names", ()) for each in group)
        yield from ((name, by_name[p], n) for n, p in enumerate(parameters) if p in by_name)


def _ids(module: torch.nn.Module, names: Collection[str]) -> set[int]:
    return {id(tensor) for name, tensor in named_tensors(module) if name in names}
