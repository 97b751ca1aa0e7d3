"""Undoes what transformers did to a model's weights as it loaded them, a few tensors at a time.

It renames some, and merges others, such as Mixtral's experts. Its own rules do the work here. No
model or config is built from a checkpoint, since a constructor may fetch what a setting names.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ckptmgr.deploy.errors import ConversionError
from ckptmgr.deploy.toolchains import require_modules
from ckptmgr.objects.huggingface.models import Rule, describe_rule
from ckptmgr.objects.huggingface.records import Conversion, Description
from ckptmgr.serialization.lazy import LazyTensor

Tensor = torch.Tensor | LazyTensor
Convert = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]


class TensorSpec(NamedTuple):
    """A tensor without its values."""

    dtype: torch.dtype
    shape: torch.Size

    @property
    def nbytes(self) -> int:
        """The size of its values."""
        return self.shape.numel() * self.dtype.itemsize


class TensorGroup(NamedTuple):
    """Tensors that must be in memory together, and what the file gets from them."""

    inputs: dict[str, Tensor]
    outputs: dict[str, TensorSpec]
    convert: Convert = dict

    @classmethod
    def of(cls, key: str, tensor: Tensor) -> "TensorGroup":
        """Return the part that writes one tensor as it is."""
        return cls({key: tensor}, {key: TensorSpec(tensor.dtype, tensor.shape)})

    def layout(self, dtype: torch.dtype | None) -> dict[str, TensorSpec]:
        """Return the outputs, once the floats are cast to `dtype`."""
        found = dict(self.outputs)
        for key, form in self.outputs.items():
            if dtype and form.dtype.is_floating_point:
                found[key] = TensorSpec(dtype, form.shape)
        return found


def as_they_are(tensors: Mapping[str, Tensor]) -> list[TensorGroup]:
    """Return a part for each tensor."""
    return [TensorGroup.of(key, tensor) for key, tensor in tensors.items()]


class Conversions(NamedTuple):
    """A model's rules, and its config, which some of them consult."""

    rules: Sequence[Rule] = ()
    config: object = None

    @classmethod
    def recorded_in(cls, description: Description) -> "Conversions":
        """Find the rules that a checkpoint lists among those of this transformers."""
        if not description.get("conversions"):
            return cls()
        require_modules("huggingface", "transformers")
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        known: list[Rule] = []
        for table in description["tables"]:
            known += get_checkpoint_conversion_mapping(table) or []
        rules = [_find_rule(wanted, known) for wanted in description["conversions"]]
        return cls(rules, _inert_config(json.loads(description["files"]["config.json"])))

    def undo(self, tensors: Mapping[str, Tensor]) -> list[TensorGroup]:
        """Return the parts to write. A trial on the meta device shows what each one gives."""
        if not self.rules:
            return as_they_are(tensors)
        from transformers.core_model_loading import revert_weight_conversion

        blanks = {k: torch.empty(t.shape, dtype=t.dtype, device="meta") for k, t in tensors.items()}
        model = SimpleNamespace(
            _weight_conversions=list(self.rules),
            config=self.config,
            get_parameter=blanks.__getitem__,
        )
        convert: Convert = partial(revert_weight_conversion, model)
        trial = convert(blanks)
        new_names = {id(blank): key for key, blank in trial.items()}

        parts = []
        for group in self._groups(list(tensors)):
            if all(id(blanks[key]) in new_names for key in group):
                parts += [TensorGroup.of(new_names[id(blanks[key])], tensors[key]) for key in group]
                continue
            results = convert({key: blanks[key] for key in group})
            outputs = {key: TensorSpec(each.dtype, each.shape) for key, each in results.items()}
            parts.append(TensorGroup({key: tensors[key] for key in group}, outputs, convert))
        if sorted(key for part in parts for key in part.outputs) != sorted(trial):
            raise ConversionError("transformers cannot convert these weights a few at a time.")
        return parts

    def _groups(self, keys: list[str]) -> list[list[str]]:
        """Group the keys whose tensors one rule takes together."""
        from transformers.core_model_loading import WeightConverter, rename_source_key

        converters = [rule for rule in reversed(self.rules) if isinstance(rule, WeightConverter)]
        reverses = [rule.reverse_transform() for rule in converters]
        groups = defaultdict(list)
        for key in keys:
            name, _ = rename_source_key(key, [], reverses)
            groups[name].append(key)
        return list(groups.values())


def _find_rule(wanted: Conversion, known: Sequence[Rule]) -> Rule:
    from transformers.core_model_loading import WeightRenaming

    if wanted["kind"] == "WeightRenaming":  # it may be the script's own, from `key_mapping`
        known = [WeightRenaming(list(wanted["sources"]), list(wanted["targets"]))]
    for candidate in known:
        rule = copy.deepcopy(candidate)
        rule.scope_prefix = wanted["scope_prefix"]
        rule.base_model_prefix = wanted["base_model_prefix"]
        if describe_rule(rule) == wanted:
            return rule
    raise ConversionError(
        f"The model's weights were converted from {wanted['sources']} by a rule that this "
        "transformers lacks. Install the release that trained it, or pass --model."
    )


def _inert_config(settings: Mapping[str, Any], kind: Any = None) -> object:
    """Return one of transformers' own configs with these attributes, and run no constructor."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    if settings.get("model_type") in CONFIG_MAPPING:
        kind = CONFIG_MAPPING[settings["model_type"]]
    elif not (isinstance(kind, type) and issubclass(kind, PreTrainedConfig)):
        kind = PreTrainedConfig
    config = object.__new__(kind)
    vars(config).update(settings)
    for name, inner_kind in kind.sub_configs.items():
        if isinstance(settings.get(name), dict):
            vars(config)[name] = _inert_config(settings[name], inner_kind)
    return config
