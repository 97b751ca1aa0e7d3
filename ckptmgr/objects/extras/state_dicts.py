"""What a state dict may hold beside plain data: functions, objects, and keys that are excluded.

A function or an excluded value stays the script's, and leaves a note of the kind `"kept"`. An
object is encoded in its place, with a note of the kind `"object"`.
"""

import copy
import inspect
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ckptmgr.errors import CheckpointError
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import ShardedTensor
from ckptmgr.objects.extras.baseline import Baseline, Node
from ckptmgr.objects.extras.decoding import Decoder
from ckptmgr.objects.extras.encoding import Encoder, NotData
from ckptmgr.objects.extras.keys import (
    dotted,
)
from ckptmgr.objects.extras.members import ABSENT
from ckptmgr.objects.extras.places import Places
from ckptmgr.objects.handler import Handler
from ckptmgr.objects.kinds import Kind, Packages, is_code_or_object, kind_of, packages_of
from ckptmgr.objects.loads import Turn
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.walk import Found, Members, contents, item_at, items_of, walk
from ckptmgr.serialization.plain import Note, revive, to_plain
from ckptmgr.serialization.walk import only_scalars

Sharded = dict[int, ShardedTensor] | None
"""What `to_plain` takes."""

_KEPT = "kept"
_OBJECT = "object"


class PlainState(NamedTuple):
    """A state dict as a file has it."""

    value: Any
    notes: list[Note]
    referred: list[Node]
    """The script's objects in it, whose changes are stored as extras."""


class StateDicts:
    """Converts the state dict of one object, or of an optimizer inside it."""

    def __init__(self, handler: Handler, baseline: Baseline, places: Places) -> None:
        self._handler = handler
        self._baseline = baseline
        self._places = places
        self._packages: Packages = baseline.packages | packages_of(handler.bare)

    def to_file(self, state: object, sharded: Sharded, new: Collection[int] = ()) -> PlainState:
        """Return a captured state as plain data. `new` are the ids of what training has set."""
        kept = self._excluded_in(state)
        state = _with_items(state, dict.fromkeys(kept))
        stand_ins: dict[KeyPath, object] = {}
        referred: list[Node] = []
        try:
            value, notes = to_plain(state, self._handler.name, sharded)
        except CheckpointError:
            for path, item in contents(state, _is_not_plain, enters_wanted=False):
                if self._is_the_scripts(path, item, new):
                    kept.append(path)
                    continue
                with suppress(NotData):  # `to_plain` refuses it, with its path
                    stand_ins[path] = self._encoded(path, item, sharded, referred)
            state = _with_items(state, dict.fromkeys(kept) | stand_ins)
            value, notes = to_plain(state, self._handler.name, sharded)
        notes += [(path, _OBJECT, None) for path in stand_ins]
        notes += [(path, _KEPT, None) for path in kept]
        dropped = [path for path in kept if self._can_drop(value, path)]
        return PlainState(_with_items(value, dict.fromkeys(dropped, ABSENT)), notes, referred)

    def with_the_scripts(self, saved: Saved) -> Saved:
        """Return a saved state with the live values wherever those are to stay."""
        notes = saved.metadata.get("types", [])
        kept = [path for path, kind, _ in notes if kind == _KEPT]
        if not kept and not self._baseline.excluded:
            return saved
        live = None
        with suppress(Exception):  # some objects have no state until they are used or loaded
            live = self._handler.capture()
        kept += self._excluded_in(saved.value) + self._excluded_in(live)
        if not kept:
            return saved
        own = {path: _item_or_absent(live, path) for path in kept}
        metadata = saved.metadata.copy()
        metadata["types"] = [note for note in notes if not _lies_in(note[0], own)]
        record = metadata.get("settings") or {}
        excluded = [key for key in record if self._baseline.is_excluded(_path_of_setting(key))]
        if excluded:  # the script's value is then no change
            metadata["settings"] = {key: record[key] for key in record if key not in excluded}
        if "frozen" in metadata:
            metadata["frozen"] = {k: v for k, v in metadata["frozen"].items() if (k,) not in own}
        return Saved(_with_items(saved.value, own), metadata)

    def with_objects(self, saved: Saved) -> Saved:
        """Return a saved state whose tensors have been read, with its objects rebuilt."""
        notes = saved.metadata.get("types", [])
        paths = {path for path, kind, _ in notes if kind == _OBJECT}
        if not paths:
            return saved
        objects = {}
        for path in paths:
            stored = item_at(saved.value, path)
            if stored is not None:  # or it is another pipeline stage's
                encoded = revive(stored["value"], stored["types"])
                decoder = Decoder(self._baseline, self._places)
                objects[path] = decoder.decode(path, encoded, self._packages)
        others = [note for note in notes if note[1] != _OBJECT]
        return Saved(_with_items(saved.value, objects), {**saved.metadata, "types": others})

    def _excluded_in(self, state: object) -> list[KeyPath]:
        baseline = self._baseline
        if not baseline.excluded or self._handler.name != baseline.name:
            return []

        def inside(found: Found) -> Members:
            if found.depth and baseline.is_excluded(found.path):
                return ()
            if isinstance(found.value, list | tuple | deque) and only_scalars(found.value):
                return ()
            if not baseline.excluded.may_match_in(dotted(baseline.name, found.path)):
                return ()
            return items_of(found.value).items()

        paths = (found.path for found in walk(state, inside, every_path=True) if found.depth)
        return [path for path in paths if baseline.is_excluded(path)]

    def _is_the_scripts(self, path: KeyPath, item: object, new: Collection[int]) -> bool:
        """Tell whether the next launch will have this same function in this same place."""
        handler = self._handler
        node = self._baseline.nodes.get(path)
        if handler.optimizer is not None:
            if handler.name != self._baseline.name:  # an inner one has no notes of its groups
                return callable(item) and path[0] == "param_groups"
            if node is None or type(item) is not node.built_as:
                return False
            # torch's load copies what is in the groups.
            return node.get() is item or not (inspect.isfunction(item) or inspect.isclass(item))
        if not callable(item) or kind_of(item) is not Kind.OTHER:
            return False
        if handler.turn is Turn.CONTAINERS:
            return node is not None and node.get() is item
        return id(item) not in new

    def _encoded(
        self, path: KeyPath, item: object, sharded: Sharded, referred: list[Node]
    ) -> object:
        encoder = Encoder(self._baseline, self._places)
        encoded = encoder.encode(path, path, item, self._packages, is_in_layer=False)
        value, notes = to_plain(encoded, dotted(self._handler.name, path), sharded)
        referred += encoder.referred
        return {"value": value, "types": notes}

    def _can_drop(self, value: object, path: KeyPath) -> bool:
        """A script that loads the file by itself must not overwrite its function with None."""
        if self._handler.module is not None and len(path) > 1:  # `load_weights` needs its place
            return False
        return isinstance(item_at(value, path[:-1]), dict)


