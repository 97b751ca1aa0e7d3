"""A self-test for a training loop: does it resume as if it had never stopped?"""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch

from ckptmgr.data.seeds import seed_host
from ckptmgr.distributed import Coordinator, is_distributed
from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.manager import CheckpointManager
from ckptmgr.objects.random_streams import streams_kept
from ckptmgr.objects.value_hashes import value_hashes
from ckptmgr.objects.walk import members

__all__ = ["assert_exact_resume"]

T = TypeVar("T")
_Hashes = Mapping[str, str]


def assert_exact_resume(
    build: Callable[[str], T], step: Callable[[T, int], object], *, steps: int = 4
) -> None:
    """Interrupt a short run after each of its steps in turn, and compare it with an unbroken one.

    Everything that `build` returns is compared bit for bit, registered or not, and so is what
    `step` returns. In a distributed job every rank makes this call.

    Args:
        build: Given a temporary folder, returns a dict or an object that holds the loop's objects
            and a `CheckpointManager` for that folder. It does not resume.
        step: Runs step N on what `build` returned. It does not save.
        steps: The length of the run. Make it cross an epoch's end, to test that too.

    Raises:
        AssertionError: Naming the first state that differs.
    """
    if type(steps) is not int or steps < 2:
        raise CheckpointError(f"steps must be 2 or more, to have one on each side; got {steps!r}.")
    coordinator = Coordinator()
    with streams_kept():
        with tempfile.TemporaryDirectory() as folder, _launch(build, folder) as (objects, manager):
            unbroken = [_step(objects, manager, step, n) for n in range(steps)]
        for stop in range(steps - 1):
            found = _interrupt(build, step, unbroken, stop)
            # Decided together, since a rank that left alone would hang the others.
            with coordinator.call("assert_exact_resume()"), coordinator.phase("compare") as phase:
                problems = phase.reduce(found, dict)
            for rank, problem in problems.value.items():
                raise AssertionError(
                    f"On rank {rank}: {problem}" if coordinator.size > 1 else problem
                )


def _interrupt(
    build: Callable[[str], T], step: Callable[[T, int], object], unbroken: list[_Hashes], stop: int
) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        with _launch(build, folder) as (objects, manager):
            seen = [_step(objects, manager, step, n) for n in range(stop + 1)]
            manager.save(stop)
        with _launch(build, folder, stop + 1) as (objects, manager):
            restored = value_hashes(objects, manager._extras)
            seen += [_step(objects, manager, step, n) for n in range(stop + 1, len(unbroken))]
    for n, (expected, found) in enumerate(zip(unbroken, seen, strict=True)):
        changed = _differing(expected, found)
        if not changed:
            continue
        if n <= stop:
            return (
                f"Two runs differ after step {n}, before either has saved: {_one_each(changed)}. "
                "Make the loop deterministic, and let build make all of its state afresh."
            )
        start = f"Resumed after step {stop}, the run differs from an unbroken one after step {n}"
        # Temporary values differ after any resume, so they matter only if they go on differing. A
        # value that `build` left unset is more likely an effect than the cause, so it is listed
        # last.
        lost = [key for key in _differing(unbroken[stop], restored) if key in changed]
        lost.sort(key=lambda key: restored.get(key, "None") == "None")
        lost = [key for key in lost if not key.startswith("step()")]
        if lost:
            return (
                f"{start}. The resume did not restore {_one_each(lost)}. Register what holds it, "
                "in state= or rank_state=."
            )
        return (
            f"{start}, in {_one_each(changed)}, though that was restored. Look for state that "
            "build does not return, such as a global or an iterator."
        )
    return None


@contextmanager
def _launch(
    build: Callable[[str], T], folder: str, start: int = 0
) -> Iterator[tuple[T, CheckpointManager]]:
    rank = torch.distributed.get_rank() if is_distributed() else 0
    seed_host(rank)
    torch.manual_seed(rank)  # the devices too
    objects = build(folder)
    managers = [item for _, item in members(objects) if isinstance(item, CheckpointManager)]
    if len(managers) != 1:
        raise CheckpointError(
            "build must return a dict or an object with the loop's objects and one "
            f"CheckpointManager. What it returned holds {len(managers)} managers."
        )
    with managers[0]:
        if managers[0].resume() != start:
            raise CheckpointError("build must give its manager the folder that it is passed.")
        yield objects, managers[0]


def _step(
    objects: T, manager: CheckpointManager, step: Callable[[T, int], object], n: int
) -> _Hashes:
    result = step(objects, n)
    return value_hashes(objects, manager._extras) | value_hashes(
        {"step()": result}, manager._extras
    )


def _differing(expected: _Hashes, found: _Hashes) -> list[str]:
    return [key for key in {**expected, **found} if expected.get(key) != found.get(key)]


def _one_each(paths: list[str]) -> str:
    """List the first path into each object."""
    first: dict[str, str] = {}
    for path in paths:
        first.setdefault(path.partition(".")[0], path)
    return join_truncated(first.values())
