"""The mean of several checkpoints' weights."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch

from ckptmgr.archive.metadata import Metadata, WeightsSource
from ckptmgr.catalog import CheckpointInfo, names
from ckptmgr.catalog.foreign_names import other_checkpoints
from ckptmgr.catalog.listing import ranking_for, scores_beside
from ckptmgr.config.policy import Keep, ranked
from ckptmgr.errors import CheckpointError, MismatchError, NotFoundError, join_truncated
from ckptmgr.formats import open_checkpoint
from ckptmgr.logs import log, warn
from ckptmgr.provenance import sources_of
from ckptmgr.serialization.lazy import is_tensor, read_each
from ckptmgr.storage import Location, open_folder
from ckptmgr.weights.finding import bare_weights

_SLICE = 1 << 20
_NUMBERED = re.compile(r"(?:checkpoint|epoch|step)[_=-]([0-9]+)")


def average(
    sources: Location | Iterable[Location | CheckpointInfo],
    *,
    last: int | None = None,
    best: int | None = None,
    metric: str | None = None,
    mode: Literal["min", "max"] | None = None,
    weights: Iterable[float] | None = None,
    use_ema: bool = False,
    storage_options: Mapping[str, object] | None = None,
) -> dict[str, Any]:
    """Return the mean of some checkpoints' weights, as a state dict with the bare model's keys.

    It is summed in at least fp32 and has the newest checkpoint's dtypes. Whatever is not floating
    point, such as a count of batches, comes from the newest. Only the sum and a few tensors of one
    checkpoint are in memory at a time.

    Args:
        sources: A run's folder, or checkpoints of any kind from oldest to newest. They may come in
            any order if each is a `CheckpointInfo`, or has a name like `checkpoint-500`.
        last: Take only this many of the newest.
        best: Take only this many of the best by `metric`.
        metric: By default, the one that the run's `Keep` ranked by.
        mode: Whether the lowest or highest score is the best. Needed unless the run ranked
            by `metric`.
        weights: One number for each checkpoint that is taken, in the order of `sources`, or for a
            folder by rising N. They need not add up to 1.
        use_ema: Average the checkpoints' moving averages.
        storage_options: For the remote filesystem.
    """
    found = average_with_sources(
        sources, last, best, metric, mode, weights, use_ema, storage_options
    )
    return found.state


class Averaged(NamedTuple):
    """A mean, and the checkpoints that went into it, from oldest to newest."""

    state: dict[str, Any]
    sources: list[WeightsSource]


def average_with_sources(
    sources: Location | Iterable[Location | CheckpointInfo],
    last: int | None,
    best: int | None,
    metric: str | None,
    mode: Literal["min", "max"] | None,
    weights: Iterable[float] | None,
    use_ema: bool,
    storage_options: Mapping[str, object] | None,
) -> Averaged:
    """Do the work of `average`, which describes the arguments."""
    if last is not None and best is not None:
        raise CheckpointError("Pass last or best to average, not both.")
    if isinstance(sources, str | os.PathLike):
        given = _in_folder(sources, storage_options)
    elif isinstance(sources, Iterable):
        given = list(sources)
    else:
        raise CheckpointError(f"Expected a run's folder or a list of checkpoints, got {sources!r}.")
    records = _records_of(given, storage_options) if best else []
    metric, known_mode = ranking_for(records, metric, mode)
    rule = Keep(last=last, best=best, metric=metric, mode=known_mode or "min")
    chosen = _choose(given, records, rule)
    if best and not known_mode:
        raise CheckpointError(
            f"The run does not rank by {metric!r}. "
            "Say whether low or high is best, with mode min or max."
        )
    weight_of = dict(zip(sorted(chosen), _check_weights(weights, len(chosen)), strict=True))
    mean = _Mean()
    taken: list[WeightsSource] = []
    for index in reversed(chosen):
        with open_checkpoint(given[index], storage_options) as source:
            mean.add(bare_weights(source, use_ema), weight_of[index], source.location)
            log.info("Averaged in %s", source.location)
            taken = sources_of(source.metadata, source.header) + taken
    return Averaged(mean.result(), taken)


def _in_folder(
    directory: Location, options: Mapping[str, object] | None
) -> list[Location | CheckpointInfo]:
    folder = open_folder(directory, options)
    items = folder.items()
    found = [name for _, name in names.numbered(items)]
    found = found or [name for name in other_checkpoints(items) if _NUMBERED.search(name)]
    if not found:
        raise NotFoundError(f"{folder.url} has no numbered checkpoints. Pass a list of the files.")
    return [*map(folder.locate, found)]


def _records_of(
    sources: list[Location | CheckpointInfo], options: Mapping[str, object] | None
) -> list[Metadata]:
    """Return each checkpoint's metadata, with the metrics that were added since its save."""
    found = []
    for source in sources:
        with open_checkpoint(source, options) as opened:
            found.append((opened.location, opened.write_id, opened.metadata or Metadata()))
    scores = scores_beside(((location, write_id) for location, write_id, _ in found), options)
    records: list[Metadata] = []
    for source, (_, write_id, record) in zip(sources, found, strict=True):
        # An info from a manager has the scores that were added in the mirror too.
        listed = {}
        if isinstance(source, CheckpointInfo) and source.write_id == write_id:
            listed = dict(source.metrics)
        metrics = {**record.metrics, **listed, **scores.of(write_id)}
        records.append(record.model_copy(update={"metrics": metrics}))
    return records


