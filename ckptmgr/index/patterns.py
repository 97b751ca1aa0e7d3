"""Key patterns, with which a user names values inside the registered objects."""

import glob
import re
from collections.abc import Iterable
from fnmatch import translate


class KeyPatterns:
    """Matches dotted keys such as `model.head.weight`, which begin with an object's name.

    A pattern is a glob, whose `*` also matches dots. It names all that lies below what it matches,
    so `model.head` is as good as `model.head.*`. Brackets may stand for themselves, as they do in
    the name `nets['G']`.
    """

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = tuple(patterns)
        spellings = [each for pattern in self.patterns for each in _spellings(pattern)]
        self._expression = re.compile("|".join(map(translate, spellings)))

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def matches(self, key: str) -> bool:
        """Tell whether any pattern names a key."""
        return bool(self.patterns) and self._expression.match(key) is not None

    def may_match_in(self, key: str) -> bool:
        """Tell whether a pattern might name a key, or something that lies below it."""
        for pattern in self.patterns:
            start = re.split(r"[*?\[]", pattern)[0]
            is_cut = start != pattern
            if start.startswith(f"{key}.") or start == key or (is_cut and key.startswith(start)):
                return True
        return self.matches(key)


def pattern_for(key: str) -> str:
    """Return a pattern that names one key."""
    if "*" in key or "?" in key:
        return glob.escape(key)
    return key


def _spellings(pattern: str) -> list[str]:
    with_plain_brackets = pattern.replace("[", "[[]")
    stems = dict.fromkeys([pattern, with_plain_brackets])
    return [stem + below for stem in stems for below in ("", ".*", "[[]*")]
