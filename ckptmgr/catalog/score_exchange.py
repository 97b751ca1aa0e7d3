"""Gives each of a run's two locations the score files that the other has for its checkpoints."""

from collections.abc import Callable, Iterator

from ckptmgr.catalog import names
from ckptmgr.catalog.history import History


def has_scores_to_exchange(first: History, second: History) -> bool:
    """Tell whether, by their last listings, either location lacks a score file."""
    return any(_lacking(first, second, None)) or any(_lacking(second, first, None))


def exchange_scores(
    first: History, second: History, file: str | None, before_each: Callable[[], object]
) -> None:
    """Copy the score files that only one location has: all, or those of one checkpoint."""
    for source, target in ((first, second), (second, first)):
        for name, owner in [*_lacking(source, target, file)]:
            before_each()
            target.known.read([owner.file])
            if _may_take(target, owner):
                source.companions.copy_scores(name, target.companions)


def _lacking(
    source: History, target: History, file: str | None
) -> Iterator[tuple[str, names.Owner]]:
    lacking = source.companions.score_files(file) - target.companions.score_files(file)
    for name, owner in names.companions(lacking).items():
        if _may_take(target, owner):
            yield name, owner


def _may_take(target: History, owner: names.Owner) -> bool:
    """Tell whether `target` has the checkpoint, or has an unread file that may be it."""
    file = target.known.get_usable(owner.file)
    return file is not None and (file.write_id == owner.write_id or not file.is_read)
