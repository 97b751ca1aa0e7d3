"""State that differs by rank with nothing declared: each rank gets back what it had."""

import json
import os

import muon
import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import (
    PostLocalSGDState,
    post_localSGD_hook,
)
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import ckptmgr
from ckptmgr import CheckpointManager, MismatchError
from ckptmgr.cli.commands import main
from tests.distributed.launch import MODES, collect_codes, in_small_pieces, launch
from tests.distributed.layouts import assert_equal
from tests.helpers import codes, data_start, seed_all
from tests.trials import in_soak

pytestmark = pytest.mark.processes

WIDTH = 70  # a weight is then too large to count as small


def layers(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(6)))


def descend(model, optimizer, n, rank=None):
    rank = dist.get_rank() if rank is None else rank
    inputs = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(100 * n + rank))
    optimizer.zero_grad()
    loss = (model(inputs) - 1).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def training(model, optimizer, **more):
    return {"model": model, "optimizer": optimizer, **more}, lambda n: descend(model, optimizer, n)


def real_muon(seed):
    model = DistributedDataParallel(layers(seed))
    return training(model, muon.Muon(list(model.parameters())))


def post_local_sgd(seed, start=0):
    model = DistributedDataParallel(layers(seed))
    alone, _ = dist.new_subgroups(1)
    model.register_comm_hook(PostLocalSGDState(None, alone, start), post_localSGD_hook)
    local = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return training(model, PostLocalSGDOptimizer(local, PeriodicModelAverager(3, start)))


def local_sgd_from_mid_run(seed):
    """Only the hook's state, which no state dict has, says when the ranks are to part."""
    return post_local_sgd(seed, start=3)


