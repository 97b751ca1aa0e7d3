"""`Artifact`: what an export returns for each format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Artifact:
    """One published format.

    Attributes:
        format: Its name, such as `"onnx"`.
        path: The path or URL of its main file, or of its folder if it is one.
        verified: Whether it was reloaded, run and found to match the model.
        max_error: The largest absolute difference that was found, or None if it was not run.
        reason: Why it was not run, or None.
    """

    format: str
    path: str
    verified: bool
    max_error: float | None
    reason: str | None
    _load: Callable[[], Any] = field(repr=False, compare=False)

    def load(self) -> Any:
        """Check its digests, and return the runnable module or session; or, the weights."""
        return self._load()
