"""`export=` on a manager."""

import copy
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import ckptmgr
from ckptmgr import CheckpointManager, ExportConfig, Keep, NotFoundError, deploy
from ckptmgr.deploy.copying import private_copy
from ckptmgr.deploy.manifest import ArtifactFolder
from tests.deploy.models import QUICKEST, Branching, TwoInputs, manifest_in, needs_torchscript
from tests.distributed.launch import launch
from tests.helpers import Training, numbers, run_python

pytestmark = pytest.mark.libraries

X = torch.linspace(-1, 1, 20).view(5, 4)


def settings(**keywords):
    return ExportConfig(formats=[QUICKEST], inputs={"input": [2, 4]}, **keywords)


def test_the_average_is_exported_beside_the_run(s3):
    training = Training()
    manager = training.manager(s3.url, storage_options=s3.options, export=settings(weights="ema"))
    training.step(3)
    manager.maybe_save(2)
    artifact = manager.finish()[QUICKEST]
    assert artifact.path.removesuffix("2") == f"{s3.url}/export/model.pt"
    assert_close(artifact.load()(X), training.ema.eval()(X))
    source = manifest_in(f"{s3.url}/export", s3.options)[QUICKEST]["source"]
    assert source == {"checkpoint": f"{s3.url}/checkpoint-2.pth", "weights": "ema"}
    assert manager.finish() == {}


def test_the_best_weights_come_from_the_mirror_and_the_frozen_base(tmp_path):
    training = Training()
    training.model[0].requires_grad_(False)
    manager = training.manager(
        tmp_path / "run",
        mirror=tmp_path / "mirror",
        skip_frozen=True,
        keep=Keep(best=1, metric="loss"),
        export=settings(weights="best", directory=tmp_path / "out"),
    )
    with pytest.raises(NotFoundError, match="has a score for 'loss'"):
        manager.finish()
    models = []
    for epoch, loss in enumerate([2, 1, 3]):
        training.step()
        manager.save(epoch, metrics={"loss": loss})
        models.append(copy.deepcopy(training.model).eval())
    manager.wait()
    (tmp_path / "run/checkpoint-1.pth").unlink()
    assert_close(manager.finish()[QUICKEST].load()(X), models[1](X))
    assert_close(training.model.state_dict(), models[2].state_dict())
    source = manifest_in(tmp_path / "out")[QUICKEST]["source"]
    assert source["checkpoint"] == str(tmp_path / "mirror/checkpoint-1.pth")


def test_a_manager_that_exports_nothing_never_imports_deploy(tmp_path):
    code = """
import sys, torch, ckptmgr
manager = ckptmgr.CheckpointManager(sys.argv[1], model=torch.nn.Linear(1, 1))
manager.maybe_save(manager.resume())
assert manager.finish() == {}
print(*sys.modules)
"""
    loaded = run_python(code, tmp_path, check=True).stdout.split()
    assert "ckptmgr.manager" in loaded
    assert [name for name in loaded if name.startswith("ckptmgr.deploy")] == []


def test_a_stopped_run_exports_nothing(tmp_path):
    manager = Training().manager(tmp_path, stop_signals=["SIGUSR1"], export=settings())
    signal.raise_signal(signal.SIGUSR1)
    manager.maybe_save(0)
    assert manager.finish() == {}
    assert not (tmp_path / "export").exists()


def fail_to_export(rank, directory):
    model = nn.parallel.DistributedDataParallel(Branching(4, 3))
    manager = CheckpointManager(directory, model=model, export=settings())
    manager.maybe_save(0)
    with pytest.raises(deploy.ParityError, match="Did not publish torchscript"):
        manager.finish()
    return numbers(manager)


@needs_torchscript
def test_a_mismatch_raises_on_every_rank_and_the_checkpoints_stand(tmp_path):
    assert launch(fail_to_export, tmp_path) == [[0], [0]]


def shard(kind, model):
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    mesh = init_device_mesh("cpu", (2,))
    if kind == "tensor parallel":
        plan = {"mix": parallel.ColwiseParallel(output_layouts=dist.tensor.Replicate())}
        return parallel.parallelize_module(model, mesh, plan)
    if kind == "fsdp2":
        fsdp.fully_shard(model.mix, mesh=mesh)
        return fsdp.fully_shard(model, mesh=mesh)
    options = {"device_id": torch.device("cpu"), "use_orig_params": kind == "fsdp1, own parameters"}
    model.mix = fsdp.FullyShardedDataParallel(model.mix, **options)
    return fsdp.FullyShardedDataParallel(model, **options)


def export_sharded(rank, directory):
    inputs = X, torch.arange(10).view(5, 2)
    for kind in ("tensor parallel", "fsdp1", "fsdp1, own parameters", "fsdp2"):
        torch.manual_seed(0)
        plain = TwoInputs()
        model = shard(kind, copy.deepcopy(plain))
        with torch.no_grad():
            model(*inputs)
        if (twin := private_copy(model, wanted=rank == 0)) is not None:
            assert_close(twin.state_dict(), plain.state_dict())
            assert_close(twin(*inputs), plain(*inputs))  # alone, so with no collective
            assert [*map(type, twin.modules())] == [*map(type, plain.modules())]
            assert twin.head.weight is twin.embed.weight
        (output := model(*inputs))["logits"].sum().backward()
        assert_close(output, plain(*inputs))

    artifact = ckptmgr.export(model, None, directory / "free", formats=["safetensors"])[
        "safetensors"
    ]
    assert_close(artifact.load()["mix.weight"], plain.mix.weight)
    export = ExportConfig(formats=[QUICKEST], inputs=inputs)
    manager = CheckpointManager(directory, model=model, export=export, timeout=3)
    publish = ArtifactFolder.publish
    ArtifactFolder.publish = lambda *arguments: time.sleep(3) or publish(*arguments)
    dist.barrier()
    assert_close(manager.finish()[QUICKEST].load()(*inputs), plain(*inputs))


def test_sharded_models_are_gathered_and_the_other_ranks_wait(tmp_path):
    launch(export_sharded, tmp_path)
    assert manifest_in(tmp_path / "export")[QUICKEST]["verified"]
