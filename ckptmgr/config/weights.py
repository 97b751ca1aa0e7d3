"""The settings of a warm start."""

import os
from typing import Any

from pydantic import Field, field_validator

from ckptmgr.config.base import ConfigModel


class WeightOptions(ConfigModel):
    """Which of a checkpoint's weights go where. `load_weights` explains each field."""

    use_ema: bool = False
    prefix: str | None = None
    rename: dict[str, str] | None = None
    ignore_missing: tuple[str, ...] = ()
    ignore_unexpected: tuple[str, ...] = ()
    ignore_mismatched: tuple[str, ...] = ()

    @field_validator("ignore_missing", "ignore_unexpected", "ignore_mismatched", mode="before")
    @classmethod
    def _one_or_more(cls, value: object) -> object:
        if value is None:
            return ()
        return (value,) if isinstance(value, str) else value

    @field_validator("rename")
    @classmethod
    def _stars_match(cls, rename: dict[str, str] | None) -> dict[str, str] | None:
        for old, new in (rename or {}).items():
            if new.count("*") > old.count("*"):
                raise ValueError(f"{new!r} has more * than {old!r}, so some would match nothing")
        return rename


class InitFrom(WeightOptions):
    """The weights that a new run starts from: `load_weights`' `source`, and any of its options."""

    source: str = Field(min_length=1)
    trust: bool = False
    storage_options: dict[str, Any] | None = Field(default=None, repr=False)

    @field_validator("source", mode="before")
    @classmethod
    def _location_to_text(cls, value: object) -> object:
        value = getattr(value, "path", value)  # a CheckpointInfo
        return os.fspath(value) if isinstance(value, os.PathLike) else value
