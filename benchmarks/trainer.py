"""A Hugging Face Trainer: the time that a save blocks training, with `manage` and without."""

import shutil
from contextlib import ExitStack

import torch

from benchmarks.contenders import OURS
from benchmarks.measure import rounds

OWN = "Trainer's own save"
POLICIES = {OWN: None, OURS: {"async_save": True}}
WHOLE = "Trainer blocked by a save"
LORA = "Trainer blocked by a save, with LoRA"


def train(results, task, name, model, folder):
    """Take two steps, and time the save after each. The first is listed apart."""
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    from ckptmgr.integrations.transformers import manage

    class Stopwatch(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            first = ", the first" if state.global_step == 1 else ""
            timing.enter_context(results.timing(task + first, name, needs_bytes=size))

        def on_save(self, args, state, control, **_):
            timing.close()
            if manager:  # in a real run, the minutes until the next save see to this
                manager.wait()

    size = 12 * sum(p.numel() for p in model.parameters() if p.requires_grad)
    ids = torch.arange(8)
    timing = ExitStack()
    policy = POLICIES[name]
    arguments = TrainingArguments(
        str(folder), max_steps=2, save_steps=1, use_cpu=True, disable_tqdm=True
    )
    trainer = Trainer(
        model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}], callbacks=[Stopwatch()]
    )
    trainer.remove_callback(PrinterCallback)
    manager = None if policy is None else manage(trainer, **policy)
    trainer.train()
    if manager:
        manager.close()
    assert len([*folder.glob("checkpoint-*")]) == 2, f"{name} did not save"
    shutil.rmtree(folder)


def trainer(results, root, repeats):
    """DistilGPT2's shape with AdamW, whose checkpoint has 1 GB; and a LoRA adapter on it."""
    import peft
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    for name, _ in rounds(POLICIES, repeats):
        train(results, WHOLE, name, model, root / "run")
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    for name, _ in rounds(POLICIES, repeats):
        train(results, LORA, name, model, root / "run")
