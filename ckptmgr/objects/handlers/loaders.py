"""A `DataLoader` of any kind, or a wrapper around one. `ckptmgr.data` keeps its position."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ckptmgr.data import internals
from ckptmgr.data.bookmarks import Bookmark, Setup, change_notice, is_at_end
from ckptmgr.data.order import Stateful
from ckptmgr.data.position import LoaderPosition, can_follow, was_cut_short
from ckptmgr.data.wrappers import is_accelerates
from ckptmgr.logs import Notice
from ckptmgr.objects.handler import Handler, Registration
from ckptmgr.objects.loads import Load, LoadContext, Mismatch, When, do_nothing
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.saved_values import revived, with_new_containers

_BOOKMARK = "bookmark"
_OWN_STATE = "state_dict"


class LoaderHandler(Handler):
    """Restores a loader when its next pass starts, so that no worker is forked in a resume."""

    adapts_to_ranks = True

    def __init__(self, registration: Registration) -> None:
        super().__init__(registration)
        self._position = LoaderPosition(self.bare)
        self._has_own_state = _has_own_state(self.bare)

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        return not registration.is_data and can_follow(registration.bare)

    def capture(self) -> Any:
        state: dict[str, object] = {_BOOKMARK: self._position.bookmark()}
        if self._has_own_state:
            with self._position.without_new_pass():
                state[_OWN_STATE] = self.bare.state_dict()
        return state

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        value = revived(saved)
        if not _has_bookmark(value):
            return self._prepare_for_torchdata(value, saved.metadata, context.number)
        go_to = partial(self._go_to, value[_BOOKMARK], context.number)
        if not (self._has_own_state and _OWN_STATE in value):
            return Load(do_nothing, afterwards=go_to)
        load_own = partial(self._load_own, value[_OWN_STATE])
        return Load(load_own, When.IN_CHECKS, self.make_undo, afterwards=go_to)

    def warnings(self, saved: Saved) -> list[Notice]:
        if not _has_bookmark(saved.value):
            setup = self._setup_in(saved.metadata)
        elif saved.value[_BOOKMARK]["latest"] is None:
            return []
        else:
            setup = saved.value[_BOOKMARK]["setup"]
        notice = change_notice(self.name, setup, self._position.setup())
        return [] if notice is None else [notice]

    def _load_own(self, state: object) -> None:
        self.bare.load_state_dict(with_new_containers(state))

    def _go_to(self, bookmark: Bookmark, number: int | None) -> None:
        """This comes after the random streams are restored, since a sampler may draw as it ends."""
        self._position.load(bookmark)
        latest = bookmark["latest"]
        if was_cut_short(bookmark, number):
            self._position.end_pass(runs_out=False)
        elif is_at_end(bookmark):
            self._position.end_pass(runs_out=True)
        elif latest is not None and latest["is_over"]:
            self._position.end_pass(runs_out=False)

    # Another tool's file has a `StatefulDataLoader`'s own state. So has a file in format 1 or 2.

    def _prepare_for_torchdata(
        self, state: object, metadata: ObjectMetadata, number: int | None
    ) -> Load:
        if not internals.is_torchdatas(self._position.loader):
            raise Mismatch("expected the position of a DataLoader, or of a StatefulDataLoader")
        load_own = partial(self._load_own, state) if state else do_nothing
        go_to = partial(self._go_to_loaded, metadata, number)
        if self._has_own_state:
            return Load(load_own, When.IN_CHECKS, self.make_undo, afterwards=go_to)
        if not isinstance(state, Mapping) or (state and not internals.is_torchdata_state(state)):
            raise Mismatch("expected the state of a StatefulDataLoader")
        return Load(load_own, afterwards=go_to)

    def _go_to_loaded(self, metadata: ObjectMetadata, number: int | None) -> None:
        bookmark = self._position.bookmark()
        bookmark["setup"] = self._setup_in(metadata)
        streams = self._position.cursor.starter.generators()
        names = streams.names_of_torchs("generator", "sampler")
        for name, state in zip(names, metadata.get("generators", ()), strict=False):
            bookmark["generators"][name] = state.numpy().tobytes()

        latest = bookmark["latest"]
        if latest is not None and latest["order"] is not None:
            has_ended = bool(metadata.get("ended"))
            reads_ahead = "epoch" in metadata or bookmark["setup"]["workers"] > 0
            latest["order"]["is_exhausted"] |= has_ended and reads_ahead
            drawn_from = metadata.get("drawn_from")
            if drawn_from is not None:
                name = (streams.names_of_torchs("sampler") or ["torch"])[0]
                latest["order"]["journal"] = {1: {name: drawn_from.numpy().tobytes()}}
        wrapper = bookmark["wrapper"]
        if wrapper is not None and "epoch" in metadata:
            wrapper["has_ended"] = bool(metadata.get("ended"))
            wrapper["next_epoch"] = metadata["epoch"]
            wrapper["epoch"] = metadata["epoch"] - is_at_end(bookmark)
        self._go_to(bookmark, number)

    def _setup_in(self, metadata: ObjectMetadata) -> Setup:
        setup = self._position.setup()
        setup["workers"] = metadata.get("workers", setup["workers"])
        setup["batches"] = metadata.get("batches", setup["batches"])
        return setup


def _has_bookmark(value: object) -> bool:
    return isinstance(value, Mapping) and _BOOKMARK in value


def _has_own_state(loader: object) -> bool:
    """Tell whether a subclass or wrapper has a `state_dict` that may hold more than a position."""
    if is_accelerates(loader) or not isinstance(loader, Stateful):
        return False
    methods = (loader.state_dict, loader.load_state_dict)
    return not all(getattr(method, "__module__", "").startswith("torchdata.") for method in methods)
