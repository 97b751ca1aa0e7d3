"""A Lightning job that is killed in the middle of an epoch, and ends as if it had not been.

python examples/train_lightning.py runs/lightning --kill-at 30  # dies by SIGKILL
python examples/train_lightning.py runs/lightning               # goes on from step 30 or before
"""

import argparse
import os
import signal

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from ckptmgr import Every, Keep
from ckptmgr.integrations.lightning import manage


class Regression(lightning.LightningModule):
    def __init__(self, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))

    def training_step(self, batch):
        inputs, targets = batch
        return nn.functional.mse_loss(self.net(inputs), targets)

    def validation_step(self, batch):
        inputs, targets = batch
        self.log("val_loss", nn.functional.mse_loss(self.net(inputs), targets), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def train(directory, kill_at=None):
    def maybe_die(trainer, *_):
        if trainer.global_step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)  # as a pre-emption without notice would

    lightning.seed_everything(0)
    inputs = torch.randn(768, 8)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    training, validation = random_split(data, [640, 128])
    model = Regression()
    trainer = lightning.Trainer(
        max_epochs=4,
        accumulate_grad_batches=2,  # so an epoch has 20 steps
        callbacks=[EarlyStopping("val_loss"), LambdaCallback(on_train_batch_start=maybe_die)],
        devices=1,
        logger=False,
    )

    keep = Keep(last=2, best=1, metric="val_loss")
    with manage(trainer, directory, every=Every(count=7), keep=keep) as mgr:
        trainer.fit(model, DataLoader(training, 16, shuffle=True), DataLoader(validation, 64))
    if mgr.resumed_from:
        print(f"This launch went on from {mgr.resumed_from.path}")
    print(f"The best checkpoint is {mgr.best().path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--kill-at", type=int, metavar="STEP")
    train(**vars(parser.parse_args()))
