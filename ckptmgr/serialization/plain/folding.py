"""Folds the notes of a long sequence, whose items mostly have the same ones, into one note."""

from itertools import groupby
from typing import NamedTuple

from ckptmgr.index.paths import KeyPath
from ckptmgr.serialization.plain.kinds import Note

LONG = 1000
"""The fewest items that are folded."""


class LongSequence(NamedTuple):
    """A list, tuple or deque, and the positions of the notes of all that it holds."""

    path: KeyPath
    length: int
    notes: range


def folded(notes: list[Note], sequences: list[LongSequence]) -> list[Note]:
    """Return `notes` with one of the kind "items" for each outermost sequence."""
    result: list[Note] = []
    done = 0
    in_order = sorted(sequences, key=lambda each: (each.notes.start, len(each.path)))
    for path, length, inside in in_order:
        if inside and inside.start >= done:
            result += notes[done : inside.start]
            by_item = _by_item(notes[inside.start : inside.stop], len(path), length)
            result.append((path, "items", by_item))
            done = inside.stop
    return result + notes[done:]


def _by_item(notes: list[Note], depth: int, length: int) -> list[list[Note] | None]:
    """Return each item's own notes. Items with the same ones share a list, to be pickled once."""
    by_item: list[list[Note] | None] = [None] * length
    known: dict[object, list[Note]] = {}
    for position, some in groupby(notes, lambda note: note[0][depth]):
        own = [(path[depth + 1 :], kind, detail) for path, kind, detail in some]
        key = tuple((path, kind, id(detail)) for path, kind, detail in own)
        by_item[position] = known.setdefault(key, own)
    return by_item