def _is_not_plain(value: object) -> bool:
    return is_code_or_object(value) or kind_of(value) is Kind.GENERATOR


def _path_of_setting(key: str) -> KeyPath:
    return tuple(re.findall(r"[^.\[\]]+", key))


def _lies_in(path: KeyPath, outer: Collection[KeyPath]) -> bool:
    return any(path[:length] in outer for length in range(1, len(path) + 1))


def _item_or_absent(value: object, path: KeyPath) -> object:
    return items_of(item_at(value, path[:-1])).get(path[-1], ABSENT)


def _with_items(container: Any, items: Mapping[KeyPath, object]) -> Any:
    """Return a container with other items at some paths, and without those that are `ABSENT`.

    Only what lies on the way to them is copied.
    """
    if not items:
        return container
    if () in items:
        return items[()]
    below: dict[object, dict[KeyPath, object]] = {}
    for path, item in items.items():
        below.setdefault(path[0], {})[path[1:]] = item
    old = items_of(container)
    new = {
        key: _with_items(old.get(key), rest)
        for key, rest in below.items()
        if key in old or (() in rest and isinstance(container, Mapping))
    }
    return _changed(container, new)


def _changed(container: Any, new: Mapping[Any, object]) -> object:
    if not new:
        return container
    if isinstance(container, Mapping):
        result = copy.copy(container) if isinstance(container, dict) else dict(container)
        for key, item in new.items():
            if item is ABSENT:
                result.pop(key, None)
            else:
                result[key] = item
        return result
    new = {key: None if item is ABSENT else item for key, item in new.items()}
    if isinstance(container, tuple):
        make: Callable[[Iterable[object]], object] = getattr(container, "_make", tuple)
        return make(new.get(position, item) for position, item in enumerate(container))
    result = copy.copy(container)
    for key, item in new.items():
        if isinstance(result, list | deque):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # it may be frozen
    return result
