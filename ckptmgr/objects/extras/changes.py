"""Finds where a live object differs from its baseline.

A change is found as training made it. Either an attribute or an item was set to another value, or
something that the script built was filled in place. A resume does the same, so that whatever shared
a value in the saved run shares it again.
"""

import inspect
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from ckptmgr.index.paths import KeyPath
from ckptmgr.objects.extras.baseline import WITH_VALUES, Baseline, Node, are_labels
from ckptmgr.objects.extras.keys import (
    FILLED,
    STATE_DICT,
)
from ckptmgr.objects.extras.members import ABSENT
from ckptmgr.objects.extras.places import Places
from ckptmgr.objects.internals import hook_ids
from ckptmgr.objects.kinds import (
    Kind,
    are_constants,
    are_same_constants,
    can_rebuild,
    is_stock_container,
    kind_of,
)
from ckptmgr.objects.wrappers import unwrap
from ckptmgr.serialization.plain import is_wrapper_subclass

_MOST_ITEMS = 100  # that are stored one by one, and not as the whole container


class Alteration(NamedTuple):
    """One difference from the baseline."""

    holder: Node
    label: Any
    value: Any
    """What is there now, which may be `ABSENT`."""
    unless_like: Node | None = None
    """It is no change if the value still has this node's print."""

    @property
    def key(self) -> KeyPath:
        """What a checkpoint has it under."""
        return (*self.holder.path, self.label)


class ChangeFinder:
    """Compares each node at most once. What was `stored` earlier always counts as changed."""

    def __init__(self, baseline: Baseline, places: Places, stored: Iterable[KeyPath]) -> None:
        self._baseline = baseline
        self._places = places
        self._stored: dict[KeyPath, set[object]] = {}
        for key in stored:
            self._stored.setdefault(key[:-1], set()).add(key[-1])
        self._seen: set[Node] = set()
        self._pending: list[Node] = []
        self.with_new_hooks: list[KeyPath] = []
        """The modules that have gained a hook."""

    def changes_in(self, nodes: Iterable[Node]) -> list[Alteration]:
        """Return the changes in some nodes and in all that they still hold."""
        changes: list[Alteration] = []
        self._pending = list(nodes)
        for node in self._pending:  # it grows meanwhile
            value = node.get()
            if value is None or node.kind is Kind.OTHER or node in self._seen:
                continue
            self._seen.add(node)
            stored = self._stored.get(node.path, ()) if self._stored else ()
            if node.kind is Kind.OBJECT:
                changes += self._in_object(node, value, stored)
            elif node.kind is Kind.CONTAINER:
                changes += self._in_container(node, value, stored)
            else:
                changes.append(Alteration(node, FILLED, value, None if FILLED in stored else node))
        return changes

    def _in_object(self, node: Node, value: object, stored: Collection[object]) -> list[Alteration]:
        changes = self._in_members(node, self._baseline.members_of(node, value), stored)
        if isinstance(value, nn.Module):
            hooks = hook_ids(value)
            if hooks and not set(hooks) <= set(node.hooks):
                self.with_new_hooks.append(node.path)
        elif node.is_optimizer:
            changes.append(Alteration(node, STATE_DICT, value))
        return changes

    def _in_container(self, node: Node, value: Any, stored: Collection[object]) -> list[Alteration]:
        whole = [Alteration(node, FILLED, value)]
        if FILLED in stored:
            return whole
        if node.copy is not None:
            if not stored and _equals(node.copy, value):
                return []
            if not (isinstance(node.copy, dict) and are_constants(node.copy.values())):
                return whole
        now = self._baseline.members_of(node, value)
        if not self._can_go_by_item(built_members(node), now, value):
            return whole
        count = len(self._pending)
        changes = self._in_members(node, now, stored)
        if len(changes) > _MOST_ITEMS or (changes and self._has_shifted(node, value, changes)):
            del self._pending[count:]
            return whole
        return changes

    def _has_shifted(self, node: Node, value: object, changes: list[Alteration]) -> bool:
        """Tell whether positions have lost their meaning, as they do in a set or a queue."""
        if isinstance(value, dict):
            return False
        if not isinstance(value, list | np.ndarray):
            return True
        moved = (self._baseline.node_of(change.value) for change in changes)
        return any(each is not None and each.path[:-1] == node.path for each in moved)

    def _can_go_by_item(self, built: dict[Any, object], now: dict[Any, object], value: Any) -> bool:
        """Tell whether setting and deleting single items would turn one into the other."""
        if not isinstance(value, dict):
            return len(now) == len(built)
        if now and not built:
            return False
        gained = [label for label in now if label not in built]
        if not are_labels(gained, self._places):
            return False
        return list(now) == [label for label in built if label in now] + gained

    def _in_members(
        self, node: Node, now: dict[Any, object], stored: Collection[object]
    ) -> list[Alteration]:
        members = built_members(node)
        changes = []
        for label, value in now.items():
            built = members.get(label, ABSENT)
            if built is value and label not in stored:
                continue
            if type(built) is not Node:
                if label in stored or not are_same_constants(built, value):
                    changes.append(Alteration(node, label, value))
            elif _is_still(built, value) or (
                label not in stored and self._stands_in(built, value, node)
            ):
                self._pending.append(built)
            elif label not in stored and self._may_be_like(built, value):
                changes.append(Alteration(node, label, value, built))
            else:
                changes.append(Alteration(node, label, value))
        if len(now) < len(members) or changes:
            changes += [Alteration(node, label, ABSENT) for label in members if label not in now]
        return changes

    def _may_be_like(self, built: Node, value: object) -> bool:
        is_same_kind = built.kind in WITH_VALUES and kind_of(value) is built.kind
        if not is_same_kind or is_wrapper_subclass(value) or getattr(value, "grad_fn", None):
            return False
        return self._baseline.node_of(value) is None

    def _stands_in(self, built: Node, value: object, holder: Node) -> bool:
        """Let a new value take an old one's node, if it is equal or no file could rebuild it."""
        bare = unwrap(value)
        if built.is_shared or kind_of(bare) is not built.kind:
            return False
        if not built.with_weights:  # a layer goes by its name, as its weights do
            is_alike = issubclass(type(bare), built.built_as)
        elif (
            self._baseline.node_of(bare)
            or self._places.name_of(bare)
            or type(bare) is not built.built_as
        ):
            is_alike = False
        elif built.kind is Kind.OBJECT:
            is_alike = _shows_all(type(bare)) and not can_rebuild(type(bare), holder.packages)
        elif built.kind is Kind.CONTAINER:
            is_equal = built.copy is not None and _equals(built.copy, bare)
            is_alike = is_equal or not is_stock_container(bare)
        else:
            is_alike = False
        if is_alike:
            self._baseline.point(built, bare)
        return is_alike


def built_members(node: Node) -> dict[Any, object]:
    """Return what an object or a container had, by label."""
    return node.copy if type(node.copy) is dict else node.members


def _shows_all(kind: type) -> bool:
    """Tell whether an object is its attributes. One with a compiled base has more inside it."""
    allocate: object = kind.__new__
    return allocate is object.__new__ or not inspect.isbuiltin(allocate)


def _is_still(built: Node, value: object) -> bool:
    original = built.get()
    return original is not None and (original is value or original is unwrap(value))


def _equals(copy: Any, container: Any) -> bool:
    if isinstance(container, np.ndarray) or len(copy) != len(container):
        return False
    if isinstance(container, deque | bytearray):
        container = list(container)
    with suppress(Exception):  # it has gained a tensor, say, of which `==` gives no one answer
        is_in_order = not isinstance(copy, dict) or list(copy) == list(container)
        return is_in_order and bool(copy == container)
    return False
