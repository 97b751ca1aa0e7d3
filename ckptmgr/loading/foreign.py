"""Turns another tool's training checkpoint into the dict that a resume of our own restores."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from torch import nn

from ckptmgr.errors import MismatchError, join_truncated
from ckptmgr.formats import keys, pretrained
from ckptmgr.formats.contents import Contents, contents_of, random_streams
from ckptmgr.formats.numbering import next_number
from ckptmgr.formats.reader import CheckpointReader, not_imported
from ckptmgr.formats.recognizing import by_shape, is_weights, without_count
from ckptmgr.loading.request import ResumeRequest
from ckptmgr.loading.selection import no_model, not_registered
from ckptmgr.logs import Notice
from ckptmgr.objects.averages import SHADOWS, has_shadows, shadow_names
from ckptmgr.objects.internals import own_children
from ckptmgr.objects.registry import FILE_KEYS, KEYWORDS, OWN_KEY, RNG, Registry
from ckptmgr.serialization.unpickling import untrusted
from ckptmgr.serialization.walk import Unknown, find


class Translation(NamedTuple):
    """What every rank must know of a foreign checkpoint, beside its dict."""

    never_saved: Collection[str]
    """The objects that its tool never saves."""
    dropped: Sequence[str]
    """The objects that it holds, and that will not be loaded."""
    adapters: Mapping[str, Collection[str]]
    """For each module of which it holds only an adapter, that adapter's keys."""
    is_prefixed: bool
    is_pretrained: bool
    warnings: Sequence[Notice]


class _Gaps(NamedTuple):
    never_saved: list[str]
    dropped: list[str]
    warnings: list[Notice]


def wanted_keys(registry: Registry, request: ResumeRequest) -> dict[str, str]:
    """Return the key that our own files have for each shared object that is to be loaded."""
    return {name: _file_key(name) for name in registry.shared if name not in request.skip}


def translate(
    registry: Registry, request: ResumeRequest, reader: CheckpointReader, is_numbered: bool
) -> tuple[dict[object, Any], Translation]:
    """On the rank that has opened it, return a checkpoint's dict in our layout.

    `is_numbered` says that the file is a `checkpoint-N.pth` in the run's folder, so that its name
    confirms N.
    """
    wanted = wanted_keys(registry, request)
    contents = contents_of(reader)
    _add_contents_of_containers(registry, contents)
    warnings = []
    if OWN_KEY not in contents.data:
        _add_joined_modules(registry, wanted, contents)
        warnings += _add_by_shape(registry, request, reader.location, contents)

    start = None if is_numbered else request.start
    number, doubt = next_number(reader, contents)
    if start is not None:
        number = start
    number = _require_training(request, wanted, reader.location, contents, number)
    if doubt and start is None and not is_numbered:
        text = (
            f"Going on at N={number} from {reader.location}, but check that: {doubt}. To say "
            "which N comes next, pass it to resume() as start=."
        )
        warnings.append(Notice("guessed-n", text))

    data = _in_our_layout(registry, wanted, reader.location, contents)
    data["epoch"] = number - 1
    if reader.unknown:
        warnings.append(Notice("unknown-classes", not_imported(reader.location, reader.unknown)))
    gaps = _gaps(registry, request, reader.location, contents)

    adapters = {}
    for name, key in wanted.items():
        module = registry.shared[name].module
        if module is not None and is_weights(data.get(key)):
            data[key], adapter_keys = pretrained.convert(data[key], module, reader)
            if adapter_keys is not None:
                adapters[name] = adapter_keys
    translation = Translation(
        never_saved=gaps.never_saved,
        dropped=gaps.dropped,
        adapters=adapters,
        is_prefixed=contents.is_prefixed,
        is_pretrained=reader.is_pretrained,
        warnings=warnings + gaps.warnings,
    )
    return data, translation


def _file_key(name: str) -> str:
    return FILE_KEYS.get(name, name)


def _add_contents_of_containers(registry: Registry, contents: Contents) -> None:
    """Give an object such as `optimizer[0]` its item of the file's list of optimizers."""
    for name, container, path in registry.places():
        key = _file_key(container)
        for entry in (key, container, f"{key}s", f"{container}s", f"{key}_states"):
            with suppress(LookupError, TypeError):
                contents.data.setdefault(name, reduce(getitem, path, contents.data[entry]))


def _add_joined_modules(registry: Registry, wanted: Mapping[str, str], contents: Contents) -> None:
    """Give a dict of modules, such as `model={"unet": ...}`, the entries of the same names."""
    data = contents.data
    for name, key in wanted.items():
        module = registry.shared[name].module
        if module is None or key in data:
            continue
        children = own_children(module)
        if children and all(_is_state_of(data.get(child), children[child]) for child in children):
            data[key] = {}
            for child in children:
                data[key].update({f"{child}.{inner}": each for inner, each in data[child].items()})


def _is_state_of(saved: object, module: nn.Module | None) -> bool:
    if module is None or not is_weights(saved):
        return False
    return not keys.shapes_in(module).keys().isdisjoint(saved)


