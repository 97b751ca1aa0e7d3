"""The form of a model's description. Its keys are part of the format; see docs/format.md."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, Final, TypedDict

import numpy as np

from ckptmgr.secrets import MASK, mask_text, names_a_secret

PROCESSOR_FILES: Final = "processor_files"
"""The key of a tokenizer's or processor's files in the `trainer_state` that `manage` saves."""

_VOCABULARY_TOKEN = re.compile(r"<[^<>]*>|\[[A-Z_]+\]")


class Conversion(TypedDict):
    """One of the rules by which transformers turned a file's weights into the model's."""

    kind: str
    sources: list[str]
    targets: list[str]
    operations: list[str]
    scope_prefix: str | None
    base_model_prefix: str | None


class Adapter(TypedDict):
    """Which of a model's tensors go into the folder of its active adapter.

    Attributes:
        name: The adapter's name in the model.
        keys: The model's key for each key that PEFT saves.
        optional: Those of PEFT's keys whose values are the base model's own.
        encoder: The prefix of a module that must be run to get the prompt.
        omitted: The keys that are trained, though PEFT would not save them.
    """

    name: str
    keys: dict[str, str]
    optional: list[str]
    encoder: str | None
    omitted: list[str]


class Description(TypedDict, total=False):
    """What `save_pretrained` knows of a model besides its weights.

    Attributes:
        library: The package of the model's class, or of its base model's.
        architecture: The name of that class.
        files: The text of each config file, by name.
        omitted: The keys that are not written, such as all but one of some tied weights.
        conversions: The rules to undo, in order to get the keys that transformers writes.
        tables: The names under which transformers keeps those rules.
        is_quantized: Whether its tensors would be spoiled by a cast.
        adapter: Present if the folder is to hold only an adapter.
        needs_model: Why the weights cannot be written without the live model, if they cannot.
    """

    library: str | None
    architecture: str
    files: dict[str, str]
    omitted: list[str]
    conversions: list[Conversion]
    tables: list[str]
    is_quantized: bool
    adapter: Adapter
    needs_model: str


def config_text(settings: Mapping[str, object]) -> str:
    """Return the text of a config file, with its secrets masked."""
    plain = json.loads(json.dumps(settings, default=_as_json))
    return json.dumps(_masked(plain, is_secret=False), indent=2, sort_keys=True) + "\n"


def _as_json(value: Any) -> object:
    if isinstance(value, set | frozenset):
        return sorted(value)  # so that it is the same on every rank
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.to_dict()


def _masked(value: object, is_secret: bool) -> object:
    """Mask only text. A number under a name such as `num_query_token` shapes the model."""
    if isinstance(value, dict):
        return {key: _masked_setting(key, item, is_secret) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, is_secret) for item in value]
    if not isinstance(value, str) or _VOCABULARY_TOKEN.fullmatch(value):
        return value
    return MASK if is_secret else mask_text(value)


def _masked_setting(name: str, value: object, is_secret: bool) -> object:
    if not isinstance(value, str | list | dict):
        return value
    return _masked(value, is_secret or names_a_secret(name))
