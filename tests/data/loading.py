"""Datasets and samplers that draw random numbers, and loops that are broken off and resumed."""

import random
from itertools import chain, repeat

import numpy as np
import torch
from torch.utils.data import IterableDataset, Sampler, get_worker_info

from ckptmgr import CheckpointManager
from tests.helpers import seed_all


def noise():
    return (torch.rand(()).item() + random.random() + np.random.rand()) / 4


class Augmented:
    def __init__(self, length=9):
        self.length = length
        self.own = np.random.default_rng(random.getrandbits(32))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index + noise() + self.own.random() / 4


def share_of(samples):
    worker = get_worker_info()
    return list(samples)[worker.id :: worker.num_workers] if worker else list(samples)


class Stream(IterableDataset):
    """Has no state, and shuffles in a buffer, from a stream that training draws from too."""

    def __iter__(self):
        buffer = []
        for sample in share_of(range(9)):
            buffer.append(sample)
            if len(buffer) == 3:
                yield buffer.pop(torch.randint(3, ()).item()) + noise()
        yield from (sample + noise() for sample in buffer)


class Rewinding(IterableDataset):
    """Has a state, which goes back to the start when a pass ends."""

    position = 0

    def __iter__(self):
        share = share_of(range(9))
        while self.position < len(share):
            self.position += 1
            yield share[self.position - 1] + noise()
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Deferring(Rewinding):
    """Takes a loaded state up only when its next pass begins."""

    loaded = 0

    def __iter__(self):
        self.position, self.loaded = self.loaded, 0
        for sample in share_of(range(9))[self.position :]:
            self.position += 1
            yield sample + noise()

    def load_state_dict(self, state):
        self.position = self.loaded = state["position"]


class Buckets(Sampler):
    """A batch sampler that shuffles in place, draws as it goes, and counts its own epochs."""

    def __init__(self):
        self.buckets = {"short": [0, 1, 2, 3], "long": [4, 5, 6, 7, 8]}
        self.epoch = 0

    def __len__(self):
        return 5

    def __iter__(self):
        for bucket in self.buckets.values():
            random.Random(self.epoch).shuffle(bucket)
            order = np.random.permutation(bucket).tolist()
            yield from (order[start : start + 2] for start in range(0, len(order), 2))
        self.epoch += 1


def step_on(batch):
    """Draw from every global stream, as training may."""
    return torch.as_tensor(batch).tolist(), noise()


def unregistered(make, steps):
    seed_all(0)
    batches = chain.from_iterable(repeat(make()))
    return [step_on(next(batches)) for _ in range(steps)]


def launch(folder, make, stop, seed):
    """Take steps up to `stop`, and save after each."""
    seed_all(seed)
    loader = make()
    manager = CheckpointManager(folder, state={"loader": loader})
    start = manager.resume()
    if start:
        manager.save(start - 1)  # before the pass has been taken up
    batches = chain.from_iterable(repeat(loader))
    seen = []
    for step in range(start, stop):
        seen.append(step_on(next(batches)))
        manager.save(step)
    return seen


def in_legs(folder, make, stops):
    """Only the first launch has the unbroken run's seed, so that nothing is right by chance."""
    return [each for seed, stop in enumerate(stops) for each in launch(folder, make, stop, seed)]
