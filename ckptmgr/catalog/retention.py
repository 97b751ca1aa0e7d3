"""Applies `keep` to a folder's files, reading as few of them as it can."""

from collections.abc import Mapping
from itertools import pairwise

from ckptmgr.catalog import names
from ckptmgr.catalog.known import KnownFiles
from ckptmgr.catalog.listing import CatalogEntry
from ckptmgr.catalog.scores import Scores
from ckptmgr.config import policy
from ckptmgr.config.policy import Retention

_NO_METRICS: policy.Metrics = {}


def retained_files(
    keep: Retention, files: Mapping[str, CatalogEntry], scores: Scores
) -> dict[str, list[str]]:
    """Return the reasons to keep each numbered file, in rising order.

    A file with a `problem` gets no entry. It may be the best, so it must not be deleted, and it
    must not count as one of the good files that are kept either.
    """
    sound = names.numbered([name for name, file in files.items() if not file.problem])
    metrics: Mapping[int, policy.Metrics]
    if policy.goes_by_scores(keep):
        metrics = {number: files[name].scored(scores).metrics for number, name in sound}
    else:
        metrics = {number: _NO_METRICS for number, _ in sound}
    reasons = policy.retained(keep, metrics)
    return {name: reasons[number] for number, name in sound}


class Selector:
    """Picks the files to prune, at a cost that does not grow with the run's age.

    A milestone is a file that `every` keeps. One that is followed by another stays kept, and
    affects no other file, as long as the run only grows and gets no scores. So it is passed over.
    """

    def __init__(self, known: KnownFiles, scores: Scores) -> None:
        self._known = known
        self._scores = scores
        self._milestones: set[str] = set()
        self._basis: tuple[Retention, int, int] | None = None

    def unwanted(self, keep: Retention) -> list[CatalogEntry]:
        """Return what `keep` has no reason to keep, having read every file that this rests on."""
        while True:
            files = self._open_to_question(keep)
            if policy.goes_by_scores(keep) and self._known.read(files):
                continue
            reasons = retained_files(keep, files, self._scores)
            if not self._known.read(_decisive(reasons)):
                break
        for name, following in pairwise(reasons):
            if reasons[name] == reasons[following] == ["every"]:
                self._milestones.add(name)
        return [files[name].scored(self._scores) for name, why in reasons.items() if not why]

    def _open_to_question(self, keep: Retention) -> dict[str, CatalogEntry]:
        basis = (keep, self._known.surprises, self._scores.count)
        if basis != self._basis:
            self._basis = basis
            self._milestones = set()
        files = self._known.usable()
        return {name: files[name] for name in files.keys() - self._milestones}


def _decisive(reasons: Mapping[str, list[str]]) -> set[str]:
    """Return the unwanted files, and those that must prove readable before they are deleted.

    An unwanted file was displaced by one of the newest, or by the milestone before it.
    """
    unwanted = {name for name, why in reasons.items() if not why}
    if not unwanted:
        return set()
    newest = {name for name, why in reasons.items() if "last" in why}
    preceding = {before for before, name in pairwise(reasons) if name in unwanted}
    return unwanted | newest | preceding
