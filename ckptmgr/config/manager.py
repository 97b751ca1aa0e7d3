"""A manager's directory and policy, as an object or a file."""

import os
import signal
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ckptmgr.config.base import AnyCase, ConfigModel, NotBool, PathAsText
from ckptmgr.config.export import ExportConfig
from ckptmgr.config.files import override, parse_file
from ckptmgr.config.policy import Every, Keep, Retention, ranking
from ckptmgr.config.weights import InitFrom
from ckptmgr.errors import CheckpointError

DEFAULT_TIMEOUT_S = 1800.0


class CheckpointConfig(ConfigModel):
    """The directory and policy of a `CheckpointManager`, whose keywords these fields mirror."""

    directory: Annotated[str, PathAsText] = Field(min_length=1)
    keep: Retention = Keep()
    every: Every = Every()
    async_save: bool = False
    mirror: Annotated[str | None, PathAsText] = Field(default=None, min_length=1)
    storage_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    write_on: Annotated[Literal["main", "node", "all"], AnyCase] = "main"
    sharded: bool = False
    skip_frozen: Annotated[bool | Literal["all"], AnyCase] = False
    exclude: tuple[str, ...] = ()
    init_from: InitFrom | None = None
    check_finite: bool = True
    stop_signals: tuple[str, ...] = ()
    deadline: Annotated[float, NotBool] | None = Field(default=None, allow_inf_nan=False)
    export: ExportConfig | None = None
    timeout: Annotated[float, NotBool] = Field(default=DEFAULT_TIMEOUT_S, gt=0, le=1e9)

    @model_validator(mode="before")
    @classmethod
    def _none_is_unset(cls, values: object) -> object:
        if not isinstance(values, Mapping):
            return values
        return {k: v for k, v in values.items() if v is not None or k not in cls.model_fields}

    @field_validator("keep", mode="before")
    @classmethod
    def _tables_to_rules(cls, value: object) -> Retention:
        if not isinstance(value, list | tuple):
            return _rule(value)
        if not value:
            raise ValueError("the list has no rule; to keep everything, leave it out")
        return tuple(map(_rule, value))

    @field_validator("exclude", mode="before")
    @classmethod
    def _text_to_patterns(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("init_from", mode="before")
    @classmethod
    def _location_to_settings(cls, value: object) -> object:
        # An empty string is how a command line says "none".
        if isinstance(value, InitFrom) or value == "":
            return value or None
        settings = value if isinstance(value, Mapping) else {"source": value}
        return InitFrom(**settings)

    @field_validator("stop_signals", mode="before")
    @classmethod
    def _signals_to_names(cls, values: object) -> object:
        if isinstance(values, str):
            values = values.replace(",", " ").split()
        if not isinstance(values, Iterable):
            return (_signal_name(values),)
        return tuple(sorted(map(_signal_name, values)))

    @field_validator("deadline", mode="before")
    @classmethod
    def _datetime_to_unix_time(cls, value: object) -> object:
        if isinstance(value, str) and not value.replace(".", "", 1).isdecimal():
            value = datetime.fromisoformat(value) if value else None
        return value.timestamp() if isinstance(value, datetime) else value

    @field_validator("deadline")
    @classmethod
    def _is_no_duration(cls, value: float | None) -> float | None:
        if value is not None and not 1e9 <= value < 1e11:
            raise ValueError(
                "expected a datetime or Unix time in seconds, such as time.time() + 3600"
            )
        return value

    @field_validator("timeout", mode="before")
    @classmethod
    def _timedelta_to_seconds(cls, value: object) -> object:
        return value.total_seconds() if isinstance(value, timedelta) else value

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.sharded and self.write_on == "all":
            raise ValueError(
                "write_on='all' makes one file, and sharded=True many: drop one of them"
            )
        if self.sharded and self.write_on == "node":
            raise ValueError("sharded=True needs one folder that all ranks see: drop write_on")
        if self.every.best and not self.ranking.metric:
            raise ValueError("Every(best=True) needs a metric: add keep=Keep(metric='val_loss')")
        return self

    @property
    def ranking(self) -> Keep:
        """The rule that says which checkpoint is the best: the first of `keep` with a metric."""
        return ranking(self.keep)

    def shared_policy(self) -> str:
        """Return the settings that decide which phases a call has, so all ranks must share them."""
        names = {"every", "async_save", "write_on", "sharded", "skip_frozen", "stop_signals"}
        given = {"mirror": self.mirror, "init_from": self.init_from, "deadline": self.deadline}
        return str(self.model_dump(include=names) | {k: bool(v) for k, v in given.items()})


def _rule(value: object) -> Keep:
    if isinstance(value, Mapping):
        return Keep(**{str(key): each for key, each in value.items()})
    if not isinstance(value, Keep):
        raise ValueError("expected a Keep, such as Keep(last=3), or a list of them")
    return value


def _signal_name(value: object) -> str:
    for name, number in signal.Signals.__members__.items():
        spellings = (name, name.removeprefix("SIG"), str(int(number)))
        if str(value).upper() in spellings and name not in ("SIGKILL", "SIGSTOP"):
            return name
    raise ValueError(f"{value!r} is not a signal that can be caught, as 'SIGTERM' is")


def read_config(
    source: CheckpointConfig | Mapping[str, Any] | str | os.PathLike[str],
) -> CheckpointConfig:
    """Return the config that an object, a mapping, or a TOML, YAML or JSON file holds.

    Environment variables override a file.
    """
    if isinstance(source, CheckpointConfig):
        return source
    if isinstance(source, Mapping):
        return CheckpointConfig(**{str(key): value for key, value in source.items()})
    if not isinstance(source, str | os.PathLike):
        raise CheckpointError(
            f"Expected a CheckpointConfig, a mapping or a file's path, got {type(source).__name__}."
        )
    path = Path(source).expanduser()
    overrides = ""
    try:
        values, variables = override(parse_file(path), os.environ, CheckpointConfig.model_fields)
        overrides = f" with {', '.join(variables)}" if variables else ""
        return read_config(values)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot use the config file {path}{overrides}. {error}") from None
