"""Engines resume exactly on their own layout, and closely on any other."""

import os
import shutil
import sys
from itertools import cycle, product

import pytest
import torch
from torch.testing import assert_close

import ckptmgr
from ckptmgr import CheckpointManager
from tests.deepspeed.jobs import (
    Net,
    Plain,
    adamw,
    engine_for,
    local_state,
    noting,
    save,
    start_deepspeed,
    train,
)
from tests.distributed.launch import MODES, collect_codes, in_small_pieces, launch
from tests.helpers import assert_same
from tests.trials import rounds

pytestmark = pytest.mark.libraries

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
WARMUP = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 4, "total_num_steps": 9}}
VARIANTS = {
    "plain": {},
    "accumulating": {"accumulate": 2},
    "clipping": {"accumulate": 2, "gradient_clipping": 0.5},
    "its own scheduler": {"scheduler": WARMUP},
    "offloaded": {"zero": OFFLOAD, "accumulate": 2},
    "all offloaded": {"zero": OFFLOAD | {"offload_param": {"device": "cpu"}}},
    "round robin": {"zero": {"round_robin_gradients": True, "parameter_alignment": True}},
    "subgroups": {"zero": {"sub_group_size": 30}},
    "fp32 gradients": {"data_types": {"grad_accum_dtype": "fp32"}, "accumulate": 2},
    "autocast": {"torch_autocast": {"enabled": True, "dtype": "float16"}},
    "SGD": {"optimizer": lambda groups: torch.optim.SGD(groups, 0.1, momentum=0.9)},
    "NAdam": {"optimizer": torch.optim.NAdam},
    "Adagrad": {"optimizer": torch.optim.Adagrad},
}
QUICK = [
    (0, "fp32", "accumulating"),
    (0, "fp16", "its own scheduler"),
    (1, "fp32", "NAdam"),
    (1, "bf16", "fp32 gradients"),
    (2, "bf16", "round robin"),
    (2, "fp16", "offloaded"),
    (3, "fp32", "subgroups"),
    (3, "fp32", "autocast"),
    (3, "bf16", "all offloaded"),
    (3, "fp16", "clipping"),
]
WIDE = [
    *product(range(4), ("fp32", "bf16", "fp16"), ("plain", "accumulating", "its own scheduler")),
    *product((1, 2, 3), ("fp32", "bf16"), ("offloaded", "SGD", "NAdam", "Adagrad")),
    *product((1, 2, 3), ("bf16",), ("fp32 gradients",)),
    *product(range(3), ("fp32",), ("autocast",)),
]
POLICIES = [mode | {"async_save": is_on} for is_on in (True, False) for mode in MODES.values()]
POLICIES.append({"write_on": "node", "async_save": True})


def go_on_exactly(rank, root):
    start_deepspeed()
    in_small_pieces()
    said = collect_codes()
    cases = rounds(QUICK, QUICK + WIDE)
    for number, (case, policy) in enumerate(zip(cases, cycle(POLICIES))):
        stage, precision, variant = case
        with noting((case, policy)):
            folder = root / str(number)
            unbroken = engine_for(stage, precision, net=Net(0, 0.2), **VARIANTS[variant])
            torch.manual_seed(rank)
            with CheckpointManager(folder, model=unbroken, **policy) as manager:
                train(unbroken, range(4))
                if precision == "fp16":  # or else the loss scale has nothing to restore
                    assert 0 < unbroken.skipped_steps < 4, unbroken.skipped_steps
                manager.save(3)
                train(unbroken, range(4, 7))  # while a background save is under way

            engine = engine_for(stage, precision, net=Net(1, 0.2), **VARIANTS[variant])
            given = [
                {},
                {"optimizer": engine.optimizer, "scheduler": engine.lr_scheduler},
                {"optimizer": engine.client_optimizer},
                {"model": engine.module, "optimizer": engine.optimizer},
            ]
            objects = {"model": engine} | given[number % len(given)]
            with CheckpointManager(folder, **objects, **policy) as manager:
                assert manager.resume() == 4
                train(engine, range(4, 7))
                assert_same(local_state(engine), local_state(unbroken))
                assert manager.rollback(3) == 4
                train(engine, range(4, 7))
                assert_same(local_state(engine), local_state(unbroken))
            assert said == [], said


@pytest.mark.parametrize("size", rounds([2], [1, 2, 3]))
def test_every_stage_goes_on_bit_for_bit_in_every_mode(tmp_path, size):
    launch(go_on_exactly, tmp_path, size=size, limit_s=rounds(280, 3000))


