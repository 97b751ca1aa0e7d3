"""Tiny jobs under the real DeepSpeed, and the same job without it."""

import gc
import logging
import os
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from ckptmgr import CheckpointManager

ROWS = 12
"""In one step, over all ranks."""

PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 10, "loss_scale_window": 2}},
}


def start_deepspeed():
    """In a rank's process, import DeepSpeed without having it compile anything."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # slowly, on any CPU
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    gc.freeze()  # DeepSpeed runs the collector many times for each engine
    return deepspeed


@contextmanager
def noting(case):
    try:
        yield
    except Exception as error:
        error.add_note(f"In {case}")
        raise


class Net(nn.Module):
    """It has tied, frozen and scalar parameters, and no size that 2 or 3 ranks divide evenly."""

    def __init__(self, seed=0, dropout=0.0, tokens=11):
        super().__init__()
        torch.manual_seed(1000)
        self.frozen = nn.Linear(5, 7).requires_grad_(False)
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(tokens, 7)
        self.mix = nn.Conv1d(7, 5, 5, padding=2)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(7, tokens)
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.rand(()) + 0.5)
        self.register_buffer("shift", torch.rand(7))

    def forward(self, tokens):
        hidden = self.mix(self.embedding(tokens).transpose(1, 2)).transpose(1, 2)
        hidden = self.frozen(self.dropout(hidden.tanh())) + self.shift.to(hidden.dtype)
        logits = self.head(hidden) * self.gain
        return nn.functional.cross_entropy(logits.float().transpose(1, 2), tokens)


def groups_of(net):
    matrices = [each for each in net.parameters() if each.ndim > 1]
    others = [each for each in net.parameters() if each.ndim <= 1]
    return [{"params": matrices}, {"params": others, "lr": 0.02, "weight_decay": 0.0}]


def adamw(groups):
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def engine_for(
    stage, precision="fp32", *, net=None, accumulate=1, zero=None, optimizer=adamw, **config
):
    import deepspeed

    net = net or Net()
    settings = {
        "train_batch_size": ROWS,
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "stage3_param_persistence_threshold": 12,
            **(zero or {}),
        },
    }
    engine, *_ = deepspeed.initialize(
        model=net,
        optimizer=optimizer(groups_of(net)),
        lr_scheduler=None if "scheduler" in config else decay,
        config=settings | PRECISIONS[precision] | config,
    )
    return engine


def tokens_for(step):
    return torch.randint(11, (ROWS, 4), generator=torch.Generator().manual_seed(step))


def own_rows(tokens):
    return tokens.chunk(dist.get_world_size())[dist.get_rank()]


def feed(engine, batch):
    """Give an engine the batch with this number, which may end a step."""
    count = engine.gradient_accumulation_steps()
    step, part = divmod(batch, count)
    loss = engine(own_rows(tokens_for(step)).chunk(count)[part])
    overflows = engine.fp16_enabled() and step in (2, 4)
    engine.backward(loss * 1e6 if overflows else loss)
    engine.step()


def train(engine, steps):
    count = engine.gradient_accumulation_steps()
    for batch in range(steps.start * count, steps.stop * count):
        feed(engine, batch)


def local_state(engine):
    """Return all that this rank's engine holds, by DeepSpeed's own account."""
    parameters = [getattr(each, "ds_tensor", each) for each in engine.module.parameters()]
    optimizer = engine.optimizer.state_dict()
    if "loss_scaler" in optimizer:
        optimizer["loss_scaler"] = vars(optimizer["loss_scaler"])
    if not optimizer.get("dynamic_loss_scale"):
        optimizer.pop("cur_iter", None)  # stage 0 counts it even where nothing reads it
    counts = engine.global_steps, engine.global_samples, engine.micro_steps, engine.skipped_steps
    return {
        "parameters": [each.detach() for each in parameters],
        "buffers": list(engine.module.buffers()),
        "optimizer": optimizer,
        "rates": engine.get_lr(),
        "counts": counts,
    }


def save(folder, number, engine, **policy):
    """Return the location of a checkpoint, which every rank can read by then."""
    with CheckpointManager(folder, model=engine, **policy) as manager:
        return manager.save(number)


class Plain:
    """The same job in plain torch, or under FSDP2."""

    def __init__(self, seed=0, is_sharded=False, optimizer=adamw):
        self.net = Net(seed)
        self.is_sharded = is_sharded
        if is_sharded:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            fully_shard(self.net, mesh=mesh, ignored_params={self.net.gain})
        self.optimizer = optimizer(groups_of(self.net))
        self.scheduler = decay(self.optimizer)

    def manager(self, folder, **policy):
        objects = {"model": self.net, "optimizer": self.optimizer, "scheduler": self.scheduler}
        return CheckpointManager(folder, **objects, **policy)

    def train(self, steps):
        for step in steps:
            tokens = own_rows(tokens_for(step)) if self.is_sharded else tokens_for(step)
            self.net(tokens).backward()
            if self.is_sharded:  # FSDP2 cannot take a scalar, and so does not reduce its gradient
                dist.all_reduce(self.net.gain.grad)
                self.net.gain.grad /= dist.get_world_size()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self
