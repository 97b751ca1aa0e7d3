"""The phase of a resume that decides what each rank loads, and who reads it."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from ckptmgr.errors import MismatchError, join_truncated
from ckptmgr.frozen.checking import ShardedHashes, hash_shards
from ckptmgr.loading.adoption import Adoption, resumed_run
from ckptmgr.loading.average_starts import Average, plan_starts
from ckptmgr.loading.delivery import Values
from ckptmgr.loading.foreign_keys import respell
from ckptmgr.loading.growth.fitting import grow
from ckptmgr.loading.growth.gains import patterns_needed
from ckptmgr.loading.misfits import Misfits
from ckptmgr.loading.opening import Opened, widest_access
from ckptmgr.loading.outcome import Before, note_before
from ckptmgr.loading.request import ResumeRequest
from ckptmgr.loading.restore import Planned, Restore
from ckptmgr.loading.selection import Available, Selection, select
from ckptmgr.logs import Notice
from ckptmgr.objects.extras.loading import ExtrasResume
from ckptmgr.objects.extras.report import Source
from ckptmgr.objects.registry import OWN_KEY, Registry
from ckptmgr.objects.settings.settling import Terms
from ckptmgr.objects.settings.sizes import saved_epoch_length
from ckptmgr.run import Run


class ResumePlan(NamedTuple):
    """All that a resume will do with one checkpoint, unless that proves damaged or does not fit."""

    restore: Restore
    extras: ExtrasResume
    planned: Planned
    frozen: ShardedHashes
    averages: list[Average]
    """Those that the checkpoint lacks, and that start from their models' loaded weights."""
    terms: Terms
    before: Before
    adoption: Adoption
    left_out: list[str]
    warnings: list[Notice]


def plan_resume(run: Run, request: ResumeRequest, opened: Opened, files: ExitStack) -> ResumePlan:
    """Plan to load an opened checkpoint. Any rank that opens it too keeps it open with `files`."""
    registry = run.registry
    location = opened.file.path
    with run.coordinator.phase("plan", has_collectives=True) as phase, registry.one_inventory():
        resized = phase.reduce(_what_is_resized(run, opened), _lowest_ranks)

        def terms() -> Terms:  # once the phase has ended
            return Terms(location, request.settings, resized.value)

        extras = ExtrasResume(run.extras, Source(location, opened.candidate.is_outside, terms))
        files.callback(extras.undo)
        access = widest_access(run, opened, files)
        selection = _select(run, request, opened)
        restore = Restore(
            coordinator=run.coordinator,
            links=run.links,
            handlers=registry.handlers,
            location=opened.file.path,
            refusal=partial(_refusal, registry, request, selection.values, opened.file.path),
            device=opened.device,
            opener=opened.candidate.home.rank,
            peers=registry,
            hasher=run.frozen.hasher,
            number=opened.number,
            supplement=extras,
        )
        grown = grow(run.extras, extras.fit(selection.values), access, request.patterns)
        values = grown.values
        starts = plan_starts(registry, values, request.skip)
        before = note_before(registry, values, starts.averages)
        planned = restore.plan(
            phase, grown.access, values, misfits=starts.misfits, targets=grown.targets
        )
        modules = {name: registry.handlers[name].module for name in values}
        about = {name: saved.metadata for name, saved in values.items()}
        frozen = hash_shards(phase, modules, about, restore.hasher)
        adoption = phase.broadcast(_adoption(run, opened))
        left_out = phase.broadcast(selection.left_out)
    return ResumePlan(
        restore=restore,
        extras=extras,
        planned=planned,
        frozen=frozen.value,
        averages=list(starts.averages.values()),
        terms=terms(),
        before=before,
        adoption=adoption.value,
        left_out=left_out.value,
        warnings=[*selection.warnings, *grown.warnings],
    )


def _select(run: Run, request: ResumeRequest, opened: Opened) -> Selection:
    location = opened.file.path
    translation = opened.translation
    if translation is None:
        available = Available(location, opened.data, opened.ranks)
        return select(run.registry, request, available, opened.elsewhere)
    respelled = respell(run.registry, request, location, opened.data, translation)
    available = Available(location, respelled.data, opened.ranks, translation.never_saved)
    values, warnings, left_out = select(run.registry, request, available, opened.elsewhere)
    warnings = [*translation.warnings, *respelled.warnings, *warnings]
    return Selection(values, warnings, [*left_out, *translation.dropped])


def _what_is_resized(run: Run, opened: Opened) -> str | None:
    """Say how the number of ranks, or a loader's length, differs from that of the saved run."""
    size = run.coordinator.size
    if opened.ranks.saved_by not in (0, size):
        return f"the number of ranks was {opened.ranks.saved_by} and is {size}"
    about = {**opened.data[OWN_KEY].get("about", {}), **opened.ranks.own["about"]}
    for name, length in run.registry.epoch_lengths.items():
        saved = saved_epoch_length(about.get(name, {}))
        if saved not in (None, length):
            return f"an epoch of {name} had {saved} batches and has {length}"
    return None


def _lowest_ranks(by_rank: Mapping[int, str | None]) -> str | None:
    return next((by_rank[rank] for rank in sorted(by_rank) if by_rank[rank]), None)


def _adoption(run: Run, opened: Opened) -> Adoption | None:
    choice = opened.search.choice
    if choice is None:  # on every rank but 0
        return None
    ranking = run.config.ranking
    return resumed_run(run.folders, ranking, choice, opened.candidate, opened.file, opened.number)


def _refusal(
    registry: Registry, request: ResumeRequest, values: Values, location: str, misfits: Misfits
) -> MismatchError:
    name, *others = misfits
    also = f" {join_truncated(others)} cannot be loaded either." if others else ""
    if "model" in misfits:  # to skip it would be to go on from N with random weights
        advice = "begin a new run from the weights that do fit, with init_from="
    else:
        advice = f"call {request.call_with('skip', [*sorted(request.skip), *misfits])}"
    text = (
        f"{name} does not fit {location}: {misfits[name].reason}.{also} Nothing was restored. "
        f"Build it as it was saved, or {advice}."
    )
    needed = patterns_needed(registry, values, request.patterns)
    if needed:
        call = request.call_with("allow_missing", [*sorted(request.allow_missing), *needed])
        text += f" If it has grown on purpose, call {call} to keep all that it had."
    return MismatchError(text)
