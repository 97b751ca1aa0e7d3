"""What a resume is asked to do."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ckptmgr.catalog import CheckpointInfo
from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.index.patterns import KeyPatterns
from ckptmgr.objects.registry import FILE_KEYS, KEYWORDS, Registry
from ckptmgr.objects.settings.settling import Winner
from ckptmgr.storage import Location

ResumeSource = int | CheckpointInfo | Location | None

_Names = str | Iterable[str] | None
_NAMES_BY_FILE_KEY = {key: name for name, key in FILE_KEYS.items()}


class ResumeRequest(NamedTuple):
    """The arguments of one `resume` or `rollback`."""

    source: ResumeSource = None
    skip: Collection[str] = ()
    allow_missing: Collection[str] = ()
    """The names of objects, and the key patterns."""
    patterns: KeyPatterns = KeyPatterns()
    """Those of `allow_missing`."""
    settings: Winner | None = None
    trust: bool = False
    start: int | None = None
    is_rollback: bool = False

    def call_with(self, keyword: str, names: list[str]) -> str:
        """Return the same call with one list of names, as the user would type it."""
        if self.is_rollback:
            return f"rollback({self.source}, {keyword}={names!r})"
        return f"resume({keyword}={names!r})"


def read_request(
    registry: Registry,
    source: ResumeSource,
    *,
    skip: _Names,
    allow_missing: _Names,
    settings: Winner | None,
    trust: bool = False,
    start: int | None = None,
    is_rollback: bool = False,
) -> ResumeRequest:
    """Check the arguments of a `resume` or `rollback` against the registered objects."""
    skipped = _check_names(registry, "skip", skip)
    optional, patterns = _check_allow_missing(registry, allow_missing)
    if settings not in (None, "script", "checkpoint"):
        raise CheckpointError(f'settings must be "script", "checkpoint" or None, not {settings!r}.')
    return ResumeRequest(source, skipped, optional, patterns, settings, trust, start, is_rollback)


def _check_allow_missing(registry: Registry, given: _Names) -> tuple[set[str], KeyPatterns]:
    """Return all that `allow_missing` names, and the key patterns among that."""
    texts = _as_texts(given)
    patterns = [text for text in texts if _is_pattern(registry, text)]
    others = [text for text in texts if text not in patterns]
    names = _check_names(registry, "allow_missing", others)
    return {*names, *patterns}, KeyPatterns(patterns)


def _check_names(registry: Registry, keyword: str, given: _Names) -> set[str]:
    """Return the names in `skip` or `allow_missing`, with all that their containers hold."""
    texts = _as_texts(given)
    under = registry.names_under(_NAMES_BY_FILE_KEY.get(text, text) for text in texts)
    unknown = sorted(name for name, held in under.items() if not held and name not in KEYWORDS)
    if unknown:
        hint = ""
        if keyword == "allow_missing":
            hint = f" A key pattern begins with one of those, as 'model.{unknown[0]}' does."
        raise CheckpointError(
            f"{keyword} names {join_truncated(unknown)}, but the only registered objects are "
            f"{', '.join(registry.handlers)}.{hint}"
        )
    return set(under).union(*under.values())


def _as_texts(given: _Names) -> list[str]:
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [str(item) for item in items if item is not None]


def _is_pattern(registry: Registry, text: str) -> bool:
    """Tell whether a text may name keys inside an object, where a name is for a whole one."""
    if registry.names_under([text])[text] or not ("." in text or "*" in text):
        return False
    head = KeyPatterns([text.partition(".")[0]])
    names = [*registry.handlers, *KEYWORDS]
    return any(head.matches(name) or text.startswith(f"{name}.") for name in names)
