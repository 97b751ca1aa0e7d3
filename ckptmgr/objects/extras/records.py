"""What a checkpoint has for each change to an object, and which changes it leaves out."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ckptmgr.errors import CheckpointError
from ckptmgr.index.paths import KeyPath
from ckptmgr.objects.extras.baseline import Baseline, Node
from ckptmgr.objects.extras.changes import Alteration, ChangeFinder, built_members
from ckptmgr.objects.extras.encoding import Derived, Encoder, NotData, Unstorable, is_secret
from ckptmgr.objects.extras.groups import added_names
from ckptmgr.objects.extras.held import not_held
from ckptmgr.objects.extras.keys import (
    FILLED,
    STATE_DICT,
    dotted,
    name_of,
    path_of,
)
from ckptmgr.objects.extras.members import ABSENT, is_buffer, metric_states
from ckptmgr.objects.extras.places import Places
from ckptmgr.objects.extras.prints import have_changed
from ckptmgr.objects.extras.state_dicts import Sharded, StateDicts
from ckptmgr.objects.handler import Handler, Registration
from ckptmgr.objects.internals import own_children
from ckptmgr.objects.kinds import HANDLES, Kind, is_handle
from ckptmgr.objects.metadata import Extra
from ckptmgr.objects.registry import handler_for
from ckptmgr.objects.walk import walk
from ckptmgr.secrets import mask_text
from ckptmgr.serialization.plain import to_plain

Stored = Mapping[KeyPath, Extra]
"""The extras that earlier saves of the run have stored, with only what the script had built."""

_SETTINGS = (type(None), bool, int, float, str)
_MOST_SEARCHED = 1000


class Recorded(NamedTuple):
    """A change, and what a checkpoint has for it."""

    change: Alteration
    extra: Extra


@dataclass
class Records:
    """The changes to one object that no state dict holds."""

    kept: dict[KeyPath, Recorded] = field(default_factory=dict)
    lost: dict[str, str] = field(default_factory=dict)
    """Why each value that a resume will miss cannot be stored, by its dotted path."""
    unchanged: list[Node] = field(default_factory=list)
    """The tensors and the like that were compared, and are as the script built them."""


class Recorder:
    """Compares one object with its baseline, once."""

    def __init__(
        self, handler: Handler, baseline: Baseline, places: Places, stored: Stored
    ) -> None:
        self._handler = handler
        self._baseline = baseline
        self._places = places
        self._stored = stored
        self._comparison = ChangeFinder(baseline, places, stored)
        self._encoder = Encoder(baseline, places)
        self._changes = self._comparison.changes_in(baseline.roots)
        self._records = Records()
        self._with_new_handles: list[KeyPath] = []
        self._unstorable: list[tuple[Alteration, str]] = []

    def new_ids(self) -> set[int]:
        """Return the ids of the values that training has set."""
        return {id(change.value) for change in self._changes}

    def records(self, state: object, sharded: Sharded, referred: Iterable[Node] = ()) -> Records:
        """Return what is to be stored beside `state`, which has `referred` to some nodes."""
        changes = self._changes + self._comparison.changes_in(referred)
        while changes:
            wanted = not_held(list(filter(_is_wanted, changes)), self._handler, state)
            for change in self._confirmed(wanted):
                self._record(change, sharded)
            changes = self._comparison.changes_in(self._encoder.referred)
        self._leave_out_halves()
        return self._records

    def _confirmed(self, changes: list[Alteration]) -> list[Alteration]:
        doubts = [(change, change.unless_like) for change in changes if change.unless_like]
        pairs = [(node.print, change.value) for change, node in doubts if node.print]
        unchanged = set()
        for (change, node), has_changed in zip(doubts, have_changed(pairs), strict=True):
            if has_changed:
                continue
            unchanged.add(change.key)
            self._records.unchanged.append(node)
            if change.label != FILLED and not node.is_shared:  # `Module.to` has replaced it, say
                self._baseline.point(node, change.value)
        return [change for change in changes if change.key not in unchanged]

    def _record(self, change: Alteration, sharded: Sharded) -> None:
        try:
            if change.label == STATE_DICT:
                extra = self._of_optimizer(change, sharded)
            else:
                extra = self._of_value(change, sharded)
        except Derived:
            return
        except (Unstorable, CheckpointError) as reason:
            if not (is_in_layer(change) and _holds_activations(change.value)):
                self._unstorable.append((change, str(reason).rstrip(".")))
        except NotData:
            if metric_states(change.value):  # as `MetricTracker` adds. No check would miss it
                name = name_of(self._baseline.name, change.key)
                self._records.lost[name] = "a metric that training has added cannot be rebuilt"
            self._with_new_handles.append(change.holder.path)
        else:
            extra |= self._stored.get(change.key) or built_for(change.holder, change.label)
            self._records.kept[change.key] = Recorded(change, extra)

    def _of_value(self, change: Alteration, sharded: Sharded) -> Extra:
        holder, label, value, _ = change
        if _is_of_code_or_layers(change):
            raise NotData
        if value is ABSENT:
            return {}
        path = path_of(change.key)
        encoded = self._encoder.encode(
            change.key,
            path,
            value,
            holder.packages,
            is_in_layer=is_in_layer(change),
            filled=holder if label == FILLED else None,
        )
        plain, notes = to_plain(encoded, dotted(self._baseline.name, path), sharded)
        extra: Extra = {"value": plain}
        if notes:
            extra["types"] = notes
        if is_buffer(holder.get(), label):
            extra["is_buffer"] = True
        return extra

    def _of_optimizer(self, change: Alteration, sharded: Sharded) -> Extra:
        handler = inner_handler(change.holder, self._baseline, self._places)
        state_dicts = StateDicts(handler, self._baseline, self._places)
        value, notes, _ = state_dicts.to_file(handler.capture(), sharded)
        about, _ = to_plain(handler.describe(), handler.name)
        extra: Extra = {"value": value, "types": notes, "about": about | handler.where_saved(value)}
        inventory = self._places.registry.inventory()
        added = added_names(change.value, change.holder.group_sizes, inventory)
        if added:
            extra["added"] = added
        return extra

    def _leave_out_halves(self) -> None:
        """A switch that came with a function or a hook would break the object without it."""
        records = self._records
        paths = self._with_new_handles + self._comparison.with_new_hooks
        above = {path[:length] for path in paths for length in range(len(path) + 1)}
        for key, (change, _) in list(records.kept.items()):
            if change.holder.owner in above and is_switch(change) and key not in self._stored:
                del records.kept[key]
        for change, reason in self._unstorable:
            companions = companions_of(change, records.kept.values())
            for key in companions:
                del records.kept[key]
            if companions or not is_in_layer(change):  # layers keep all manner of caches
                records.lost[name_of(self._baseline.name, change.key)] = reason


def inner_handler(node: Node, baseline: Baseline, places: Places) -> Handler:
    """Return a handler for an optimizer that lies inside a registered object."""
    name = dotted(baseline.name, node.path)
    handler = handler_for(Registration(name, node.get(), "optimizer", places.registry))
    if handler is None or handler.optimizer is None:
        raise Unstorable("it has no parameter groups")
    return handler


def built_for(holder: Node, label: Any) -> Extra:
    """Return what shows at the next launch whether the script has changed a setting there."""
    if label == STATE_DICT:
        return {}
    built = holder if label == FILLED else built_members(holder).get(label, ABSENT)
    if isinstance(built, Node):
        has_shape = built.kind is not Kind.GENERATOR
        return {"shape": built.print.shape} if built.print and has_shape else {}
    if built is ABSENT and holder.kind is Kind.OBJECT:
        built = getattr(holder.built_as, label, ABSENT)
    if isinstance(built, np.number | np.bool_):
        built = built.item()
    if not _can_be_setting(built) or _has_a_secret((*holder.path, label), built):
        return {}
    return {"built": built}


def is_in_layer(change: Alteration) -> bool:
    """Tell whether a value hangs on a module, and is none of a metric's states."""
    return change.holder.is_in_layer and change.label not in metric_states(change.holder.get())


