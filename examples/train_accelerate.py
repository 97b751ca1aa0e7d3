"""A loop under accelerate, which needs no wrapper: register what `prepare` returns.

torchrun --nproc-per-node 2 examples/train_accelerate.py runs/accelerate --cpu
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset

from ckptmgr import CheckpointManager, Every, Keep


def train(directory, steps, cpu):
    accelerator = Accelerator(cpu=cpu)
    set_seed(0)
    inputs = torch.randn(160, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), 16, shuffle=True)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    mgr = CheckpointManager(
        directory,
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        scaler=accelerator.scaler,
        state={"loader": loader},
        every=Every(count=10),
        keep=Keep(last=2),
    )
    step = mgr.resume()
    while step < steps:
        for x, y in loader:
            accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            mgr.maybe_save(step)
            if (step := step + 1) == steps:
                break
    mgr.finish()
    accelerator.print(f"Saved {mgr.checkpoints()[-1].path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--cpu", action="store_true")
    train(**vars(parser.parse_args()))
