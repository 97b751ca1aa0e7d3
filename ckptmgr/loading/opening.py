"""Opens the next candidate on the rank that can reach it, and tells every rank what it holds."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from ckptmgr.catalog import names
from ckptmgr.catalog.listing import CatalogEntry
from ckptmgr.errors import CheckpointError, MismatchError
from ckptmgr.formats import CheckpointReader, open_checkpoint
from ckptmgr.loading.adoption import Adoption, new_run
from ckptmgr.loading.fetch import Access, gain_access
from ckptmgr.loading.foreign import Translation, translate
from ckptmgr.loading.listing import Candidate
from ckptmgr.loading.request import ResumeRequest
from ckptmgr.loading.search import UNREADABLE, Failure, Search, pick, pick_among_nodes
from ckptmgr.loading.selection import Elsewhere, RankStates, for_rank
from ckptmgr.loading.stored import StoredTensors, from_bytes
from ckptmgr.objects import stages
from ckptmgr.objects.metadata import RankState
from ckptmgr.objects.registry import OWN_KEY, RNG
from ckptmgr.run import Run
from ckptmgr.serialization.lazy import read
from ckptmgr.serialization.unpickling import untrusted

T = TypeVar("T")
_SHARED_READ_BYTES = 4 << 20  # one rank reads a smaller file before the others have opened it


class Opened(NamedTuple):
    """A checkpoint as one rank knows it before any tensor has been read."""

    search: Search
    candidate: Candidate
    file: CatalogEntry
    number: int
    data: Mapping[str, Any]
    """Its dict without the per-rank state."""
    translation: Translation | None
    """Only another tool's checkpoint has one."""
    ranks: RankStates
    elsewhere: Elsewhere
    access: Access
    device: torch.device | None
    """The accelerator that this rank trains on."""


class NewRun(NamedTuple):
    """The run has no checkpoint to resume."""

    search: Search
    adoption: Adoption


class _ForAll(NamedTuple):
    """What the rank that has opened a checkpoint sends to every rank."""

    candidate: Candidate
    file: CatalogEntry
    number: int
    data: dict[str, Any]
    translation: Translation | None


class _Attempt(NamedTuple):
    """One rank's part in opening a candidate."""

    news: _ForAll | Adoption | CheckpointError | None = None
    """What it has to tell all the ranks. Only one has any."""
    rank_states: list[RankState] | None = None
    access: Access = Access()


def open_next(
    run: Run, request: ResumeRequest, failure: Failure | None, files: ExitStack
) -> Opened | NewRun | Failure:
    """Open the first candidate, or the one after a `failure`. It stays open with `files`."""
    coordinator = run.coordinator
    has_nodes = len(coordinator.leaders) > 1
    if has_nodes:
        search = pick_among_nodes(run, request, failure)
    with coordinator.phase("open") as phase:
        survey = run.frozen.survey_as_built(phase)  # while the objects are still untouched
        if not has_nodes:
            search = pick(run, request, failure)
        device = run.registry.device()
        attempt = _attempt(run, request, search, device, files)
        posted = phase.reduce(attempt.news, _only_one)
        own = phase.scatter(attempt.rank_states, partial(_deal_states, coordinator.size))
        members = stages.members_of(run.registry) if coordinator.size > 1 else {}
        has_stages = phase.reduce(stages.key_digests(members), stages.differ)
    run.frozen.record(survey)
    news = posted.value
    if isinstance(news, Adoption):
        return NewRun(search, news)
    if isinstance(news, CheckpointError):
        return Failure(search, news)
    return Opened(
        search=search,
        candidate=news.candidate,
        file=news.file,
        number=news.number,
        data=news.data,
        translation=news.translation,
        ranks=own.value._replace(own=from_bytes(own.value.own)),
        elsewhere=stages.held_elsewhere(coordinator, run.registry) if has_stages.value else {},
        access=attempt.access,
        device=device,
    )


