"""The small values that the ranks exchange when a phase ends."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, Generic, Literal, NamedTuple, TypeVar, cast

from ckptmgr.distributed.rounds import Received, Replies

T = TypeVar("T")
R = TypeVar("R")

_Recipients = Literal["main", "all", "each"]


class Result(Generic[R]):
    """What a rank receives in a phase. It has its `value` once the phase has succeeded."""

    value: R


class _Request(NamedTuple):
    value: object
    combine: Callable[[dict[int, Any]], object]
    to: _Recipients
    result: Result[Any]


class Phase:
    """Collects a rank's requests for values.

    Every rank must make the same requests in the same order. A value of None is not sent.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._requests: list[_Request] = []

    def gather(self, value: T | None) -> Result[dict[int, T]]:
        """Send rank 0 every rank's value. The other ranks receive an empty dict."""
        return self._add(value, dict, "main")

    def broadcast(self, value: T | None, source: int = 0) -> Result[T]:
        """Send every rank the value of rank `source`."""
        if self._rank != source:
            value = None
        return self._add(value, methodcaller("get", source), "all")

    def reduce(self, value: T | None, combine: Callable[[dict[int, T]], R]) -> Result[R]:
        """Have rank 0 `combine` every rank's value, and send all ranks the result."""
        return self._add(value, combine, "all")

    def scatter(self, value: T | None, deal: Callable[[dict[int, T]], Sequence[R]]) -> Result[R]:
        """Have rank 0 turn every rank's value into one result for each rank."""
        return self._add(value, deal, "each")

    def _add(
        self, value: object, combine: Callable[[dict[int, Any]], object], to: _Recipients
    ) -> Result[R]:
        result = Result[R]()
        self._requests.append(_Request(value, combine, to, result))
        return result

    def _post(self) -> list[object]:
        return [request.value for request in self._requests]

    def _decide(self, posts: Sequence[object]) -> Replies:
        """On rank 0, answer each request. Both kinds of reply are dicts by its position."""
        common: dict[int, object] = {}
        each: defaultdict[int, dict[int, object]] = defaultdict(dict)
        for position, request in enumerate(self._requests):
            made = request.combine(_sent_for(position, cast(Sequence[list[object]], posts)))
            if request.to == "all":
                common[position] = made
            elif request.to == "main":
                each[0][position] = made
            else:
                dealt = cast(Sequence[object], made)
                for rank, reply in zip(range(len(posts)), dealt, strict=True):
                    each[rank][position] = reply
        return Replies(common, each)

    def _receive(self, received: Received) -> None:
        common = cast(dict[int, object], received.common)
        own = cast(dict[int, object], received.own or {})
        replies = common | own
        for position, request in enumerate(self._requests):
            request.result.value = replies.get(position, {})
        self._requests.clear()


def _sent_for(position: int, posts: Sequence[list[object]]) -> dict[int, object]:
    return {rank: post[position] for rank, post in enumerate(posts) if post[position] is not None}