def assert_is_whole(saved, engine):
    """Compare a file with what DeepSpeed itself gathers."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    assert list(saved["model"]) == list(Net().state_dict())
    assert saved["model"]["head.weight"].is_set_to(saved["model"]["embedding.weight"])
    parameters = dict(engine.module.named_parameters())
    names = [name for group in saved["ckptmgr"]["about"]["optimizer"]["names"] for name in group]
    assert len(names) == len(parameters) - 2
    for number, name in enumerate(names):
        key = name.removeprefix("model.")
        assert_same(saved["model"][key], safe_get_full_fp32_param(parameters[key]))
        for moment in ("exp_avg", "exp_avg_sq"):
            expected = safe_get_full_optimizer_state(parameters[key], moment)
            assert_same(saved["optimizer"]["state"][number][moment], expected)


SOURCES = ["0", "1", "2", "3", "fsdp2", "plain"]


def begin_on_two_ranks(rank, root):
    start_deepspeed()
    for stage, policy in zip(range(4), POLICIES, strict=False):
        engine = engine_for(stage, accumulate=3)
        train(engine, range(3))
        save(root / str(stage), 2, engine, **policy)
    Plain(is_sharded=True).train(range(3)).manager(root / "fsdp2").save(2)
    for stage in (2, 3):
        engine = engine_for(stage, "bf16")
        train(engine, range(3))
        if stage == 2:  # its first step has linked the state of the first group alone
            engine.optimizer._relink_hp_params_optimizer_state()
        assert_is_whole(torch.load(save(root / f"bf16-{stage}", 2, engine)), engine)


def go_on_elsewhere(rank, root, pairs):
    start_deepspeed()
    in_small_pieces()
    for source, target in pairs:
        with noting((source, target)):
            folder = root / f"{source} to {target}"
            if rank == 0:
                shutil.copytree(root / source, folder)
            if target == "fsdp2":
                job = Plain(seed=1, is_sharded=True)
                manager = job.manager(folder)
                job.train(range(manager.resume(), 6))
            else:
                engine = engine_for(int(target), net=Net(1), accumulate=2)
                manager = CheckpointManager(folder, model=engine)
                train(engine, range(manager.resume(), 6))
                counts = engine.global_steps, engine.micro_steps, engine.global_samples
                assert counts == (6, 12, 72)
            manager.save(5)
    for source, stage in ((2, 3), (3, 1)):
        engine = engine_for(stage, "bf16", net=Net(1))
        CheckpointManager(root / f"bf16-{source}", model=engine).resume()
        assert_is_whole(torch.load(root / f"bf16-{source}/checkpoint-2.pth"), engine)


def test_a_run_moves_between_ranks_stages_fsdp2_and_plain_torch(tmp_path):
    launch(begin_on_two_ranks, tmp_path, limit_s=280)
    Plain().train(range(3)).manager(tmp_path / "plain").save(2)
    quick = [("0", "3"), ("1", "0"), ("2", "fsdp2"), ("3", "2"), ("fsdp2", "3"), ("plain", "1")]
    pairs = rounds(quick, list(product(SOURCES, SOURCES[:5])))
    launch(go_on_elsewhere, tmp_path, pairs, size=3, limit_s=rounds(280, 3000))

    expected = Plain().train(range(6)).net.state_dict()
    for source, target in pairs:
        found = ckptmgr.load(tmp_path / f"{source} to {target}/checkpoint-5.pth")["model"]
        assert_close(found, expected, rtol=0, atol=1e-5)
    for stage in range(4):
        job = Plain(seed=1)
        job.train(range(job.manager(tmp_path / str(stage)).resume(), 6))
        assert_close(job.net.state_dict(), expected, rtol=0, atol=1e-5)

    # Without ckptmgr too. DeepSpeed has taken the frozen parameters out of the groups.
    saved = torch.load(tmp_path / "3/checkpoint-2.pth")
    job = Plain(seed=1, optimizer=lambda groups: adamw(map(without_frozen, groups)))
    job.net.load_state_dict(saved["model"])
    job.optimizer.load_state_dict(saved["optimizer"])
    job.scheduler.load_state_dict(saved["lr_scheduler"])
    assert_close(job.train(range(3, 6)).net.state_dict(), expected, rtol=0, atol=1e-5)
    assert saved["deepspeed"]["global_steps"] == 3


def without_frozen(group):
    return group | {"params": [each for each in group["params"] if each.requires_grad]}


def train_with_its_own_adams(rank, root):
    start_deepspeed()
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # for ninja
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    def of(kind):
        return lambda groups: kind(groups, lr=0.01, weight_decay=0.1)

    expected = Plain().train(range(6)).net.state_dict()
    Plain().train(range(3)).manager(root / "torch").save(2)
    cases = [
        (0, "bf16", {"optimizer": of(FusedAdam)}),
        (0, "fp16", {"optimizer": of(FusedAdam)}),
        (2, "fp32", {"optimizer": of(FusedAdam)}),
        (3, "fp32", {"optimizer": of(FusedAdam)}),
        (2, "bf16", {"optimizer": of(DeepSpeedCPUAdam), "zero": OFFLOAD}),
        (3, "bf16", {"optimizer": of(DeepSpeedCPUAdam), "zero": OFFLOAD}),
        (3, "fp32", {"optimizer": of(DeepSpeedCPUAdam), "zero": OFFLOAD}),
    ]
    for number, (stage, precision, settings) in enumerate(cases):
        with noting((stage, precision, settings)):
            folder = root / str(number)
            unbroken = engine_for(stage, precision, **settings)
            train(unbroken, range(3))
            save(folder, 2, unbroken)
            train(unbroken, range(3, 6))
            engine = engine_for(stage, precision, net=Net(1), **settings)
            train(engine, range(CheckpointManager(folder, model=engine).resume(), 6))
            assert_same(local_state(engine), local_state(unbroken))
            if precision != "fp32":
                continue

            job = Plain(seed=1)
            job.train(range(job.manager(folder).resume(), 6))
            assert_close(job.net.state_dict(), expected, rtol=0, atol=1e-5)

            engine = engine_for(stage, net=Net(1), **settings)
            CheckpointManager(root / "torch", model=engine).resume()
            train(engine, range(3, 6))
            found = torch.load(save(root / f"from torch {number}", 5, engine))["model"]
            assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.soak  # DeepSpeed compiles them for minutes
def test_deepspeeds_own_adams_resume_and_trade_places_with_torchs(tmp_path):
    launch(train_with_its_own_adams, tmp_path, limit_s=3000)
