"""A loop under Lightning Fabric, which needs no wrapper: register what `setup` returns.

torchrun --nproc-per-node 2 examples/train_fabric.py runs/fabric --cpu
"""

import argparse

import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader, TensorDataset

from ckptmgr import CheckpointManager, Every, Keep


def train(directory, steps, cpu):
    fabric = Fabric(accelerator="cpu" if cpu else "auto", strategy="ddp", devices=2)
    fabric.launch()
    fabric.seed_everything(0, verbose=False)
    inputs = torch.randn(160, 8)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    loader = fabric.setup_dataloaders(DataLoader(data, 16, shuffle=True))

    mgr = CheckpointManager(
        directory,
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        state={"loader": loader},
        every=Every(count=10),
        keep=Keep(last=2),
    )
    step = mgr.resume()
    while step < steps:
        for x, y in loader:
            fabric.backward(torch.nn.functional.mse_loss(model(x), y))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            mgr.maybe_save(step)
            if (step := step + 1) == steps:
                break
    mgr.finish()
    fabric.print(f"Saved {mgr.checkpoints()[-1].path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--cpu", action="store_true")
    train(**vars(parser.parse_args()))
