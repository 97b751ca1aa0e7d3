"""A registered `DataLoader` goes on exactly, and registering it changes nothing."""

import copy
import gc
import multiprocessing
import pickle
import random
import sys
from collections import Counter
from functools import partial
from itertools import islice, product

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptmgr import CheckpointManager, progress
from tests.data.loading import (
    Augmented,
    Buckets,
    Deferring,
    Rewinding,
    Stream,
    in_legs,
    launch,
    noise,
    step_on,
    unregistered,
)
from tests.helpers import codes, seed_all
from tests.trials import rounds

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes)")


def generator():
    return torch.Generator().manual_seed(random.getrandbits(32))


def distributed():
    return DistributedSampler(range(20), 2, 1, seed=random.getrandbits(32))


DATA = {  # five batches each
    "shuffled": lambda: {"dataset": Augmented(), "shuffle": True},
    "generator": lambda: {"dataset": Augmented(10), "shuffle": True, "generator": generator()},
    "unbatched": lambda: {"dataset": Augmented(5), "shuffle": True, "batch_size": None},
    "weighted": lambda: {"sampler": WeightedRandomSampler(range(1, 10), 10)},
    "subset": lambda: {"sampler": SubsetRandomSampler(range(9), generator())},
    "replacing": lambda: {"sampler": RandomSampler(range(9), True, 100), "batch_size": 20},
    "distributed": lambda: {"dataset": Augmented(20), "sampler": distributed()},
    "buckets": lambda: {"batch_sampler": Buckets(), "batch_size": 1},
    "stream": lambda: {"dataset": Stream()},
    "rewinding": lambda: {"dataset": Rewinding()},
    "deferring": lambda: {"dataset": Deferring()},
}
WORKERS = {
    "alone": {},
    "workers": {"num_workers": 2, "prefetch_factor": 1},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
KINDS = {"plain": DataLoader, "torchdata": StatefulDataLoader}
# torchdata misplaces a persistent worker whose stream has ended.
UP_TO_TORCHDATA = set(product(["torchdata"], ["rewinding", "deferring"], ["persistent"]))
ALL = sorted(set(product(KINDS, DATA, WORKERS)) - UP_TO_TORCHDATA)
QUICK = [
    *product(["plain"], DATA, ["alone"]),
    *product(["torchdata"], ["shuffled", "buckets", "stream", "deferring"], ["alone"]),
    *product(["plain"], ["generator", "stream", "deferring"], ["persistent"]),
    *product(["plain"], ["buckets", "rewinding"], ["workers"]),
    *product(["torchdata"], ["shuffled", "rewinding"], ["workers"]),
]


def loader_of(kind, data, workers="alone", **options):
    defaults = {"dataset": Augmented(), "batch_size": 2}
    return KINDS[kind](**defaults | DATA[data]() | WORKERS[workers] | options)


@pytest.mark.processes
@pytest.mark.parametrize(("kind", "data", "workers"), rounds(QUICK, ALL))
def test_a_run_in_legs_equals_one_that_never_met_a_manager(tmp_path, caplog, kind, data, workers):
    make = partial(loader_of, kind, data, workers)
    assert in_legs(tmp_path, make, [1, 4, 5, 6, 12]) == unregistered(make, 12)
    assert not codes(caplog)


@pytest.mark.processes
def test_spawned_workers_go_on_too(tmp_path):
    make = partial(loader_of, "plain", "shuffled", num_workers=1)
    seen = launch(tmp_path, make, 2, seed=0)
    seen += launch(tmp_path, partial(make, multiprocessing_context="spawn"), 4, seed=1)
    assert seen == unregistered(make, 4)


@pytest.mark.processes
def test_torchdata_may_take_its_snapshots_seldom(tmp_path):
    make = partial(loader_of, "torchdata", "deferring", "workers", snapshot_every_n_steps=3)
    assert in_legs(tmp_path, make, [2, 4, 7]) == unregistered(make, 7)


def epochs(folder, make, stop, seed, limit):
    seed_all(seed)
    loader = make()
    manager = CheckpointManager(folder, state={"loader": loader})
    seen = []
    for epoch in range(manager.resume(), stop):
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        seen.append([step_on(batch) for batch in islice(loader, limit)])
        manager.save(epoch)
    return seen


@pytest.mark.processes
@pytest.mark.parametrize(
    ("data", "workers", "limit"),
    [
        ("distributed", "alone", None),
        ("generator", "alone", 5),
        ("buckets", "alone", 2),
        ("stream", "persistent", None),
        ("shuffled", "persistent", 2),
    ],
)
def test_a_loop_over_epochs_begins_the_next_though_it_cuts_each_short(
    tmp_path, data, workers, limit
):
    make = partial(loader_of, "plain", data, workers)
    legs = [epochs(tmp_path / "a", make, stop, stop - 1, limit) for stop in (1, 2, 3)]
    assert [epoch for leg in legs for epoch in leg] == epochs(tmp_path / "b", make, 3, 0, limit)


def test_a_loop_over_steps_goes_on_though_it_saves_after_leaving_the_pass(tmp_path):
    make = partial(loader_of, "plain", "shuffled")
    seen = []
    for seed, stop in enumerate([1, 3, 5]):
        seed_all(seed)
        loader = make()
        manager = CheckpointManager(tmp_path, state={"loader": loader})
        seen += [step_on(batch) for batch in islice(loader, stop - manager.resume())]
        manager.save(stop - 1)
    assert seen == unregistered(make, 5)


def test_the_pass_keeps_its_epoch_though_the_script_sets_another(tmp_path):
    def resumed(epoch):
        loader = DataLoader(range(20), 2, sampler=DistributedSampler(range(20), 2, 1))
        manager = CheckpointManager(tmp_path, state={"loader": loader})
        manager.resume()
        loader.sampler.set_epoch(epoch)
        return manager, loader

    manager, loader = resumed(3)
    batches = iter(loader)
    next(batches)
    manager.save(0)
    _, loader = resumed(0)
    assert torch.equal(torch.cat([*loader]), torch.cat([*batches]))
    assert loader.sampler.epoch == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_stream", [False, True])
def test_nothing_is_read_again(tmp_path, kind, is_stream):
    def collate(samples):
        read.update(map(int, samples))
        return samples

    read = Counter()
    make = partial(loader_of, kind, "rewinding" if is_stream else "shuffled", collate_fn=collate)
    in_legs(tmp_path, make, [1, 3, 5])
    assert read == Counter(range(9))


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_stream_from_datasets_begins_later_passes_at_its_start(tmp_path, is_shuffled):
    from datasets import Dataset

    def make():
        stream = Dataset.from_dict({"x": range(9)}).to_iterable_dataset(num_shards=3)
        if is_shuffled:
            stream = stream.shuffle(seed=1, buffer_size=4)
        return DataLoader(stream, 2, collate_fn=lambda rows: [row["x"] for row in rows])

    assert in_legs(tmp_path, make, [2, 5, 7, 12]) == unregistered(make, 12)


@pytest.mark.processes
def test_a_replay_shows_a_progress_bar(tmp_path, monkeypatch, capsys):
    make = partial(loader_of, "plain", "stream")
    launch(tmp_path, make, 3, seed=0)
    monkeypatch.setattr(progress, "_DELAY_S", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    launch(tmp_path, make, 4, seed=0)
    assert "Replaying the data" in capsys.readouterr().err


class Subclass(DataLoader):
    """Reads one batch ahead."""

    def __iter__(self):
        batches = super().__iter__()
        batch = next(batches)
        for following in batches:
            yield batch
            batch = following
        yield batch


class Skipping:
    """Drops some batches, but claims to have them all."""

    def __init__(self, *args):
        self.loader = DataLoader(*args)

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return (batch for batch in self.loader if int(batch[0]) != 4)


@pytest.mark.parametrize("kind", [Subclass, Skipping])
def test_a_subclass_or_wrapper_may_read_ahead_or_skip(tmp_path, kind):
    def make():
        return kind(Augmented(), 2)

    assert in_legs(tmp_path, make, [1, 3, 4, 5, 7]) == unregistered(make, 7)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader, Subclass])
