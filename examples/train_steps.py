"""A step loop for a pre-emptible job: it saves on SIGTERM, and keeps a mirror. See launch.sh."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from ckptmgr import CheckpointManager, DivergedError, Every, Keep


class Batches(Dataset):
    """Noisy samples of a line. Batch N depends only on N and the rank, so any step can resume."""

    def __init__(self, rank):
        self.rank = rank

    def __getitem__(self, step):
        generator = torch.Generator().manual_seed(step * 4096 + self.rank)
        inputs = torch.randn(32, 8, generator=generator)
        return inputs, inputs.sum(1, keepdim=True) + torch.randn(32, 1, generator=generator)


def train(args):
    rank = dist.get_rank()
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)
    mgr = CheckpointManager(
        args.directory,
        mirror=args.mirror,
        model=model,
        optimizer=optimizer,
        every=Every(count=100, minutes=10),
        keep=Keep(last=2),
        async_save=True,
        stop_signals=["SIGTERM"],
    )
    with mgr:
        steps = range(mgr.resume(), args.steps)
        # Workers that are forked after the manager is built outlive the stop signal.
        workers = {"num_workers": 1, "multiprocessing_context": "fork"}
        loader = DataLoader(Batches(rank), batch_size=None, sampler=steps, **workers)
        for step, (inputs, targets) in zip(steps, loader, strict=True):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            if mgr.maybe_save(step) and rank == 0:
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
