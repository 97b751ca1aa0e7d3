"""Asks transformers and PEFT how the files that they publish map onto one of their models.

Neither is imported unless the model is theirs. All of this runs on the one rank that has opened the
checkpoint, so it calls no `state_dict`, which may need the other ranks.
"""

import copy
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import nn

from ckptmgr.catalog.foreign_names import natural_order
from ckptmgr.errors import MismatchError, join_truncated
from ckptmgr.formats import keys
from ckptmgr.formats.reader import CheckpointReader
from ckptmgr.logs import warn
from ckptmgr.objects.huggingface.adapters import (
    PEFT_PREFIX,
    PROMPT,
    head_keys,
    prompt_key,
    traced_through_save,
)
from ckptmgr.objects.huggingface.models import Model, Rule, library_of
from ckptmgr.objects.wrappers import bare, parts, unwrap
from ckptmgr.serialization.lazy import LazyTensor, TensorReader, fill, is_tensor, read

# The settings that change what an adapter computes, and not the shapes of its weights.
_SCALING = re.compile(r"(.*_)?alpha(_pattern)?|use_rslora|scaling")


class ConvertedWeights(NamedTuple):
    """A file's weights, still unread, under a model's keys."""

    values: Mapping[str, object]
    adapter_keys: Collection[str] | None = None
    """If they are an adapter, the model's keys that it must fill. The rest is its base model."""


def convert(
    saved: Mapping[str, object], module: nn.Module, source: CheckpointReader
) -> ConvertedWeights:
    """Return `saved` as the library that owns `module` would load it. Other keys stay as is."""
    model: Model = unwrap(module)
    has_adapter = bool(getattr(model, "peft_config", None))
    if not (has_adapter or source.adapter_config or _is_transformers(model)):
        return ConvertedWeights(saved)
    own = keys.shapes_in(model).keys()
    values = {new: saved[old] for old, new in keys.unwrapped(saved, own).items()}
    if has_adapter and not values.keys() <= own:
        adapter = _adapter(values, model, source)
        if adapter is not None:
            return adapter
    shares_no_key = own.isdisjoint(values)
    if source.adapter_config and not has_adapter and shares_no_key:
        raise MismatchError(
            f"{source.location} holds a PEFT adapter, and the model has none. Add one with "
            "peft.get_peft_model(model, config), with the settings in its adapter_config.json."
        )
    if has_adapter and source.is_pretrained and not _is_transformers(model) and shares_no_key:
        raise MismatchError(
            f"{source.location} holds a base model, and the model has an adapter already. Load it "
            "with load_weights before peft.get_peft_model, which may start from its weights."
        )
    if not _is_transformers(model):
        return ConvertedWeights(saved)
    found = _published(values, model, own, source)
    is_same = all(found.get(key) is value for key, value in values.items())
    return ConvertedWeights(saved if is_same else found)


def excused(module: nn.Module, missing: Collection[str], unexpected: Collection[str]) -> set[str]:
    """Return those of the differing keys that `from_pretrained` passes over in silence."""
    left = SimpleNamespace(missing_keys={*missing}, unexpected_keys={*unexpected})
    model = unwrap(module)
    adjust = getattr(model, "_adjust_missing_and_unexpected_keys", None)
    if _is_transformers(model) and adjust is not None:
        adjust(left)
    return {*missing, *unexpected}.difference(left.missing_keys, left.unexpected_keys)


def _is_transformers(model: nn.Module) -> bool:
    return library_of(model) == "transformers"


def _adapter(
    values: Mapping[str, object], model: Model, source: CheckpointReader
) -> ConvertedWeights | None:
    """Return the weights under the keys of the active adapter, if they are as PEFT saves one."""
    name = _active_adapter(model)
    own = keys.shapes_in(model)
    homes = _adapter_homes(model, name)
    spellings = {key.removeprefix(PEFT_PREFIX): key for key in own} | homes
    base = next((part for _, part in parts(model) if _is_transformers(part)), None)
    rules = _Rules(base)

    def home(key: str) -> str:
        short = key.removeprefix(PEFT_PREFIX)
        return spellings.get(short) or spellings.get(rules.rename(short).name, key)

    names = {key: home(key) for key in values}
    needed = set(homes.values())
    is_as_peft_saves = any(new != old and new in needed for old, new in names.items())
    if not (source.adapter_config or is_as_peft_saves):
        return None
    needed |= {key for key in own if key.startswith(f"prompt_encoder.{name}.")}
    _warn_of_scaling(source, vars(model.peft_config[name]))
    return ConvertedWeights({new: values[old] for old, new in names.items()}, needed)


def _active_adapter(model: Model) -> str:
    """Return the first adapter that one of PEFT's own modules has active, or else the first."""
    for _, part in parts(model):
        if type(part).__module__.startswith("peft."):
            for name in getattr(part, "active_adapters", ()):
                if name in model.peft_config:
                    return str(name)
    return str(next(iter(model.peft_config)))


