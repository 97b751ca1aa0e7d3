"""Loaders on real ranks, whose number changes."""

from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from ckptmgr import CheckpointManager, ElasticLoader
from tests.data.loading import Augmented, in_legs, unregistered
from tests.distributed.launch import collect_codes, launch
from tests.helpers import seed_all

pytestmark = pytest.mark.processes


def take(folder, loader, steps):
    manager = CheckpointManager(folder, state={"loader": loader})
    seen = []
    start = manager.resume()
    for step, batch in enumerate(islice(loader, steps), start):
        seen += batch.tolist()
        manager.save(step)
    return seen


def sharded():
    sampler = DistributedSampler(range(36))
    return DataLoader(range(36), 2, sampler=sampler)


def on_two(rank, root):
    def make():
        torch.manual_seed(torch.initial_seed() + rank)
        data = Augmented(18)
        return DataLoader(data, 2, sampler=DistributedSampler(data), num_workers=rank)

    found = {"exact": in_legs(root / "exact", make, [2, 3, 7]) == unregistered(make, 7)}
    loader = sharded()
    loader.sampler.set_epoch(5)
    found["sharded"] = take(root / "sharded", loader, 3)
    for seed in (0, 10):
        seed_all(seed + rank)
        if rank == 0:  # which must neither hang nor put the ranks out of step
            next(iter(ElasticLoader(range(7))))
        found[seed] = torch.cat([*ElasticLoader(range(20), 2)]).tolist()
    return found


def on_three(rank, root):
    codes = collect_codes()
    return take(root / "sharded", sharded(), 99), codes


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    return root, launch(on_two, root)


def test_each_rank_goes_on_exactly_with_a_loader_in_state(first):
    assert [found["exact"] for found in first[1]] == [True, True]


def test_more_ranks_finish_the_epoch_and_say_that_it_is_not_exact(first):
    root, two = first
    three = launch(on_three, root, size=3)
    seen = [found["sharded"] for found in two] + [samples for samples, _ in three]
    assert sorted(sample for samples in seen for sample in samples) == [*range(36)]
    said = three[0][1]
    assert said.count("loader-changed") == 1
    assert "rank-0-values" not in said


def test_an_elastic_loader_follows_the_seed_of_rank_0(first):
    _, (rank_0, rank_1) = first
    assert rank_0[0] != rank_0[10]
    for seed in (0, 10):
        alone = torch.cat([*ElasticLoader(range(20), 4, seed=seed)]).tolist()
        assert [rank_0[seed], rank_1[seed]] == [alone[::2], alone[1::2]]
