"""One model under every kind of parallelism, and its state as plain tensors."""

import copy
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from ckptmgr import CheckpointManager
from tests.helpers import bits


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(50, 92), nn.Linear(92, 50)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    """Has tied weights, sizes that no rank count divides, and a layer with one row."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(101, 50), nn.Linear(50, 101, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.Sequential(Block(), Block())
        self.conv = nn.Conv2d(2, 3, 3)
        self.gate = nn.Linear(50, 1)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, ids):
        self.calls += 1
        x = self.blocks(self.embed(ids))
        extra = self.conv(x.view(-1, 2, 5, 5)).mean() + self.gate(x).mean()
        return self.head(x).square().mean() + extra


def fsdp1(model, **options):
    policy = ModuleWrapPolicy([Block])
    with warnings.catch_warnings(action="ignore"):
        return FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
        )


def fsdp2(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return model


def tensor_parallel(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def two_d(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return fsdp2(tensor_parallel(model, mesh["tp"]), mesh["dp"])


def ddp(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


LAYOUTS = {
    "plain": lambda model: model,
    "ddp": ddp,
    "zero": ddp,
    "fsdp2": fsdp2,
    "hsdp": lambda model: fsdp2(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("r", "s"))),
    "tp": tensor_parallel,
    "2d": two_d,
    "fsdp1": lambda model: fsdp1(model.to(memory_format=torch.channels_last)),
    "fsdp1-orig": lambda model: fsdp1(model, use_orig_params=True),
    "fsdp1-grad-op": lambda model: fsdp1(
        model, use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP
    ),
}


class Job:
    def __init__(self, layout, seed=0):
        torch.manual_seed(seed)
        self.model = LAYOUTS[layout](Net())
        if layout == "zero":
            self.optimizer = ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW)
        else:
            self.optimizer = torch.optim.AdamW(self.model.parameters(), foreach=False)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9)
        rank = dist.get_rank() if dist.is_initialized() else 0
        # The ranks of a tensor-parallel group see the same batch.
        torch.manual_seed(seed + {"tp": 0, "2d": rank // 2}.get(layout, rank))

    def manager(self, directory, **keywords):
        objects = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        return CheckpointManager(directory, **objects | keywords)

    def step(self, count=1):
        for _ in range(count):
            self.model(torch.randint(101, (4,))).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()

    def local_bits(self):
        """Return this rank's share of the parameters and of the optimizer's state."""
        optimizer = getattr(self.optimizer, "optim", self.optimizer)
        tensors = [t for group in optimizer.param_groups for t in group["params"]]
        states = [optimizer.state.get(t, {}) for t in tensors]
        tensors = [*self.model.parameters(), *(t for state in states for t in state.values())]
        local = (t.to_local() if isinstance(t, DTensor) else t for t in tensors)
        return [*map(bits, local), self.optimizer.param_groups[0]["lr"]]

    def whole(self):
        """Return the weights and the optimizer's state by name, gathered by torch itself."""
        model, optimizer = self.model, self.optimizer
        if isinstance(model, FullyShardedDataParallel):
            with warnings.catch_warnings(action="ignore"):
                weights = copy.deepcopy(dict(model.state_dict()))
                if model._use_orig_params:  # on the CPU, optim_state_dict gets these wrong
                    return weights, self._joined_pieces(weights)
                state = FullyShardedDataParallel.optim_state_dict(model, optimizer)
                return weights, copy.deepcopy(state.get("state"))
        model = getattr(model, "module", model)
        if isinstance(optimizer, ZeroRedundancyOptimizer):
            optimizer.consolidate_state_dict()
            if dist.get_rank():
                return None
        names = [name for name, _ in model.named_parameters()]
        state = optimizer.state_dict()["state"]

        def full(tensors):
            items = tensors.items()
            return {k: (t.full_tensor() if isinstance(t, DTensor) else t).clone() for k, t in items}

        return full(model.state_dict()), {names[i]: full(each) for i, each in state.items()}

    def _joined_pieces(self, weights):
        state, ranks = {}, [None] * dist.get_world_size()
        dist.all_gather_object(ranks, self.optimizer.state_dict()["state"])
        for index, (name, _) in enumerate(self.model.named_parameters()):
            name = name.replace("_fsdp_wrapped_module.", "")
            pieces = [each[index] for each in ranks if each.get(index)]
            state[name] = pieces[0] | {
                key: torch.cat([piece[key] for piece in pieces]).view_as(weights[name])
                for key in ("exp_avg", "exp_avg_sq")
            }
        return state


def by_name(checkpoint):
    """Return the same of a file, through a bare model and optimizer."""
    job = Job("plain", seed=9)
    job.model.load_state_dict(checkpoint["model"])
    job.optimizer.load_state_dict(checkpoint["optimizer"])
    return job.whole()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
