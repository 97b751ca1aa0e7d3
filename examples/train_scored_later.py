"""Trains on scikit-learn's digits without validating. `evaluate.py` does that in another job.

python examples/train_scored_later.py runs/scored &
python examples/evaluate.py runs/scored
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

from ckptmgr import CheckpointManager, Keep

EPOCHS = 30
TRAINING_IMAGES = 1500


def build():
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))


def digits():
    pixels, labels = load_digits(return_X_y=True)
    return torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="a path or URL for the run")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = build()
    images, labels = digits()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    # `pending` must cover the saves that happen during one evaluation, and one more.
    keep = Keep(last=1, best=2, metric="accuracy", mode="max", pending=8)
    mgr = CheckpointManager(args.directory, model=model, optimizer=optimizer, keep=keep)
    for epoch in range(mgr.resume(), args.epochs):
        for batch in torch.randperm(TRAINING_IMAGES).split(16):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        print(f"saved {mgr.save(epoch)}", flush=True)
    mgr.finish()


if __name__ == "__main__":
    main()
