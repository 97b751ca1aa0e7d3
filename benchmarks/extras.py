"""What it adds to a save's pause to look for state outside the state dicts."""

import logging
import time

import torch

from benchmarks.contenders import OURS
from benchmarks.measure import rounds
from ckptmgr import CheckpointManager
from ckptmgr.objects.extras.saving import ExtrasSave
from ckptmgr.serialization.plain import to_plain
from ckptmgr.threads import collector_paused

LLAMA = "looking for extras, 80 layers"
TENFOLD = "looking for extras, 800 layers"
REFERRING = "looking for extras, 80 layers that refer to a dataset, a logger and a Trainer"


class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = [{"input_ids": [index % 9]} for index in range(1_000_000)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def llama(layers):
    """Its layers are narrow, since only their number counts here."""
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes)
    return transformers.LlamaForCausalLM(config)


def referring(root):
    import transformers

    model = llama(80)
    model.data = Samples()
    model.log = logging.getLogger(__name__)
    arguments = transformers.TrainingArguments(root / "trainer", use_cpu=True, report_to=[])
    model.trainer = transformers.Trainer(model, arguments, train_dataset=model.data)
    return model


def stepped_manager(model, folder):
    """The gradients are left in place, so that a save must find out that a step has used them."""
    optimizer = torch.optim.AdamW(model.parameters())
    manager = CheckpointManager(folder, model=model, optimizer=optimizer)
    manager.resume()
    ids = torch.arange(4)[None]
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    return manager


def added_seconds(manager):
    """Time all that a save does with the captured states, less what it would do without extras."""
    registry = manager._registry
    with registry.one_inventory(), collector_paused():
        registry.device()  # a save takes the inventory in any case
        states = {name: handler.capture() for name, handler in registry.handlers.items()}
        start = time.perf_counter()
        for name, state in states.items():
            to_plain(state, name, {})
        middle = time.perf_counter()
        manager._extras.refresh()
        saving = ExtrasSave(manager._extras)
        for name, state in states.items():
            saving.add(name, state, {})
        saving.metadata()
        return (time.perf_counter() - middle) - (middle - start)


def extras(results, root, repeats):
    models = {LLAMA: llama(80), TENFOLD: llama(800), REFERRING: referring(root)}
    managers = {task: stepped_manager(model, root / task) for task, model in models.items()}
    for task, manager in rounds(managers, 5 * repeats):
        results.add(task, OURS, seconds=added_seconds(manager))
    for task in (LLAMA, REFERRING):
        managers[task].save(0)
        results.add(task, OURS, bytes=managers[task].checkpoints()[0].size)
