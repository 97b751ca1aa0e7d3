"""Collects the pending values and the offers of all objects, and gives each value its memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ckptmgr.index.arrays import ArrayTensor
from ckptmgr.index.tensors import flat_view
from ckptmgr.objects.containers import Sharing
from ckptmgr.objects.placement.offers import Offer, Tie, in_the_way, offer_of
from ckptmgr.objects.placement.pending import Form, Pending
from ckptmgr.objects.walk import items_of
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain import Note, revive_with
from ckptmgr.serialization.plain.buffers import dtype_from
from ckptmgr.serialization.walk import CONTAINERS, SCALARS, only_scalars

_TENSOR = Form("tensor")
_CPU = torch.device("cpu")

Fills = list[tuple[LazyTensor, torch.Tensor]]
"""Saved tensors, each with a tensor that is to get its values."""


@dataclass
class Allocation:
    """Where every pending value goes."""

    values: dict[Pending, object] = field(default_factory=dict)
    early: Fills = field(default_factory=list)
    """The new memory."""
    late: Fills = field(default_factory=list)
    """The live memory."""
    final: set[int] = field(default_factory=set)
    """The ids of the values that must not be copied into a live one, which would unshare them."""
    taken: set[int] = field(default_factory=set)
    """The ids of the live values whose memory is filled, whether for them or for others."""


class Placement:
    """The tensors, arrays and `bytes` of the objects that one restore loads on one rank."""

    def __init__(self) -> None:
        self._pending: dict[tuple[LazyTensor, Form, bool], Pending] = {}
        self._offers: list[Offer] = []

    def __bool__(self) -> bool:
        return bool(self._pending)

    def with_pending_buffers(self, value: object, notes: list[Note], may_wait: bool) -> object:
        """Return a saved value with a `Pending` for each array and `bytes`."""

        forms: dict[str, dict[int, Form]] = defaultdict(dict)

        def pending(kind: Any, tensor: object, detail: object, live: object) -> object:
            if not isinstance(tensor, LazyTensor):
                return tensor
            if id(detail) not in forms[kind]:
                dtype = dtype_from(detail) if kind == "array" else None
                forms[kind][id(detail)] = Form(kind, dtype)
            return self._pending_for(tensor, forms[kind][id(detail)], may_wait)

        revivers = {kind: partial(pending, kind) for kind in ("array", "bytes", "bytearray")}
        return revive_with(revivers, value, notes)

    def pending_tensor(
        self, tensor: LazyTensor, home: torch.device | None, may_wait: bool
    ) -> object:
        """Return the `Pending` for a tensor, which goes to its `home` if it needs new memory."""
        pending = self._pending_for(tensor, _TENSOR, may_wait)
        if isinstance(pending, Pending):
            pending.device = pending.device or home
        return pending

    def offer(
        self, value: object, root: object, sharing: Sharing, is_free: Callable[[object], bool]
    ) -> None:
        """Offer what a live container has in the place of each `Pending` in its saved value."""
        for pending, live in _pairs(value, root, set()):
            tie = Tie.ITEM
            if live is root or isinstance(live, torch.nn.Parameter):
                tie = Tie.FIXED
            elif id(live) in sharing.repointed:
                tie = Tie.REPOINTED
            offer = offer_of(pending, live, tie, sharing.is_recorded)
            if offer is not None and is_free(live):
                self._offers.append(offer)

    def allocate(self) -> Allocation:
        """Decide, and allocate the new memory."""
        offers = list({(each.pending, id(each.live)): each for each in self._offers}.values())
        refused = in_the_way(offers)
        homes: dict[Pending, Offer] = {}
        for offer in sorted(offers, key=lambda offer: -offer.tie):
            if offer not in refused:
                homes.setdefault(offer.pending, offer)
        by_run: dict[LazyTensor, list[Pending]] = defaultdict(list)
        for pending in self._pending.values():
            by_run[pending.run].append(pending)

        allocation = Allocation()
        for run, members in by_run.items():
            if len(members) == 1 and members[0].tensor.base is None:
                _allocate_alone(members[0], homes.get(members[0]), allocation)
            else:
                _allocate_run(run, members, homes, allocation)
        for offer, other in refused.items():
            allocation.taken.add(id(offer.live))
            if _was_apart(offer, other):
                allocation.final.add(id(allocation.values[offer.pending]))
        return allocation

    def _pending_for(self, tensor: LazyTensor, form: Form, may_wait: bool) -> Pending | LazyTensor:
        key = tensor, form, may_wait
        if key not in self._pending:
            if not form.suits(tensor):
                return tensor
            self._pending[key] = Pending(tensor, form, may_wait)
        return self._pending[key]


def _pairs(
    value: object, live: object, seen: set[tuple[int, int]]
) -> Iterator[tuple[Pending, object]]:
    if isinstance(value, Pending):
        yield value, live
    elif type(value) in CONTAINERS and (id(value), id(live)) not in seen:
        seen.add((id(value), id(live)))
        live_items = items_of(live)
        if only_scalars(live_items.values()):
            return
        for key, item in items_of(value).items():
            if type(item) not in SCALARS and key in live_items:
                yield from _pairs(item, live_items[key], seen)


def _allocate_alone(pending: Pending, home: Offer | None, allocation: Allocation) -> None:
    """Place a value that shares its memory with no other, as most do."""
    if home is None:
        allocation.values[pending], target = pending.allocate(pending.device or _CPU)
        allocation.early.append((pending.tensor, target))
    else:
        allocation.late.append((pending.tensor, home.target))
        _keep(home, allocation)


def _allocate_run(
    run: LazyTensor, members: list[Pending], homes: dict[Pending, Offer], allocation: Allocation
) -> None:
    """Place the values that lie in one stored tensor."""
    offers = [homes[pending] for pending in members if pending in homes]
    covers = [offer for offer in offers if offer.can_take_run]
    if covers:
        cover = max(covers, key=lambda offer: offer.tie)
        inside = [each for each in members if _can_lie_in(each, cover, homes.get(each))]
        _use_cover(cover, inside, allocation)
    wholes = [pending for pending in members if pending.may_wait and pending.is_whole_run]
    is_whole_new = bool(wholes) and not any(pending in homes for pending in wholes)
    passed_over = []
    for offer in offers:
        pending = offer.pending
        if pending in allocation.values:
            continue
        # A view goes with its array. A live value that is no view cannot have become one in place.
        is_moved = not pending.is_whole_run and (is_whole_new or not offer.is_view)
        if is_moved and offer.tie is not Tie.FIXED and len(members) > 1:
            passed_over.append(pending)
        else:
            allocation.late.append((pending.tensor, offer.target))
            _keep(offer, allocation)
    _use_new_memory(run, [each for each in members if each not in allocation.values], allocation)
    allocation.final.update(id(allocation.values[pending]) for pending in passed_over)


def _use_cover(cover: Offer, inside: list[Pending], allocation: Allocation) -> None:
    """Read a whole run into one live value, and make the values `inside` it views of that."""
    run = cover.pending.run
    memory = flat_view(cover.target, run.nbytes // run.dtype.itemsize)
    allocation.late.append((run, memory.view(run.shape)))
    _keep(cover, allocation)
    for pending in inside:
        if pending is not cover.pending:
            allocation.values[pending] = pending.view_of(memory)
            allocation.final.add(id(allocation.values[pending]))


def _can_lie_in(pending: Pending, cover: Offer, own: Offer | None) -> bool:
    if not (pending.may_wait and pending.can_be_view):
        return False
    if own is not None and own.tie is Tie.FIXED and own.run_address != cover.run_address:
        return False
    if pending.form.kind == "array":
        return cover.target.is_cpu
    return pending.device in (None, cover.target.device)


def _keep(offer: Offer, allocation: Allocation) -> None:
    allocation.values[offer.pending] = offer.live
    allocation.final.add(id(offer.live))
    allocation.taken.add(id(offer.live))


def _use_new_memory(run: LazyTensor, members: list[Pending], allocation: Allocation) -> None:
    """Give the other values of one run new memory, which those on one device share."""
    known = (pending.device for pending in members if pending.device is not None)
    usual_device = next(known, _CPU)
    by_device: dict[torch.device, dict[object, list[Pending]]] = defaultdict(dict)
    for pending in members:
        device = _CPU
        if pending.form.kind == "tensor":
            device = pending.device or usual_device
        by_device[device].setdefault((pending.tensor, pending.form), []).append(pending)
    for device, distinct in by_device.items():
        memory = None
        for same in distinct.values():
            first = same[0]
            is_view = len(distinct) > 1 or first.tensor.stride is not None
            if is_view and first.can_be_view:
                if memory is None:
                    memory = torch.empty(run.shape, dtype=run.dtype, device=device)
                    allocation.early.append((run, memory))
                value = first.view_of(memory)
            else:
                value, target = first.allocate(device)
                allocation.early.append((first.tensor, target))
            allocation.values |= dict.fromkeys(same, value)


def _was_apart(offer: Offer, other: Offer) -> bool:
    """Tell whether the file would say so, if two values had shared memory as the live ones do."""
    if not offer.is_sharing_recorded:
        return False
    if offer.live is other.live:
        return True
    if isinstance(offer.target, ArrayTensor) or isinstance(other.target, ArrayTensor):
        return False
    is_inside = other.is_dense and other.start <= offer.start and offer.stop <= other.stop
    return is_inside and offer.target.dtype == other.target.dtype
