"""Asks transformers and PEFT how the files that they publish map onto one of their models.

Neither is imported unless the model is theirs. All of this runs on the one rank that has opened the
checkpoint, so it calls no `state_dict`, which may need the other ranks.
"""

import copy
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptmgr.errors import MismatchError, join_truncated
from ckptmgr.formats import keys
from ckptmgr.formats.reader import CheckpointReader
from ckptmgr.logs import log
from ckptmgr.objects.wrappers import bare, parts, unwrap
from ckptmgr.serialization.lazy import LazyTensor, TensorReader, fill, is_tensor, read

_PEFT_PREFIX = "base_model.model."
# The settings that change what an adapter computes, and not the shapes of its weights.
_SCALING = re.compile(r"(.*_)?alpha(_pattern)?|use_rslora|scaling")


class Converted(NamedTuple):
    """A file's weights, still unread, under a model's keys."""

    values: Mapping[str, object]
    adapter_keys: Collection[str] | None = None
    """If they are an adapter, the model's keys that it must fill. The rest is its base model."""


def convert(saved: Mapping[str, object], module: nn.Module, source: CheckpointReader) -> Converted:
    """Return `saved` as the library that owns `module` would load it. Other keys stay as is."""
    model: Any = unwrap(module)
    has_adapter = bool(getattr(model, "peft_config", None))
    if not (has_adapter or source.adapter_config or _is_transformers(model)):
        return Converted(saved)
    own = keys.shapes_in(model).keys()
    values = {new: saved[old] for old, new in keys.unwrapped(saved, own).items()}
    if has_adapter and not values.keys() <= own and (adapter := _adapter(values, model, source)):
        return adapter
    if source.adapter_config and not has_adapter and own.isdisjoint(values):
        raise MismatchError(
            f"{source.location} holds a PEFT adapter, and the model has none. Add one with "
            "peft.get_peft_model(model, config), with the settings in its adapter_config.json."
        )
    if (
        has_adapter
        and source.is_pretrained
        and not _is_transformers(model)
        and own.isdisjoint(values)
    ):
        raise MismatchError(
            f"{source.location} holds a base model, and the model has an adapter already. Load it "
            "with load_weights before peft.get_peft_model, which may start from its weights."
        )
    if not _is_transformers(model):
        return Converted(saved)
    found = _published(values, model, own, source)
    is_same = all(found.get(key) is value for key, value in values.items())
    return Converted(saved if is_same else found)


def excused(module: nn.Module, missing: Collection[str], unexpected: Collection[str]) -> set[str]:
    """Return those of the differing keys that `from_pretrained` passes over in silence."""
    left = SimpleNamespace(missing_keys={*missing}, unexpected_keys={*unexpected})
    if _is_transformers(model := unwrap(module)):
        getattr(model, "_adjust_missing_and_unexpected_keys", id)(left)
    return {*missing, *unexpected}.difference(left.missing_keys, left.unexpected_keys)


def _is_transformers(model: object) -> bool:
    homes = ((kind.__module__, kind.__name__) for kind in type(model).__mro__)
    return ("transformers.modeling_utils", "PreTrainedModel") in homes


def _adapter(
    values: Mapping[str, object], model: Any, source: CheckpointReader
) -> Converted | None:
    """Return the weights under the keys of the active adapter, if they are as PEFT saves one."""
    name = next(
        (n for _, part in parts(model) for n in _active(part) if n in model.peft_config),
        next(iter(model.peft_config)),
    )
    own, homes = keys.shapes_in(model), _adapter_homes(model, name)
    spellings = {key.removeprefix(_PEFT_PREFIX): key for key in own} | homes
    base = next((part for _, part in parts(model) if _is_transformers(part)), None)
    rename = _Rules(base).rename if base is not None else lambda key: (key, None)

    def home(key: str) -> str:
        short = key.removeprefix(_PEFT_PREFIX)
        return spellings.get(short) or spellings.get(rename(short)[0], key)

    names, needed = {key: home(key) for key in values}, {*homes.values()}
    if not source.adapter_config and all(n == k or n not in needed for k, n in names.items()):
        return None
    needed |= {key for key in own if key.startswith(f"prompt_encoder.{name}.")}
    _warn_of_scaling(source, vars(model.peft_config[name]))
    return Converted({new: values[old] for old, new in names.items()}, needed)


def _active(part: nn.Module) -> Sequence[str]:
    """Return the active adapters of one of PEFT's own modules."""
    is_pefts = type(part).__module__.startswith("peft.")
    return getattr(part, "active_adapters", ()) if is_pefts else ()


