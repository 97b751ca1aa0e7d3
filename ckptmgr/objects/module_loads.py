"""What a module's `load_state_dict` will do, and how to call it so that training goes on."""

import copy
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ckptmgr import devices
from ckptmgr.errors import join_truncated
from ckptmgr.index.shards import is_sharded
from ckptmgr.objects.claims import memory_of
from ckptmgr.objects.internals import (
    MODULE_INTERNALS,
    has_load_hooks,
    key_loader,
    own_buffers,
    own_children,
    own_parameters,
    own_tensors,
    versions_of,
    with_versions,
)
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.module_state import opened, own_state, sharded_in
from ckptmgr.objects.module_tree import all_modules, named_tensors
from ckptmgr.objects.overrides import accepts, overrides
from ckptmgr.objects.packed import flattened
from ckptmgr.objects.saved_values import revived
from ckptmgr.serialization.plain import is_wrapper_subclass

_ASSIGN = "assign_to_params_buffers"


class LeftOver(NamedTuple):
    """The keys that only one side of a load has."""

    missing: list[str]
    unexpected: list[str]

    @property
    def keys(self) -> list[str]:
        """Those of both kinds."""
        return self.missing + self.unexpected


def has_own_load(module: nn.Module) -> bool:
    """Tell whether a load runs code other than torch's, so we cannot know what it accepts."""
    return any(
        _reads_saved_values(part) or overrides(part, "set_extra_state")
        for part in all_modules(module)
    )


def plainly_copied(module: nn.Module) -> set[int]:
    """Return the ids of the tensors whose saved values no load hook or override will look at."""
    if _reads_saved_values(module):
        return set()
    found = {id(tensor) for _, tensor in own_tensors(module)}
    for child in own_children(module).values():
        if child is not None:
            found |= plainly_copied(child)
    return found


def check_loadable(module: nn.Module, keys: Iterable[str]) -> None:
    """Refuse the keys that torch's own load would pass over."""
    known = {key for key, _ in named_tensors(module)}
    strays = [key for key in keys if key not in known]
    if strays:
        raise Mismatch(
            f"its state_dict() has {join_truncated(strays)}, which its load_state_dict() does not "
            "take. Give the module a load hook that does, or set_extra_state"
        )


def to_load(saved: Mapping[str, object]) -> dict[str, object]:
    """Copy a state dict without the flag that an earlier `assign=True` left in it."""
    versions = versions_of(saved)
    if versions:
        versions = {
            prefix: {key: value for key, value in entry.items() if key != _ASSIGN}
            for prefix, entry in versions.items()
        }
    return with_versions(saved, versions)


def load_except(
    module: nn.Module, state: Mapping[str, object], taken: Collection[str], *, strict: bool = True
) -> LeftOver:
    """Load all but the keys that are `taken`."""
    if (strict and not taken) or not accepts(module.load_state_dict, "strict"):
        module.load_state_dict(state)
        return LeftOver([], [])
    missing, unexpected = module.load_state_dict(state, strict=False)
    return LeftOver([key for key in missing if key not in taken], unexpected)


def to_keep(root: nn.Module, saved: Saved, keys: Collection[str]) -> dict[str, object]:
    """Return those of some saved values that a load may keep as they are, at their homes.

    That is all but the parameters and buffers, which it copies into place from anywhere.
    """
    whole = own_state(root)
    own_memory = {memory_of(tensor) for _, tensor in named_tensors(root)}
    others = {}
    for key in saved.value.keys() & keys:
        live = whole.get(key)
        is_own = isinstance(live, torch.Tensor) and memory_of(live) in own_memory
        if not (is_own or is_sharded(live) or is_sharded(saved.value[key])):
            others[key] = saved.value[key]
    placed: dict[str, object] = revived(Saved(others, saved.metadata), whole)
    return placed


