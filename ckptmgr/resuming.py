"""The path of a resume: choose a checkpoint, read it once, share it, check it, restore it."""

import os
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from ckptmgr import policy
from ckptmgr.archive.metadata import Origin
from ckptmgr.archive.reader import ArchiveReader, Contents, read_archive
from ckptmgr.catalog import CheckpointInfo, names
from ckptmgr.catalog.listing import Listed, describe, identify, survey
from ckptmgr.errors import CheckpointError, DamagedError, MismatchError, NotFoundError, log
from ckptmgr.run import Progress, Run
from ckptmgr.secrets import mask_urls
from ckptmgr.state.holder import listing
from ckptmgr.state.restore import Restore
from ckptmgr.state.unpickling import unpickle
from ckptmgr.storage import Folder, Location, open_parent, protocol_of

Source = int | CheckpointInfo | Location | None


class _Copy(NamedTuple):
    """A file to try, and the rank that can read it."""

    rank: int
    name: str
    outside: str | None = None  # its location, if it is not one of the run's own


class _Choice(NamedTuple):
    copies: list[_Copy]
    explicit: bool


class Resume:
    """One call of `resume` or `rollback`, made on every rank together."""

    def __init__(self, run: Run, call: str) -> None:
        self._run, self._team, self._call = run, run.team, call
        self._folder = run.history.folder
        self._listings = self._team.agree(call, self._survey)
        self._damaged: list[_Copy] = []

    def restore(
        self, source: Source, skip: Collection[str], allow_missing: Collection[str]
    ) -> CheckpointInfo | None:
        """Restore the checkpoint that `source` stands for. Return None for a new run."""
        team = self._team
        choice = team.agree(self._call, lambda: None if team.rank else self._choose(source))[0]
        if not choice.copies:
            self._run.history.adopt({}, None)
            self._run.advance(Progress())
            return None
        problems = []
        for copy in choice.copies:
            try:
                file, data = self._fetch(copy)
            except DamagedError as error:
                problems.append(str(error))
                self._damaged.append(copy)
                continue
            for problem in problems:
                team.warn(f"{problem} Falling back to {file.path}.")
            number = _number_in(data, file, inside=copy.outside is None)
            self._apply(data, file.path, skip, allow_missing)
            self._adopt(copy, file, number)
            return file.info(number)
        if choice.explicit:
            raise DamagedError(problems[0])
        raise DamagedError(
            f"Every checkpoint in {self._folder.url} is damaged, so there is nothing to resume. "
            f"Restore one from a backup, or begin again with restart(). The newest: {problems[0]}"
        )

    def warn_if_forked(self) -> None:
        """Warn if what was restored is not where the folder's history ends."""
        number = self._run.progress.number
        for copy in self._numbered():
            later = number is None or (names.number_of(copy.name) or 0) > number
            if later and copy not in self._damaged:
                self._team.warn(
                    f"The run in {self._folder.url} has reached {copy.name}, which is not what was "
                    "resumed. Saving will be refused until rollback(n) or restart() sets it aside."
                )
                return

    def _survey(self) -> dict[str, Listed] | None:
        return survey(self._folder) if self._team.writes else None

    def _numbered(self, only: int | None = None) -> list[_Copy]:
        """Return every writer's numbered checkpoints, newest first."""
        found = [
            (-number, rank, name)
            for rank, files in self._listings.items()
            for number, name in names.numbered(files)
            if only in (None, number)
        ]
        return [_Copy(rank, name) for _, rank, name in sorted(found)]

    def _choose(self, source: Source) -> _Choice:
        if isinstance(source, CheckpointInfo):
            source = source.path
        if isinstance(source, str) and source.isdecimal():  # as a command line gives it
            source = int(source)
        if source is None or source == "":
            if not self._numbered() and (named := names.named(self._listings[0])):
                log.warning(
                    "%s holds %s but no numbered checkpoint, so this is a new run. To go on from "
                    "one, pass its path to resume().",
                    *(self._folder.url, listing(named)),
                )
            return _Choice(self._numbered(), explicit=False)
        if isinstance(source, str | os.PathLike):
            return self._choose_location(source)
        if isinstance(source, bool) or not hasattr(source, "__index__"):
            raise CheckpointError(
                f"Cannot resume from {source!r}. Pass a number, a CheckpointInfo, a path or a URL, "
                "or nothing for the newest checkpoint."
            )
        if copies := self._numbered(only=int(source)):
            return _Choice(copies, explicit=True)
        present = listing(dict.fromkeys(copy.name for copy in self._numbered())) or "none"
        raise NotFoundError(f"{self._folder.url} has no checkpoint {source}. It has {present}.")

    def _choose_location(self, location: Location) -> _Choice:
        folder, name = self._open(location)
        if _real(folder) == _real(self._folder):
            listings = self._listings.items()
            if copies := [_Copy(rank, name) for rank, files in listings if name in files]:
                return _Choice(copies, explicit=True)
        if self._descends_from(folder, name):
            log.info("The run already descends from %s, so it continues.", folder.locate(name))
            return _Choice(self._numbered(), explicit=False)
        return _Choice([_Copy(0, name, folder.locate(name))], explicit=True)

    def _descends_from(self, folder: Folder, name: str) -> bool:
        files = [self._listings[copy.rank][copy.name] for copy in self._numbered()]
        newest = next((file for file in files if not file.problem), None)
        if newest is None:
            return bool(files)  # they may, and starting over would hide that they are unreadable
        if not (newest.metadata and (origin := newest.metadata.origin)):
            return False
        # The location first: the source may have been deleted or overwritten since.
        if origin.location == mask_urls(folder.locate(name)):
            return True
        return origin.write_id == describe(folder, name).write_id

    def _open(self, location: Location) -> tuple[Folder, str]:
        config = self._run.config
        applies = protocol_of(config.directory) in ("file", protocol_of(location))
        return open_parent(location, config.storage_options if applies else None)

    def _fetch(self, copy: _Copy) -> tuple[Listed, Any]:
        team, call = self._team, self._call
        held: dict[str, Any] = {}

        def read_all(archive: ArchiveReader) -> tuple[Listed, Contents]:
            return identify(copy.name, archive), archive.read()

        def read() -> Listed | None:
            if team.rank != copy.rank:
                return None
            folder = self._open(copy.outside)[0] if copy.outside else self._folder
            file, held["contents"] = read_archive(folder, copy.name, read_all)
            return file

        file = team.agree(call, read)[copy.rank]
        device = self._run.registry.device()
        contents = team.broadcast(call, held.pop("contents", None), copy.rank, device)
        team.agree(call, lambda: held.update(data=unpickle(contents.records(), file.path)))
        return file, held.pop("data")

    def _apply(
        self, data: Any, location: str, skip: Collection[str], allow_missing: Collection[str]
    ) -> None:
        team = self._team
        restore = Restore(self._run.registry, skip, allow_missing)
        try:
            team.agree(self._call, partial(restore.begin, data, location, team.rank, team.size))
        except BaseException:
            restore.undo()
            raise
        team.agree(self._call, restore.finish)
        for message in restore.warnings:
            team.warn(message)

    def _adopt(self, copy: _Copy, file: Listed, number: int) -> None:
        run = self._run
        if copy.outside:
            run.history.adopt({}, None)
            source = Origin(location=mask_urls(file.path), write_id=file.write_id)
            run.advance(Progress(origin=source))
            return
        self._listings[copy.rank][copy.name] = file
        damaged = [name for rank, name, _ in self._damaged if rank == self._team.rank]
        run.history.adopt(self._listings.get(self._team.rank, {}), number, damaged)
        origin = file.metadata.origin if file.metadata else None
        run.advance(Progress(number, self._record(file, number), origin))

    def _record(self, resumed: Listed, number: int) -> float | None:
        keep = self._run.config.keep
        ranking = resumed.metadata.ranking if resumed.metadata else None
        same_rule = ranking and (ranking.metric, ranking.mode) == (keep.metric, keep.mode)
        record = ranking.record if ranking and same_rule else None
        for files in self._listings.values():
            for earlier, name in names.numbered(files):
                score = policy.score(keep, files[name].metrics)
                if earlier <= number and policy.beats(keep, score, record):
                    record = score
        return record


def _real(folder: Folder) -> str:
    return os.path.realpath(folder.url) if protocol_of(folder.url) == "file" else folder.url


def _number_in(data: Any, file: Listed, inside: bool) -> int:
    """Return a file's N."""
    in_name = names.number_of(file.name)
    number = data.get("epoch", in_name) if isinstance(data, Mapping) else None
    if type(number) is not int:
        raise MismatchError(
            f"{file.path} is not a training checkpoint: it has no whole number under 'epoch'. For "
            "weights alone, use model.load_state_dict(ckptmgr.load(path))."
        )
    if inside and in_name not in (None, number):
        raise MismatchError(
            f"{file.path} holds epoch {number}, not {in_name}. Rename it to "
            f"{names.file_name(number)}, or move it out of the folder."
        )
    return number
