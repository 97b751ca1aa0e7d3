"""The states that are saved."""

import copy

import torch
from torch import nn

from ckptmgr import CheckpointManager


class Gpt2(nn.Module):
    """GPT-2 small: 124 million parameters in 148 tensors."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(50257, 768)
        self.positions = nn.Embedding(1024, 768)
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(768, 12, 3072, **options) for _ in range(12)
        )
        self.norm = nn.LayerNorm(768)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, ids):
        hidden = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.norm(hidden) @ self.tokens.weight.T


class State:
    """A model with AdamW's moments and, unless told otherwise, an EMA."""

    def __init__(self, model, ema=True):
        self.model = model
        self.ema = copy.deepcopy(model) if ema else None
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-4, fused=True)
        self.change()

    def change(self):
        for parameter in self.trained:
            parameter.grad = torch.rand_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train_step(self):
        ids = torch.randint(50257, (1, 65))
        nn.functional.cross_entropy(self.model(ids[:, :-1])[0], ids[0, 1:]).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def manager(self, directory, **policy):
        objects = {"model": self.model, "optimizer": self.optimizer, "model_ema": self.ema}
        return CheckpointManager(directory, **objects, **policy)

    def tensors(self):
        """Return the live tensors in a flat dict, which every peer takes."""
        flat = {f"model.{key}": value for key, value in self.model.state_dict().items()}
        if self.ema is not None:
            flat |= {f"ema.{key}": value for key, value in self.ema.state_dict().items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            flat |= {f"optimizer.{index}.{key}": value for key, value in moments.items()}
        return flat

    @property
    def size(self):
        return sum(tensor.nbytes for tensor in self.tensors().values())


def blocks(count, length):
    return nn.ParameterList(torch.rand(length) for _ in range(count))


def gpt2():
    return State(Gpt2())


def small_tensors():
    return State(blocks(1480, 1024))


def of_size(gigabytes):
    return State(blocks(round(gigabytes * 25), 2_500_000))


def lora():
    """2 GB, of which the adapters between the frozen blocks, with their moments, are 1%."""
    pairs = [
        blocks(1, 4_125_000).requires_grad_(False).append(torch.rand(13_900)) for _ in range(120)
    ]
    return State(nn.ModuleList(pairs), ema=False)
