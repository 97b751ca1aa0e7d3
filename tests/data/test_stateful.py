import random
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from ckptmgr import CheckpointError, CheckpointManager, ElasticLoader, MismatchError
from tests.distributed.launch import launch
from tests.helpers import REPO, codes, seed_all

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes)")


class Augmented:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + (torch.rand(()).item() + random.random() + np.random.rand()) / 3


class Stream(IterableDataset):
    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def distributed(kind, **options):
    return StatefulDataLoader(range(12), 2, sampler=kind(range(12), 2, 1), **options)


LOADERS = {
    "shuffled": lambda **options: StatefulDataLoader(range(6), 2, True, **options),
    "generator": lambda **options: StatefulDataLoader(
        range(6), 2, True, generator=torch.Generator().manual_seed(1), **options
    ),
    "weighted": lambda **options: StatefulDataLoader(
        range(6), 2, sampler=WeightedRandomSampler(range(1, 7), 6), **options
    ),
    "subset": lambda **options: StatefulDataLoader(
        range(9),
        2,
        sampler=SubsetRandomSampler(range(6), torch.Generator().manual_seed(1)),
        **options,
    ),
    "distributed": lambda **options: distributed(DistributedSampler, **options),
    "stateful-distributed": lambda **options: distributed(StatefulDistributedSampler, **options),
    "elastic": lambda **options: ElasticLoader(Augmented(), 2, **options),
}
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]