def _add_by_shape(
    registry: Registry, request: ResumeRequest, location: str, contents: Contents
) -> list[Notice]:
    """Give each object that has no entry of a known name the one that looks like its state."""
    data = contents.data
    wanted = wanted_keys(registry, request)
    taken = [*wanted.values(), *map(_file_key, KEYWORDS), *map(_file_key, request.skip)]
    warnings = []
    for name, key in wanted.items():
        if name not in KEYWORDS or name in request.allow_missing or data.get(key) is not None:
            continue
        found = by_shape(data, key, taken, registry.shared[name].module)
        at_the_top = [entry for entry in found if entry in data]
        if len(found) == 1:
            entry, data[key] = found.popitem()
            text = f"Loading {entry!r} in {location} as {name}, going by its shape."
            warnings.append(Notice("guessed-entry", text))
        elif at_the_top:
            raise MismatchError(
                f"Any of {join_truncated(found)} in {location} could be {name}. Pass each object "
                f"under its entry's name, as in state={{{at_the_top[0]!r}: ...}}."
            )
    return warnings


def _require_training(
    request: ResumeRequest,
    wanted: Mapping[str, str],
    location: str,
    contents: Contents,
    number: int | None,
) -> int:
    """Return the next N, unless neither that nor the optimizer's state can be found."""
    optional = {*request.skip, *request.allow_missing}
    absent = [name for name, key in wanted.items() if contents.data.get(key) in (None, {})]
    lacking = [name for name in absent if name not in optional and name not in contents.never_saves]
    lacks_optimizer = "optimizer" in lacking and OWN_KEY not in contents.data
    if number is not None and not lacks_optimizer:
        return number
    if "model" in lacking:
        raise no_model(location, contents.data)
    fixes = []
    if number is None:
        fixes.append("the next N as start=")
    if lacking:
        fixes.append(f"allow_missing={sorted({*optional, *lacking})!r}")
    lack = "optimizer state" if lacks_optimizer else "epoch or step count"
    raise MismatchError(
        f"Found no {lack} in {location}, which holds {join_truncated(contents.data, 12)}. To go "
        f"on from it, give resume() {' and '.join(fixes)}. To begin a new run from its weights, "
        "pass it as init_from=, or to load_weights."
    )


def _in_our_layout(
    registry: Registry, wanted: Mapping[str, str], location: str, contents: Contents
) -> dict[object, Any]:
    """Return the entries that the resume uses. The others are None, for errors to list them."""
    used = {*wanted.values(), OWN_KEY}
    if contents.is_prefixed:  # in Lightning's files, all the weights lie inside one state dict
        used.add("model")
    data: dict[object, Any] = dict.fromkeys(key for key in contents.data if isinstance(key, str))
    for key, value in contents.data.items():
        if key not in used:
            continue
        unknown = sorted({each.name for each in find(value, Unknown)})
        if unknown:
            raise MismatchError(untrusted(f"{key} in {location}", unknown))
        data[key] = value
    args = contents.data.get("args")
    if registry.args is not None and not find(args, Unknown):
        data["args"] = args  # to compare
    if OWN_KEY in contents.data:
        return data

    about = {}
    for name, key in wanted.items():
        is_average = name == "model_ema" or registry.is_average(name)
        average = registry.shared[name].bare
        if has_shadows(average) and is_weights(data.get(key)):
            data[key] = _as_shadows(registry, average, data[key])
        elif is_average and key in contents.data:
            data[key], counters = without_count(data[key])
            if counters or contents.counters:
                about[name] = {"counters": counters or contents.counters}
    ranks = [{"state": {RNG: each}, "about": {RNG: {}}} for each in random_streams(contents.data)]
    data[OWN_KEY] = {"about": about, "ranks": ranks}
    return data


def _as_shadows(registry: Registry, average: object, saved: Mapping[str, object]) -> object:
    """Return an average that has its model's keys as the list that a live one keeps."""
    weights, counters = without_count(saved)
    modules = [each.module for each in registry.shared.values() if each.module is not None]
    # In a dict of modules, the average may be of only one.
    children = [child for module in modules for child in own_children(module).values()]
    for module in (*modules, *children):
        names = shadow_names(average, module)
        if names is not None:
            found = [next((key for key in tied if key in weights), None) for tied in names]
            if None not in found:
                return {**counters, SHADOWS: [weights[key] for key in found]}
    return saved


def _gaps(registry: Registry, request: ResumeRequest, location: str, contents: Contents) -> _Gaps:
    """Find the objects that only the file or only the manager has."""
    wanted = wanted_keys(registry, request)
    held = _keywords_held(contents, set(wanted.values()))
    under = registry.names_under(held)
    warnings = []

    never_saved = [name for name in contents.never_saves if name in wanted and name not in held]
    unforeseen = [name for name in never_saved if name not in request.allow_missing]
    if unforeseen:
        text = (
            f"{location} has no state for {join_truncated(unforeseen)}, which {contents.tool} "
            "does not save. It stays as the script built it, so advance it to the resumed epoch "
            "or step yourself."
        )
        warnings.append(Notice("never-saved", text))

    unregistered = [name for name in held if name not in request.skip and not under[name]]
    if unregistered and OWN_KEY not in contents.data:
        warnings.append(not_registered(location, unregistered))
    dropped = [name for name in held if wanted.keys().isdisjoint(under[name])]
    return _Gaps(never_saved, dropped, warnings)


def _keywords_held(contents: Contents, wanted: Collection[str]) -> list[str]:
    """Return the manager's keywords for which the file has an entry."""
    held = []
    for name in KEYWORDS:
        key = _file_key(name)
        entry = contents.entries.get(key, key)
        # An object in `state` may take an entry that has a keyword's meaning.
        is_taken = entry != key and entry in wanted
        if contents.data.get(key) and not is_taken:
            held.append(name)
    return held
