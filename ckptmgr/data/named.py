"""The positions of the loaders that a framework builds for itself, some only after a resume."""

from collections.abc import Mapping

from ckptmgr.data.bookmarks import Bookmark
from ckptmgr.data.position import LoaderPosition


class NamedPositions:
    """Holds each loaded bookmark until the loader of that name is there."""

    def __init__(self) -> None:
        self._positions: dict[str, LoaderPosition] = {}
        self._waiting: dict[str, Bookmark] = {}

    def follow(self, name: str, loader: object) -> tuple[LoaderPosition, Bookmark | None]:
        """Follow a loader in place of any other of its name. Return its bookmark, if one waits."""
        position = LoaderPosition(loader)
        self._positions[name] = position
        bookmark = self._waiting.pop(name, None)
        if bookmark is not None:
            position.load(bookmark)
        return position, bookmark

    def state_dict(self) -> dict[str, Bookmark]:
        bookmarks = {name: position.bookmark() for name, position in self._positions.items()}
        return bookmarks | self._waiting

    def load_state_dict(self, state: Mapping[str, Bookmark]) -> None:
        self._waiting = dict(state)
