"""The write planner, from tables alone."""

import pickle

import pytest
import torch

from ckptmgr import CheckpointError
from ckptmgr.index.boxes import Box
from ckptmgr.index.entries import TensorEntry
from ckptmgr.saving.plan import Layout, plan_write

CHUNK = 8 << 20
ROWS = 4096


def entries(count, **fields):
    size = ROWS * ROWS * 4
    return [
        TensorEntry(("model", n), torch.float32, (ROWS, ROWS), size, **fields) for n in range(count)
    ]


def replicated(tensors, ranks):
    return [dict.fromkeys(tensors)] * ranks


def by_rows(tensors, ranks):
    rows = ROWS // ranks
    return [dict.fromkeys(tensors, (Box((r * rows, 0), (rows, ROWS)),)) for r in range(ranks)]


def plan(tensors, indexes, mode, agreed=True, leaders=(0,)):
    replicas = {(entry, None) for entry in tensors} if agreed else set()
    return plan_write(tensors, indexes, Layout(lambda size: CHUNK, mode, leaders), replicas)


def bytes_sent(plans):
    return sum(size for step in plans.ranks[0].transfers.steps for _, size, _ in step)


def test_1024_ranks_get_equal_runs_that_cover_the_file_and_rank_0_has_its_end():
    tensors = entries(256)
    plans = plan(tensors, replicated(tensors, 1024), "all")
    first, *others = (each.file.span for each in plans.ranks)
    offsets = [offset for span in (*others, first) for offset in span]
    assert offsets == [*range(0, plans.ranks[0].file.places[-1].end, CHUNK)]
    assert {len(span) for span in (first, *others)} == {2, 3}
    assert bytes_sent(plans) == 0


def test_replicas_that_are_not_shown_to_agree_come_from_rank_0():
    tensors = entries(4)
    plans = plan(tensors, replicated(tensors, 4), "all", agreed=False)
    assert {source for step in plans.ranks[0].transfers.steps for source, _, _ in step} == {0}
    assert bytes_sent(plans) == pytest.approx(3 * tensors[0].nbytes, rel=0.05)


@pytest.mark.parametrize("mode", ["main", "all"])
def test_the_shards_of_1024_ranks_are_sent_once(mode):
    tensors = entries(16)
    plans = plan(tensors, by_rows(tensors, 1024), mode)
    assert bytes_sent(plans) == pytest.approx(16 * tensors[0].nbytes, rel=0.01)
    assert len(pickle.dumps(plans.ranks[5])) < 300_000


def test_every_node_writes_all_of_the_file():
    tensors = entries(2)
    plans = plan(tensors, by_rows(tensors, 4), "node", leaders=(0, 2))
    assert [each.file and each.file.span for each in plans.ranks] == [
        range(0, 17 * CHUNK, CHUNK),
        None,
    ] * 2


@pytest.mark.parametrize("holders", [replicated, by_rows])
def test_shard_files_are_equal_and_need_no_transfer(holders):
    tensors = entries(64, in_shards=True)
    plans = plan(tensors, holders(tensors, 256), "sharded")
    assert {sum(box.numel for _, box in each.shard.records) for each in plans.ranks} == {
        ROWS**2 // 4
    }
    assert bytes_sent(plans) == 0


@pytest.mark.parametrize("rows", [[(0, 2048)], [(0, 2048), (1024, 2048)]], ids=["hole", "overlap"])
def test_shards_that_do_not_tile_a_tensor_are_refused(rows):
    tensors = entries(1)
    indexes = [{tensors[0]: (Box((start, 0), (count, ROWS)),)} for start, count in rows]
    with pytest.raises(CheckpointError, match=r"model\[0\].*do not make up whole"):
        plan(tensors, indexes, "main")