def _adapter_homes(model: Any, name: str) -> dict[str, str]:
    """Map each key that PEFT saves to the model's, by passing empty tensors through its save."""
    import peft

    shapes = keys.shapes_in(model)
    blanks = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    if model.peft_config[name].is_prompt_learning:  # whose save runs the prompt's encoder
        own = f".modules_to_save.{name}."
        heads = {k.removeprefix(_PEFT_PREFIX).replace(own, "."): k for k in shapes if own in k}
        return heads | {"prompt_embeddings": f"prompt_encoder.{name}.embedding.weight"}
    with bare(model):
        saved = peft.get_peft_model_state_dict(model, blanks, name, save_embedding_layers=False)
    origins = {id(blank): key for key, blank in blanks.items()}
    return {
        key.removeprefix(_PEFT_PREFIX): origins[id(value)]
        for key, value in saved.items()
        if id(value) in origins
    }


def _warn_of_scaling(source: CheckpointReader, live: Mapping[str, object]) -> None:
    if changes := [
        f"{key}={value!r}"
        for key, value in source.adapter_config.items()
        if _SCALING.fullmatch(key) and (live.get(key, value) or None) != (value or None)
    ]:
        log.warning(
            "The adapter in %s was trained at another scale than the model's, so its outputs will "
            "differ. Build the model's with %s.",
            *(source.location, join_truncated(changes)),
        )


class _Rules:
    """The renamings and conversions that `from_pretrained` applies to one model's files."""

    def __init__(self, model: Any) -> None:
        self.renamings: list[object] = []
        self.converters: list[Any] = []
        try:
            from transformers import conversion_mapping, core_model_loading
        except ImportError:  # before version 5, files had the model's own keys
            return
        self._library = core_model_loading
        with bare(model):
            for rule in conversion_mapping.get_model_conversion_mapping(model):
                converts = isinstance(rule, core_model_loading.WeightConverter)
                (self.converters if converts else self.renamings).append(rule)

    def rename(self, key: str) -> tuple[str, str | None]:
        """Return a key's new name, and the pattern of the converter that takes it, if one does."""
        if not (self.renamings or self.converters):
            return key, None
        name, pattern = self._library.rename_source_key(key, self.renamings, self.converters)
        return name, pattern


def _published(
    values: Mapping[str, object], model: Any, own: Collection[str], source: CheckpointReader
) -> dict[str, object]:
    rules, prefix = _Rules(model), f"{model.base_model_prefix}."

    def home(key: str) -> str | None:  # a base model's file fits one with a head, and the reverse
        return next((k for k in (key, key.removeprefix(prefix), prefix + key) if k in own), None)

    # A converter takes its tensors in order, such as a layer's experts.
    ordered = sorted(values, key=lambda key: re.sub(r"[0-9]+", lambda m: m[0].zfill(20), key))
    renamed = {key: rules.rename(key) for key in ordered}
    # Some rules keep a key and change its values, which would spoil the model's own state dict.
    applies = source.is_pretrained or any(home(n) and not home(k) for k, (n, _) in renamed.items())
    found: dict[str, object] = {}
    groups: dict[str, list[tuple[str, str, object]]] = {}
    for key, (name, pattern) in renamed.items():
        target = home(name) if applies else None
        if target and pattern and is_tensor(values[key]):
            groups.setdefault(target, []).append((key, pattern, values[key]))
        else:
            target = target or home(key) or key
            found[key if target in found else target] = values[key]
    for target, inputs in groups.items():
        rule = next(rule for rule in rules.converters if inputs[0][1] in rule.source_patterns)
        store = _Conversion(partial(_run, rule, model, target, source.location), inputs)
        found |= store.outputs()
    return found


def _run(
    rule: Any, model: Any, target: str, location: str, inputs: list[tuple[str, str, torch.Tensor]]
) -> dict[str, torch.Tensor]:
    rule = copy.deepcopy(rule)
    for key, pattern, tensor in inputs:
        rule.add_tensor(target, key, pattern, tensor.detach)
    try:
        found = rule.convert(target, model=model, config=model.config)
    except (RuntimeError, ValueError, LookupError) as error:
        raise MismatchError(
            f"transformers cannot make {target} from the weights in {location}: {error}. Build "
            "the model from that folder's config."
        ) from error
    return {key: value[0] if isinstance(value, list) else value for key, value in found.items()}


class _Conversion(TensorReader):
    """The tensors that are made from some of a file's, when they are read. Addresses are keys."""

    def __init__(
        self, run: Callable[..., dict[str, torch.Tensor]], inputs: list[tuple[str, str, object]]
    ) -> None:
        self._run, self._inputs = run, inputs

    def outputs(self) -> dict[str, LazyTensor]:
        """Return them, unread. Their shapes come from a trial on the meta device."""
        blanks = fill(self._inputs, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"))
        return {
            key: LazyTensor(t.shape, t.dtype, self, key) for key, t in self._run(blanks).items()
        }

    def read(self, tensors: list[LazyTensor]) -> list[torch.Tensor]:
        found = self._run(read(self._inputs))
        return [found[tensor.address].contiguous() for tensor in tensors]
