"""Where a file came from: the launch that saved it, or the checkpoints behind some weights."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ckptmgr.archive.metadata import Launch, Metadata, Origin, WeightsSource
from ckptmgr.secrets import mask_urls, mask_words, names_a_secret, without_secrets

SOURCES_KEY = "ckptmgr_sources"
"""Where a safetensors header lists the sources of its weights."""

_GIT_WAIT_S = 5.0
_MOST_CHARACTERS = 8000  # of a command line, since every listing reads it
_SHORTEST_VARIABLE = 8  # a shorter value is more likely a switch than a secret
_COMMIT = re.compile(r"[0-9a-f]{40,64}")
_SOURCES = TypeAdapter(list[WeightsSource])


@cache
def this_launch() -> Launch:
    """Return the running script's commit and command line, as they were at the first call."""
    commit, is_dirty = _state_of_tree()
    return Launch(commit=commit, dirty=is_dirty, command=_command_line())


def launch_without(options: Mapping[str, object]) -> Launch:
    """Return `this_launch`, less any credential in `options` that its command line gave."""
    launch = this_launch()
    known = [*_secrets_in(options)]
    command = [without_secrets(word, known) for word in launch.command]
    return launch.model_copy(update={"command": command})


def commit_only() -> Launch:
    """Return `this_launch` without its command line, for a file that may be published."""
    return this_launch().model_copy(update={"command": []})


def origin_of(
    location: str, path: str, write_id: str | None, number: int | None, *, weights_only: bool
) -> Origin:
    """Return what a run records of the file at `path`, which `location` stood for."""
    return Origin(
        location=mask_urls(location),
        path=mask_urls(path),
        write_id=write_id,
        number=number,
        weights_only=weights_only,
    )


def sources_of(metadata: Metadata | None, header: Mapping[str, str]) -> list[WeightsSource]:
    """Return what weights that are taken from a file may say of it, though they are published."""
    if metadata is None:
        try:
            return _SOURCES.validate_json(header.get(SOURCES_KEY, "[]"))
        except ValidationError:  # another tool has edited the header
            return []
    if metadata.number is None:
        return metadata.sources
    commit = metadata.launch.commit if metadata.launch else None
    return [WeightsSource(commit=commit, number=metadata.number, write_id=metadata.write_id)]


def header_of(sources: Iterable[WeightsSource]) -> dict[str, str]:
    """Return the entries of a safetensors header that list `sources`."""
    listed = [*sources]
    return {SOURCES_KEY: _SOURCES.dump_json(listed).decode()} if listed else {}


def _state_of_tree() -> tuple[str | None, bool | None]:
    """Return the commit, and whether the code may differ from it. None is unknown."""
    script = _own_script()
    folder = str(script.parent) if script else "."
    commit = _git(folder, "rev-parse", "--verify", "HEAD")
    if commit is None or not _COMMIT.fullmatch(commit):
        return None, None
    if script and _git(folder, "ls-files", "--", script.name) == "":
        return commit, True
    # Other untracked files do not count, since a run's own output is usually among them.
    changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
    return commit, None if changes is None else bool(changes)


def _own_script() -> Path | None:
    """Return the running script, unless it is an installed launcher or there is none."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    if not (isinstance(file, str) and os.path.isfile(file)):
        return None
    script = Path(file).resolve()
    is_launcher = script.parent == Path(sys.executable).parent.resolve()
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(script.parts)
    is_standard = script.is_relative_to(Path(os.__file__).resolve().parent)  # as under pdb
    return None if is_launcher or is_installed or is_standard else script


def _git(folder: str, *arguments: str) -> str | None:
    """Return what git prints, or None if it is missing, fails or takes long."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", folder, *arguments]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_GIT_WAIT_S
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.decode(errors="replace").strip()


def _command_line() -> list[str]:
    # A shell may have put a variable's secret after a flag whose name gives nothing away.
    known = [value for value in _secrets_in(os.environ) if len(value) >= _SHORTEST_VARIABLE]
    words: list[str] = []
    length = 0
    for word in mask_words(map(str, sys.argv)):
        length += len(word) + 1
        if length > _MOST_CHARACTERS:
            return [*words, "..."]
        words.append(without_secrets(word, known))
    return words


def _secrets_in(settings: Mapping[str, object]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and names_a_secret(str(name)) and not os.path.exists(value):
            yield value  # unlike `PWD`, or the name of a file of credentials
