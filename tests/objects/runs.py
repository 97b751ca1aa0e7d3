"""Short runs that are broken off and resumed, for comparing with unbroken ones."""

import torch
from torch import nn

from ckptmgr import CheckpointManager
from tests.helpers import bits, seed_all

X = torch.linspace(-1, 1, 48).reshape(6, 8)


def net(seed=None):
    if seed is not None:
        torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


def step(model, optimizer, inputs=X):
    optimizer.zero_grad()
    (model(inputs) - 1).square().mean().backward()
    optimizer.step()


def weights(module):
    return {key: bits(value) for key, value in module.state_dict().items()}


def run(folder, build, steps, seed):
    """`build()` gives the manager's keywords, and a function that takes a step."""
    seed_all(seed)
    keywords, take_step = build()
    manager = CheckpointManager(folder, **keywords)
    results = [take_step() for _ in range(manager.resume(), steps)]
    manager.save(steps - 1)
    return [bits(result) for result in results]


def assert_goes_on_exactly(folder, build, stop=3, steps=7):
    """The resumed run is built from another seed, so that nothing is right by chance."""
    unbroken = run(folder / "unbroken", build, steps, seed=0)
    run(folder / "broken", build, stop, seed=0)
    assert run(folder / "broken", build, steps, seed=1) == unbroken[stop:]


def training(make_model, make_optimizer=torch.optim.AdamW, inputs=X, **keywords):
    def build():
        model = make_model()
        optimizer = make_optimizer([p for p in model.parameters() if p.requires_grad])

        def take_step():
            step(model, optimizer, inputs)
            return model(inputs)

        return {"model": model, "optimizer": optimizer, **keywords}, take_step

    return build


class Merging(nn.Linear):
    """In eval mode its weight includes its adapter, as loralib's does."""

    def __init__(self):
        super().__init__(8, 4)
        self.delta, self.is_merged = nn.Parameter(torch.rand(4, 8)), False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += -self.delta.data if mode else self.delta.data
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (0 if self.is_merged else inputs @ self.delta.T)
