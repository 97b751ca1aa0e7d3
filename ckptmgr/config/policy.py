"""What to keep and when to save: pure decisions that give their reasons."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ckptmgr.config.base import AnyCase, ConfigModel, Count, NotBool
from ckptmgr.errors import CheckpointError

Metrics = Mapping[str, float]
Mode = Literal["min", "max"]


class Keep(ConfigModel):
    """A rule for which numbered checkpoints to keep. The newest is always kept.

    The fields add up, so `Keep(last=2, every=10)` keeps both sets. With none of `last`, `best` and
    `every`, nothing is deleted. A list of rules keeps whatever any of them keeps, and its first
    rule with a metric says which checkpoint is the best.

    Attributes:
        last: Keep this many of the newest.
        best: Keep this many of the best by `metric`. A missing or NaN score never ranks, and
            the earlier checkpoint wins a tie.
        metric: The key of `metrics` that holds the score.
        mode: Whether the lowest (`"min"`) or highest (`"max"`) score is the best.
        every: `every=10` keeps the first checkpoint at or after N = 9, 19, ...
        pending: Also keep this many of the newest that have no value for `metric` yet, so that an
            evaluator has time to call `add_metrics`.
    """

    last: Count | None = Field(default=None, ge=1)
    best: Count | None = Field(default=None, ge=1)
    metric: str | None = Field(default=None, min_length=1)
    mode: Annotated[Mode, AnyCase] = "min"
    every: Count | None = Field(default=None, ge=1)
    pending: Count | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _require_a_metric(self) -> Self:
        if self.best and not self.metric:
            raise ValueError("best needs a metric to rank by, such as metric='val_loss'")
        if self.pending and not self.metric:
            raise ValueError("pending needs a metric to wait for, such as metric='fid'")
        return self


Retention = Keep | tuple[Keep, ...]
"""One rule, or the union of several."""


class Every(ConfigModel):
    """When `maybe_save` saves. It saves as soon as any one of these fields says so.

    Attributes:
        count: `count=10` saves at N = 9, 19, ... If the loop skips such an N, the next call saves.
        minutes: Save when this long has passed since the last save or resume.
        overhead: The share of the time that saves may block training, so 0.02 is 2%. The first call
            saves, to measure what a save costs.
        best: Save when the metric of `Keep` is better than ever before in this run.
    """

    count: Count | None = Field(default=None, ge=1)
    minutes: Annotated[float, NotBool] | None = Field(default=None, gt=0, allow_inf_nan=False)
    overhead: float | None = Field(default=None, gt=0, lt=1)
    best: bool = False


def check_metrics(metrics: Mapping[str, object] | None) -> dict[str, float]:
    """Return metrics as floats, with nested names joined as in `val/loss`. None is left out."""
    if not isinstance(metrics, Mapping | None):
        raise CheckpointError(
            f"metrics must map names to numbers, as in {{'val_loss': 0.5}}; got {metrics!r}."
        )
    result: dict[str, float] = {}
    try:
        for name, value in _flatten(metrics or {}, ""):
            if name in result:
                raise CheckpointError(f"metrics holds {name!r} twice, once nested. Rename one.")
            result[name] = value
    except RecursionError:
        raise CheckpointError("metrics holds itself. Each metric must be one number.") from None
    return result


def _flatten(metrics: Mapping[str, object], prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in metrics.items():
        name = f"{prefix}{key}" if prefix else key  # a nested key may be a class's index
        if isinstance(name, str) and isinstance(value, Mapping):
            yield from _flatten(value, f"{name}/")
        elif value is not None:
            yield name, _as_float(name, value)


def _as_float(name: object, value: Any) -> float:
    try:
        if not isinstance(name, str) or isinstance(value, str | bytes):
            raise TypeError
        return float(value.item() if hasattr(value, "item") else value)
    except RecursionError:
        raise
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise CheckpointError(
            f"metrics[{name!r}] is a {type(value).__name__}. Each metric must be one number "
            "with a string as its name. Put anything else in state."
        ) from None


def rules(keep: Retention) -> tuple[Keep, ...]:
    """Return one rule or several as a tuple."""
    return (keep,) if isinstance(keep, Keep) else keep


def ranking(keep: Retention, metric: str | None = None) -> Keep:
    """Return the first rule with `metric` (by default, any metric), or else the first of all."""
    matches = (rule for rule in rules(keep) if rule.metric and metric in (None, rule.metric))
    return next(matches, rules(keep)[0])


def modes(keep: Retention) -> dict[str, Mode]:
    """Return the mode, min or max, of each metric that a rule names."""
    return {rule.metric: rule.mode for rule in reversed(rules(keep)) if rule.metric}


def goes_by_scores(keep: Retention) -> bool:
    """Tell whether what is kept depends on the checkpoints' metrics."""
    return any(rule.best or rule.pending for rule in rules(keep))


