"""On each rank, spells the keys in another tool's checkpoint as the live objects do.

Whatever still does not match is left for the checks to refuse.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import nn

from ckptmgr.errors import join_truncated
from ckptmgr.formats import keys, optimizers, pretrained
from ckptmgr.formats.recognizing import is_weights
from ckptmgr.loading.foreign import Translation, wanted_keys
from ckptmgr.loading.request import ResumeRequest
from ckptmgr.logs import Notice
from ckptmgr.objects.handler import Handler
from ckptmgr.objects.module_state import live_state
from ckptmgr.objects.registry import KEYWORDS, Registry

_Spellings = dict[str, str]
"""The live key for each of the file's."""

_State = Mapping[str, object]


class Respelled(NamedTuple):
    """A checkpoint's dict with the live objects' keys."""

    data: dict[str, Any]
    warnings: list[Notice]


def respell(
    registry: Registry,
    request: ResumeRequest,
    location: str,
    given: Mapping[str, Any],
    translation: Translation,
) -> Respelled:
    """Rename each module's saved keys, and its optimizer's, to the live ones."""
    wanted = wanted_keys(registry, request)
    data = dict(given)
    whole = given.get("model")
    of_whole: _Spellings = {}
    warnings = []
    for name, key in wanted.items():
        module = registry.shared[name].module
        is_inside = translation.is_prefixed and data.get(key) is None and name not in KEYWORDS
        saved: Any = whole if is_inside else data.get(key)
        if module is None or not is_weights(saved):
            continue
        live = live_state(module)
        spellings = keys.aligned(keys.unwrapped(saved, live), live)
        if is_inside:  # by its name alone, or it could get another network's weights
            spellings = keys.under(spellings, name)
        elif translation.is_prefixed and not live.keys() <= set(spellings.values()):
            spellings = _under_an_attribute(spellings, saved, live) or spellings
        state = keys.with_ties({new: saved[old] for old, new in spellings.items()}, live)
        if name in translation.adapters:
            base = _base_of(translation.adapters[name], state, live)
            warnings += _adapter_warnings(location, base)
            state |= base
        if translation.is_pretrained:
            state = _with_excused_keys(module, state, live)
        if state and state.keys() != saved.keys():
            data[key] = state
        if saved is whole:
            of_whole |= spellings

    unused = [key for key in whole if key not in of_whole] if whole and of_whole else []
    if unused:
        text = f"{location} also holds {join_truncated(unused)}, which is left out."
        warnings.append(Notice("unused-weights", text))
    for name, key in wanted.items():
        if key in data:
            data[key] = _respell_other(registry.shared[name], data[key], of_whole, location)
    return Respelled(data, warnings)


def _respell_other(handler: Handler, saved: object, spellings: _Spellings, location: str) -> object:
    if not optimizers.is_optimizer(saved):
        return handler.from_foreign(saved)
    if not optimizers.is_flat(saved):
        return optimizers.respelled(saved, spellings)
    if handler.optimizer is None:
        return saved
    groups = handler.describe()["names"]
    live = [[str(name).partition(".")[2] for name in group] for group in groups]
    return optimizers.regrouped(saved, live, location)


def _under_an_attribute(spellings: _Spellings, saved: _State, live: _State) -> _Spellings:
    """Return the keys below the one prefix that holds a whole module. `model` wins a tie."""
    ending = f".{next(iter(live), '')}"
    prefixes = {key.removesuffix(ending) for key in spellings.values() if key.endswith(ending)}
    found = {}
    for prefix in prefixes:
        inner = keys.under(spellings, prefix)
        state = {new: saved[old] for old, new in inner.items()}
        if state.keys() == live.keys() and all(keys.fits(state[key], live[key]) for key in live):
            found[prefix] = inner
    if len(found) == 1:
        return next(iter(found.values()))
    return found.get("model", {})


def _base_of(adapter_keys: Collection[str], state: _State, live: _State) -> dict[str, object]:
    """Return the live values that lie outside an adapter, and that its file does not have."""
    in_file = {*adapter_keys, *state}
    return {key: value for key, value in live.items() if key not in in_file}


def _adapter_warnings(location: str, base: _State) -> list[Notice]:
    trained = sorted(key for key, value in base.items() if getattr(value, "requires_grad", False))
    if not trained:
        return []
    text = (
        f"{location} holds only an adapter, so {join_truncated(trained)}, which is trained "
        "outside it, stays as the script built it."
    )
    return [Notice("adapter-only", text)]


def _with_excused_keys(module: nn.Module, state: _State, live: _State) -> dict[str, object]:
    """Drop or supply the keys that the model's own library lets a file have or lack."""
    missing = live.keys() - state.keys()
    unexpected = state.keys() - live.keys()
    excused = pretrained.excused(module, missing, unexpected)
    kept = {key: value for key, value in state.items() if key not in excused}
    return kept | {key: value for key, value in live.items() if key in excused}
