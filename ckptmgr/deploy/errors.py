"""The ways in which an export fails."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ckptmgr.deploy.artifact import Artifact
from ckptmgr.errors import CheckpointError

_MOST_CHARACTERS = 1500


class ExportError(CheckpointError):
    """A format was not published. `artifacts` has those of the same call that were, by format."""

    artifacts: Mapping[str, Artifact] = {}


class ModelLoadError(ExportError):
    """A model file cannot be loaded."""


class ConversionError(ExportError):
    """The model is sound, but the target's toolchain cannot convert it."""


class ParityError(ExportError):
    """An artifact was built, but does not run, or does not compute what the model computes."""


@contextmanager
def failing_as(kind: type[CheckpointError], what: str, advice: str = "") -> Iterator[None]:
    """Turn whatever a model or toolchain raises into one of our errors."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise kind(f"{what}: {describe(error)}\n{advice}".strip()) from error


def describe(error: BaseException) -> str:
    """Return the start and end of an error's text, which may hold a whole graph."""
    text = f"{type(error).__name__}: {error}".strip()
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]} [...] {text[-half:]}"
