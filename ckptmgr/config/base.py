"""The base of the settings classes: frozen pydantic models that raise `CheckpointError`."""

import os
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from ckptmgr.errors import CheckpointError
from ckptmgr.secrets import mask_text


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


NotBool = BeforeValidator(_refuse_bool)
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
PathAsText = BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Count = Annotated[int, NotBool]


class ConfigModel(BaseModel):
    """Refuses unknown keys and bad values with a `CheckpointError`."""

    # Each is built at its first use, since `ckptmgr ls` needs few of them.
    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True
    )

    if not TYPE_CHECKING:  # type checkers keep the signature that the fields give

        def __init__(self, /, **values: Any) -> None:
            try:
                super().__init__(**values)
            except ValidationError as error:
                raise _explain(type(self), error) from None


def _explain(model: type[BaseModel], error: ValidationError) -> CheckpointError:
    problems = []
    for item in error.errors():
        key = ".".join(map(str, item["loc"]))
        message = item["msg"].removeprefix("Value error, ")
        if item["type"] == "extra_forbidden":
            near = get_close_matches(key.lower(), model.model_fields, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"use {', '.join(model.model_fields)}"
            problems.append(f"unknown key {key!r} ({hint})")
        elif item["type"] == "missing":
            problems.append(f"{key} is required")
        elif key.startswith("storage_options"):  # its value may be a credential
            problems.append(f"{key}: {message}")
        elif key:
            given = mask_text(f"{key}={item['input']!r}")
            problems.append(f"{given}: {message}")
        else:
            problems.append(message)
    return CheckpointError(f"Bad {model.__name__}: {'; '.join(problems)}.")
