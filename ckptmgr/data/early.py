"""Takes over an iterator that the script made before it registered the loader."""

import gc
import types
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from ckptmgr.data import internals
from ckptmgr.data.bookmarks import PassRecord, bare_pass
from ckptmgr.data.cursor import Cursor, pass_from
from ckptmgr.data.internals import TorchIterator
from ckptmgr.logs import Notice, warn

_ATTRIBUTE = "_ckptmgr_successor"

STARTED_EARLY = Notice(
    "loader-started-early",
    "A loop over a loader began before the loader was registered, so its position in this epoch "
    "is not saved. Build the manager before you iterate over the loader.",
)


def take_over_iterators(cursor: Cursor) -> None:
    """Have the loader's existing iterators go on through the cursor, if they are used again."""
    sampler = internals.sampler_of(cursor.starter.loader)
    holders = gc.get_referrers(sampler)
    # An iterator's attributes may be in a dict of their own.
    attributes = [each for each in holders if internals.are_iterators_attributes(each)]
    owners = gc.get_referrers(*attributes) if attributes else []
    for iterator in filter(internals.is_iterator, [*holders, *owners]):
        if _ATTRIBUTE not in vars(iterator):
            vars(iterator)[_ATTRIBUTE] = _Successor(cursor)
            kind: type = type(iterator)
            iterator.__class__ = _handing_over(kind)


class _Successor:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._batches: Iterator[object] | None = None
        self._has_warned = False

    def batches(self, iterator: TorchIterator) -> Iterator[object] | None:
        """Return what replaces an iterator, or None if it has come too far for that."""
        cursor = self._cursor
        if self._batches is not None:
            return self._batches
        if not cursor.loads:
            record = _record_of(iterator)
            if record is None:
                if not self._has_warned:
                    warn(*STARTED_EARLY)
                self._has_warned = True
                return None
            cursor.load(record)
            cursor.passes += 1
        internals.end_workers(iterator)
        loader = cursor.starter.loader
        stock: Any = internals.stock_class(loader)
        self._batches = cursor.iterate(partial(stock.__iter__, loader))
        return self._batches


def _record_of(iterator: TorchIterator) -> PassRecord | None:
    if hasattr(iterator, "state_dict"):
        return pass_from(internals.read_state(iterator.state_dict()))
    if internals.batches_of(iterator):
        return None
    return bare_pass(0) | {"seed": internals.seed_of(iterator)}


@cache
def _handing_over(kind: Any) -> type:
    def __next__(self: TorchIterator) -> object:
        batches = vars(self)[_ATTRIBUTE].batches(self)
        return kind.__next__(self) if batches is None else next(batches)

    return types.new_class(kind.__name__, (kind,), {}, lambda body: body.update(__next__=__next__))
