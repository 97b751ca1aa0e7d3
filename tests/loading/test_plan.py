"""The read planner, from tables alone."""

import pytest
import torch

from ckptmgr.distributed.transfers import BUCKET_BYTES
from ckptmgr.index.boxes import Box
from ckptmgr.loading.plan import ChunkEntry, plan_read

ROWS = 1024
WHOLE = Box.whole((ROWS, ROWS))


def rows_of(rank, ranks):
    return Box((rank * ROWS // ranks, 0), (ROWS // ranks, ROWS))


def in_one_file(count):
    return [ChunkEntry(("file", n), (n, 0), WHOLE, torch.float32) for n in range(count)]


def late(boxes, count):
    return {}, dict.fromkeys(range(count), boxes)


def buckets(plans):
    return [bucket for step in plans[0].stages[1].transfers.steps for bucket in step]


def test_1024_ranks_each_read_one_run_of_a_file_that_all_need():
    plans = plan_read(in_one_file(2048), [late([WHOLE], 2048)] * 1024, range(1024))
    assert [plan.chunks for plan in plans] == [[(2 * r, 0), (2 * r + 1, 0)] for r in range(1024)]
    assert len(buckets(plans)) == 1024


def test_one_reader_sends_each_rank_only_its_rows_in_bounded_buckets():
    needs = [late([rows_of(rank, 1024)], 64) for rank in range(1024)]
    plans = plan_read(in_one_file(64), needs, [0])
    assert [rank for rank, plan in enumerate(plans) if plan.chunks] == [0]
    assert sum(size for _, size, _ in buckets(plans)) == 64 * 4 * ROWS * (ROWS - 1)
    assert max(size for _, size, _ in buckets(plans)) <= BUCKET_BYTES


@pytest.mark.parametrize(("readers", "senders"), [([0, 1, 2, 3], set()), ([0, 2, 3], {0, 2, 3})])
def test_a_rank_reads_its_own_shard_unless_it_cannot(readers, senders):
    chunks = [
        ChunkEntry((f"shard {rank}", n), (n, rank), rows_of(rank, 4), torch.float32)
        for n in range(6)
        for rank in range(4)
    ]
    plans = plan_read(chunks, [late([rows_of(rank, 4)], 6) for rank in range(4)], readers)
    assert {source for source, _, _ in buckets(plans)} == senders
    assert sorted(chunk for plan in plans for chunk in plan.chunks) == [
        chunk.id for chunk in chunks
    ]


def test_what_nobody_needs_is_not_read():
    assert plan_read(in_one_file(3), [({1: [WHOLE]}, {})], [0])[0].chunks == [(1, 0)]
