"""The read planner, from tables alone."""

import pickle
from collections import Counter

import pytest
import torch

from ckptmgr.distributed.steps import STEP_BYTES
from ckptmgr.index.boxes import Box
from ckptmgr.index.holders import WHOLE, Cut, Grid
from ckptmgr.loading.assignment import Readers, Stored, assign, wants_of
from ckptmgr.loading.plan import ReadPlan

ROWS = 1024
SHAPE = ROWS, ROWS
SIZE = 4 * ROWS * ROWS


def by_rows(ranks):
    return Grid(((Cut(1, ranks),),))


def in_one_file(count):
    stored = Stored(SHAPE, torch.float32, (Box.whole(SHAPE),))
    return [(stored, [("file", number)]) for number in range(count)]


def assigned(table, part, ranks, readers=None, **options):
    wants = [[wants_of(dict.fromkeys(range(len(table)), part))]] * ranks
    return assign(table, wants, Readers(readers or range(ranks), ranks, **options))


def plans(*arguments, **options):
    common, own = assigned(*arguments, **options)
    return [ReadPlan(common, each, rank) for rank, each in enumerate(own)]


def traffic(plans):
    """Return the bytes that go from one rank to another, by step, sender and receiver."""
    sent, received = Counter(), Counter()
    for rank, plan in enumerate(plans):
        for number, (_, step) in enumerate(plan.steps(0)):
            for peer, slots in step.sends.items():
                sent.update((number, rank, peer, slot) for slot in slots if peer != rank)
            for peer, slots in step.receives.items():
                received.update((number, peer, rank, slot) for slot in slots)
    assert sent == received
    sizes = Counter()
    for *route, slot in sent.elements():
        sizes[tuple(route)] += slot.nbytes
    return sizes


def test_1024_ranks_each_read_one_run_of_a_file_that_all_need():
    common, _ = assigned(in_one_file(2048), WHOLE, 1024)
    assert [each.readers for each in common.tensors.values()] == [[n // 2] for n in range(2048)]


def test_one_reader_sends_each_rank_only_its_rows_in_bounded_steps():
    found = plans(in_one_file(64), by_rows(256), 256, range(1))
    assert [rank for rank, plan in enumerate(found) if plan.chunks] == [0]
    sizes, by_step = traffic(found), Counter()
    assert sum(sizes.values()) == 64 * SIZE * 255 / 256
    for (step, _, _), size in sizes.items():
        by_step[step] += size
    assert max(by_step.values()) <= STEP_BYTES


def test_where_all_read_a_rank_gets_only_its_rows_and_from_every_other_rank():
    sizes = traffic(plans(in_one_file(64), by_rows(8), 8))
    pairs = {(0, one, other) for one in range(8) for other in range(8) if one != other}
    assert sizes == dict.fromkeys(pairs, SIZE)


@pytest.mark.parametrize(("readers", "senders"), [(range(4), set()), ((0, 2, 3), {0, 2, 3})])
def test_a_rank_reads_its_own_shard_unless_it_cannot(readers, senders):
    boxes = tuple(by_rows(4).box_of(SHAPE, rank) for rank in range(4))
    stored = Stored(SHAPE, torch.float32, boxes)
    table = [(stored, [(f"shard {rank}", n) for rank in range(4)]) for n in range(6)]
    found = plans(table, by_rows(4), 4, readers)
    assert {source for _, source, _ in traffic(found)} == senders
    chunks = sorted(chunk for plan in found for chunk in plan.chunks)
    assert chunks == [(number, chunk) for number in range(6) for chunk in range(4)]


@pytest.mark.parametrize(
    ("part", "readers", "is_nccl", "is_broadcast"),
    [
        (WHOLE, range(1), False, True),
        (WHOLE, range(16), False, False),
        (WHOLE, range(16), True, True),
        (by_rows(16), range(1), True, False),
        (by_rows(2), range(1), False, True),
        (by_rows(2), range(16), True, False),
    ],
)
def test_what_many_ranks_need_from_few_readers_is_broadcast(part, readers, is_nccl, is_broadcast):
    common, _ = assigned(in_one_file(32), part, 16, readers, has_fast_broadcast=is_nccl)
    (only,) = common.passes
    assert (only.has_broadcasts, only.has_pairs) == (is_broadcast, not is_broadcast)


def test_all_ranks_are_told_as_little_of_1024_ranks_as_of_four():
    def size(ranks):
        wants = [[wants_of({0: by_rows(ranks), 1 + rank: WHOLE})] for rank in range(ranks)]
        common, own = assign(in_one_file(1 + ranks), wants, Readers(range(ranks), ranks))
        assert [[*each] for each in own] == [[1 + rank] for rank in range(ranks)]
        return len(pickle.dumps(common))

    assert size(1024) < size(4) + 20


def test_what_nobody_needs_is_not_read():
    common, own = assign(in_one_file(3), [[wants_of({1: WHOLE})]], Readers(range(1), 1))
    assert ReadPlan(common, own[0], 0).chunks == [(1, 0)]
