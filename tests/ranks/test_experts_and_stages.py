"""State that is not the same on every rank: experts, pipeline stages, and replicas that drift."""

import json
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ckptmgr
from ckptmgr import CheckpointManager, DivergedError, MismatchError
from ckptmgr.errors import WorldSizeError
from tests.distributed.launch import MODES, collect_warnings, in_small_pieces, launch
from tests.distributed.layouts import assert_equal
from tests.helpers import codes

pytestmark = pytest.mark.processes


def layer(seed):
    torch.manual_seed(seed)
    return nn.Linear(80, 80)


def step(optimizer):
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    sum(p.square().sum() for p in parameters if not hasattr(p, "to_local")).backward()
    optimizer.step()
    optimizer.zero_grad()


def moments(model, optimizer):
    return {name: optimizer.state.get(p, {}) for name, p in model.named_parameters()}


def format_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("archive/ckptmgr.json"))["format"]


class Experts:
    def __init__(self, rank, seed=0):
        parts = {"router": layer(seed), "expert": layer(seed + 1 + rank), "same": layer(seed)}
        self.model = nn.ModuleDict(parts)
        ignored = [key for key in self.model.state_dict() if not key.startswith("router")]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self.model, ignored)
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def manager(self, directory, **policy):
        wrapped = DistributedDataParallel(self.model)
        return CheckpointManager(directory, model=wrapped, optimizer=self.optimizer, **policy)


def keep_experts(rank, root):
    in_small_pieces()
    said = collect_warnings()
    for mode, policy in MODES.items():
        first, second = Experts(rank), Experts(rank, seed=10)
        step(first.optimizer)
        if rank == 1:  # as for an expert that has had no token yet
            del first.optimizer.state[first.model.expert.bias]
        with first.manager(root / mode, **policy, async_save=True) as manager:
            manager.save(0)
        second.manager(root / mode, **policy).resume()
        assert_equal(second.model.state_dict(), first.model.state_dict())
        assert_equal(moments(second.model, second.optimizer), moments(first.model, first.optimizer))
    first.model.expert.weight.data[0, 0] = torch.nan if rank else 0
    with pytest.raises(DivergedError, match="expert.weight"):
        first.manager(root / "diverged").save(0)
    return said


def test_each_rank_gets_its_own_experts_back(tmp_path, caplog):
    assert launch(keep_experts, tmp_path) == [[], []]
    path, expected, alone = tmp_path / "all/checkpoint-0.pth", Experts(0), Experts(0, seed=3)
    step(expected.optimizer)
    assert format_of(path) == 3
    assert_equal(torch.load(path)["model"], expected.model.state_dict())

    manager = CheckpointManager(tmp_path / "all", model=alone.model, optimizer=alone.optimizer)
    with pytest.raises(WorldSizeError, match=r"its own expert.bias, expert.weight in model"):
        manager.resume()
    with pytest.raises(MismatchError, match=r"resume\(skip=\['model', 'optimizer', 'rng'\]\)"):
        manager.resume(skip=["rng"])
    ckptmgr.load_weights(alone.model, path)
    assert "expert.bias, expert.weight differed from rank to rank" in caplog.text
    assert manager.resume(skip=["model", "optimizer"]) == 1


def ignored_by_fsdp(rank, root):
    def build(seed):
        model = nn.ModuleDict({"router": layer(seed), "expert": layer(seed + 1 + rank)})
        mesh, ignored = init_device_mesh("cpu", (2,)), {*model.expert.parameters()}
        fully_shard(wrapper := nn.Sequential(model), mesh=mesh, ignored_params=ignored)
        return model.expert, CheckpointManager(root, model=wrapper)

    (saved, first), (loaded, second) = build(0), build(10)
    first.save(0)
    second.resume()
    assert_equal(loaded.state_dict(), saved.state_dict())


@pytest.mark.host_only("FSDP cannot run on the second device")
def test_what_fsdp_is_told_to_ignore_stays_with_its_rank(tmp_path):
    launch(ignored_by_fsdp, tmp_path)


