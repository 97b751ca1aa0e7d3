"""The write planner, from tables alone."""

import pickle
import random
from collections import Counter

import pytest
import torch

from ckptmgr import CheckpointError
from ckptmgr.distributed.steps import STEP_BYTES
from ckptmgr.index.boxes import Box
from ckptmgr.index.entries import TensorEntry
from ckptmgr.index.holders import WHOLE, Cut, Grid, GridHolders, Slices
from ckptmgr.index.variants import Alike, join_indexes, require_whole
from ckptmgr.saving.layout import Layout, stored_shards
from ckptmgr.saving.plan import plan_shard, plan_write

CHUNK = 8 << 20
ROWS = 4096
SIZE = ROWS * ROWS * 4


def entries(count, shape=(ROWS, ROWS), **fields):
    size = Box.whole(shape).numel * 4
    return [TensorEntry(("model", n), torch.float32, shape, size, **fields) for n in range(count)]


def replicated(tensors, ranks):
    return dict.fromkeys(tensors, GridHolders(WHOLE, range(ranks)))


def by_rows(tensors, ranks):
    return dict.fromkeys(tensors, GridHolders(Grid(((Cut(1, ranks),),)), range(ranks)))


def by_slices(tensors, ranks):
    return dict.fromkeys(tensors, Slices(ranks).holders(range(ranks)))


def plans(index, ranks, mode, leaders=(0,), chunk=CHUNK, **options):
    layout = Layout(mode, ranks, leaders)
    return [plan_write(index, layout, rank, chunk, **options) for rank in range(ranks)]


def traffic(plans):
    """Return the bytes that go from one rank to another, by step, sender and receiver."""
    sent, received = Counter(), Counter()
    for rank, plan in enumerate(plans):
        for number, (_, step) in enumerate(plan.steps() if plan.needs_exchange else ()):
            for peer, slots in step.sends.items():
                sent.update((number, rank, peer, slot) for slot in slots if peer != rank)
            for peer, slots in step.receives.items():
                received.update((number, peer, rank, slot) for slot in slots)
    assert sent == received
    sizes = Counter()
    for *route, slot in sent.elements():
        sizes[tuple(route)] += slot.nbytes
    return sizes


def totals(sizes, *columns):
    found = Counter()
    for route, size in sizes.items():
        found[tuple(route[column] for column in columns)] += size
    return found


@pytest.mark.slow
def test_1024_ranks_get_equal_runs_that_cover_the_file_and_rank_0_has_its_end():
    first, *others = plans(replicated(entries(256), 1024), 1024, "all")
    chunks = [chunk for plan in (*others, first) for chunk in plan.chunks]
    assert chunks == [*range(first.file.chunk_count)]
    assert {len(plan.chunks) for plan in (first, *others)} == {2, 3}
    assert not any(plan.needs_exchange for plan in (first, *others))


def test_what_one_rank_alone_holds_comes_from_that_rank():
    index = dict.fromkeys(entries(4), GridHolders(WHOLE, range(2, 3)))
    sent = totals(traffic(plans(index, 4, "all")), 1)
    assert sent == {(2,): pytest.approx(3 * SIZE, rel=0.05)}


@pytest.mark.parametrize("mode", ["main", "all"])
def test_each_shard_is_sent_once_and_a_writer_gets_only_what_it_writes(mode):
    sizes = traffic(plans(by_rows(entries(16), 64), 64, mode))
    assert sum(sizes.values()) == pytest.approx(16 * SIZE * 63 / 64, rel=0.01)
    assert max(totals(sizes, 1).values()) <= 16 * SIZE / 64
    assert max(totals(sizes, 0, 2).values()) <= STEP_BYTES
    if mode == "all":
        assert max(totals(sizes, 2).values()) <= 16 * SIZE / 64 + CHUNK


@pytest.mark.parametrize("holders", [by_rows, by_slices])
def test_the_index_of_16384_ranks_is_as_small_as_that_of_four(holders):
    small, large = (len(pickle.dumps(holders(entries(99), ranks))) for ranks in (4, 16384))
    assert large < small + 10


@pytest.mark.parametrize("holders", [by_rows, by_slices])
def test_with_huge_tensors_no_rank_is_asked_by_all_writers_at_once(holders):
    sizes = traffic(plans(holders(entries(4, (8 * ROWS, ROWS)), 4), 4, "all"))
    busiest = Counter()
    for (step, _), size in totals(sizes, 0, 1).items():
        busiest[step] = max(busiest[step], size)
    assert sum(busiest.values()) < 1.2 * sum(sizes.values()) / 4