def test_a_registered_loader_is_measured_pickled_and_copied_as_before(tmp_path, kind):
    loader = kind(range(6), 2)
    manager = CheckpointManager(tmp_path, state={"loader": loader})
    manager.save(0)
    assert len(loader) == 3
    assert loader.__class__ is kind
    for twin in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader), copy.copy(loader)):
        assert type(twin) is kind
        assert torch.cat([*twin]).tolist() == [*range(6)]


@pytest.mark.processes
def test_workers_end_with_the_loop_and_the_loader_as_before(tmp_path):
    gc.disable()
    try:
        others = set(multiprocessing.active_children())
        loaders = [DataLoader(range(6), num_workers=1, persistent_workers=p) for p in (False, True)]
        manager = CheckpointManager(tmp_path, state={"loaders": loaders})
        assert [next(iter(loader)).item() for loader in loaders] == [0, 0]
        manager.save(0)
        assert len(set(multiprocessing.active_children()) - others) == 1
        del loaders, manager
        assert set(multiprocessing.active_children()) <= others
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("before_the_manager", [False, True])
def test_an_iterator_from_before_the_resume_follows_it(tmp_path, caplog, kind, before_the_manager):
    make = partial(loader_of, kind, "shuffled")
    seen = []
    for seed, stop in enumerate([2, 4]):
        seed_all(seed)
        loader = make()
        batches = iter(loader) if before_the_manager else None
        manager = CheckpointManager(tmp_path, state={"loader": loader})
        batches = batches or iter(loader)
        for step in range(manager.resume(), stop):
            seen.append(step_on(next(batches)))
            manager.save(step)
    assert seen == unregistered(make, 4)
    assert not codes(caplog)
    assert manager.rollback(0) == 1
    assert step_on(next(batches)) == seen[1]