def _choose(
    given: list[Location | CheckpointInfo], records: list[Metadata], rule: Keep
) -> list[int]:
    """Return the positions of the checkpoints to take, from oldest to newest."""
    order = list(range(len(given)))
    numbers = [number for number in map(_number_of, given) if number is not None]
    if len(numbers) == len(given):
        order.sort(key=numbers.__getitem__)
    if rule.best:
        scores = {age: records[index].metrics for age, index in enumerate(order)}
        best_ages = ranked(rule, scores)[: rule.best]
        order = [order[age] for age in sorted(best_ages)]
    if rule.last:
        order = order[-rule.last :]
    if not order:
        lack = f"no checkpoint has a score for {rule.metric!r}" if given else "sources is empty"
        raise NotFoundError(f"There is nothing to average: {lack}.")
    wanted = rule.last or rule.best or 0
    if len(order) < wanted:
        text = f"Averaging the {len(order)} checkpoints that there are, not {wanted}."
        warn("fewer-checkpoints", text)
    return order


def _number_of(source: object) -> int | None:
    if isinstance(source, CheckpointInfo):
        return source.number
    numbers = _NUMBERED.findall(str(source).rstrip("/").rpartition("/")[2])
    return int(numbers[-1]) if numbers else None


def _check_weights(weights: Iterable[float] | None, count: int) -> list[float]:
    if weights is None:
        return [1.0] * count
    values: list[Any] = list(weights) if isinstance(weights, Iterable) else []
    is_valid = all(isinstance(value, Real) and 0 <= float(value) < math.inf for value in values)
    if len(values) != count or not is_valid or not any(values):
        raise CheckpointError(
            f"weights must be {count} numbers, one for each checkpoint, none negative and not all "
            f"zero; got {weights!r}."
        )
    return [float(value) for value in values]


class _Mean:
    """A running mean, newest first. Unlike a sum, it leaves a constant weight exactly as it is."""

    def __init__(self) -> None:
        self._newest: dict[str, Any] = {}
        self._location = ""
        self._values: dict[str, Any] = {}
        self._total = 0.0

    def add(self, values: Mapping[str, Any], weight: float, location: str) -> None:
        """Add one checkpoint's weights, which may still be lazy."""
        if not self._newest:
            self._begin(values, location)
        self._check(values, location)
        if not weight:
            return
        self._total += weight
        averaged = {key: value for key, value in values.items() if _is_averaged(value)}
        for key, value in read_each(averaged):
            tensor = value.detach().to_dense()
            if key in self._values:
                _move(self._values[key], tensor, weight / self._total)
            else:
                self._values[key] = _widened(tensor)

    def result(self) -> dict[str, Any]:
        """Return the mean, once."""
        mean = {}
        for key, newest in self._newest.items():
            value = self._values.pop(key)
            mean[key] = value.to(newest.dtype) if _is_averaged(newest) else value
        return mean

    def _begin(self, values: Mapping[str, Any], location: str) -> None:
        """Note the newest checkpoint, and take from it what is not averaged."""
        self._newest = dict(values)
        self._location = location
        fixed = {key: value for key, value in values.items() if not _is_averaged(value)}
        for key, value in read_each(fixed):  # a copy frees the buffer that it was read into
            self._values[key] = value.clone() if isinstance(value, torch.Tensor) else value

    def _check(self, values: Mapping[str, object], location: str) -> None:
        differing = [key for key in self._newest if key not in values]
        for key, value in values.items():
            if key not in self._newest or _form(value) != _form(self._newest[key]):
                differing.append(key)
        if differing:
            raise MismatchError(
                f"{location} and {self._location} differ in the presence or shape of "
                f"{join_truncated(differing)}. Average checkpoints of one model."
            )


def _form(value: Any) -> torch.Size | None:
    return value.shape if _is_averaged(value) else None


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous copy in at least fp32."""
    dtype = tensor.dtype if tensor.element_size() >= 4 else torch.float32
    return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor)


def _is_averaged(value: object) -> bool:
    return is_tensor(value) and bool(value.dtype.is_floating_point or value.dtype.is_complex)


def _move(mean: torch.Tensor, tensor: torch.Tensor, fraction: float) -> None:
    """Move `mean` a fraction of the way to `tensor`, a slice at a time to bound the memory."""
    parts = mean.view(-1).split(_SLICE)
    others = tensor.reshape(-1).split(_SLICE)
    for part, other in zip(parts, others, strict=True):
        target = other.to(part.dtype)
        # A mask's infinities are equal, and their difference is NaN.
        part.add_((target - part).masked_fill_(target == part, 0), alpha=fraction)
