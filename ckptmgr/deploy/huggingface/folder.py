"""Publishes a `Servable` as the folder `huggingface`, and loads such a folder."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from itertools import chain
from pathlib import Path

import torch
from torch import nn

from ckptmgr.deploy.entries import Entry, Source, new_entry
from ckptmgr.deploy.huggingface.servable import Servable
from ckptmgr.deploy.manifest import ArtifactFolder
from ckptmgr.deploy.toolchains import require_modules
from ckptmgr.deploy.whole_files import Content

NAME = "huggingface"


def publish(
    servable: Servable,
    dtype: torch.dtype | None,
    files: Iterable[tuple[str, Content]],
    processor_files: Mapping[str, bytes],
    source: Source,
    destination: ArtifactFolder,
) -> Entry:
    """Publish the model's `files`, and its tokenizer's unless the user has put one there."""
    description = servable.description
    adapter = description.get("adapter")
    packages = [name for name in (description["library"], "peft" if adapter else None) if name]
    entry = new_entry("huggingface", source, packages)
    entry["precision"] = ", ".join(sorted(servable.floats(dtype)))
    entry["library"] = description["library"]
    entry["architecture"] = description["architecture"]
    entry["adapter"] = adapter["name"] if adapter else None
    entry["verified"] = True
    entry["max_error"] = 0.0

    if processor_files.keys() & destination.users_files(NAME):
        processor_files = {}
    return destination.publish_folder(NAME, chain(files, processor_files.items()), entry)


def load(path: Path, entry: Entry) -> nn.Module:
    """Return the model. An adapter is put on the base model that its config names."""
    library = "diffusers" if entry.get("library") == "diffusers" else "transformers"
    require_modules("huggingface", library)
    kind = getattr(import_module(library), entry["architecture"])
    model: nn.Module
    with quietly():
        if entry["adapter"]:
            require_modules("huggingface", "peft")
            import peft

            config = peft.PeftConfig.from_pretrained(path)
            base = kind.from_pretrained(config.base_model_name_or_path)
            model = peft.PeftModel.from_pretrained(base, str(path))
        else:
            model = kind.from_pretrained(path)
    return model


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' progress bars."""
    with ExitStack() as stack:
        logging = sys.modules.get("transformers.utils.logging")
        if logging and logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield
