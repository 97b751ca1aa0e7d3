"""A managed run that is broken off ends as one that has never met ckptmgr."""

import os
import signal
from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptmgr import DamagedError, DivergedError, ElasticLoader, Every, list_checkpoints
from ckptmgr.integrations.lightning import manage
from tests.helpers import assert_same, codes, damage, files_in, numbers
from tests.integrations.lightning.jobs import At, Job, Module, Noisy, Stream, broken
from tests.trials import rounds

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore")]


class Plateau(Module):
    """Lowers its rate by a sum over the epoch, which a resume must not lose."""

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return [optimizer], [{"scheduler": plateau, "monitor": "loss_epoch"}]


class OneCycle(Module):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(layer.parameters()) for layer in self.net[::2]]


class Hooked(Module):
    """Keeps state in the ways that Lightning offers, and builds a new loader for each epoch."""

    def __init__(self):
        super().__init__()
        self.scale = [1.0]

    def on_train_epoch_start(self):
        self.scale[0] += torch.rand(()).item()

    def training_step(self, batch, index):
        return super().training_step(batch, index) * self.scale[0]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scale"] = self.scale[0]

    def on_load_checkpoint(self, checkpoint):
        self.scale[0] = checkpoint["scale"]


class Data(lightning.LightningDataModule):
    builds = 0

    def train_dataloader(self):
        self.builds += 1
        return DataLoader(Noisy().rows[torch.randperm(13)], 2)

    def state_dict(self):
        return {"builds": self.builds}

    def load_state_dict(self, state):
        self.builds = state["builds"]


def two_loaders():
    return [DataLoader(Noisy(), 2, True), DataLoader(Noisy(5), 2, True)]


def own_generator():
    generator = torch.Generator().manual_seed(torch.initial_seed())
    return DataLoader(Noisy(14), 2, True, generator=generator)


RUNS = {
    "plain": {},
    "validation within an epoch": {"val_check_interval": 3},
    "a limit on steps": {"max_steps": 10, "max_epochs": -1},
    "a limit on batches": {"limit_train_batches": 5, "max_epochs": 4},
    "a plateau": {"kind": Plateau},
    "a schedule by the loader's length": {"kind": OneCycle, "loading": {"num_workers": 1}},
    "manual optimization": {"kind": Manual, "accumulate_grad_batches": 1, "max_epochs": 1},
    "hooks": {"kind": Hooked},
    "persistent workers": {"loading": {"num_workers": 2, "persistent_workers": True}},
    "a generator": {"train": own_generator},
    "a stream": {"train": lambda: DataLoader(Stream(), 2)},
    "two loaders": {"train": two_loaders},
    "a list": {"train": lambda: Batches(Noisy().rows.split(2))},
    "torchdata": {"train": lambda: StatefulDataLoader(Noisy(), 2, True)},
    "elastic": {"train": lambda: ElasticLoader(Noisy(), 2)},
    "mixed precision": {"precision": "bf16-mixed"},
    "weight averaging": {"callbacks": lambda: [callbacks.EMAWeightAveraging(decay=0.5)]},
    "a schedule for accumulation": {
        "accumulate_grad_batches": 1,
        "callbacks": lambda: [callbacks.GradientAccumulationScheduler({0: 2, 1: 1, 2: 3})],
    },
    "a progress bar": {"enable_progress_bar": True},
}