def train(root, make, stop, seed):
    """Three steps to an epoch. Return each batch with a draw from the global stream."""
    seed_all(seed)
    loader, seen = make(), []
    manager = CheckpointManager(root, rank_state={"loader": loader})
    step = manager.resume()
    if step:
        manager.save(step - 1)  # before the pass has begun
    for epoch in range(step // 3, 3):
        if hasattr(sampler := getattr(loader, "sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)
        for batch in loader:
            seen.append((batch.tolist(), torch.rand(()).item()))
            manager.save(step)
            if (step := step + 1) == stop:
                return seen
    return seen


@pytest.mark.processes
@pytest.mark.parametrize("options", WORKERS, ids=["alone", "workers", "persistent"])
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.sampled
def test_a_loader_goes_on_exactly_from_every_step(tmp_path, kind, options):
    def make():
        return LOADERS[kind](**options)

    unbroken = train(tmp_path / "a", make, 7, seed=0)
    assert unbroken[0][0] + unbroken[1][0] != unbroken[3][0] + unbroken[4][0]
    legs = [train(tmp_path / "b", make, stop, seed=stop - 1) for stop in (1, 2, 3, 4, 7)]
    assert [*chain(*legs)] == unbroken


@pytest.mark.processes
@pytest.mark.parametrize("kind", LOADERS)
def test_an_epoch_loop_gets_whole_epochs(tmp_path, kind):
    def run(root, stop):
        torch.manual_seed(0)
        loader = LOADERS[kind](num_workers=1)
        manager, seen = CheckpointManager(root, rank_state={"loader": loader}), []
        for epoch in range(manager.resume(), stop):
            seen.append([batch.tolist() for batch in loader])
            manager.save(epoch)
        return seen

    assert run(tmp_path / "a", 1) + run(tmp_path / "a", 3) == run(tmp_path / "b", 3)


@pytest.mark.parametrize("kind", ["shuffled", "weighted", "stateful-distributed"])
def test_a_save_between_iter_and_the_first_batch_keeps_the_place(tmp_path, kind):
    unbroken = train(tmp_path / "a", LOADERS[kind], 3, seed=0)
    train(tmp_path / "b", LOADERS[kind], 1, seed=0)
    manager = CheckpointManager(tmp_path / "b", rank_state={"loader": (loader := LOADERS[kind]())})
    manager.resume()
    iter(loader)
    manager.save(0)
    assert train(tmp_path / "b", LOADERS[kind], 3, seed=5) == unbroken[1:]


def test_saving_a_loader_that_has_not_begun_draws_nothing_and_keeps_its_order(tmp_path):
    loader = LOADERS["shuffled"]()
    before = torch.get_rng_state()
    CheckpointManager(tmp_path, rank_state={"loader": loader}).save(0)
    assert torch.equal(torch.get_rng_state(), before)
    CheckpointManager(tmp_path, rank_state={"loader": (again := LOADERS["shuffled"]())}).resume()
    assert torch.equal(torch.cat([*again]), torch.cat([*loader]))


@pytest.mark.processes
def test_a_stream_goes_on_in_each_worker(tmp_path):
    def make():
        return StatefulDataLoader(Stream(), 2, num_workers=2)

    legs = train(tmp_path / "a", make, 3, seed=0) + train(tmp_path / "a", make, 6, seed=1)
    assert legs == train(tmp_path / "b", make, 6, seed=0)


@pytest.mark.processes
def test_a_stream_is_replayed_on_another_number_of_workers(tmp_path, caplog):
    train(tmp_path, lambda: StatefulDataLoader(Stream(), 2), 2, seed=0)
    seen = train(tmp_path, lambda: StatefulDataLoader(Stream(), 2, num_workers=1), 3, seed=0)
    assert seen[0][0] == [5, 6]
    assert codes(caplog) == ["loader-changed"]


class Counting:
    """A sampler that only its own state can bring back."""

    def __init__(self):
        self.box = SimpleNamespace(drawn=0)

    def __len__(self):
        return 6

    def __iter__(self):
        for _ in range(6 - self.box.drawn % 6):
            self.box.drawn += 1
            yield self.box.drawn**2 % 7

    def state_dict(self):
        return {"drawn": self.box.drawn}

    def load_state_dict(self, state):
        self.box.drawn = state["drawn"]


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_with_a_state_is_given_that(tmp_path, workers):
    def make():
        return StatefulDataLoader(range(7), 2, sampler=Counting(), num_workers=workers)

    legs = [train(tmp_path / "a", make, stop, seed=stop - 1) for stop in (1, 3, 4, 8)]
    assert [*chain(*legs)] == train(tmp_path / "b", make, 8, seed=0)


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 1])
def test_its_own_two_methods_still_work(tmp_path, workers):
    def make():
        loader = LOADERS["shuffled"](num_workers=workers)
        CheckpointManager(tmp_path, state={"loader": loader})
        return loader

    loader = make()
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    expected = torch.cat([*batches, *loader])
    for other in (make(), LOADERS["shuffled"](num_workers=workers)):
        other.load_state_dict(state)
        assert torch.equal(torch.cat([*other, *other]), expected)


def test_loaders_in_a_file_of_format_1_go_on_in_their_order(caplog, tmp_path):
    """It was saved after four batches of each."""
    loaders = {kind: LOADERS[kind]() for kind in ("shuffled", "weighted", "subset")}
    loaders["elastic"] = ElasticLoader(range(6), 2)
    torch.manual_seed(5)
    expected = {}
    manager = CheckpointManager(tmp_path, state={"expected": expected}, rank_state=loaders)
    manager.resume(REPO / "tests/golden/loaders/checkpoint-3.pth")
    rest = {kind: torch.cat([*loader, *loader]).tolist() for kind, loader in loaders.items()}
    assert rest == expected
    assert "loader" not in " ".join(codes(caplog))


def take(rank, root, steps, batch_size):
    loader = ElasticLoader(range(41), batch_size, seed=3)
    manager, seen = CheckpointManager(root, state={"loader": loader}), []
    start = manager.resume()
    for step, batch in zip(range(start, start + steps), loader, strict=False):
        seen.append(batch.tolist())
        manager.save(step)
    return seen, loader.epoch


@pytest.mark.processes
@pytest.mark.parametrize(("size", "padding"), [(3, 1), (1, 0)])
def test_an_epoch_repeats_and_drops_nothing_when_the_ranks_change(tmp_path, size, padding):
    first = launch(take, tmp_path, 3, 2)
    second = launch(take, tmp_path, 99, 4, size=size)
    assert [epoch for _, epoch in first + second] == [0, 0] + [1] * size
    assert len({tuple(map(len, batches)) for batches, _ in second}) == 1
    seen = [index for batches, _ in first + second for batch in batches for index in batch]
    assert sorted(seen) == sorted([*range(41), *seen[:padding]])


@pytest.mark.processes
def test_the_position_counts_what_was_handed_out_and_workers_do_not_matter():
    loader = ElasticLoader(Augmented(), 1, num_workers=2, prefetch_factor=3)
    batches = iter(loader)
    next(batches)
    other = ElasticLoader(Augmented(), 1, seed=8, num_workers=1)
    other.load_state_dict(loader.state_dict())
    assert other.state_dict()["position"] == 1
    assert torch.equal(torch.cat([*other]), torch.cat([*batches]))


def test_drop_last_drops_only_a_short_step():
    loader = ElasticLoader(range(7), 3, shuffle=False, drop_last=True)
    assert len(loader) == 2
    assert [batch.tolist() for batch in loader] == [[0, 1, 2], [3, 4, 5]]
    loader.load_state_dict(loader.state_dict() | {"position": 5})
    assert next(iter(loader)).tolist() == [0, 1, 2]
    assert loader.epoch == 2


def test_misuse_is_named(tmp_path):
    for arguments, options, message in [
        ([Stream()], {}, "register a DataLoader"),
        ([range(3), 0], {}, "positive int"),
        ([range(3)], {"sampler": [0]}, "Leave out sampler"),
        ([range(3), 4], {"drop_last": True}, "makes no step of 4"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            list(ElasticLoader(*arguments, **options))
    manager = CheckpointManager(tmp_path, state={"data": (loader := ElasticLoader(range(3)))})
    next(batches := iter(loader))
    manager.save(0)
    with pytest.raises(MismatchError, match="had 3 samples"):
        CheckpointManager(tmp_path, state={"data": ElasticLoader(range(4))}).resume()
    manager.resume()
    with pytest.raises(CheckpointError, match="Start iterating after resume"):
        next(batches)


class Nested(StatefulDataLoader):
    """Has a layout of its own, as torchtitan's has."""

    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


class Wrapper:
    """Is a loader only by what it does."""

    def __init__(self):
        self.inner = StatefulDataLoader(range(6), 2, True)

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_wrapper_that_is_no_data_loader_goes_on_exactly(tmp_path, stop):
    legs = train(tmp_path / "a", Wrapper, stop, seed=0) + train(tmp_path / "a", Wrapper, 9, seed=1)
    assert legs == train(tmp_path / "b", Wrapper, 9, seed=0)


def with_torchs_batch_sampler():
    sampler = torch.utils.data.RandomSampler(range(7))
    return StatefulDataLoader(
        range(7), batch_sampler=torch.utils.data.BatchSampler(sampler, 2, False)
    )


@pytest.mark.parametrize("make", [lambda: Nested(range(7), 2, True), with_torchs_batch_sampler])
@pytest.mark.parametrize("stop", [2, 4])
def test_a_subclass_or_another_batch_sampler_goes_on_exactly(tmp_path, make, stop):
    legs = train(tmp_path / "a", make, stop, seed=0) + train(tmp_path / "a", make, 7, seed=1)
    assert legs == train(tmp_path / "b", make, 7, seed=0)
