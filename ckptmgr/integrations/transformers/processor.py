"""The files of a Trainer's tokenizer or processor, which each checkpoint carries for an export."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from transformers import Trainer

from ckptmgr.logs import warn


def processor_files(trainer: Trainer) -> dict[str, torch.Tensor]:
    """Return the bytes of each file by name, as rank 0 has them. Every rank calls this."""
    files = _written_by(trainer) if trainer.is_world_process_zero() else {}
    (files,) = broadcast_object_list([files])
    # As tensors they stay out of the pickle, which every save builds and every open reads.
    return {name: torch.from_numpy(np.frombuffer(d, np.uint8).copy()) for name, d in files.items()}


def _written_by(trainer: Trainer) -> dict[str, bytes]:
    processor = trainer.processing_class
    if processor is None:  # Trainer's own save looks here too
        processor = getattr(trainer.data_collator, "tokenizer", None)
    if processor is None:
        return {}
    with tempfile.TemporaryDirectory(prefix="ckptmgr-tokenizer-") as folder:
        try:
            processor.save_pretrained(folder)
        except Exception as error:  # training does not depend on it
            warn(
                "tokenizer-not-stored",
                f"The {type(processor).__name__} cannot be saved, so an export will lack it: "
                f"{error!r}",
            )
            return {}
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