def awaits_score(keep: Retention, metrics: Metrics) -> bool:
    """Tell whether `metrics` lacks a score that retention goes by."""
    return any((rule.best or rule.pending) and rule.metric not in metrics for rule in rules(keep))


def warns_of_unscored(keep: Retention) -> bool:
    """Tell whether a save without the ranking's metric is a surprise, and so worth a warning."""
    metric = ranking(keep).metric
    return bool(metric) and not any(rule.pending for rule in rules(keep) if rule.metric == metric)


def keeps_everything(keep: Retention) -> bool:
    """Tell whether nothing is ever deleted. `pending` only adds to what other rules keep."""
    without_limit = [rule for rule in rules(keep) if not (rule.last or rule.best or rule.every)]
    if len(without_limit) == len(rules(keep)):
        return True
    return any(not rule.pending for rule in without_limit)


def keeps_best(keep: Retention) -> bool:
    """Tell whether the best checkpoint by the ranking's metric is sure to be kept."""
    first = ranking(keep)
    alike = (rule for rule in rules(keep) if (rule.metric, rule.mode) == (first.metric, first.mode))
    return bool(first.metric) and (keeps_everything(keep) or any(rule.best for rule in alike))


def score(keep: Keep, metrics: Metrics) -> float | None:
    """Return the score in `metrics`, or None if it has none that ranks."""
    value = metrics.get(keep.metric) if keep.metric else None
    return None if value is None or math.isnan(value) else value


def beats(keep: Keep, value: float | None, record: float | None) -> bool:
    """Tell whether `value` is strictly better than `record`."""
    if value is None:
        return False
    if record is None:
        return True
    return value < record if keep.mode == "min" else value > record


def ranked(keep: Keep, checkpoints: Mapping[int, Metrics]) -> list[int]:
    """Return the numbers of the checkpoints that have a score, best first."""
    sign = 1 if keep.mode == "min" else -1
    order = []
    for number, metrics in checkpoints.items():
        value = score(keep, metrics)
        if value is not None:
            order.append((sign * value, number))
    return [number for _, number in sorted(order)]


def retained(keep: Retention, checkpoints: Mapping[int, Metrics]) -> dict[int, list[str]]:
    """Return the reasons to keep each checkpoint. One with no reason may be deleted."""
    numbers = sorted(checkpoints)
    if keeps_everything(keep):
        return {number: ["no rule"] for number in numbers}
    reasons: dict[int, list[str]] = {number: [] for number in numbers}
    for rule in rules(keep):
        for reason, chosen in _chosen(rule, numbers, checkpoints):
            for number in chosen:
                if reason not in reasons[number]:
                    reasons[number].append(reason)
    return reasons


def _chosen(
    rule: Keep, numbers: list[int], checkpoints: Mapping[int, Metrics]
) -> Iterator[tuple[str, list[int]]]:
    yield "last", numbers[-(rule.last or 1) :]
    if rule.best:
        yield "best", ranked(rule, checkpoints)[: rule.best]
    if rule.every:
        firsts = {(n + 1) // rule.every: n for n in reversed(numbers)}  # of each period
        yield "every", [n for period, n in firsts.items() if period]
    if rule.pending:
        unscored = [n for n in numbers if rule.metric not in checkpoints[n]]
        yield "pending", unscored[-rule.pending :]


def reaches_multiple(period: int | None, previous: int, number: int) -> bool:
    """Tell whether going from N=`previous` to N=`number` completes a multiple of `period` units."""
    return period is not None and (number + 1) // period > (previous + 1) // period


def overdue(every: Every, elapsed_s: float, cost_s: float) -> bool:
    """Tell whether the time since the last save calls for another, which would cost `cost_s`."""
    if every.minutes is not None and elapsed_s >= every.minutes * 60:
        return True
    return every.overhead is not None and elapsed_s >= cost_s * (1 / every.overhead - 1)