def widest_access(run: Run, opened: Opened, files: ExitStack) -> Access:
    """Open the checkpoint here too, if that spreads the reading. Any other rank is sent values."""
    file = opened.file
    is_opener = run.coordinator.rank == opened.candidate.home.rank
    if is_opener or opened.translation is not None:
        return opened.access
    options = run.folders.options_for(file.path)
    # Where only rank 0 writes, another host may have other files at a local path.
    may_read = bool(file.shards) or run.config.write_on == "all"
    if "://" in file.path:
        is_worth_it = may_read or file.size >= _SHARED_READ_BYTES
        may_read = is_worth_it and run.reach.can_open(file.path, options)
    if not may_read:
        return opened.access
    with suppress(CheckpointError):
        reader = files.enter_context(open_checkpoint(file.path, options))
        if reader.write_id == file.write_id:
            _, access = _for_all_ranks(reader.tree, reader.size, opened.device)
            return access
    return opened.access


def _attempt(
    run: Run, request: ResumeRequest, search: Search, device: torch.device | None, files: ExitStack
) -> _Attempt:
    candidate = search.candidate
    if candidate is None and search.choice is not None:
        return _Attempt(new_run(search.choice))
    if candidate is None or candidate.home.rank != run.coordinator.rank:
        return _Attempt()
    options = run.folders.options_for(candidate.location)
    try:
        opening = open_checkpoint(candidate.location, options, trust=request.trust, newest=True)
        reader = files.enter_context(opening)
        described = _describe(run, request, candidate, reader)
        data, access = _for_all_ranks(described.data, reader.size, device)
        rank_states = data[OWN_KEY].pop("ranks", [])
        if run.coordinator.size > 1 and access.stored is not None:
            rank_states = _with_streams_read(rank_states, run.coordinator.size, access.stored)
    except UNREADABLE as error:
        return _Attempt(error)
    return _Attempt(described._replace(data=data), rank_states, access)


def _describe(
    run: Run, request: ResumeRequest, candidate: Candidate, reader: CheckpointReader
) -> _ForAll:
    metadata = reader.metadata
    name = reader.location.rstrip("/").rpartition("/")[2]
    size = reader.size
    if metadata is not None:
        size -= sum(metadata.shards.values())
    file = CatalogEntry(name, reader.location, size, reader.write_id, metadata)
    data = reader.tree
    translation = None
    if metadata is None or metadata.number is None:  # no manager wrote it
        is_numbered = not candidate.is_outside and names.number_of(name) is not None
        data, translation = translate(run.registry, request, reader, is_numbered)
    elif reader.unknown:
        raise CheckpointError(untrusted(reader.location, reader.unknown))
    elif request.start is not None and candidate.is_outside:
        data = {**data, "epoch": request.start - 1}
    return _ForAll(candidate, file, _number_in(data, file, candidate), data, translation)


def _for_all_ranks(
    data: Mapping[str, object], size: int, device: torch.device | None
) -> tuple[dict[str, Any], Access]:
    """Return a checkpoint's dict in a form that all ranks can use. Its `args` are read now."""
    state = {key: value for key, value in data.items() if key != "args"}
    tree, access = gain_access(state, size, device)
    if "args" in data:
        tree["args"] = read(data["args"])
    tree[OWN_KEY] = dict(tree.get(OWN_KEY) or {})
    return tree, access


def _with_streams_read(
    states: list[RankState], world_size: int, stored: StoredTensors
) -> list[RankState]:
    """Read the ranks' random streams now. They are too small to be worth connecting the ranks."""
    used = states[:world_size]
    streams = stored.as_bytes([each["state"].get(RNG) for each in used])
    read_states = list(states)
    for rank, own in enumerate(streams):
        if own is not None:
            read_states[rank] = {**states[rank], "state": {**states[rank]["state"], RNG: own}}
    return read_states


def _only_one(posted: dict[int, T]) -> T:
    return next(iter(posted.values()))


def _deal_states(world_size: int, posted: dict[int, list[RankState]]) -> list[RankStates]:
    saved = _only_one(posted) if posted else []
    return [for_rank(saved, rank, world_size) for rank in range(world_size)]


def _number_in(data: object, file: CatalogEntry, candidate: Candidate) -> int:
    """Return a file's N."""
    in_name = names.number_of(file.name)
    number = data.get("epoch", in_name) if isinstance(data, Mapping) else None
    if type(number) is not int:
        raise MismatchError(
            f"Cannot resume {file.path}: it has no whole number under 'epoch'. To begin a new run "
            "from its weights, pass it as init_from=, or to load_weights."
        )
    if not candidate.is_outside and in_name not in (None, number):
        raise MismatchError(
            f"{file.path} holds epoch {number}, not {in_name}. Rename it to "
            f"{names.file_name(number)}, or move it out of the folder."
        )
    return number