@pytest.mark.parametrize(
    ("is_background", "shares"), [(False, [0] * 4), (True, [3 * SIZE / 2] * 4)]
)
def test_in_the_background_each_rank_supplies_a_share_of_the_replicas(is_background, shares):
    found = plans(replicated(entries(6), 4), 4, "main", is_background=is_background)
    sent = totals(traffic(found), 1)
    assert [sent[rank,] for rank in (1, 2, 3)] == pytest.approx(shares[1:], rel=0.01)


def test_every_node_writes_all_of_the_file():
    found = plans(by_rows(entries(2), 4), 4, "node", leaders=(0, 2))
    assert [plan.chunks for plan in found] == [range(17), None] * 2
    assert totals(traffic(found), 2) == {(0,): 1.5 * SIZE, (2,): 1.5 * SIZE}


@pytest.mark.parametrize("seed", range(30))
def test_any_rule_fills_every_mixed_chunk_exactly_once(seed, monkeypatch):
    monkeypatch.setattr("ckptmgr.distributed.steps.STEP_BYTES", 512)
    rng, index = random.Random(seed), {}
    outer, inner = Cut(2, 3), Cut(1, 2)
    grids = [(), ((outer,),), ((inner, outer),), ((outer,), (inner,)), ((), (inner,))]
    rules = [*map(Grid, grids), Slices(6), Slices(3)]
    for number in range(5):
        shape = rng.randint(1, 40), rng.randint(1, 30)
        entry = TensorEntry((number,), torch.float32, shape, shape[0] * shape[1] * 4)
        index[entry] = rng.choice(rules).holders(range(6))
    mode, is_background = rng.choice(["main", "all"]), rng.random() < 0.5
    found = plans(index, 6, mode, chunk=256, is_background=is_background)
    traffic(found)
    for rank, plan in enumerate(found):
        filled = {entry: torch.zeros(entry.shape) for entry in index}
        wanted = {entry: torch.zeros(entry.shape) for entry in index}

        def count(counts, record, box, plan=plan):
            sides = (slice(start, start + size) for start, size in zip(*box, strict=True))
            counts[plan.file.records[record].entry][tuple(sides)] += 1

        for chunks, step in plan.steps() if plan.needs_exchange else ():
            for slots in (*step.receives.values(), step.sends.get(rank, ())):
                for slot in slots:
                    assert slot.key[1] in chunks
                    count(filled, slot.key[0], slot.box)
        for chunk in plan.mixed_chunks:
            for record in range(len(index)):
                if chunk in plan.file.chunks_of(record):
                    for box in plan.file.boxes_in(record, chunk):
                        count(wanted, record, box)
        assert all(torch.equal(filled[entry], wanted[entry]) for entry in index)


@pytest.mark.parametrize("holders", [replicated, by_rows])
def test_shard_files_are_equal_and_the_commit_record_knows_what_each_has(holders):
    index = holders(entries(64, in_shards=True), 256)
    files = [plan_shard(index, rank, lambda size: CHUNK).file for rank in range(256)]
    assert {sum(box.numel for _, box in file.records) for file in files} == {ROWS**2 // 4}
    for entry, shards in stored_shards(index).items():
        assert all(files[rank].records[at] == (entry, box) for rank, at, box in shards)
    assert not plan_write(index, Layout("sharded", 256), 5, CHUNK).needs_exchange


@pytest.mark.parametrize(
    "parts",
    [
        [(Box((0, 0), (2048, ROWS)),)],
        [(Box((0, 0), (2048, ROWS)),), (Box((1024, 0), (2048, ROWS)),)],
        [Grid(((Cut(1, 2),),))],
        [Slices(3), Slices(3)],
    ],
    ids=["hole", "overlap", "half of a grid", "two slices of three"],
)
def test_shards_that_do_not_tile_a_tensor_are_refused(parts):
    (entry,) = entries(1)
    index = join_indexes([Alike({entry: part}, (rank,)) for rank, part in enumerate(parts)])
    with pytest.raises(CheckpointError, match=r"model\[0\].*do not make up whole"):
        require_whole(index)
