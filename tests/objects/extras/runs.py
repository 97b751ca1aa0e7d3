"""Runs that are broken off twice, and a look at the extras in a checkpoint."""

import torch
from torch import nn

from ckptmgr import CheckpointManager
from tests.helpers import seed_all
from tests.objects.runs import X, net


def launch(folder, build, stop, seed=0, **policy):
    """`build()` gives the manager's keywords, and a function of N that returns what it has seen."""
    seed_all(seed)
    keywords, step = build()
    records = []
    with CheckpointManager(folder, **keywords, **policy) as manager:
        for n in range(manager.resume(), stop):
            records.append(step(n))
            manager.save(n)
    return records


def assert_resumes_twice(folder, build, stops=(3, 5, 8), **policy):
    """Each launch is built from another seed, so that nothing is right by chance."""
    unbroken = launch(f"{folder}/unbroken", build, stops[-1], **policy)
    broken = []
    for seed, stop in enumerate(stops):
        broken += launch(f"{folder}/broken", build, stop, seed, **policy)
    assert broken == unbroken


def descend(model, optimizer, inputs=X):
    optimizer.zero_grad()
    loss = (model(inputs) - 1).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def training(model=None, make_optimizer=torch.optim.Adam, **keywords):
    model = net() if model is None else model
    optimizer = make_optimizer(list(model.parameters()))
    objects = {"model": model, "optimizer": optimizer, **keywords}
    return objects, lambda n: descend(model, optimizer)


def extras_in(path):
    """Return the dotted key of each extra that a checkpoint has."""
    own = torch.load(path)["ckptmgr"]
    abouts = [own["about"], *(rank["about"] for rank in own["ranks"])]
    return sorted(
        ".".join([name, *map(str, key)]).removesuffix(".[...]")
        for about in abouts
        for name, metadata in about.items()
        for key in metadata.get("extras", ())
    )


class Counting(nn.Linear):
    def __init__(self, start=0):
        super().__init__(8, 4)
        self.calls = start

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) / (1 + 0.1 * self.calls)
