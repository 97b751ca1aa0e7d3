"""Compares a saved state dict with a module's live one."""

from collections.abc import Mapping

import torch
from torch.nn.parameter import is_lazy

from ckptmgr.errors import join_truncated
from ckptmgr.index.shards import ShardedTensor, as_sharded, is_sharded
from ckptmgr.objects.loads import Mismatch


def differences(live: Mapping[str, object], saved: Mapping[str, object]) -> list[str]:
    """Return a phrase for each kind of difference in keys, shapes and layouts."""
    phrases = []
    missing = [key for key in live if key not in saved]
    if missing:
        phrases.append(f"the file lacks {join_truncated(missing)}")
    unexpected = [key for key in saved if key not in live]
    if unexpected:
        phrases.append(f"the module lacks {join_truncated(unexpected)}")
    unfit = []
    for key, tensor in live.items():
        if isinstance(tensor, torch.Tensor) and key in saved and not key.endswith("_extra_state"):
            reason = _why_unfit(key, tensor, saved[key])
            if reason:
                unfit.append(reason)
    if unfit:
        phrases.append(join_truncated(unfit))
    return phrases


def check_ties(live: Mapping[str, object], saved: Mapping[str, object]) -> None:
    """Refuse two saved values for what is one tensor here."""
    first_seen: dict[int, tuple[str, torch.Tensor]] = {}
    for key, tensor in live.items():
        value = saved.get(key)
        if isinstance(tensor, torch.Tensor) and isinstance(value, torch.Tensor):
            first_key, first_value = first_seen.setdefault(id(tensor), (key, value))
            if first_key != key and not _are_equal(first_value, value):
                raise Mismatch(f"{first_key} and {key} are tied here, but differ in the file")


def _why_unfit(key: str, live: torch.Tensor, saved: object) -> str | None:
    if is_lazy(live) or not isinstance(saved, torch.Tensor) or saved.shape != live.shape:
        return f"{key} is {_form(saved)} in the file and {_form(live)} here"
    if live.is_meta and not isinstance(live, ShardedTensor):
        return f"{key} is {saved.layout} in the file and on the meta device here"
    if live.layout is not saved.layout:
        return f"{key} is {saved.layout} in the file and {live.layout} here"
    return None


def _form(value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return type(value).__name__
    return "a lazy tensor" if is_lazy(value) else tuple(value.shape)


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first is second:
        return True
    if is_sharded(first) or is_sharded(second):
        pairs = zip(as_sharded(first).shards, as_sharded(second).shards, strict=False)
        return all(_are_equal(one.values, other.values) for one, other in pairs)
    if first.layout is not torch.strided or first.is_set_to(second):
        return True
    return first.shape == second.shape and torch.equal(first, second)