@contextmanager
def parameters_kept(module: nn.Module) -> Iterator[None]:
    """Undo a load's replacing of parameters, since optimizers and DDP hold the old ones.

    A buffer may be replaced, but stays on its device.
    """
    buffers = [own_buffers(part) for part in all_modules(module)]
    homes = [
        (table, name, tensor.device)
        for table in buffers
        for name, tensor in table.items()
        if devices.is_on_a_device(tensor)
    ]
    tables = [own_parameters(part) for part in all_modules(module)]
    before = [(table, name, old) for table in tables for name, old in table.items()]
    yield
    for table, name, device in homes:
        buffer = table[name] if name in table else None  # noqa: SIM401
        if buffer is not None and buffer.device != device:
            table[name] = buffer.to(device)
    known = {id(old) for _, _, old in before}
    for table, name, old in before:
        new = table[name] if name in table else None  # noqa: SIM401
        if old is None or new is None or id(new) in known:
            continue
        if type(new) is type(old) is nn.Parameter and not old.is_meta:
            old.data = new.detach().to(old.device, copy=True)
            table[name] = old


def left_over_after_hooks(module: nn.Module, saved: Mapping[str, object]) -> LeftOver | None:
    """Return the keys that still do not match once a module's load hooks have converted `saved`.

    None if it has no such hooks, or they fail.
    """
    with opened(module) as root:
        stock_loader = key_loader(nn.Module)
        has_converter = any(
            key_loader(type(each)) is not stock_loader for each in all_modules(root)
        )
        if not (has_converter or has_own_load(root)):
            return None
        whole = own_state(root)
        if sharded_in(whole):
            return None
        packed = whole.keys() - flattened(whole).keys()
        return load_into_copy(root, saved, packed, strict=False)


def load_into_copy(
    module: nn.Module, saved: Mapping[str, object], taken: Collection[str], *, strict: bool = True
) -> LeftOver | None:
    """Try a load on an uninitialised copy, to see whether lazy layers or hooks accept `saved`.

    Return None if the load raised.
    """
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        blanks = _blanks(module)
        if blanks is not None:
            return load_except(_twin(module, blanks), to_load(saved), taken, strict=strict)
    return None


def _reads_saved_values(part: nn.Module) -> bool:
    return (
        has_load_hooks(part)
        or overrides(part, "load_state_dict")
        or "load_state_dict" in vars(part)
        or not key_loader(type(part)).__module__.startswith("torch.nn.modules.")
    )


def _blanks(module: nn.Module) -> dict[int, object] | None:
    """Return an unfilled tensor for each of a module's, by id. None if one is on `meta`."""
    blanks: dict[int, object] = {}
    for part in all_modules(module):
        for _, tensor in (*own_tensors(part), *vars(part).items()):
            if isinstance(tensor, nn.UninitializedBuffer):  # torch cannot copy one
                kind: Any = type(tensor)
                blanks[id(tensor)] = kind(device="cpu", dtype=tensor.dtype)
            elif isinstance(tensor, torch.Tensor) and not is_lazy(tensor):
                if tensor.is_meta:  # it would accept the load and keep nothing
                    return None
                blanks[id(tensor)] = _blank(tensor)
    return blanks


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    if is_wrapper_subclass(tensor):
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    else:
        blank = torch.empty_like(tensor, device="cpu")
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(blank, requires_grad=False)
    return blank


def _twin(module: nn.Module, blanks: dict[int, object]) -> nn.Module:
    with suppress(Exception):
        return copy.deepcopy(module, dict(blanks))
    # It shares what cannot be copied, such as a lock or a process group.
    modules = all_modules(module)
    shallow = blanks | {id(part): part for part in modules}
    shared: dict[int, object] = {}
    for part in modules:
        for name, value in vars(part).items():
            if name in MODULE_INTERNALS:
                continue
            try:
                copy.deepcopy(value, dict(shallow))
            except Exception:
                shared[id(value)] = value
    return copy.deepcopy(module, blanks | shared)