def test_a_pass_that_was_under_way_before_the_manager_is_named(tmp_path, caplog):
    loader = DataLoader(range(6))
    batches = iter(loader)
    next(batches)
    CheckpointManager(tmp_path, state={"loader": loader})
    assert not codes(caplog)  # it may have been a mere look
    assert torch.cat([*batches]).tolist() == [1, 2, 3, 4, 5]
    assert codes(caplog) == ["loader-started-early"]


def test_a_sampler_that_cannot_be_replayed_is_named(tmp_path, caplog):
    def make():
        order = random.sample(range(9), 9)
        return DataLoader(range(9), 3, sampler=order)

    in_legs(tmp_path, make, [1, 2])
    assert codes(caplog) == ["sampler-order-changed"]


def indices(seen):
    return [int(sample) for batch, _ in seen for sample in batch]


@pytest.mark.processes
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", [{"num_workers": 1}, {"batch_size": 4}], ids=str)
def test_other_workers_or_batches_finish_the_epoch_with_a_warning(tmp_path, caplog, kind, change):
    make = partial(loader_of, kind, "shuffled")
    seen = launch(tmp_path, make, 2, seed=0)
    seen += launch(tmp_path, partial(make, **change), 4, seed=1)
    assert indices(seen)[:8] == indices(unregistered(make, 4))
    assert codes(caplog) == ["loader-changed"]
    assert "ElasticLoader" in caplog.text


@pytest.mark.processes
def test_a_worker_is_seeded_as_it_was(tmp_path):
    class Seeded(Augmented):
        def __getitem__(self, index):
            return torch.utils.data.get_worker_info().seed % 1000 + self.offset + noise()

    def init(worker):
        torch.utils.data.get_worker_info().dataset.offset = noise()

    def make():
        return DataLoader(Seeded(), 2, num_workers=2, worker_init_fn=init)

    assert in_legs(tmp_path, make, [1, 4]) == unregistered(make, 4)
