"""Trainers on two real processes. Each start imports transformers, so there are only two."""

import gc
import os
import shutil
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from transformers import AutoModelForCausalLM

from ckptmgr.integrations.transformers import manage
from tests.distributed.launch import launch
from tests.helpers import assert_same, compare
from tests.integrations.transformers.trainers import (
    At,
    Stream,
    broken,
    llama,
    lora,
    masking,
    outcome,
    train,
    trainer_for,
    trl_trainer,
    unbroken,
    weights,
)
from tests.trials import rounds

pytestmark = pytest.mark.libraries

MASKING = {"data_collator": masking}
BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
RUNS = {
    "plain": partial(trainer_for, parts=MASKING),
    "unmasked": partial(trainer_for, save_steps=3),
    "stream": partial(trainer_for, data=Stream(), parts=MASKING, max_steps=5),
    "lora": lambda folder, **more: trainer_for(folder, lora(), **more),
    "best": partial(trainer_for, greater_is_better=True, **BEST),
    "best lora": lambda folder, **more: RUNS["best"](folder, lora(), **more),
    "SFT with lora": partial(trl_trainer, "SFT", adapter=True),
    "DPO": partial(trl_trainer, "DPO"),
}
CASES = rounds(
    [
        ("ddp", "plain"),
        ("ddp", "stream"),
        ("ddp", "DPO"),
        ("fsdp2", "best lora"),
        ("fsdp2", "SFT with lora"),
    ],
    [(layout, name) for layout in ("ddp", "fsdp2") for name in RUNS],
)


def join(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
    gc.freeze()


def build(layout, name, folder):
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    os.environ.pop("ACCELERATE_USE_FSDP", None)
    AcceleratorState._reset_state(reset_partial_state=True)
    if layout == "ddp":
        return RUNS[name](folder)
    # accelerate turns FSDP on only for GPUs, though it runs on CPUs as well.
    PartialState(cpu=True)
    PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
    configured = {"accelerator_config": {"use_configured_state": True}}
    trainer = RUNS[name](folder, fsdp=True, fsdp_config={"version": 2}, **configured)
    assert trainer.is_fsdp_enabled
    return trainer


def killed(rank, root):
    join(rank)
    trainer = build("fsdp2", "plain", root / "killed")
    if rank == 1:
        trainer.add_callback(At(3, partial(os.kill, os.getpid(), signal.SIGKILL)))
    with pytest.raises(RuntimeError, match=r"[Cc]onnection"):
        train(trainer)


def everything(rank, root):
    join(rank)
    found = {}
    for layout, name in CASES:
        ours = broken(partial(build, layout, name, root / layout / name), [3], async_save=True)
        theirs = unbroken(build(layout, name, root / "unmanaged" / layout / name))
        if name.startswith(("SFT", "DPO")):  # TRL logs averages that start afresh at a launch
            del ours["history"], theirs["history"]
        found[layout, name] = compare(ours, theirs)

    expected = unbroken(build("fsdp2", "plain", root / "unmanaged"))
    found["resumed from"] = train(t := build("fsdp2", "plain", root / "killed")).resumed_from.number
    found["killed"] = compare(outcome(t), expected)
    found["is sharded"] = hasattr(next(t.model.parameters()), "full_tensor")

    stopped = build("fsdp2", "plain", root / "stopped")
    if rank == 1:
        stopped.add_callback(At(0, partial(os.kill, os.getpid(), signal.SIGTERM)))
    found["should stop"] = train(stopped, stop_signals=["SIGTERM"], sharded=True).should_stop
    resumed = broken(partial(build, "fsdp2", "plain", root / "stopped"), [], sharded=True)
    found["stopped"] = compare(resumed, expected)

    for layout in ("ddp", "fsdp2"):
        (own := build(layout, "unmasked", root / "own" / layout)).train()
        if rank == 0:
            shutil.rmtree(root / "own" / layout / "checkpoint-4")
        dist.barrier()
        manager = train(trainer := build(layout, "unmasked", root / "own" / layout))
        found[layout, "continued from"] = manager.resumed_from.number
        found[layout, "continued"] = compare(weights(trainer), weights(own))

    for name in ("plain", "SFT with lora"):
        trainer = build("fsdp2", name, root / "exported" / name)
        trainer.args.max_steps = 2
        manager = manage(trainer, export={"formats": ["huggingface"]})
        trainer.train()
        manager.finish()
        if (whole := weights(trainer)) and rank == 0:
            torch.save(whole, root / "exported" / name / "expected.bin")

    train(build("ddp", "plain", root / "resized"), crash_after=2)
    dist.barrier()
    return found


def test_trainers_on_two_ranks(tmp_path):
    launch(killed, tmp_path, survivors=1)
    for found in launch(everything, tmp_path, limit_s=280):
        assert {case: found[case] for case in CASES} == dict.fromkeys(CASES, "same")
        assert found["is sharded"]
        assert found["resumed from"] == 2
        assert found["killed"] == "same"
        assert found["should stop"]
        assert found["stopped"] == "same"
        for layout in ("ddp", "fsdp2"):
            assert found[layout, "continued from"] == 2
            assert found[layout, "continued"] == "same"

    whole, adapter = (tmp_path / "exported" / name for name in ("plain", "SFT with lora"))
    opened = AutoModelForCausalLM.from_pretrained(whole / "export/huggingface")
    assert_same(dict(opened.state_dict()), torch.load(whole / "expected.bin"))
    opened = PeftModel.from_pretrained(llama(), adapter / "export/huggingface")
    assert_same(dict(opened.state_dict()), torch.load(adapter / "expected.bin"))

    saved = torch.load(adapter / "checkpoint-1.pth")["model"]
    assert [key for key in saved if "lora_" not in key] == []

    alone = trainer_for(tmp_path / "resized", parts=MASKING, per_device_train_batch_size=4)
    assert train(alone).resumed_from.number == 1
    assert alone.state.global_step == 4