def is_switch(change: Alteration) -> bool:
    """Tell whether a change sets a boolean."""
    return isinstance(change.value, bool | np.bool_)


def companions_of(left_out: Alteration, others: Iterable[Recorded]) -> list[KeyPath]:
    """Return the changes beside one that say that it is there, or how long it is."""
    sizes: set[int] = set()
    for found in islice(walk(left_out.value), _MOST_SEARCHED):
        if isinstance(found.value, torch.Tensor | np.ndarray):
            sizes.update(size for size in found.value.shape if size > 1)
    return [
        change.key
        for change, _ in others
        if change.holder.owner == left_out.holder.owner
        if is_switch(change) or (type(change.value) is int and change.value in sizes)
    ]


def _can_be_setting(value: object) -> bool:
    if type(value) is tuple:
        return all(type(each) in (int, float) for each in value)
    return type(value) in _SETTINGS


def _is_wanted(change: Alteration) -> bool:
    if isinstance(change.value, torch.device | torch.dtype):  # each launch moves its own modules
        return False
    return not _has_a_secret(change.key, change.value)


def _has_a_secret(path: Collection[object], value: object) -> bool:
    if not isinstance(value, str | bytes):
        return False
    if any(is_secret(key, value) for key in path):
        return True
    return isinstance(value, str) and mask_text(value) != value


def _is_of_code_or_layers(change: Alteration) -> bool:
    """Tell whether a change gives a layer a function, or sets or drops a child or a handle."""
    holder = change.holder.get()
    built = change.holder.members.get(change.label)
    if isinstance(holder, nn.Module) and not change.holder.with_weights:
        was_layer = isinstance(built, Node) and not built.with_weights
        if was_layer or change.label in own_children(holder):
            return True
    if change.holder.is_in_layer and callable(change.value) and is_handle(change.value):
        return True
    return isinstance(built, Node) and issubclass(built.built_as, HANDLES)


def _holds_activations(value: object) -> bool:
    values = (found.value for found in islice(walk(value), _MOST_SEARCHED))
    return any(isinstance(each, torch.Tensor) and each.grad_fn is not None for each in values)
