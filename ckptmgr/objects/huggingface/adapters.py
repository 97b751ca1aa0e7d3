"""Describes a model's active PEFT adapter, by which of its tensors PEFT would save."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ckptmgr.errors import CheckpointError
from ckptmgr.index.shards import is_a
from ckptmgr.objects.fsdp import is_trainable
from ckptmgr.objects.huggingface.models import Model, class_of, library_of
from ckptmgr.objects.huggingface.records import Adapter, Description, config_text
from ckptmgr.objects.internals import unsaved_names
from ckptmgr.objects.module_tree import named_buffers, named_parameters

PEFT_PREFIX = "base_model.model."
PROMPT = "prompt_embeddings"
ENCODERS = {"P_TUNING": "PromptEncoder", "PREFIX_TUNING": "PrefixEncoder"}
"""PEFT's module that turns the trained weights into the prompt, for the methods that have one."""

PeftConfig = Any


def has_adapter(model: nn.Module) -> bool:
    """Tell whether this is a `PeftModel`, or a pretrained model after its `add_adapter`."""
    if library_of(model):
        return bool(getattr(model, "_hf_peft_config_loaded", False) and model.peft_config)
    return "peft_type" in vars(model) and is_a(model, "PeftModel")


def active_adapter(model: Model) -> str:
    """Return the name of the one active adapter, in a model that `has_adapter`."""
    names = model.active_adapters
    if callable(names):
        names = names()
    if len(names) != 1:
        raise CheckpointError(
            f"The huggingface format holds one adapter, and {names} are active. Choose one with "
            "set_adapter."
        )
    return str(names[0])


def describe_adapter(model: Model) -> Description:
    """Return the description of a model that `has_adapter`."""
    name = active_adapter(model)
    base = model.get_base_model() if is_a(model, "PeftModel") else model
    with _copied_config(model, name) as config:
        keys = _prompt_keys(model, name) if config.is_prompt_learning else _layer_keys(model, name)
    description: Description = {
        "library": library_of(base),
        "architecture": class_of(base).__name__,
        "files": {"adapter_config.json": _adapter_config(config, base)},
        "adapter": _adapter(model, base, name, keys or {}),
    }
    if keys is None:
        description["needs_model"] = "PEFT computes this kind of adapter as it saves it"
    return description


def as_peft_saves(model: Model, key: str) -> str:
    """Return a key with the prefix that a `PeftModel` has, and a model with `add_adapter` lacks."""
    return key if is_a(model, "PeftModel") else PEFT_PREFIX + key


def traced_through_save(
    model: Model, name: str, shapes: Mapping[str, torch.Size]
) -> dict[str, str | None]:
    """Map each key that PEFT saves to the model's, by passing empty tensors through its save.

    A value that PEFT computes as it saves has None. This is not for a prompt's adapter.
    """
    import peft

    blanks = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    origins = {id(blank): key for key, blank in blanks.items()}
    saved = peft.get_peft_model_state_dict(model, blanks, name, save_embedding_layers=False)
    return {key: origins.get(id(value)) for key, value in saved.items()}


def head_keys(name: str, keys: Iterable[str]) -> dict[str, str]:
    """Map the keys that PEFT saves for an adapter's `modules_to_save` to the model's."""
    head = f".modules_to_save.{name}."
    return {key.replace(head, "."): key for key in keys if head in key}


def prompt_key(name: str) -> str:
    """Return the model's key for what an adapter's file has as `PROMPT`."""
    return f"prompt_encoder.{name}.embedding.weight"


def embedding_layers(model: Model) -> list[nn.Module]:
    """Return a pretrained model's input and output embeddings, as far as it has any."""
    layers = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        try:
            layer = getattr(model, getter)()
        except (AttributeError, NotImplementedError):  # as for a model of images
            continue
        if isinstance(layer, nn.Module):
            layers.append(layer)
    return layers


