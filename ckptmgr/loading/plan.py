"""One rank's plan for a load: the chunks that it reads, and the boxes that it sends and receives.

Each rank works out its own plan from rank 0's `Assignment`, without any process or tensor.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ckptmgr.distributed.steps import Key, Slot, Step
from ckptmgr.index.boxes import Box, Boxes
from ckptmgr.loading.assignment import UNWANTED, Assignment, Reading, Supply


class ReadStep(NamedTuple):
    """The chunks that a rank supplies in one step, and what it exchanges in that step."""

    chunks: list[Key]
    step: Step


class ReadPlan:
    """What one rank does. The values arrive in passes, each of which is one exchange."""

    def __init__(self, assignment: Assignment, own: Mapping[int, Reading], rank: int) -> None:
        self._tensors = {**assignment.tensors, **own}
        self._rank = rank
        self._overlaps: dict[tuple[int, int], list[tuple[int, Box]]] = {}
        self.passes = assignment.passes
        self.chunks: list[Key] = [
            (number, chunk)
            for number, reading in self._tensors.items()
            if rank in reading.readers
            for chunk, reader in enumerate(reading.readers)
            if reader == rank
        ]
        """Those that this rank verifies."""

    def supplied(self, pass_number: int) -> dict[Key, int]:
        """Return those of this rank's chunks that some rank wants in a pass, each with its step."""
        steps = {}
        for number, chunk in self.chunks:
            supply = self._tensors[number].supplies[pass_number]
            if supply is not None and supply.steps[chunk] != UNWANTED:
                steps[number, chunk] = supply.steps[chunk]
        return steps

    def steps(self, pass_number: int) -> Iterator[ReadStep]:
        """Yield each step of a pass. What a rank sends is worked out only as its turn comes."""
        supplied: dict[int, list[Key]] = defaultdict(list)
        for key, step in self.supplied(pass_number).items():
            supplied[step].append(key)
        receives, broadcasts = self._incoming(pass_number)
        for step in range(self.passes[pass_number].step_count):
            chunks = supplied.pop(step, [])
            sends = self._sends(chunks, pass_number)
            yield ReadStep(chunks, Step(sends, receives.pop(step, {}), broadcasts.pop(step, {})))

    def _incoming(self, pass_number: int) -> tuple["_ByStep", "_ByStep"]:
        receives: _ByStep = defaultdict(lambda: defaultdict(list))
        broadcasts: _ByStep = defaultdict(lambda: defaultdict(list))
        for number, reading in self._tensors.items():
            supply = reading.supplies[pass_number]
            if supply is None:
                continue
            if supply.is_broadcast:
                into = broadcasts
                boxes = list(enumerate(reading.stored.boxes))
            else:
                into = receives
                boxes = self._wanted_boxes(reading, supply)
            for chunk, box in boxes:
                reader = reading.readers[chunk]
                step = supply.steps[chunk]
                if step != UNWANTED and (supply.is_broadcast or reader != self._rank):
                    into[step][reader].append(Slot((number, chunk), box, reading.stored.dtype))
        return receives, broadcasts

    def _wanted_boxes(self, reading: Reading, supply: Supply) -> list[tuple[int, Box]]:
        """Return what this rank wants of each chunk. Tensors of one layout share the answer."""
        shape, _, boxes = reading.stored
        key = id(boxes), id(supply.wanters)
        if key not in self._overlaps:
            numbers = {box: chunk for chunk, box in enumerate(boxes)}
            search = Boxes(boxes)
            self._overlaps[key] = [
                (numbers[box], shared)
                for cell in supply.wanters.held_by(shape, self._rank)
                for box, shared in search.overlaps(cell.box)
            ]
        return self._overlaps[key]

    def _sends(self, chunks: list[Key], pass_number: int) -> dict[int, list[Slot]]:
        sends: dict[int, list[Slot]] = defaultdict(list)
        for number, chunk in chunks:
            reading = self._tensors[number]
            supply = reading.supplies[pass_number]
            if supply is None or supply.is_broadcast:
                continue
            shape, dtype, boxes = reading.stored
            for box, ranks in supply.wanters.overlapping(shape, boxes[chunk]):
                slot = Slot((number, chunk), box, dtype)
                for rank in ranks:
                    sends[rank].append(slot)
        return sends


_ByStep = dict[int, dict[int, list[Slot]]]
"""Slots by step, and by the rank that they come from."""
