"""Describes a whole transformers or diffusers model."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from torch import nn

from ckptmgr.objects.huggingface.records import Conversion, Description, config_text
from ckptmgr.objects.module_tree import named_parameters

Model = Any
"""One of those libraries' modules. They have no types that can be imported for free."""
Rule = Any
"""A `WeightTransform` of transformers."""

_BASE_CLASSES = {
    ("transformers.modeling_utils", "PreTrainedModel"): "transformers",
    ("diffusers.models.modeling_utils", "ModelMixin"): "diffusers",
}
_UNSAVED_BY_DIFFUSERS = ("_ignore_files", "_use_default_values", "_pre_quantization_dtype")
_PLAIN_QUANTIZERS = ("HfQuantizer.", "DiffusersQuantizer.")


def library_of(model: nn.Module) -> str | None:
    """Return `transformers` or `diffusers`, if this is one of that library's models."""
    kind: type = type(model)
    return _library_of_class(kind)


@lru_cache(1024)
def _library_of_class(kind: type) -> str | None:
    for base in kind.__mro__:
        if library := _BASE_CLASSES.get((base.__module__, base.__name__)):
            return library
    return None


def class_of(model: nn.Module) -> type:
    """Return a model's own class, and not the one that FSDP2 has derived from it."""
    kind = type(model)
    if kind.__name__ == f"FSDP{kind.__bases__[-1].__name__}":
        return kind.__bases__[-1]
    return kind


def describe_model(model: Model) -> Description:
    """Return the description of a model that has no adapter."""
    if library_of(model) == "diffusers":
        description = _describe_diffusers(model)
    else:
        description = _describe_transformers(model)
    description["library"] = library_of(model)
    description["architecture"] = class_of(model).__name__
    if quantizer := getattr(model, "hf_quantizer", None):
        description["is_quantized"] = True
        packing = getattr(quantizer, "get_state_dict_and_metadata", None)
        if packing and not packing.__qualname__.startswith(_PLAIN_QUANTIZERS):
            description["needs_model"] = "its quantizer packs the weights as it saves them"
    return description


def conversion_rules(model: Model) -> list[Rule]:
    """Return the rules that `save_pretrained` would undo: those of the load, or the usual ones."""
    if library_of(model) != "transformers":
        return []
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return list(used)
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # before version 5, files had the model's own keys
        return []
    usual = get_model_conversion_mapping(model, add_legacy=False)
    return [rule for rule in usual if type(rule).__name__ != "PrefixChange"]


def describe_rule(rule: Rule) -> Conversion:
    """Return what it takes to find a rule again."""
    return {
        "kind": type(rule).__name__,
        "sources": list(rule._original_source_patterns),
        "targets": list(rule._original_target_patterns),
        "operations": [type(each).__name__ for each in getattr(rule, "operations", ())],
        "scope_prefix": rule.scope_prefix,
        "base_model_prefix": rule.base_model_prefix,
    }


def _describe_diffusers(model: Model) -> Description:
    config = {key: value for key, value in model.config.items() if key not in _UNSAVED_BY_DIFFUSERS}
    config["_class_name"] = class_of(model).__name__
    config["_diffusers_version"] = sys.modules["diffusers"].__version__
    return {"files": {"config.json": config_text(config)}}


def _describe_transformers(model: Model) -> Description:
    config = json.loads(model.config.to_json_string())
    config.pop("transformers_weights", None)  # the name of the file that it was loaded from
    config["architectures"] = [class_of(model).__name__]
    files = {"config.json": config_text(config)}
    if model.can_generate():
        generation = model.generation_config.to_diff_dict()
        generation.pop("compile_config", None)
        files["generation_config.json"] = config_text(generation)

    description: Description = {
        "files": files,
        "omitted": sorted({*_tied_duplicates(model), *(model._keys_to_ignore_on_save or ())}),
    }
    if rules := conversion_rules(model):
        description["conversions"] = [describe_rule(rule) for rule in rules]
        description["tables"] = list(dict.fromkeys(_table_names(model)))
    return description


def _tied_duplicates(model: Model) -> Iterator[str]:
    """Yield the keys of the weights that `from_pretrained` ties to another, as they are now."""
    patterns = []
    for prefix, part in model.named_modules():
        for key in getattr(part, "_tied_weights_keys", None) or ():
            patterns.append(f"{prefix}.{key}" if prefix else key)

    keys_by_tensor = defaultdict(list)
    for key, parameter in named_parameters(model):
        keys_by_tensor[id(parameter)].append(key)
    for keys in keys_by_tensor.values():
        if len(keys) > 1:
            tied = [key for key in sorted(keys) if any(re.search(each, key) for each in patterns)]
            yield from tied[: len(keys) - 1]


def _table_names(model: Model) -> Iterator[str]:
    for part in model.modules():
        if library_of(part) == "transformers":
            yield class_of(part).__name__
            yield part.config.model_type
    yield "legacy"
