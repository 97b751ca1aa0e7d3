"""The stretch of memory that a tensor lies in, and which such stretches overlap."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Protocol, TypeVar


class Span(Protocol):
    """Anything that lies between two addresses."""

    @property
    def start(self) -> int: ...
    @property
    def stop(self) -> int: ...


S = TypeVar("S", bound=Span)


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how far the last element of a tensor that is not empty lies from its first."""
    return sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Tell whether a tensor's elements fill its span, each in a place of its own."""
    expected = 1
    for step, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and step != expected:
            return False
        expected *= size
    return True


def overlapping(spans: Iterable[S]) -> list[list[S]]:
    """Return the groups of spans that overlap, in order. One that touches no other is left out."""
    clusters = []
    cluster: list[S] = []
    end = 0
    for span in sorted(spans, key=attrgetter("start")):
        if not cluster or span.start >= end:
            cluster = [span]
            end = span.stop
            continue
        cluster.append(span)
        end = max(end, span.stop)
        if len(cluster) == 2:
            clusters.append(cluster)
    return clusters
