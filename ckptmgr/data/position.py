"""The position of a `DataLoader`, or of a wrapper around one."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch.distributed as dist

from ckptmgr.data import internals
from ckptmgr.data.bookmarks import Bookmark, Setup, adapted, bare_pass
from ckptmgr.data.cursor import Cursor
from ckptmgr.data.early import take_over_iterators
from ckptmgr.data.intercepting import intercept, interceptor_of
from ckptmgr.data.order import Stateful
from ckptmgr.data.workers import is_stream
from ckptmgr.data.wrappers import Relay, is_accelerates, is_dispatcher, length_of, loader_in
from ckptmgr.distributed import is_distributed


def can_follow(value: object) -> bool:
    """Tell whether a `LoaderPosition` can be had for a value, and is needed."""
    loader = loader_in(value)
    if loader is None:
        return False
    if internals.is_torchdatas(loader) or is_accelerates(value):
        return True
    # Any other loader with a state of its own resumes by that.
    return not (isinstance(value, Stateful) or isinstance(loader, Stateful))


class LoaderPosition:
    """Follows a loader from now on. That changes none of its batches, and none of its draws."""

    def __init__(self, given: object) -> None:
        loader = loader_in(given)
        assert loader is not None
        self.loader = loader
        self._given = given
        self.cursor = _cursor_of(loader)
        self._relay = Relay.of(given, self.cursor)

    def setup(self) -> Setup:
        """Return what gives a position its meaning."""
        loader = self.loader
        is_shared_out = is_distributed() and not is_dispatcher(self._given)
        return Setup(
            ranks=dist.get_world_size() if is_shared_out else 1,
            workers=loader.num_workers,
            batch_size=getattr(loader.batch_sampler, "batch_size", None),
            batches=None if is_stream(loader) else length_of(loader),
            samples=None if is_stream(loader) else length_of(loader.dataset),
        )

    def bookmark(self) -> Bookmark:
        """Return where it stands."""
        latest = self.cursor.record()
        return Bookmark(
            setup=self.setup(),
            passes=self.cursor.passes,
            attributes=self.cursor.starter.attributes.changed(),
            generators=self.cursor.starter.generators().get_own(),
            latest=latest,
            wrapper=None if self._relay is None else self._relay.record(),
        )

    def load(self, bookmark: Bookmark) -> None:
        """Go on from a bookmark at the next `iter`, or as near to it as the setup allows."""
        bookmark = adapted(bookmark, self.setup())
        self.cursor.starter.attributes.set(bookmark["attributes"])
        self.cursor.starter.generators().set(bookmark["generators"])
        self.cursor.load(bookmark["latest"])
        self.cursor.passes = bookmark["passes"]
        if self._relay is not None and bookmark["wrapper"] is not None:
            self._relay.load(bookmark["wrapper"])

    def skip(self, batches: int) -> None:
        """Have the next `iter` begin a new pass, without its first batches."""
        if self._relay is not None:
            batches *= self._relay.takes_for_each()
        self.cursor.load(bare_pass(batches))

    def end_pass(self, *, runs_out: bool) -> None:
        """After a load, have the next `iter` begin a new pass.

        `runs_out` says that the loop had received the last batch, and would have asked for another.
        """
        self.cursor.end_pass(runs_out=runs_out)
        if self._relay is not None:
            self._relay.end_pass(runs_out=runs_out)

    def held_back_by(self, count: Callable[[], int]) -> None:
        """Allow for a consumer that reads ahead, and can count the batches that it holds."""
        self.cursor.unused = count

    def without_new_pass(self) -> AbstractContextManager[None]:
        """Enclose a call of the loader's own `state_dict`, which must not start a pass."""
        return internals.without_new_pass(self.loader)


def was_cut_short(bookmark: Bookmark, number: int | None) -> bool:
    """Tell whether the script had ended the saved pass early, as an epoch of limited length.

    A loop that counts steps may also leave a pass before it saves, but only because it is stopping.
    That loop has begun no more passes than N, except at its very first step.
    """
    latest = bookmark["latest"]
    if latest is None or number is None or not latest["is_left"]:
        return False
    return bookmark["passes"] > number and (number > 0 or latest["batches"] > 1)


def _cursor_of(loader: internals.Loader) -> Cursor:
    """Return a loader's cursor, and give it one if it has none."""
    stock = internals.stock_class(loader)
    cursor = interceptor_of(loader, stock)
    if not isinstance(cursor, Cursor):
        cursor = Cursor(loader)
        intercept(loader, stock, cursor)
        take_over_iterators(cursor)
    return cursor
