"""Tiny Lightning jobs whose every step draws random numbers."""

import copy

import lightning
import torch
from lightning.pytorch.callbacks import Callback
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from ckptmgr import Every
from ckptmgr.integrations.lightning import manage

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Crash(Exception):
    pass


def crash():
    raise Crash


class At(Callback):
    """Does something once `step` steps are done and saved, and the next has begun."""

    def __init__(self, step, action=crash):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step == self.step:
            self.step = None
            self.action()


class Noisy:
    """By default an epoch has 7 batches, and so 4 steps, of which the last is short."""

    def __init__(self, count=13):
        self.rows = torch.linspace(-1, 1, count * 4).reshape(count, 4)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + torch.rand(4) / 10


class Stream(IterableDataset):
    def __iter__(self):
        rows = Noisy()
        return (rows[index] for index in torch.randperm(len(rows)))


class Module(lightning.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 2))

    def loss(self, batch):
        rows = torch.cat(batch) if isinstance(batch, list) else batch
        return (self.net(rows) - rows[:, :2]).square().mean()

    def training_step(self, batch, index):
        loss = self.loss(batch) * (1 + index / 10)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=2)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


class Job:
    """A Trainer, with what its `fit` takes. Only a first launch needs the right seed."""

    def __init__(self, folder, *, seed=0, kind=Module, train=None, loading=None, **arguments):
        lightning.seed_everything(seed, verbose=False)
        self.folder = folder
        self.module = kind()
        loading = loading or {}
        self.data = {
            "train_dataloaders": train() if train else DataLoader(Noisy(), 2, True, **loading),
            "val_dataloaders": DataLoader(Noisy(4), 2, **loading),
        }
        defaults = {"max_epochs": 3, "accumulate_grad_batches": 2, "accelerator": "cpu"}
        defaults |= {"enable_checkpointing": False, "default_root_dir": folder}
        arguments = {k: v() if callable(v) else v for k, v in arguments.items()}
        self.trainer = lightning.Trainer(**QUIET | defaults | arguments)

    def fit(self, **arguments):
        self.trainer.fit(self.module, **self.data, **arguments)
        return self

    def managed(self, *, crash_after=None, ckpt_path=None, directory=None, **policy):
        """Fit under a manager, which by default saves every step, and return that."""
        if crash_after is not None:
            self.trainer.callbacks.append(At(crash_after))
        policy.setdefault("every", Every(count=1))
        try:
            with manage(self.trainer, directory or self.folder, **policy) as manager:
                self.fit(ckpt_path=ckpt_path)
        except Crash:
            return manager
        assert crash_after is None, "it ended before the crash"
        return manager

    def outcome(self):
        """Return what must be the same, however often the run was interrupted."""
        state = self.module.state_dict()
        return {
            "weights": {k: getattr(v, "full_tensor", v.clone)() for k, v in state.items()},
            "counts": (self.trainer.global_step, self.trainer.current_epoch),
            "metrics": dict(sorted(copy.deepcopy(self.trainer.callback_metrics).items())),
        }


def broken(build, crashes, **policy):
    """Return the outcome of a run that crashes after each of these steps."""
    for seed, step in enumerate(crashes):
        build(seed=seed).managed(crash_after=step, **policy)
    job = build(seed=len(crashes))
    job.managed(**policy)
    return job.outcome()
