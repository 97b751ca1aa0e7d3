"""Trainers under DeepSpeed, on two real processes."""

from functools import partial

import accelerate
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from tests.cli.conftest import Cli
from tests.deepspeed.jobs import local_state, noting, start_deepspeed
from tests.distributed.launch import collect_codes, launch
from tests.helpers import assert_same
from tests.integrations.transformers.trainers import (
    llama,
    lora,
    masking,
    outcome,
    train,
    trainer_for,
)
from tests.trials import rounds

pytestmark = pytest.mark.libraries

BEST = {
    "eval_strategy": "steps",
    "eval_steps": 1,
    "load_best_model_at_end": True,
    "greater_is_better": True,
}
IN_THE_CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": 4}},
}
RUNS = {
    "plain": {},
    "in the config": {"config": IN_THE_CONFIG, "warmup_steps": 4},
    "best": BEST,
    "best lora": {"adapter": True, **BEST},
}
CASES = rounds(
    [(2, "in the config"), (3, "plain"), (3, "best lora")],
    [(stage, name) for stage in range(4) for name in RUNS],
)


def build(stage, base, folder, *, config=None, adapter=False, **arguments):
    from accelerate.state import AcceleratorState
    from transformers import TrainingArguments

    AcceleratorState._reset_state(reset_partial_state=True)
    settings = {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000},
        **(config or {}),
    }
    arguments |= {"deepspeed": settings, "bf16": True, "use_cpu": False}
    # While such arguments exist, transformers builds a model in ZeRO-3's slices.
    in_force = TrainingArguments(str(folder), **arguments)
    model = AutoModelForCausalLM.from_pretrained(base)
    assert hasattr(model.lm_head.weight, "ds_tensor") == (stage == 3)
    torch.manual_seed(0)
    model = lora(model) if adapter else model
    trainer = trainer_for(folder, model, parts={"data_collator": masking}, **arguments)
    assert trainer.is_deepspeed_enabled
    del in_force
    return trainer


def result(trainer, with_optimizer):
    state = local_state(trainer.model_wrapped)
    history = outcome(trainer)["history"]
    del history[-1]["total_flos"]  # under stage 3, it counts the parameters that happen to be whole
    return history, state if with_optimizer else state["parameters"]


def crash_and_resume(rank, root):
    start_deepspeed()
    # Trainer turns DeepSpeed on only for GPUs, though it runs on CPUs as well.
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    accelerate.state.get_torch_accelerator_backend = lambda: ("cpu", False)
    accelerate.state.get_distributed_backend = lambda device_type: "gloo"
    said = collect_codes()
    for stage, name in CASES:
        with noting((stage, name)):
            folder = root / f"{stage} {name}"
            trainer = partial(build, stage, root / "base", **RUNS[name])
            unmanaged = trainer(folder / "unmanaged")
            unmanaged.train()
            train(trainer(folder), crash_after=3, async_save=True)
            resumed = trainer(folder)
            assert train(resumed, async_save=True).resumed_from.number == 2
            # To load the best model, Trainer itself takes DeepSpeed back to that step.
            is_last = "best" not in name
            assert_same(result(resumed, is_last), result(unmanaged, is_last))
            assert said == [], said


def test_a_trainer_under_deepspeed_resumes_exactly_and_its_checkpoint_is_served(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    launch(crash_and_resume, tmp_path, limit_s=rounds(280, 3000))

    adapter = torch.load(tmp_path / "3 best lora/checkpoint-3.pth")["model"]
    assert [key for key in adapter if "lora_" not in key] == []

    Cli()("export", tmp_path / "3 plain", tmp_path / "out", "-f", "huggingface")
    served = AutoModelForCausalLM.from_pretrained(tmp_path / "out/huggingface", dtype=torch.float32)
    saved = torch.load(tmp_path / "3 plain/checkpoint-3.pth")["model"]
    assert_same(dict(served.state_dict()), dict(saved))

    alone = trainer_for(tmp_path / "3 plain", num_train_epochs=3, per_device_train_batch_size=4)
    assert train(alone).resumed_from.number == 3
    assert alone.state.global_step == 6
