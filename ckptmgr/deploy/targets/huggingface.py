"""A folder that `from_pretrained` opens: a whole model, or a PEFT model's active adapter."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from ckptmgr.deploy.entries import Entry
from ckptmgr.deploy.errors import ParityError, failing_as
from ckptmgr.deploy.job import Built, Job
from ckptmgr.deploy.toolchains import require_modules
from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.index.shards import is_a
from ckptmgr.objects.wrappers import unwrap

_PEFT_PREFIX = "base_model.model."


def require_pretrained(model: nn.Module) -> None:
    """Raise unless the model can write such a folder."""
    if not callable(getattr(bare := unwrap(model), "save_pretrained", None)):
        raise CheckpointError(
            f"The huggingface format needs a model that has save_pretrained, and a "
            f"{type(bare).__name__} has none. Pass the transformers or PEFT model itself, or use "
            "the format safetensors."
        )
    _adapter(bare)


def base_weights(model: nn.Module) -> set[str]:
    """Return the frozen parameters that an adapter's folder has no use for."""
    if not (adapter := _adapter(model)):
        return set()
    # PEFT also saves the embeddings if the adapter targets them, or the vocabulary has grown.
    kept: set[nn.Parameter] = set()
    for name in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):  # it has none
            kept.update(getattr(model, name)().parameters())
    return {
        name
        for name, parameter in model.named_parameters()
        if not (parameter.requires_grad or parameter in kept or adapter in name.split("."))
    }


def build(job: Job) -> Built:
    """Write the folder `huggingface`."""
    model: Any = job.model
    written, adapter = job.scratch() / "written", _adapter(model)
    is_peft = is_a(model, "PeftModel")
    with _quietly():
        model.save_pretrained(written, **{"selected_adapters": [adapter]} if is_peft else {})
    if is_peft and adapter != "default":  # PEFT gives any other name a subfolder
        written /= str(adapter)
    base = model.get_base_model() if is_peft else model
    dtypes = {str(p.dtype).removeprefix("torch.") for p in model.parameters() if not p.is_meta}
    details: Entry = {
        "architecture": type(base).__name__,
        "adapter": adapter,
        "precision": ", ".join(sorted(dtypes)),
    }
    path = written.rename(job.scratch() / "huggingface")
    return Built(path, details, ("transformers", "peft") if adapter else ("transformers",))


def verify(job: Job, path: Path, entry: Entry) -> Entry:
    """Load it as its users will, and compare each tensor with the model's.

    That is done in this process, since the model's class may be the script's own.
    """
    model: Any = job.model
    with failing_as(ParityError, "The huggingface artifact does not load"), _quietly():
        if adapter := entry["adapter"]:
            found, expected = _read_adapter(model, adapter, path)
        else:
            found, expected = type(model).from_pretrained(path).state_dict(), model.state_dict()
    if wrong := [key for key in expected if not _is_same(found.get(key), expected[key])]:
        advice = " Name what is trained outside the adapter in its modules_to_save."
        raise ParityError(
            f"The huggingface artifact, loaded again, differs from the model in "
            f"{join_truncated(wrong)}.{advice if adapter else ''}"
        )
    return {"verified": True, "max_error": 0.0}


def load(path: Path, entry: Entry) -> nn.Module:
    """Return the model. An adapter is put on the base model that its config names."""
    require_modules("huggingface", "transformers", *["peft"] if entry["adapter"] else [])
    import transformers

    kind = getattr(transformers, entry["architecture"])
    with _quietly():
        if not entry["adapter"]:
            return cast(nn.Module, kind.from_pretrained(path))
        import peft

        base = kind.from_pretrained(peft.PeftConfig.from_pretrained(path).base_model_name_or_path)
        return cast(nn.Module, peft.PeftModel.from_pretrained(base, str(path)))


def _adapter(model: Any) -> str | None:
    """Return the name of the active adapter, be it PEFT's own or one from `add_adapter`."""
    if not getattr(model, "peft_config", None):
        return None
    names: list[str] = model.active_adapters
    names = names() if callable(names) else names
    if len(names) != 1:
        raise CheckpointError(
            f"The huggingface format holds one adapter, and {names} are active. Choose one with "
            "set_adapter."
        )
    return names[0]


def _read_adapter(
    model: Any, adapter: str, path: Path
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """Return what PEFT reads from the folder, and what it must hold."""
    import peft

    def unprefixed(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {key.removeprefix(_PEFT_PREFIX): tensor for key, tensor in tensors.items()}

    peft.PeftConfig.from_pretrained(path)
    expected = peft.get_peft_model_state_dict(model, None, adapter, save_embedding_layers=False)
    trained = {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and not {*model.peft_config} & {*name.split(".")}
    }
    return unprefixed(peft.load_peft_weights(str(path), "cpu")), unprefixed(trained | expected)


def _is_same(found: object, expected: object) -> bool:
    if not (isinstance(found, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return found == expected if found is not None else expected is None
    # `from_pretrained` gives a model of mixed dtypes a single one.
    return found.shape == expected.shape and torch.equal(
        found.cpu(), expected.to("cpu", found.dtype)
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' progress bars."""
    with ExitStack() as stack:
        logging = sys.modules.get("transformers.utils.logging")
        if logging and logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield
