"""The extras of all the objects in one save."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import held_by
from ckptmgr.logs import Notice
from ckptmgr.objects.extras import groups
from ckptmgr.objects.extras.baseline import Node
from ckptmgr.objects.extras.buckets import bucket_layout
from ckptmgr.objects.extras.gradients import gradient_extras
from ckptmgr.objects.extras.inner_settings import record_of
from ckptmgr.objects.extras.keys import (
    ADDED,
    GROUPS,
    TRAINABLE,
    is_gradient,
    name_of,
)
from ckptmgr.objects.extras.places import Places
from ckptmgr.objects.extras.records import Recorded, Recorder, Records, companions_of, is_in_layer
from ckptmgr.objects.extras.state_dicts import PlainState, Sharded, StateDicts
from ckptmgr.objects.extras.tracking import Extras, Tracked
from ckptmgr.objects.fsdp import is_trainable
from ckptmgr.objects.metadata import Extra, ObjectMetadata, Sample
from ckptmgr.serialization.walk import children, only_scalars

_LAYERS_BYTES = 64_000_000
_SCALAR_BYTES = 8


class _Found(NamedTuple):
    records: Records
    of_parameters: dict[KeyPath, Extra]


class ExtrasSave:
    """Takes each object's captured state, and then says what to record beside it."""

    def __init__(self, extras: Extras) -> None:
        self._extras = extras
        self._places = Places(extras.registry)
        self._unused = extras.gradients.unused()
        self._are_zeroed = bool(self._unused) and extras.gradients.are_zeroed(self._unused)
        self._found: dict[str, _Found] = {}
        self._lost: dict[str, str] = {}
        self._too_large: list[str] = []

    def add(self, name: str, state: object, sharded: Sharded) -> PlainState:
        """Find what an object's state lacks, and return that state as plain data."""
        tracked = self._extras.tracked[name]
        handler = tracked.handler
        recorder = Recorder(handler, tracked.baseline, self._places, tracked.stored)
        state_dicts = StateDicts(handler, tracked.baseline, self._places)
        plain = state_dicts.to_file(state, sharded, recorder.new_ids())
        if tracked.can_have_extras:
            own_sharded: Sharded = None if sharded is None else {}  # `sharded` is about the state
            records = recorder.records(state, own_sharded, plain.referred)
            self._lost |= records.lost
            self._found[name] = _Found(records, self._of_parameters(tracked, own_sharded))
        return plain

    def metadata(self) -> dict[str, ObjectMetadata]:
        """Once all have been added, return what each object's metadata gains."""
        self._keep_to_the_limit()
        gained = {}
        for name, (records, of_parameters) in self._found.items():
            tracked = self._extras.tracked[name]
            extras = {key: each.extra for key, each in records.kept.items()} | of_parameters
            remember(tracked, extras)
            metadata: ObjectMetadata = {"extras": extras}
            constants = dict(_constants(records.unchanged))
            if constants:
                metadata["constants"] = constants
            if tracked.inner:
                metadata["inner"] = {
                    path: record_of(settings, tracked.baseline.nodes[path].get())
                    for path, settings in tracked.inner.items()
                }
            buckets = bucket_layout(tracked.handler, extras)
            if buckets is not None:
                metadata["buckets"] = buckets
            gained[name] = metadata
        return gained

    def warnings(self) -> list[Notice]:
        """Return a warning for what training has changed, and a resume will miss."""
        notices = []
        if self._too_large:
            text = (
                f"What training has left on the modules outside their state dicts takes over "
                f"{_LAYERS_BYTES / 1e6:.0f} MB, so {join_truncated(self._too_large)} is not saved. "
                "If a resume needs it, register it or its layer in state=. If it is a cache, name "
                "it in exclude=."
            )
            notices.append(Notice("extras-too-large", text))
        for path, reason in self._lost.items():
            text = (
                f"Training has changed {path}, which is not saved: {reason}. Turn it into plain "
                "data, register it in state=, or name it in exclude=."
            )
            notices.append(Notice("extra-not-saved", text))
        return notices

    def _of_parameters(self, tracked: Tracked, sharded: Sharded) -> dict[KeyPath, Extra]:
        handler = tracked.handler
        parameters = self._extras.parameters_of(tracked)
        extras: dict[KeyPath, Extra] = {}
        for key, parameter in parameters.items():
            now = is_trainable(parameter)
            if now != tracked.trainable.get(key, now) or (key, TRAINABLE) in tracked.stored:
                extras[key, TRAINABLE] = {"kind": TRAINABLE, "value": now}
        try:
            extras |= gradient_extras(
                parameters, handler.module, self._unused, sharded, are_zeroed=self._are_zeroed
            )
        except CheckpointError as error:
            self._lost[f"{handler.name}.*.grad"] = f"{error}. Save only after a step"
        if handler.optimizer is not None:
            inventory = self._extras.registry.inventory()
            added = groups.added_names(handler.optimizer, tracked.group_sizes, inventory)
            added += tracked.stored.get(ADDED, {}).get("value", [])
            if added:
                extras[ADDED] = {"kind": GROUPS, "value": sorted(set(added))}
        if tracked.baseline.excluded:
            return {k: v for k, v in extras.items() if not tracked.baseline.is_excluded(k)}
        return extras

    def _keep_to_the_limit(self) -> None:
        """Activations and caches hang on modules too, so leave out the largest."""
        sized = []
        counted: set[int] = set()
        for name, recorded in self._in_layers():
            sized.append((_size_of(recorded.extra.get("value"), counted), name, recorded.change))
        total = sum(size for size, _, _ in sized)
        for size, name, change in sorted(sized, key=lambda each: -each[0]):
            if total <= _LAYERS_BYTES:
                break
            total -= size
            kept = self._found[name].records.kept
            for key in (change.key, *companions_of(change, kept.values())):
                kept.pop(key, None)
            self._too_large.append(name_of(name, change.key))
        self._too_large.sort()

    def _in_layers(self) -> Iterator[tuple[str, Recorded]]:
        everyone = self._extras.tracked
        singled_out = {
            id(layer) for each in everyone.values() for layer in each.baseline.registered_layers
        }
        for name, found in self._found.items():
            handler = everyone[name].handler
            is_singled_out = id(handler.bare) in singled_out and name != "model"
            if handler.module is not None and not is_singled_out:
                kept = found.records.kept.values()
                yield from ((name, each) for each in kept if is_in_layer(each.change))


def remember(tracked: Tracked, extras: dict[KeyPath, Extra]) -> None:
    """Have later saves store these too, though they may be as this launch built them by then."""
    for key, extra in extras.items():
        if key == ADDED:
            tracked.stored[key] = extra
        elif not is_gradient(extra):
            tracked.stored[key] = _what_was_built(extra)


def _what_was_built(extra: Extra) -> Extra:
    built: Extra = {}
    if "built" in extra:
        built["built"] = extra["built"]
    if "overruled" in extra:
        built["overruled"] = extra["overruled"]
    return built


def _constants(unchanged: list[Node]) -> Iterator[tuple[str, Sample]]:
    """Yield a sample of each tensor that is an attribute, and that no checkpoint holds."""
    for node in unchanged:
        is_attribute = node.path[:-1] == node.owner
        if is_attribute and node.print is not None and node.print.sample is not None:
            yield ".".join(map(str, node.path)), node.print.sample


def _size_of(value: object, counted: set[int]) -> int:
    """Return about the bytes that plain data takes, without the tensors already `counted`."""
    if isinstance(value, torch.Tensor):
        is_new = id(value) not in counted and value.layout is torch.strided
        counted.add(id(value))
        return sum(each.nbytes for each in held_by([value])) if is_new else 0
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    inside = children(value)
    if only_scalars(inside):
        return _SCALAR_BYTES * len(inside)
    return sum(_size_of(each, counted) for each in inside)