class Batches:
    """Lightning would take a list for several loaders."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.sampled
def test_a_run_that_crashes_ends_as_an_unmanaged_one(tmp_path, caplog, name):
    build = partial(Job, tmp_path, **RUNS[name])
    expected = build().fit().outcome()
    crashes = [2, 6, 12] if name == "manual optimization" else rounds([1, 4, 6, 9], range(1, 10))
    assert_same(broken(build, crashes), expected)
    assert not codes(caplog)


def test_so_does_one_that_reloads_a_datamodule_for_each_epoch(tmp_path):
    def build(**options):
        job = Job(tmp_path, reload_dataloaders_every_n_epochs=1, limit_val_batches=0, **options)
        job.data = {"datamodule": Data()}
        jobs.append(job)
        return job

    jobs = []
    assert_same(broken(build, [2, 4, 6]), build().fit().outcome())
    assert jobs[-2].data["datamodule"].builds > 3


def test_so_does_one_that_saves_in_the_background_on_s3(tmp_path, s3):
    build = partial(Job, tmp_path)
    policy = {"directory": s3.url, "storage_options": s3.options, "async_save": True}
    assert_same(broken(build, [6], every=Every(count=5), **policy), build().fit().outcome())
    assert [i.number for i in list_checkpoints(s3.url, storage_options=s3.options)] == [4, 9, 11]
    assert files_in(tmp_path) == {}


def test_so_does_one_from_the_other_package(tmp_path):
    import pytorch_lightning
    from pytorch_lightning.demos import BoringModel

    def fit(folder, steps):
        torch.manual_seed(0)
        trainer = pytorch_lightning.Trainer(max_steps=steps, barebones=True, accelerator="cpu")
        with manage(trainer, tmp_path / folder):
            trainer.fit(module := BoringModel())
        return dict(module.state_dict())

    fit("a", 3)
    assert_same(fit("a", 5), fit("b", 5))


@pytest.mark.parametrize("interval", [1.0, 2], ids=["by epoch", "within an epoch"])
def test_early_stopping_keeps_its_count_and_its_decision(tmp_path, interval):
    def stopper():
        return [callbacks.EarlyStopping("val_loss", min_delta=100, patience=3)]

    build = partial(Job, tmp_path, callbacks=stopper, max_epochs=9, val_check_interval=interval)
    expected = build().fit().outcome()
    steps = expected["counts"][0]
    assert steps == (16 if interval == 1.0 else 5)
    assert_same(broken(build, [steps // 2, steps - 1]), expected)
    again = broken(build, [])
    assert again["counts"][0] == steps
    assert_same(again["weights"], expected["weights"])


def test_a_finished_run_takes_no_further_step_and_can_be_made_longer(tmp_path):
    def build(steps, **options):
        average = [callbacks.EMAWeightAveraging(decay=0.5)]
        return Job(tmp_path, max_steps=steps, callbacks=average, **options)

    for steps in (4, 4, 6, 6, 11):  # at an epoch's end, and within one
        found = broken(partial(build, steps), [])
        assert_same(found["weights"], build(steps).fit().outcome()["weights"])


@pytest.mark.parametrize("step", [1, 3], ids=["within an epoch", "in an epoch's last step"])
def test_a_stop_signal_saves_and_ends_training(tmp_path, caplog, step):
    earlier = signal.getsignal(signal.SIGTERM)
    build = partial(Job, tmp_path, min_epochs=2)
    job = build(callbacks=[At(step, partial(os.kill, os.getpid(), signal.SIGTERM))])
    manager = job.managed(every=None, stop_signals=["SIGTERM"], async_save=True)
    assert manager.should_stop
    assert numbers(manager) == [step]
    assert codes(caplog) == ["training-unfinished"]
    assert signal.getsignal(signal.SIGTERM) is earlier
    assert_same(broken(build, [], stop_signals=["SIGTERM"]), build().fit().outcome())


def test_a_signal_from_before_training_stops_it_after_one_step(tmp_path):
    job = Job(tmp_path)
    with manage(job.trainer, tmp_path, stop_signals=["SIGUSR1"]) as manager:
        os.kill(os.getpid(), signal.SIGUSR1)
        job.fit()
    assert manager.should_stop
    assert numbers(manager) == [0]


def test_a_damaged_checkpoint_is_passed_over(tmp_path, caplog):
    Job(tmp_path).managed(crash_after=6)
    damage(tmp_path, "checkpoint-5.pth")
    job = Job(tmp_path, seed=1)
    assert job.managed().resumed_from.number == 4
    assert "damaged-checkpoint" in codes(caplog)
    assert_same(job.outcome(), Job(tmp_path).fit().outcome())


def test_a_diverged_run_replaces_no_checkpoint(tmp_path):
    job = Job(tmp_path)
    job.trainer.callbacks.append(At(2, lambda: job.module.net[0].weight.data.fill_(torch.nan)))
    with pytest.raises(DivergedError, match="net.0.weight"):
        job.managed()
    assert [info.number for info in list_checkpoints(tmp_path)] == [0, 1]


def lightnings_own(folder, **options):
    saving = callbacks.ModelCheckpoint(folder, save_top_k=-1, filename="{val_loss}")
    return Job(folder, enable_checkpointing=True, callbacks=[saving], **options)


def test_a_folder_of_lightnings_own_files_is_continued_and_left_alone(tmp_path, caplog):
    lightnings_own(tmp_path, max_epochs=2).fit()
    epochs = {torch.load(path)["epoch"]: path for path in tmp_path.iterdir()}
    expected = Job(tmp_path, max_epochs=4).fit(ckpt_path=epochs[1]).outcome()
    before = files_in(tmp_path)
    build = partial(lightnings_own, tmp_path, max_epochs=4)
    assert_same(broken(build, [10], init_from=epochs[0]), expected)
    assert [info.number for info in list_checkpoints(tmp_path)] == [*range(8, 16)]
    assert {k: v for k, v in files_in(tmp_path).items() if k.endswith(".ckpt")} == before
    assert not codes(caplog)


def test_a_damaged_file_of_lightnings_own_is_passed_over(tmp_path, caplog):
    lightnings_own(tmp_path, max_epochs=2).fit()
    epochs = {torch.load(path)["epoch"]: path for path in tmp_path.iterdir()}
    epochs[1].write_bytes(epochs[1].read_bytes()[:-100])
    assert numbers(Job(tmp_path).managed(crash_after=5)) == [4]
    assert codes(caplog) == ["damaged-checkpoint"]
    (tmp_path / "checkpoint-4.pth").unlink()
    epochs[0].unlink()
    with pytest.raises(DamagedError):
        Job(tmp_path).managed()


@pytest.mark.parametrize("name", ["old/checkpoint-3.pth", "old.ckpt"])
def test_ckpt_path_starts_the_run_and_is_ignored_after_that(tmp_path, name):
    old = Job(tmp_path / "old", max_epochs=1)
    old.managed()
    old.trainer.save_checkpoint(tmp_path / "old.ckpt")
    build = partial(Job, tmp_path / "new")
    assert numbers(build().managed(ckpt_path=tmp_path / name, crash_after=6)) == [4, 5]
    assert build().managed(ckpt_path=tmp_path / name).resumed_from.number == 5


def test_the_manager_can_roll_back_or_restart_before_training(tmp_path):
    Job(tmp_path).managed(crash_after=7)
    expected = Job(tmp_path).fit().outcome()
    for seed, call in enumerate([lambda m: m.restart(), lambda m: m.rollback(11)]):
        job = Job(tmp_path, seed=seed)
        with manage(job.trainer, tmp_path, every=Every(count=2)) as manager:
            call(manager)
            job.fit()
        assert_same(job.outcome()["weights"], expected["weights"])
    assert numbers(manager) == [*range(1, 12, 2)]


def test_fitting_again_in_the_same_process_goes_on(tmp_path):
    job = Job(tmp_path, max_epochs=1)
    with manage(job.trainer, tmp_path):
        job.fit()
        job.trainer.fit_loop.max_epochs = 3
        job.fit()
    assert_same(job.outcome(), Job(tmp_path).fit().outcome())


def test_another_batch_size_finishes_the_epoch_with_a_warning(tmp_path, caplog):
    Job(tmp_path, accumulate_grad_batches=1, max_epochs=1).managed(crash_after=4)
    job = Job(
        tmp_path,
        train=lambda: DataLoader(Noisy(), 4, True),
        accumulate_grad_batches=1,
        max_epochs=1,
    )
    job.managed()
    assert job.trainer.global_step == 6
    assert codes(caplog) == ["loader-changed"]