def _adapter_homes(model: Model, name: str) -> dict[str, str]:
    """Map each key that PEFT saves, without its prefix, to the model's."""
    shapes = keys.shapes_in(model)
    homes: Mapping[str, str | None]
    if model.peft_config[name].is_prompt_learning:  # whose save runs the prompt's encoder
        homes = head_keys(name, shapes) | {PROMPT: prompt_key(name)}
    else:
        with bare(model):
            homes = traced_through_save(model, name, shapes)
    return {key.removeprefix(PEFT_PREFIX): home for key, home in homes.items() if home is not None}


def _warn_of_scaling(source: CheckpointReader, live: Mapping[str, object]) -> None:
    changes = []
    for key, value in source.adapter_config.items():
        own = live.get(key, value)
        is_unset_in_both = not value and not own
        if _SCALING.fullmatch(key) and own != value and not is_unset_in_both:
            changes.append(f"{key}={value!r}")
    if changes:
        warn(
            "adapter-scale",
            f"The adapter in {source.location} was trained at another scale than the model's, so "
            f"its outputs will differ. Build the model's with {join_truncated(changes)}.",
        )


class _Renamed(NamedTuple):
    name: str
    pattern: str | None
    """That of the converter which takes the key, if one does."""


class _ConverterInput(NamedTuple):
    """One of the tensors that a converter takes."""

    key: str
    pattern: str
    tensor: object


class _Rules:
    """The renamings and conversions that `from_pretrained` applies to one model's files."""

    def __init__(self, model: nn.Module | None) -> None:
        self._renamings: list[Rule] = []
        self._converters: list[Rule] = []
        if model is None:
            return
        try:
            from transformers import conversion_mapping, core_model_loading
        except ImportError:  # before version 5, files had the model's own keys
            return
        self._library = core_model_loading
        with bare(model):
            for rule in conversion_mapping.get_model_conversion_mapping(model):
                if isinstance(rule, core_model_loading.WeightConverter):
                    self._converters.append(rule)
                else:
                    self._renamings.append(rule)

    def rename(self, key: str) -> _Renamed:
        """Return what becomes of a file's key."""
        if not (self._renamings or self._converters):
            return _Renamed(key, None)
        return _Renamed(*self._library.rename_source_key(key, self._renamings, self._converters))

    def converter_for(self, pattern: str) -> Rule:
        """Return the converter that a renaming has named by its pattern."""
        return next(rule for rule in self._converters if pattern in rule.source_patterns)


def _published(
    values: Mapping[str, object], model: Model, own: Collection[str], source: CheckpointReader
) -> dict[str, object]:
    rules = _Rules(model)
    prefix = f"{model.base_model_prefix}."

    def home(key: str) -> str | None:  # a base model's file fits one with a head, and the reverse
        spellings = key, key.removeprefix(prefix), prefix + key
        return next((spelling for spelling in spellings if spelling in own), None)

    # A converter takes its tensors in order, such as a layer's experts.
    renamed = {key: rules.rename(key) for key in sorted(values, key=natural_order)}
    # Some rules keep a key and change its values, which would spoil the model's own state dict.
    do_rules_help = any(home(new.name) and not home(key) for key, new in renamed.items())
    do_rules_apply = source.is_pretrained or do_rules_help
    found: dict[str, object] = {}
    groups: dict[str, list[_ConverterInput]] = {}
    for key, (name, pattern) in renamed.items():
        target = home(name) if do_rules_apply else None
        if target and pattern and is_tensor(values[key]):
            groups.setdefault(target, []).append(_ConverterInput(key, pattern, values[key]))
            continue
        target = target or home(key) or key
        if target in found:
            target = key
        found[target] = values[key]
    for target, inputs in groups.items():
        rule = rules.converter_for(inputs[0].pattern)
        run = partial(_run, rule, model, target, source.location, inputs)
        found |= _ConvertedTensors(run, [each.tensor for each in inputs]).outputs()
    return found


def _run(
    rule: Rule,
    model: Model,
    target: str,
    location: str,
    inputs: list[_ConverterInput],
    tensors: list[torch.Tensor],
) -> dict[str, torch.Tensor]:
    rule = copy.deepcopy(rule)
    for (key, pattern, _), tensor in zip(inputs, tensors, strict=True):
        rule.add_tensor(target, key, pattern, tensor.detach)
    try:
        found = rule.convert(target, model=model, config=model.config)
    except (RuntimeError, ValueError, LookupError) as error:
        raise MismatchError(
            f"transformers cannot make {target} from the weights in {location}: {error}. Build "
            "the model from that folder's config."
        ) from error
    return {key: value[0] if isinstance(value, list) else value for key, value in found.items()}


class _ConvertedTensors(TensorReader):
    """The tensors that are made from some of a file's, when they are read. Addresses are keys."""

    def __init__(
        self, run: Callable[[list[torch.Tensor]], dict[str, torch.Tensor]], inputs: list[object]
    ) -> None:
        self._run = run
        self._inputs = inputs

    def outputs(self) -> dict[str, LazyTensor]:
        """Return them, unread. Their shapes come from a trial on the meta device."""
        blanks = fill(self._inputs, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"))
        made = self._run(blanks)
        return {key: LazyTensor(each.shape, each.dtype, self, key) for key, each in made.items()}

    def read(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        found = self._run(read(self._inputs))
        return [found[tensor.address].contiguous() for tensor in tensors]
