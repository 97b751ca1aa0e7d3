"""The folder of a live model."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from ckptmgr.config.export import Precision
from ckptmgr.deploy.entries import Entry, Source
from ckptmgr.deploy.errors import ConversionError, ParityError, failing_as
from ckptmgr.deploy.huggingface import folder
from ckptmgr.deploy.huggingface.conversions import Conversions, as_they_are
from ckptmgr.deploy.huggingface.servable import (
    Servable,
    adapter_tensors,
    tensors_only,
    whole_parts,
)
from ckptmgr.deploy.huggingface.writing import write_weights
from ckptmgr.deploy.job import scratch_folder, undisturbed
from ckptmgr.deploy.manifest import ArtifactFolder
from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.index.shards import is_a
from ckptmgr.objects.huggingface import Description, describe, is_pretrained
from ckptmgr.objects.huggingface.adapters import (
    active_adapter,
    as_peft_saves,
    embedding_layers,
    has_adapter,
)
from ckptmgr.objects.huggingface.models import Model, conversion_rules, library_of
from ckptmgr.objects.packed import flattened
from ckptmgr.objects.wrappers import unwrap


def require_pretrained(model: nn.Module) -> None:
    """Raise unless the model can have such a folder."""
    root = unwrap(model)
    if not is_pretrained(root):
        raise CheckpointError(
            f"The huggingface format needs a model with a config, and a {type(root).__name__} has "
            "none. Pass the transformers, PEFT or diffusers model itself, or use the format "
            "safetensors."
        )
    if has_adapter(root):
        active_adapter(root)


def base_weights(model: nn.Module) -> set[str]:
    """Return the keys of the frozen parameters that an adapter's folder has no use for."""
    if not has_adapter(model):
        return set()
    adapter = active_adapter(model)
    embeddings = {id(p) for layer in embedding_layers(model) for p in layer.parameters()}
    found = set()
    for key, parameter in model.named_parameters():
        if not (
            parameter.requires_grad or id(parameter) in embeddings or adapter in key.split(".")
        ):
            found.add(key)
    return found


def export_model(
    model: nn.Module,
    precision: Precision,
    processor_files: Mapping[str, bytes],
    source: Source,
    header: Mapping[str, str],
    destination: ArtifactFolder,
) -> Entry:
    """Write, check and publish the folder of a private copy, whose weights stay as they are."""
    with undisturbed(torch.device("cpu")), scratch_folder() as scratch:
        with failing_as(ConversionError, "Cannot convert the model to huggingface"):
            _write_code_and_card(model, scratch)
            servable = _servable(model)
            servable = servable._replace(header={**servable.header, **header})
            dtype = servable.dtype_for(precision)
            for name, text in servable.configs(dtype).items():
                (scratch / name).write_bytes(text)
            list(write_weights(servable, dtype, scratch))
        if not has_adapter(model):
            _check_by_loading(model, dtype, scratch)
        files = [(path.name, path) for path in sorted(scratch.iterdir())]
        return folder.publish(servable, dtype, files, processor_files, source, destination)


def _write_code_and_card(model: Model, scratch: Path) -> None:
    """Write what `save_pretrained` takes from elsewhere than the config and the weights."""
    if is_a(model, "PeftModel"):
        model.create_or_update_model_card(str(scratch))
    elif library_of(model) == "transformers" and model._auto_class and not has_adapter(model):
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, scratch, config=model.config)
        if model.config._auto_class:
            custom_object_save(model.config, scratch, config=model.config)


def _servable(model: Model) -> Servable:
    description = describe(model)
    weights = model.state_dict()
    if "adapter" in description:
        tensors = adapter_tensors(description, weights)
        if "needs_model" in description:
            tensors |= tensors_only(_computed_adapter(model, description))
        return Servable(description, as_they_are(tensors))

    header: Mapping[str, str] = {}
    if "needs_model" in description:
        weights, header = _packed_by_quantizer(model)
    conversions = Conversions(conversion_rules(model), model.config)
    return Servable(description, whole_parts(description, weights, conversions), header)


def _computed_adapter(model: Model, description: Description) -> dict[str, object]:
    import peft

    name = description["adapter"]["name"]
    saved = peft.get_peft_model_state_dict(model.eval(), None, name, save_embedding_layers=False)
    return {as_peft_saves(model, key): value for key, value in saved.items()}


def _packed_by_quantizer(model: Model) -> tuple[Mapping[str, object], dict[str, str]]:
    pack = model.hf_quantizer.get_state_dict_and_metadata
    if library_of(model) == "diffusers":
        weights, header = pack(model.state_dict(), safe_serialization=True)
    else:
        weights, header = pack(model)
    return weights or model.state_dict(), {key: str(value) for key, value in header.items()}


def _check_by_loading(model: Model, dtype: torch.dtype | None, path: Path) -> None:
    """Load it as its users will. That is done here, since the class may be the script's own."""
    with failing_as(ParityError, "The huggingface artifact does not load"), folder.quietly():
        found = flattened(type(model).from_pretrained(path).state_dict())
    expected = flattened(model.state_dict())
    if wrong := [key for key in expected if not _is_same(found.get(key), expected[key], dtype)]:
        raise ParityError(
            f"The huggingface artifact, loaded again, differs from the model in "
            f"{join_truncated(wrong)}."
        )


def _is_same(found: object, expected: object, dtype: torch.dtype | None) -> bool:
    if not isinstance(expected, torch.Tensor):
        return found == expected
    if not isinstance(found, torch.Tensor) or found.shape != expected.shape:
        return False
    if dtype and expected.is_floating_point():
        expected = expected.to(dtype)
    # `from_pretrained` gives a model of mixed dtypes a single one.
    return torch.equal(found.cpu(), expected.to("cpu", found.dtype))
