"""A step loop for a pre-emptible job: it saves on SIGTERM, and keeps a mirror. See launch.sh.

It stops at any step and goes on with any number of ranks, in the middle of an epoch.
"""

import argparse
import os
from contextlib import nullcontext
from itertools import chain, repeat
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from ckptmgr import CheckpointManager, DivergedError, ElasticLoader, Every, Keep


def noisy_line():
    generator = torch.Generator().manual_seed(0)
    inputs, noise = torch.randn(10_000, 9, generator=generator).split([8, 1], dim=1)
    return TensorDataset(inputs, inputs.sum(1, keepdim=True) + noise)


def train(args):
    torch.manual_seed(0)
    loader = ElasticLoader(noisy_line(), 16, num_workers=1, multiprocessing_context="fork")
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)
    mgr = CheckpointManager(
        args.directory,
        mirror=args.mirror,
        model=model,
        optimizer=optimizer,
        state={"loader": loader},
        args=args,
        every=Every(count=100, minutes=10),
        keep=Keep(last=2),
        async_save=True,
        stop_signals=["SIGTERM"],
    )
    with mgr:
        start = mgr.resume()
        # One epoch after another. The workers are forked at the first batch: after the manager is
        # built, so they outlive the stop signal.
        batches = chain.from_iterable(repeat(loader))
        # N counts optimizer steps, so no checkpoint falls between accumulated gradients.
        for step in range(start, args.steps):
            for left in reversed(range(args.accumulate)):
                inputs, targets = next(batches)
                with model.no_sync() if left else nullcontext():
                    loss = torch.nn.functional.mse_loss(model(inputs), targets)
                    (loss / args.accumulate).backward()
            optimizer.step()
            optimizer.zero_grad()
            if mgr.maybe_save(step) and dist.get_rank() == 0:
                print(f"saved step {step}", flush=True)
            if mgr.should_stop:
                return "stopped"
        mgr.finish()
    return "finished"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--mirror")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--accumulate", type=int, default=2, help="batches in each step")
    parser.add_argument("--lr", type=float, default=0.01)
    args = parser.parse_args()
    # torchrun does not pass on a worker's exit status, so the outcome goes through a file.
    outcome = Path(os.environ.get("OUTCOME_FILE", os.devnull))
    dist.init_process_group("gloo")
    try:
        result = train(args)
    except DivergedError:
        outcome.write_text("diverged")
        raise
    outcome.write_text(result)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
