"""Key paths, which name a value inside nested state."""

from typing import Any

KeyPath = tuple[Any, ...]
"""The keys and positions that lead to a value."""


def show_path(name: str, path: KeyPath) -> str:
    """Return a key path as one would type it."""
    return name + "".join(f"[{key!r}]" for key in path)
