"""A DeepSpeed job that is killed on 2 ranks, and finished on 3 under another ZeRO stage.

    torchrun --nproc-per-node 2 examples/train_deepspeed.py runs/zero --stage 3 --kill-at 25
    torchrun --nproc-per-node 3 examples/train_deepspeed.py runs/zero --stage 2

Nothing is converted in between. `torch.load("runs/zero/checkpoint-39.pth")["model"]` then has the
whole model in fp32.
"""

import argparse
import os
import signal
from itertools import chain, repeat

import deepspeed
import torch
from torch import nn
from torch.utils.data import TensorDataset

from ckptmgr import CheckpointManager, ElasticLoader, Every, Keep

SCHEDULE = {"warmup_max_lr": 0.02, "warmup_num_steps": 5, "total_num_steps": 50}


def waves():
    inputs = torch.randn(2400, 7, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))


def train(directory, stage, steps=40, kill_at=None):
    # On a CPU, DeepSpeed would first spend minutes compiling an op that it can do without.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 31), nn.Tanh(), nn.Linear(31, 1))
    config = {
        "train_batch_size": 48,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100_000},
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "scheduler": {"type": "WarmupDecayLR", "params": SCHEDULE},
    }
    engine, optimizer, _, _ = deepspeed.initialize(model=model, config=config)
    loader = ElasticLoader(waves(), engine.train_micro_batch_size_per_gpu())
    mgr = CheckpointManager(
        directory,
        model=engine,
        optimizer=optimizer,
        state={"loader": loader},
        every=Every(count=10),
        keep=Keep(last=2),
        async_save=True,
    )
    with mgr:
        start = mgr.resume()
        batches = chain.from_iterable(repeat(loader))
        for step in range(start, steps):
            if step == kill_at:
                mgr.wait()  # only so that the example always resumes from the same step
                if engine.global_rank == engine.world_size - 1:
                    os.kill(os.getpid(), signal.SIGKILL)
            for _ in range(engine.gradient_accumulation_steps()):
                inputs, targets = (each.to(engine.device, torch.bfloat16) for each in next(batches))
                loss = nn.functional.mse_loss(engine(inputs), targets)
                engine.backward(loss)
                engine.step()
            if mgr.maybe_save(step) and engine.global_rank == 0:
                print(f"saved step {step} on {engine.world_size} ranks, at a loss of {loss:.3f}")
        mgr.finish()
    return start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--kill-at", type=int, help="the step at which the last rank gets SIGKILL")
    args = parser.parse_args()
    train(args.directory, args.stage, kill_at=args.kill_at)
    torch.distributed.destroy_process_group()
