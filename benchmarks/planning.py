"""A simulation of a large job's planning: the real planners, on Llama-70B's shapes with Adam."""

import pickle
from functools import partial

import torch

from benchmarks.measure import Results
from ckptmgr.index.boxes import Box
from ckptmgr.index.entries import Role, TensorEntry
from ckptmgr.index.holders import WHOLE, Cut, Grid
from ckptmgr.loading.assignment import Readers, Stored, assign, wants_of
from ckptmgr.loading.plan import ReadPlan
from ckptmgr.ranks.comparison import Comparison
from ckptmgr.ranks.reports import Report, Summary, requests_for
from ckptmgr.saving.layout import Layout
from ckptmgr.saving.plan import plan_shard, plan_write
from ckptmgr.threads import collector_paused
from tests.distributed.launch import launch

RANKS = (1024, 16384)
CHUNK_BYTES = 8 << 20
LAYER = [(8192, 8192), (1024, 8192), (1024, 8192), (8192, 8192), (8192,), (8192,)]
LAYER += [(28672, 8192), (28672, 8192), (8192, 28672)]
SHAPES = [(128256, 8192), *LAYER * 80, (8192,), (128256, 8192)] * 3  # weights and two moments


def task(ranks):
    return f"Planning for {ranks:,} simulated ranks"


def part_for(layout, ranks):
    return WHOLE if layout == "DDP" else Grid(((Cut(1, ranks),),))


def sent(value):
    return pickle.loads(pickle.dumps(value))


def plan_a_save(layout, mode, ranks):
    """Return what rank 0 does for all, and what a given rank then does."""
    fields = Role.TRAINED, mode == "sharded"
    entries = [
        TensorEntry(("model", number), torch.float32, shape, 4 * Box.whole(shape).numel, *fields)
        for number, shape in enumerate(SHAPES)
    ]
    own = dict.fromkeys(entries, part_for(layout, ranks))

    def on_rank_0():
        summaries = sent({rank: Summary(b"index", {}, b"", False) for rank in range(ranks)})
        asked = requests_for(summaries, set()).index_from
        reports = {r: Report(own if r in asked else None, {}, None, {}, [], {}) for r in summaries}
        return Comparison().compare(summaries, sent(reports), ()).index

    def on_rank(index, rank):
        if mode == "sharded":
            return plan_shard(sent(index), rank, lambda size: CHUNK_BYTES)
        plan = plan_write(sent(index), Layout(mode, ranks), rank, CHUNK_BYTES, is_background=True)
        return sum(1 for _ in plan.steps()) if mode == "all" else plan

    return on_rank_0, on_rank


def plan_a_resume(layout, ranks):
    def on_rank_0():
        table = []
        for number, shape in enumerate(SHAPES):
            boxes = tuple(Box.whole(shape).slabs(4))
            positions = [("file", number << 20 | chunk) for chunk in range(len(boxes))]
            table.append((Stored(shape, torch.float32, boxes), positions))
        posted = pickle.dumps(
            [wants_of(dict.fromkeys(range(len(SHAPES)), part_for(layout, ranks)))]
        )
        wants = [pickle.loads(posted) for _ in range(ranks)]
        return assign(table, wants, Readers(range(ranks), ranks, has_fast_broadcast=True))

    def on_rank(assigned, rank):
        common, own = assigned
        return sum(1 for _ in ReadPlan(sent(common), own[rank], rank).steps(0))

    return on_rank_0, on_rank


CASES = {
    'A save with write_on="all", FSDP': partial(plan_a_save, "FSDP", "all"),
    "A default save, FSDP": partial(plan_a_save, "FSDP", "main"),
    "A sharded save, FSDP": partial(plan_a_save, "FSDP", "sharded"),
    "A resume, FSDP": partial(plan_a_resume, "FSDP"),
    'A save with write_on="all", DDP': partial(plan_a_save, "DDP", "all"),
    "A default save, DDP": partial(plan_a_save, "DDP", "main"),
    "A resume, DDP": partial(plan_a_resume, "DDP"),
}


def in_a_fresh_process(_, name, ranks, rank):
    """Each rank's time includes rank 0's work, since all wait for that."""
    results = Results()
    on_rank_0, on_rank = CASES[name](ranks)
    with results.timing(task(ranks), name), collector_paused():  # as in a save or resume
        on_rank(on_rank_0(), rank)
    return results.plain()


def planners(results, root, repeats):
    """The figure is that of the slowest of three ranks."""
    for ranks in RANKS:
        for name in CASES:
            found = [
                launch(in_a_fresh_process, name, ranks, rank, size=1, limit_s=600)[0]
                for rank in (0, 1, ranks // 3)
            ]
            results.add_ranks(found)
