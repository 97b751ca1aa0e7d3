"""What a module's `load_state_dict` will do, and how to call it so that training goes on."""

import copy
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ckptmgr.errors import join_truncated
from ckptmgr.objects.internals import (
    MODULE_INTERNALS,
    has_load_hooks,
    key_loader,
    own_parameters,
    own_tensors,
    versions_of,
    with_versions,
)
from ckptmgr.objects.loads import Mismatch
from ckptmgr.serialization.plain import is_wrapper_subclass

_ASSIGN = "assign_to_params_buffers"


def slots(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a module's parameters and buffers, tied ones under each of their keys."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def _reads_saved_values(part: nn.Module) -> bool:
    kind = type(part)
    return (
        has_load_hooks(part)
        or kind.load_state_dict is not nn.Module.load_state_dict
        or "load_state_dict" in vars(part)
        or not key_loader(kind).__module__.startswith("torch.nn.modules.")
    )


def has_own_load(module: nn.Module) -> bool:
    """Tell whether a load runs code other than torch's, so we cannot know what it accepts."""
    return any(
        _reads_saved_values(part) or type(part).set_extra_state is not nn.Module.set_extra_state
        for part in module.modules()
    )


def plainly_copied(module: nn.Module) -> set[int]:
    """Return the ids of the tensors whose saved values no load hook or override will look at."""
    if _reads_saved_values(module):
        return set()
    found = {id(tensor) for _, tensor in own_tensors(module)}
    return found.union(*map(plainly_copied, module.children()))


def check_loadable(module: nn.Module, keys: Iterable[str]) -> None:
    """Refuse the keys that torch's own load would pass over."""
    known = {key for key, _ in slots(module)}
    if strays := [key for key in keys if key not in known]:
        raise Mismatch(
            f"its state_dict() has {join_truncated(strays)}, which its load_state_dict() does not "
            "take. Give the module a load hook that does, or set_extra_state"
        )


def to_load(saved: Mapping[str, object]) -> dict[str, object]:
    """Copy a state dict without the flag that an earlier `assign=True` left in it."""
    if versions := versions_of(saved):
        versions = {
            prefix: {key: value for key, value in entry.items() if key != _ASSIGN}
            for prefix, entry in versions.items()
        }
    return with_versions(saved, versions)


def load_except(
    module: nn.Module, state: Mapping[str, object], taken: Collection[str], strict: bool = True
) -> tuple[list[str], list[str]]:
    """Load all but the keys that are `taken`. Return the missing and unexpected ones."""
    if strict and not taken:  # an override need not have `strict`
        module.load_state_dict(state)
        return [], []
    missing, unexpected = module.load_state_dict(state, strict=False)
    return [key for key in missing if key not in taken], unexpected


@contextmanager
def parameters_kept(module: nn.Module) -> Iterator[None]:
    """Undo a load's replacing of parameters, since optimizers and DDP hold the old ones."""
    tables = map(own_parameters, module.modules())
    before = [(table, name, old) for table in tables for name, old in table.items()]
    yield
    known = {id(old) for _, _, old in before}
    for table, name, old in before:
        new = table[name] if name in table else None  # noqa: SIM401
        if old is None or new is None or id(new) in known:
            continue
        if type(new) is type(old) is nn.Parameter and not old.is_meta:
            old.data = new.detach().to(old.device, copy=True)
            table[name] = old


def rehearse(
    module: nn.Module, saved: Mapping[str, object], taken: Collection[str], strict: bool = True
) -> tuple[list[str], list[str]] | None:
    """Try a load on an uninitialised copy, to see whether lazy layers or hooks accept `saved`.

    Returns the missing and unexpected keys, or None if the load raised.
    """
    blanks: dict[int, object] = {}
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        for part in module.modules():
            for _, tensor in (*own_tensors(part), *vars(part).items()):
                if isinstance(tensor, nn.UninitializedBuffer):  # torch cannot copy one
                    kind: Any = type(tensor)
                    blanks[id(tensor)] = kind(device="cpu", dtype=tensor.dtype)
                elif isinstance(tensor, torch.Tensor) and not is_lazy(tensor):
                    if tensor.is_meta:  # it would accept the load and keep nothing
                        return None
                    blank = _blank(tensor)
                    is_parameter = isinstance(tensor, nn.Parameter)
                    blanks[id(tensor)] = nn.Parameter(blank, False) if is_parameter else blank
        return load_except(_twin(module, blanks), to_load(saved), taken, strict)
    return None


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    if is_wrapper_subclass(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return torch.empty_like(tensor, device="cpu")


def _twin(module: nn.Module, blanks: dict[int, object]) -> nn.Module:
    with suppress(Exception):
        return copy.deepcopy(module, dict(blanks))
    # It shares what cannot be copied, such as a lock or a process group.
    shallow = blanks | {id(part): part for part in module.modules()}
    for part in module.modules():
        for name, value in vars(part).items():
            try:
                copy.deepcopy(None if name in MODULE_INTERNALS else value, dict(shallow))
            except Exception:
                blanks[id(value)] = value
    return copy.deepcopy(module, blanks)
