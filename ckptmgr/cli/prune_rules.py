"""Which rules `ckptmgr prune` applies: its options, a config file's, and the run's own best."""

from collections.abc import Collection
from typing import NamedTuple

from ckptmgr.catalog.listing import CatalogEntry, recorded_rankings
from ckptmgr.cli.runs import Best, ranking_of
from ckptmgr.config import policy
from ckptmgr.config.manager import CheckpointConfig
from ckptmgr.config.policy import Keep, Mode
from ckptmgr.errors import CheckpointError, NotFoundError


class Asked(NamedTuple):
    """The options that say what to keep."""

    last: int | None
    best: int | None
    every: int | None
    pending: int | None
    metric: str | None
    mode: Mode | None


def rules_for(
    config: CheckpointConfig, files: Collection[CatalogEntry], asked: Asked
) -> tuple[Keep, ...]:
    """Return the config's rules, with the options applied to the one that ranks by the metric.

    Unless `--best` or `--metric` is given, rules that keep the run's own best are added.
    """
    metric, mode = ranking_of(config, files, Best(asked.metric, asked.mode))
    original = policy.ranking(config.keep, metric)
    edited = _edited(original, asked, Best(metric, mode))
    rules = [edited if rule is original else rule for rule in policy.rules(config.keep)]
    if policy.keeps_everything(tuple(rules)):
        raise CheckpointError("Say what to keep: --last, --best or --every, or a config file.")
    held = _held_as_best(config, files)
    if asked.best is None and asked.metric and policy.keeps_everything(config.keep):
        count = max((rule.best or 1 for rule in held if rule.metric == metric), default=1)
        edited = edited.model_copy(update={"best": count})
        rules = [edited if rule.metric == metric else rule for rule in rules]
    for rule in rules:
        if rule.best and not rule.pending and files and not _has_score(rule, files):
            raise NotFoundError(f"No checkpoint has a score for {rule.metric!r}. Check --metric.")
    if edited.best and not mode and (asked.best or _has_score(edited, files)):
        raise CheckpointError(
            f"The run does not rank by {metric!r}. "
            "Say whether low or high is best: --mode min or max."
        )
    if asked.best is None and asked.metric is None:
        rules += held
    return tuple(rules)


def _edited(rule: Keep, asked: Asked, ranking: Best) -> Keep:
    values = rule.model_dump() | {"metric": ranking.metric, "mode": ranking.mode or "min"}
    counts = {
        "last": asked.last,
        "best": asked.best,
        "every": asked.every,
        "pending": asked.pending,
    }
    for name, count in counts.items():
        if count is not None:
            values[name] = count or None
    return Keep.model_validate(values)


def _held_as_best(config: CheckpointConfig, files: Collection[CatalogEntry]) -> list[Keep]:
    """Return rules that keep what the run itself holds as its best, and `config` would not."""
    has_limits = not policy.keeps_everything(config.keep)
    modes = policy.modes(config.keep)
    if has_limits and modes:
        return []
    rules = []
    rankings = recorded_rankings(file.metadata for file in files)
    if rankings:
        newest = rankings[0]
        rules = [Keep(best=rule.count, metric=rule.metric, mode=rule.mode) for rule in newest.best]
        modes = {newest.metric: newest.mode} | newest.modes | modes
    if has_limits:
        return rules
    # A run that only ranks by a metric still has a best, and older files record no counts.
    counted = {(rule.metric, rule.mode) for rule in rules}
    for metric, mode in modes.items():
        if (metric, mode) not in counted:
            rules.append(Keep(best=1, metric=metric, mode=mode))
    return rules


def _has_score(rule: Keep, files: Collection[CatalogEntry]) -> bool:
    return any(policy.score(rule, file.metrics) is not None for file in files)