class Sliced(torch.optim.Optimizer):
    """Each rank has the momentum of some rows of every parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            rows = parameter.grad.chunk(dist.get_world_size())[dist.get_rank()]
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(rows))
            dist.all_gather_into_tensor(whole := torch.empty_like(parameter), momentum.add_(rows))
            parameter -= 0.01 * whole


def sliced_momentum(seed):
    model = DistributedDataParallel(layers(seed))
    return training(model, Sliced(model.parameters()))


def stages_with_master_weights(seed):
    layer = layers(seed)[dist.get_rank()].bfloat16()
    model = nn.ModuleDict({str(dist.get_rank()): layer})
    masters = [nn.Parameter(layer.weight.detach().float())]
    optimizer = torch.optim.Adam(masters, 0.01)

    def step(n):
        loss = descend(lambda inputs: inputs @ masters[0], optimizer, n)
        layer.weight.data.copy_(masters[0])
        return loss

    return {"model": model, "optimizer": optimizer, "state": {"masters": masters}}, step


def batch_norm_under_fsdp(seed):
    model = layers(seed).append(nn.BatchNorm1d(WIDTH))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    seen = {"tokens": 0, "ids": set(), "by name": {}}
    keywords, train = training(model, torch.optim.Adam(model.parameters()), state={"seen": seen})

    def step(n):
        seen["tokens"] += n + dist.get_rank()
        seen["ids"].add(f"sample {n * dist.get_rank()}")
        seen["by name"][f"{(n + dist.get_rank()) % 3}"] = n
        counts = seen["tokens"], sorted(seen["ids"]), [*seen["by name"].items()]
        return train(n), model[-1].running_mean.tolist(), counts

    return keywords, step


def groups_that_train_apart(seed):
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("own", "shard"))
    model = fully_shard(layers(seed), mesh=mesh["shard"])
    return training(model, torch.optim.Adam(model.parameters()))


BUILDS = {
    real_muon: [],
    post_local_sgd: ["weights-differ"],
    local_sgd_from_mid_run: ["weights-differ"],
    sliced_momentum: [],
    stages_with_master_weights: [],
    batch_norm_under_fsdp: [],
    groups_that_train_apart: ["weights-differ"],
}


def run(build, directory, stop, seed, **policy):
    seed_all(seed)
    keywords, step = build(seed)
    records = []
    with CheckpointManager(directory, **keywords, **policy) as manager:
        for n in range(manager.resume(), stop):
            records.append(step(n))
            if n == stop - 1:
                manager.save(n)
    return records


def resume_twice(rank, builds, root, policies):
    os.environ["GROUP_RANK"] = str(rank)
    in_small_pieces()
    said = collect_codes()
    for build in builds:
        place = f"{root}/{build.__name__}"
        unbroken = run(build, f"{place}/unbroken", 6, 0, **policies[0])
        for at, policy in enumerate(policies):
            directory = f"{place}/{at}-{rank if policy.get('write_on') == 'node' else 0}"
            if "mirror" in policy:
                policy = policy | {"mirror": f"{place}/mirror"}
            broken = [
                record
                for seed, stop in enumerate([2, 5, 6])
                for record in run(build, directory, stop, seed, **policy)
            ]
            assert broken == unbroken, (build.__name__, policy)
        assert sorted(set(said)) == (BUILDS[build] if rank == 0 else []), (build.__name__, said)
        said.clear()


@pytest.mark.host_only("FSDP cannot run on the second device")
@pytest.mark.parametrize("async_save", [in_soak(False), True])
@pytest.mark.parametrize("build", BUILDS)
def test_a_run_goes_on_bit_for_bit_in_every_mode(tmp_path, build, async_save):
    modes = [*MODES.values(), {"write_on": "node"}, {"mirror": True}]
    launch(resume_twice, [build], tmp_path, [m | {"async_save": async_save} for m in modes])


@pytest.mark.parametrize("build", [real_muon, sliced_momentum])
def test_a_run_goes_on_bit_for_bit_after_blocking_saves(tmp_path, build):
    launch(resume_twice, [build], tmp_path, [*MODES.values()])


@pytest.mark.skipif(torch.get_default_device().type == "cpu", reason="runs under --device")
@pytest.mark.parametrize(
    "build", [real_muon, post_local_sgd, sliced_momentum, stages_with_master_weights]
)
def test_a_run_goes_on_bit_for_bit_on_a_device(tmp_path, build):
    launch(resume_twice, [build], tmp_path, [{"async_save": True}])


@pytest.mark.host_only("the store makes no difference to a device")
def test_a_run_goes_on_bit_for_bit_on_s3(s3):
    policies = [m | {"async_save": True, "storage_options": s3.options} for m in MODES.values()]
    launch(resume_twice, [real_muon, post_local_sgd], s3.url, policies)


@pytest.mark.host_only("FSDP cannot run on the second device")
def test_sharded_groups_that_train_apart_each_get_their_own_shards_back(tmp_path):
    launch(resume_twice, [groups_that_train_apart], tmp_path, [*MODES.values()], size=4)


def muon_on_equal_batches(rank, root, stop):
    said, model = collect_codes(), layers()
    optimizer = muon.Muon(list(model.parameters()))
    with CheckpointManager(root, model=model, optimizer=optimizer) as manager:
        for n in range(manager.resume(), stop):
            descend(model, optimizer, n, rank=0)
        manager.save(stop - 1)
    return said


def test_muon_resumes_on_other_ranks_and_again_and_in_plain_torch(tmp_path):
    for size, stop in [(2, 2), (3, 4), (2, 6)]:
        said, *_ = launch(muon_on_equal_batches, tmp_path, stop, size=size)
        assert "rank-0-values" not in said
    expected = muon.SingleDeviceMuon((model := layers()).parameters())
    for n in range(6):
        descend(model, expected, n, rank=0)
    saved = torch.load(tmp_path / "checkpoint-5.pth")
    assert_equal(saved["model"], model.state_dict())
    assert_equal(saved["optimizer"]["state"], expected.state_dict()["state"])
    sizes = [info.size for info in ckptmgr.list_checkpoints(tmp_path)]
    assert max(sizes) < min(sizes) + 4 * WIDTH**2  # no stale copy is stored


def stock_ddp_and_an_average_on_rank_0(rank, root):
    said = collect_codes()
    for stop in (2, 4):
        model = layers().append(nn.BatchNorm1d(WIDTH))
        average = AveragedModel(model)
        keywords, step = training(
            DistributedDataParallel(model), torch.optim.Adam(model.parameters())
        )
        manager = CheckpointManager(root / "average", **keywords, model_ema=average)
        for n in range(manager.resume(), stop):
            step(n)
            if rank == 0:
                average.update_parameters(model)
        path = manager.save(stop - 1)
        if rank == 0:
            assert_equal(torch.load(path)["model_ema"], average.module.state_dict())
    CheckpointManager(root / "stock", **keywords, write_on="all").save(0)
    return said


def test_stock_ddp_and_an_average_that_only_rank_0_updates_store_nothing_twice(tmp_path):
    assert launch(stock_ddp_and_an_average_on_rank_0, tmp_path) == [[], []]
    paths = list(tmp_path.glob("*/*.pth"))
    assert len(paths) == 3
    for path in paths:
        assert [each.get("changes") for each in torch.load(path)["ckptmgr"]["ranks"]] == [None] * 2


def save_each(rank, root):
    for build in (sliced_momentum, post_local_sgd):
        run(build, root / build.__name__, 2, 0)
    model = fully_shard(layers(), mesh=init_device_mesh("cpu", (2,)))
    copies = [parameter.to_local().detach().clone() for parameter in model.parameters()]
    CheckpointManager(root / "copies", model=model, state={"copies": copies}).save(0)


@pytest.mark.host_only("FSDP cannot run on the second device")
def test_on_other_ranks_a_whole_value_warns_and_a_slice_raises(tmp_path, caplog):
    launch(save_each, tmp_path)
    model = layers(3)
    CheckpointManager(tmp_path / "post_local_sgd", model=model).resume(skip=["optimizer"])
    assert "rank-0-values" in codes(caplog)
    assert "model['0.weight']" in caplog.text
    saved = torch.load(tmp_path / "post_local_sgd/checkpoint-1.pth")
    assert_equal(model.state_dict(), saved["model"])
    optimizer = Sliced(model.parameters())
    with pytest.raises(MismatchError, match=r"its own model\.0\.weight, .* in optimizer"):
        CheckpointManager(tmp_path / "sliced_momentum", model=model, optimizer=optimizer).resume()
    with pytest.raises(MismatchError, match=r"its own 0, .* in copies"):
        CheckpointManager(tmp_path / "copies", model=model, state={"copies": []}).resume()


def two_values_on_three_ranks(rank, root, value, **policy):
    box = {"same": torch.ones(9000), "own": torch.full((9000,), value if rank else 0.0)}
    CheckpointManager(root, state={"box": box}, **policy).save(0)


def save_for_the_commands(rank, root):
    two_values_on_three_ranks(rank, root / "first", 1.0)
    two_values_on_three_ranks(rank, root / "second", 2.0)
    two_values_on_three_ranks(rank, root / "shards", 1.0, sharded=True)


def own_values(rank, folders):
    boxes = [{} for _ in folders]
    for folder, box in zip(folders, boxes, strict=True):
        CheckpointManager(folder, state={"box": box}).resume()
    return [box["own"].unique().item() for box in boxes]


@pytest.mark.host_only("its bound on the size leaves no room for a device's random streams")
def test_the_commands_cover_each_ranks_values(tmp_path):
    def command(*words):
        return CliRunner().invoke(main, [str(word) for word in words])

    launch(save_for_the_commands, tmp_path, size=3)
    first, second = (tmp_path / name / "checkpoint-0.pth" for name in ("first", "second"))
    assert 3 * 36_000 < first.stat().st_size < 4.5 * 36_000  # ranks 1 and 2 share a record
    assert "box['own']" in command("inspect", first).output
    assert json.loads(command("inspect", first, "--json").output)["differs_by_rank"] == [
        "box['own']"
    ]
    assert "box on rank 2.own" in command("diff", first, second).output
    copied, converted = (tmp_path / name / "checkpoint-0.pth" for name in ("copied", "converted"))
    assert command("cp", first, copied).exit_code == 0
    assert command("convert", tmp_path / "shards/checkpoint-0.pth", converted).exit_code == 0
    found = launch(own_values, [copied.parent, converted.parent], size=3)
    assert found == [[0, 0], [1, 1], [1, 1]]
    with open(first, "r+b") as file:
        file.seek(data_start(first, "data/2") + 100)
        file.write(b"?")
    verified = command("verify", first)
    assert verified.exit_code == 1
    assert "changes" in verified.output
