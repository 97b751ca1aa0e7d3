"""The JSON record that says what a file is, without unpickling it."""

import json
import secrets
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ckptmgr.config import policy
from ckptmgr.config.policy import Mode, Retention
from ckptmgr.errors import CheckpointError, DamagedError

FORMAT_VERSION = 3
"""The version of a manager's checkpoints, and the newest that can be read."""
RECORD = "ckptmgr.json"


def _encodable(value: object) -> object:
    """Spell out the bytes of a path or an argument that are not UTF-8, which JSON cannot hold."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


_Text = Annotated[str, BeforeValidator(_encodable)]


class _Immutable(BaseModel):
    # JSON has no NaN or infinity, so they are written as strings.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class BestRule(_Immutable):
    """One `Keep(best=count, metric=metric, mode=mode)` of a run."""

    metric: str = Field(min_length=1)
    mode: Mode
    count: int = Field(ge=1)


class Ranking(_Immutable):
    """How the run ranks checkpoints, and its record score, which may outlive its checkpoint."""

    metric: str
    mode: Mode
    record: float | None
    modes: dict[str, Mode] = Field(default_factory=dict)
    """The mode of every metric that one of the run's rules names."""
    best: list[BestRule] = Field(default_factory=list)
    """The run's rules that keep its best checkpoints."""

    @classmethod
    def of(cls, keep: Retention, record: float | None) -> Self | None:
        """Return what a file records of `keep`, or None if no rule has a metric."""
        first = policy.ranking(keep)
        if first.metric is None:
            return None
        best = [
            BestRule(metric=rule.metric, mode=rule.mode, count=rule.best)
            for rule in policy.rules(keep)
            if rule.metric and rule.best
        ]
        modes = policy.modes(keep)
        return cls(metric=first.metric, mode=first.mode, record=record, modes=modes, best=best)

    def mode_of(self, metric: str) -> Mode | None:
        """Return whether a low or a high `metric` is best, if one of the run's rules says."""
        return self.mode if metric == self.metric else self.modes.get(metric)


class Origin(_Immutable):
    """The outside checkpoint that a run began from: its parent."""

    location: _Text
    """What a requeued fork is recognised by. It may be a run's folder."""
    write_id: str | None
    path: _Text | None = None
    """The file that it turned out to be."""
    number: int | None = None
    weights_only: bool = False
    """Whether this was a warm start, and not a fork."""


class Launch(_Immutable):
    """The start of the script that saved a file."""

    commit: str | None = None
    dirty: bool | None = None
    command: list[_Text] = Field(default_factory=list)


class WeightsSource(_Immutable):
    """A checkpoint that some weights were taken from. It says nothing private."""

    commit: str | None
    number: int
    write_id: str


class Metadata(_Immutable):
    """The contents of `ckptmgr.json`. Keys that this version does not know are ignored."""

    format: int = 1
    number: int | None = None
    metrics: dict[str, float] = Field(default_factory=dict)
    ranking: Ranking | None = None
    time: datetime = Field(default_factory=partial(datetime.now, UTC))
    write_id: str = Field(default_factory=partial(secrets.token_hex, 16))
    run_id: str | None = None
    generation: int = 0
    origin: Origin | None = None
    launch: Launch | None = None
    sources: list[WeightsSource] = Field(default_factory=list)
    """In a file of weights alone, the checkpoints that they were taken from."""
    local_only: bool = False
    world_size: int = 1
    versions: dict[str, str] = Field(default_factory=dict)
    shards: dict[Annotated[str, Field(pattern=r"^[^/]+\.shard$")], int] = Field(
        default_factory=dict
    )
    """The size of each file beside this one that holds its tensors, by name, in order of rank."""


def parse_metadata(data: memoryview, location: str) -> Metadata:
    """Return the metadata in a verified record."""
    try:
        values = json.loads(bytes(data))
        version = values["format"]
        if version not in range(1, FORMAT_VERSION + 1):
            raise CheckpointError(
                f"{location} has format version {version!r}, and this ckptmgr reads up to version "
                f"{FORMAT_VERSION}. Upgrade ckptmgr."
            )
        return Metadata.model_validate(values)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise DamagedError(f"its record {RECORD} is not valid metadata") from None
