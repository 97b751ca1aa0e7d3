"""Trains a two-task model on scikit-learn's digits with DDP. Kill it, and run it again.

torchrun --standalone --nproc-per-node 2 examples/train_digits.py runs/digits
"""

import argparse
import logging
import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from ckptmgr import CheckpointManager, ExportConfig, Keep


class TwoTasks(nn.Module):
    """Names a digit from a noisy image, and removes the noise."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.2), nn.Linear(256, 128), nn.GELU()
        )
        self.classify = nn.Linear(128, 10)
        self.denoise = nn.Linear(128, 64)

    def forward(self, images):
        features = self.trunk(images)
        return self.classify(features), self.denoise(features)


class LossBalancer(nn.Module):
    """Weighs each task's loss by a learned uncertainty."""

    def __init__(self, tasks):
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(tasks))

    def forward(self, losses):
        return (losses * torch.exp(-self.log_variance) + self.log_variance).sum()


def task_losses(model, noisy, images, labels):
    logits, denoised = model(noisy)
    losses = [functional.cross_entropy(logits, labels), functional.mse_loss(denoised, images)]
    return torch.stack(losses), (logits.argmax(1) == labels).float().mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="a path or URL for the run")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--export", nargs="+", metavar="FORMAT", help="such as torchscript onnx")
    args = parser.parse_args()
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("ckptmgr").setLevel(logging.INFO)

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)  # so dropout and noise differ by rank

    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32, device=device)
    labels = torch.tensor(digits, device=device)
    train = TensorDataset(images[:1500], labels[:1500])
    sampler = DistributedSampler(train)
    loader = DataLoader(train, batch_size=32, sampler=sampler)

    model = DistributedDataParallel(TwoTasks().to(device))
    balancer = DistributedDataParallel(LossBalancer(2).to(device))
    ema = AveragedModel(model.module, multi_avg_fn=get_ema_multi_avg_fn(0.98))
    optimizer = torch.optim.AdamW([*model.parameters(), *balancer.parameters()], lr=args.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    scaler = torch.amp.GradScaler(device.type, growth_interval=100)

    export = args.export and ExportConfig(
        formats=args.export, inputs=images[:2], weights="ema", output_names=["logits", "denoised"]
    )
    mgr = CheckpointManager(
        args.directory,
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        scaler=scaler,
        loss_balancer=balancer,
        model_ema=ema,
        args=args,
        keep=Keep(last=2, best=1, metric="val_loss"),
        async_save=True,
        export=export,
    )
    for epoch in range(mgr.resume(), args.epochs):
        sampler.set_epoch(epoch)
        for batch, targets in loader:
            losses, _ = task_losses(model, batch + 0.1 * torch.randn_like(batch), batch, targets)
            optimizer.zero_grad()
            scaler.scale(balancer(losses)).backward()
            scaler.step(optimizer)
            scaler.update()
            ema.update_parameters(model.module)
        scheduler.step()

        with torch.no_grad():
            losses, accuracy = task_losses(ema.eval(), images[1500:], images[1500:], labels[1500:])
        if rank == 0:
            print(
                f"epoch {epoch}: val_loss {losses.sum():.4f}, accuracy {accuracy:.3f}", flush=True
            )
        mgr.save(epoch, metrics={"val_loss": losses.sum(), "accuracy": accuracy})
    mgr.finish()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