class Stage:
    def __init__(self, blocks, seed=0, lr=0.01):
        self.model = nn.ModuleDict({f"block{n}": layer(seed + n) for n in blocks})
        weights, biases = (
            [getattr(b, key) for b in self.model.values()] for key in ("weight", "bias")
        )
        groups = [{"params": weights}, {"params": biases, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, lr=np.float64(lr))

    def manager(self, directory, **keywords):
        return CheckpointManager(directory, model=self.model, optimizer=self.optimizer, **keywords)

    def assert_is_trained(self, lr=0.01):
        expected = Stage([int(name[5:]) for name in self.model], lr=lr)
        step(expected.optimizer)
        assert_equal(self.model.state_dict(), expected.model.state_dict())
        assert_equal(
            moments(self.model, self.optimizer), moments(expected.model, expected.optimizer)
        )
        assert [group["weight_decay"] for group in self.optimizer.param_groups] == [0.01, 0]
        assert self.optimizer.param_groups[1]["lr"] == lr
        assert type(self.optimizer.param_groups[1]["lr"]) is np.float64


def resume_stages(rank, root):
    in_small_pieces()
    said = collect_warnings()
    for mode, policy in MODES.items():
        first, last_only = Stage([[0, 1], [2]][rank]), {"head": {"value": 7}} if rank else {}
        step(first.optimizer)
        with first.manager(root / mode, **policy, state=last_only, async_save=True) as manager:
            manager.save(0)
            manager.save(1)
        for split in ([[0, 1], [2]], [[2], [1, 0]]):
            second, state = Stage(split[rank], seed=10), {"head": {}} if rank else {}
            assert second.manager(root / mode, **policy, state=state).resume() == 2
            second.assert_is_trained()
            assert state == last_only
    warm = Stage([[0], [1, 2]][rank], seed=20)
    warm.manager(root / "new", init_from=root / "main/checkpoint-1.pth").resume()
    assert_equal(
        warm.model.state_dict(),
        {
            key: value
            for key, value in torch.load(root / "main/checkpoint-1.pth")["model"].items()
            if key in warm.model.state_dict()
        },
    )
    with pytest.raises(MismatchError, match="the module lacks block1"):
        Stage([[0], [2]][rank]).manager(root / "main").resume(skip=["optimizer"])
    return said


def test_stages_share_a_checkpoint_that_resumes_under_another_split_or_none(tmp_path):
    assert launch(resume_stages, tmp_path) == [[], []]
    for mode in MODES:
        whole = Stage([0, 1, 2], seed=10)
        whole.manager(tmp_path / mode).resume()
        whole.assert_is_trained()


def test_a_checkpoint_of_stages_records_the_version_of_each_stages_modules(tmp_path):
    launch(save_stages, tmp_path)
    for mode in MODES:
        model, seen = Stage([0, 1]).model, []
        for block in model.values():
            block.register_load_state_dict_pre_hook(
                lambda _module, _state, _prefix, recorded, *_, seen=seen: seen.append(recorded)
            )
        CheckpointManager(tmp_path / mode, model=model).resume()
        assert {recorded.get("version") for recorded in seen} == {1}


def save_stages(rank, root):
    for mode, policy in MODES.items():
        CheckpointManager(root / mode, model=Stage([rank]).model, **policy).save(0)


def stages_with_their_own_rates(rank, root):
    said, lr = collect_warnings(), [0.01, 0.5][rank]
    first, second = Stage([rank], lr=lr), Stage([rank], seed=10, lr=lr)
    step(first.optimizer)
    first.manager(root).save(0)
    second.manager(root).resume()
    second.assert_is_trained(lr)
    assert said == []
    saved, loaded = (torch.optim.lr_scheduler.StepLR(s.optimizer, 1) for s in (first, second))
    manager = first.manager(root / "scheduled", scheduler=saved)
    step(first.optimizer)
    saved.step()
    manager.save(0)
    second.manager(root / "scheduled", scheduler=loaded).resume()
    assert loaded.get_last_lr() == saved.get_last_lr()
    assert said == [], said


def test_stages_whose_groups_differ_resume_under_the_same_split(tmp_path, caplog):
    launch(stages_with_their_own_rates, tmp_path)
    whole = Stage([0, 1])
    whole.manager(tmp_path).resume()
    assert whole.optimizer.param_groups[0]["lr"] == 0.01
    assert "rank-0-values" in codes(caplog)
    assert "optimizer['param_groups'][0]['lr']" in caplog.text


def drift_apart(rank, root, how):
    in_small_pieces()
    said = collect_warnings()
    model = nn.Sequential(*(layer(n) for n in range(4)))
    model.register_buffer("seen", torch.eye(1, 9000).roll(rank, 1).flatten())
    ema, optimizer = layer(10 + rank), torch.optim.SGD(model.parameters())
    with torch.no_grad():
        for index, parameter in enumerate(model.parameters()):
            if how == "wholly":
                parameter.mul_(1 + 2 * rank)
            else:
                parameter.view(-1)[-1 - index] += 1e-6 * rank
    for mode, policy in (MODES | {"node": {"write_on": "node"}}).items():
        objects = {"model": model, "optimizer": optimizer, "model_ema": ema}
        saved = ckptmgr.load(CheckpointManager(root / mode, **objects, **policy).save(0))
        if rank == 0:
            assert_equal(saved["model"], model.state_dict())
            assert_equal(saved["model_ema"], ema.state_dict())
    return said


@pytest.mark.parametrize("how", ["wholly", "slightly"])
def test_replicas_that_differ_are_named_and_the_entry_is_no_mixture(tmp_path, how):
    said, _ = launch(drift_apart, tmp_path, how)
    assert len(said) == 4
    assert all("model['0.weight']" in each and "0.2 MB" in each for each in said)
    assert all(each.endswith("[weights-differ]") for each in said)


def experts_in_a_later_stage(rank, root):
    def build(seed):
        model = nn.ModuleDict({"expert" if rank else "first": layer(seed + rank)})
        ignored = ["expert.weight", "expert.bias"]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
        optimizer = torch.optim.Adam(model.parameters())
        return model, optimizer, CheckpointManager(root, model=model, optimizer=optimizer)

    (*saved, first), (*loaded, second) = build(0), build(10)
    step(saved[1])
    first.save(0)
    second.resume()
    assert_equal(loaded[0].state_dict(), saved[0].state_dict())
    assert_equal(moments(*loaded), moments(*saved))


def test_experts_that_rank_0_does_not_have(tmp_path):
    launch(experts_in_a_later_stage, tmp_path, size=3)
    saved = torch.load(tmp_path / "checkpoint-0.pth")["model"]
    assert saved["expert.weight"].shape == (80, 80)
