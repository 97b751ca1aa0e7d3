"""`ckptmgr export -f huggingface`: its memory at two sizes, and what storing a config costs."""

import io
import json
import shutil
import time
from contextlib import redirect_stdout
from functools import partial

import torch

from benchmarks.contenders import OURS
from benchmarks.measure import Results
from ckptmgr import CheckpointManager
from ckptmgr.cli.commands import main
from ckptmgr.objects.huggingface import Descriptions
from tests.distributed.launch import launch

SMALL = "Export to huggingface, 0.32 GB"
LARGE = "Export to huggingface, 3.2 GB"
WITH_MODEL = "ckptmgr, with --model"
CONFIG = "recording a config at a save"


def llama(layers):
    """Its largest tensors are the embeddings, of 33 MB, however many layers it has."""
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 8000}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes)
    return transformers.LlamaForCausalLM(config)


small = partial(llama, 5)
large = partial(llama, 61)
FACTORIES = {SMALL: "small", LARGE: "large"}


def export(rank, root, task, name):
    """Run the command in a process of its own, whose imports are not counted."""
    import ckptmgr.cli.exporting  # noqa: F401

    arguments = ["export", str(root / "run"), str(root / "out"), "-fhuggingface", "--json"]
    if name == WITH_MODEL:
        llama(1)
        arguments.append(f"--model={__name__}:{FACTORIES[task]}")
    results = Results()
    with redirect_stdout(io.StringIO()) as printed, results.timing(task, name):
        main(arguments, standalone_mode=False)
    assert json.loads(printed.getvalue())[0]["verified"]
    shutil.rmtree(root / "out")
    return results.plain()


def time_the_config(results, repeats):
    """A resume describes the model, and each save then looks for a change."""
    with torch.device("meta"):
        model = llama(80)
    descriptions = Descriptions()
    assert "files" in descriptions.of(model)[""]
    for _ in range(repeats):
        start = time.perf_counter()
        descriptions.of(model)
        results.add(CONFIG, OURS, seconds=time.perf_counter() - start)


def serving(results, root, repeats):
    for task, build in [(SMALL, small), (LARGE, large)]:
        CheckpointManager(root / "run", model=build()).save(0)
        for name in (OURS, WITH_MODEL):
            results.add_ranks(launch(export, root, task, name, size=1, limit_s=600))
        shutil.rmtree(root / "run")
    time_the_config(results, repeats)
