"""Puts one extra into a live object, or takes a change back."""

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch

from ckptmgr.index.arrays import as_tensor
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import copy_into, distributed_like, is_sharded
from ckptmgr.objects.extras.baseline import Baseline, Node
from ckptmgr.objects.extras.changes import built_members
from ckptmgr.objects.extras.decoding import Decoder
from ckptmgr.objects.extras.encoding import TAG, is_secret
from ckptmgr.objects.extras.keys import (
    FILLED,
    STATE_DICT,
)
from ckptmgr.objects.extras.members import ABSENT, items_in, refill, set_attribute, set_item
from ckptmgr.objects.extras.prints import shape_of
from ckptmgr.objects.inner_optimizers import state_of
from ckptmgr.objects.internals import change_count
from ckptmgr.objects.kinds import Kind, are_same_constants, is_constant
from ckptmgr.objects.loads import Action, LoadContext, Mismatch, do_nothing
from ckptmgr.objects.metadata import Extra
from ckptmgr.objects.packed import fill
from ckptmgr.objects.random_streams import set_generator_state
from ckptmgr.objects.targets import Targets, can_stream
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain import revive

_GONE = object()


class _Unplaced(NamedTuple):
    """A saved tensor that is to take the place of a live one, on that one's device."""

    tensor: torch.Tensor
    device: torch.device


class Putter:
    """Works on the object that one baseline is of."""

    def __init__(self, baseline: Baseline, decoder: Decoder) -> None:
        self._baseline = baseline
        self._decoder = decoder
        self._members: dict[Node, dict[Any, object]] = {}

    def bind(self, node: Node, label: object, extra: Extra, targets: Targets) -> Extra:
        """Have a tensor or an array filled without a second copy, and only this rank's shards."""
        value = without_tag(extra.get("value"))
        if not isinstance(value, LazyTensor):
            return extra
        if label != FILLED:
            live = self._now(node, label)
            if not is_sharded(live):
                return extra
            return {**extra, "value": targets.shards_like(value, live)}
        live = node.get()
        if node.kind is Kind.ARRAY and live.flags.writeable and live.size:
            live = as_tensor(live)
        elif node.kind is not Kind.TENSOR:
            return extra
        fits = can_stream(value, live) or (is_sharded(live) and live.shape == value.shape)
        if not fits or live.dtype != value.dtype:
            return extra
        return {**extra, "value": targets.stream(value, live)}

    def prepare(self, key: KeyPath, node: Node, extra: Extra, context: LoadContext) -> Action:
        """Return the action that puts an extra back, or raise `Mismatch`. Change nothing."""
        label = key[-1]
        if "value" not in extra:
            return self._setting(node, label, ABSENT)
        if label == FILLED and id(extra["value"]) in context.streamed:
            return do_nothing
        if label == FILLED:
            return self._filling(key, node, revive(extra["value"], extra.get("types", [])))
        live = self._now(node, label)
        like = live if is_constant(live) else None  # an enum may be known by no other means
        encoded = revive(extra["value"], extra.get("types", []), like)
        tensor = without_tag(encoded)
        as_buffer = extra.get("is_buffer", False)
        value: object
        if isinstance(tensor, torch.Tensor) and isinstance(live, torch.Tensor) and is_sharded(live):
            if live.shape != tensor.shape:
                raise Mismatch(f"it is {tuple(tensor.shape)} in the file, and sharded otherwise")
            value = distributed_like(live, tensor)
        elif isinstance(tensor, torch.Tensor) and _shows_the_device(live, tensor):
            value = _Unplaced(tensor, live.device)
        else:
            value = self._decoder.decode(key, encoded, node.packages)
        return self._setting(node, label, value, as_buffer=as_buffer)

    def reversal(self, node: Node, label: object, on_failure: Action) -> Action:
        """Return the action that takes a change back, which fails if what was built is gone."""
        if label == STATE_DICT:
            return state_of(node.get()).clear
        if label == FILLED:
            contents = self._built_contents(node)
            if contents is None:
                return _unless_filled(node.get(), on_failure)
            return self._refilling(node, contents)
        built = self._as_built(built_members(node).get(label, ABSENT), self._now(node, label))
        if built is _GONE:
            return self._unless_set(node, label, on_failure)
        return self._setting(node, label, built)

    def forget(self) -> None:
        """Once the actions are prepared, let go of the live values, which a load may replace."""
        self._members.clear()

    def _now(self, node: Node, label: object) -> object:
        """Return a member as it is before anything has been loaded."""
        if node not in self._members:
            self._members[node] = self._baseline.members_of(node, node.get())
        return self._members[node].get(label, ABSENT)

    def _setting(self, node: Node, label: Any, value: object, *, as_buffer: bool = False) -> Action:
        holder = node.get()
        is_sequence = node.kind is Kind.CONTAINER and not isinstance(holder, dict)
        if is_sequence and self._now(node, label) is ABSENT:
            raise Mismatch("it has fewer items here")
        if node.kind is Kind.OBJECT and not isinstance(label, str):
            raise Mismatch("it is no container here")

        def put(item: object) -> None:
            if node.kind is Kind.OBJECT:
                set_attribute(holder, label, item, as_buffer=as_buffer)
            else:
                set_item(holder, (node.keys or {}).get(label, label), item)

        def apply() -> None:
            if isinstance(value, _Unplaced):
                put(None)  # so that the device need not hold both
                put(self._decoder.placed(*value))
            else:
                put(value)

        return self._unless_set(node, label, apply)

    def _unless_set(self, node: Node, label: object, action: Action) -> Action:
        """Leave alone a member that the object's own load sets in the meantime."""
        is_as_before = _watch(self._now(node, label))

        def apply() -> None:
            holder = node.get()
            if holder is None:
                return
            if is_as_before(self._baseline.members_of(node, holder).get(label, ABSENT)):
                action()

        return apply

    def _filling(self, key: KeyPath, node: Node, saved: Any) -> Action:
        live = node.get()
        if node.kind is Kind.CONTAINER:
            saved = self._decoder.decode(key, saved, node.packages, filled=live)
        if not _is_alike(node.kind, live, saved):
            raise Mismatch(f"it is {_form(saved)} in the file, and {_form(live)} here")
        return self._refilling(node, saved)

    def _refilling(self, node: Node, contents: Any) -> Action:
        live = node.get()
        if node.kind is Kind.GENERATOR:
            return partial(set_generator_state, live, contents)
        if isinstance(live, dict):
            for key, item in live.items():
                if is_secret(key, item) or self._baseline.is_excluded((*node.path, key)):
                    contents[key] = item
        put = _fill_tensor if isinstance(live, torch.Tensor) else refill
        return _unless_filled(live, partial(put, live, contents))

    def _as_built(self, built: object, now: object) -> object:
        if not isinstance(built, Node):
            return built
        original = built.get()
        if original is not None:
            return original
        if built.print is None or built.print.copy is None:
            return _GONE
        value = copy.deepcopy(built.print.copy)
        if isinstance(value, torch.Tensor) and isinstance(now, torch.Tensor):
            value = value.to(now.device)
        self._baseline.point(built, value)
        return value

    def _built_contents(self, node: Node) -> Any:
        if node.print is not None:
            return copy.deepcopy(node.print.copy)
        if node.copy is not None:
            return copy.deepcopy(node.copy)
        keys = node.keys or {}
        items = {keys.get(k, k): self._as_built(each, None) for k, each in node.members.items()}
        live = node.get()
        if isinstance(live, np.ndarray) or any(item is _GONE for item in items.values()):
            return None
        return items if isinstance(live, dict) else list(items.values())