def may_be_resized(model: Model) -> bool:
    """Tell whether a transformers model's vocabulary may differ from the one that it came with."""
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    if size is None:
        return False
    if not model.name_or_path:  # it was built from a config, and inner modules recall its size
        return any(vars(module).get("vocab_size", size) != size for module in model.modules())
    try:
        original = type(model.config).from_pretrained(model.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return True
    return bool(getattr(original.get_text_config(), "vocab_size", None) != size)


@contextmanager
def _copied_config(model: Model, name: str) -> Iterator[PeftConfig]:
    """PEFT's save changes the config of some adapters, which must not reach training."""
    original = model.peft_config[name]
    model.peft_config[name] = copy.deepcopy(original)
    try:
        yield model.peft_config[name]
    finally:
        model.peft_config[name] = original


def _adapter_config(config: PeftConfig, base: nn.Module) -> str:
    settings = config.to_dict()
    settings["inference_mode"] = True
    if settings["base_model_name_or_path"] is None:
        settings["base_model_name_or_path"] = vars(base).get("name_or_path") or None
    if settings["task_type"] is None:
        kind = class_of(base)
        settings["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    return config_text(settings)


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return much the same as `state_dict`, which may need the other ranks."""
    found: dict[str, torch.Tensor] = dict(named_parameters(model))
    for key, buffer in named_buffers(model):
        path, _, name = key.rpartition(".")
        if name not in unsaved_names(model.get_submodule(path)):
            found[key] = buffer
    return found


def _layer_keys(model: Model, name: str) -> dict[str, str] | None:
    """Return the model's key for each that PEFT saves, unless it does more than pick and rename."""
    shapes = {key: tensor.shape for key, tensor in _tensors(model).items()}
    try:
        origins = traced_through_save(model, name, shapes)
    except (RuntimeError, NotImplementedError):  # it has asked for a value
        return None
    keys = {}
    for key, origin in origins.items():
        if origin is None:
            return None
        keys[as_peft_saves(model, key)] = origin
    return keys


def _prompt_keys(model: Model, name: str) -> dict[str, str] | None:
    """PEFT's own save would run the prompt's encoder, so this goes by the names."""
    keys = head_keys(name, _tensors(model))
    if _encoder_prefix(model, name):
        return keys
    if list(_tensors(model.prompt_encoder[name])) == ["embedding.weight"]:
        return keys | {PROMPT: prompt_key(name)}
    return None


def _encoder_prefix(model: Model, name: str) -> str | None:
    if model.peft_config[name].peft_type not in ENCODERS:
        return None
    has_layers = len(_tensors(model.prompt_encoder[name])) > 1
    return f"prompt_encoder.{name}." if has_layers else None


def _adapter(model: Model, base: Model, name: str, keys: Mapping[str, str]) -> Adapter:
    is_resized = library_of(base) == "transformers" and may_be_resized(base)
    embeddings = _embedding_keys(model, base, is_resized)
    saved = {*keys.values(), *embeddings.values()}
    return {
        "name": name,
        "keys": {**keys, **embeddings},
        "optional": [] if is_resized else list(embeddings),
        "encoder": _encoder_prefix(model, name),
        "omitted": _trained_outside(model, saved),
    }


def _embedding_keys(model: Model, base: Model, is_resized: bool) -> dict[str, str]:
    """PEFT also saves the embeddings if the adapter targets them, or they have been resized."""
    layers = embedding_layers(base)
    if not is_resized:
        layers = [layer for layer in layers if is_a(layer, "BaseTunerLayer")]
    prefixes = []
    for prefix, part in model.named_modules():
        if any(part is layer for layer in layers):
            inside = ".base_layer" if is_a(part, "BaseTunerLayer") else ""
            if not is_a(part, "ModulesToSaveWrapper"):  # whose trained copy takes its place
                prefixes.append(f"{prefix}{inside}.")
    keys = [key for key in _tensors(model) if key.startswith(tuple(prefixes))]
    return {as_peft_saves(model, key): key for key in keys if not _is_an_adapters(model, key)}


def _trained_outside(model: Model, saved: set[str]) -> list[str]:
    parameters = dict(named_parameters(model))
    saved_ids = {id(parameters[key]) for key in saved if key in parameters}
    found = []
    for key, parameter in parameters.items():
        is_saved = id(parameter) in saved_ids or _is_an_adapters(model, key)
        if is_trainable(parameter) and not is_saved:
            found.append(key)
    return found


def _is_an_adapters(model: Model, key: str) -> bool:
    return not model.peft_config.keys().isdisjoint(key.split("."))