def without_tag(encoded: Any) -> object:
    """Return an extra's value without the note that it was on an accelerator."""
    is_on_device = isinstance(encoded, dict) and encoded.get(TAG) == "device"
    return encoded["value"] if is_on_device else encoded


def _shows_the_device(live: object, saved: torch.Tensor) -> TypeGuard[torch.Tensor]:
    """A tensor on the host that has another shape is a placeholder, such as `torch.empty(0)`."""
    if not isinstance(live, torch.Tensor) or live.is_meta:
        return False
    return not live.is_cpu or live.shape == saved.shape


def _watch(before: object) -> Callable[[object], bool]:
    """Return a function that tells whether a value is still this one. It keeps no tensor alive."""
    if isinstance(before, torch.Tensor):
        reference = weakref.ref(before)
        return lambda now: now is not None and now is reference()
    return lambda now: now is before or are_same_constants(now, before)


def _is_alike(kind: Kind, live: object, saved: object) -> bool:
    if kind is Kind.TENSOR:
        return isinstance(saved, torch.Tensor)
    if isinstance(live, np.ndarray):
        return isinstance(saved, np.ndarray) and saved.shape == live.shape
    if kind is Kind.CONTAINER:
        is_dict = isinstance(saved, dict)
        return not isinstance(live, tuple) and (is_dict if isinstance(live, dict) else not is_dict)
    return kind is Kind.GENERATOR


def _form(value: object) -> str:
    kind = f"a {type(value).__name__}"
    return f"{kind} of shape {shape_of(value)}" if shape_of(value) else kind


def _unless_filled(live: object, action: Action) -> Action:
    """Leave alone a value that the object's own load fills in the meantime."""
    before = _mark(live)

    def apply() -> None:
        if _mark(live) == before:
            action()

    return apply


def _mark(value: Any) -> object:
    """Return what changes when a load fills a tensor or a container."""
    if isinstance(value, torch.Tensor):
        return change_count(value)
    if isinstance(value, np.ndarray | bytearray):
        return None
    return [id(item) for item in items_in(value).values()]


def _fill_tensor(live: torch.Tensor, saved: torch.Tensor) -> None:
    if is_sharded(live):
        copy_into(live, saved)
    elif live.shape == saved.shape and live.layout is saved.layout:
        with torch.inference_mode(live.is_inference()):
            fill(live, saved)
    else:
        live.data = saved.to(live.device, copy=True)
