"""A loader's position as plain data. The keys are part of the file format."""

from typing import Any, TypedDict

from ckptmgr.data.attributes import Values, only_epochs
from ckptmgr.data.randomness import Entries, States
from ckptmgr.logs import Notice


class Setup(TypedDict):
    """What gives a position its meaning. A length is None if it is not known."""

    ranks: int
    workers: int
    batch_size: int | None
    batches: int | None
    samples: int | None


class WorkerRecord(TypedDict):
    """A worker after its latest batch. Without workers, the main process counts as one."""

    generators: States
    dataset: object
    """The state of a stream that has one."""
    has_ended: bool
    """Whether that batch was short, and so the stream's last. Its state may then have been that of
    the next pass. So `dataset` is from before the batch, and a resume reads it again and drops it.
    """


class Mark(TypedDict):
    """A point in a pass from which it can go on, without reading what came before."""

    fetches: int
    workers: list[WorkerRecord | None]
    next_worker: int
    torchdata: dict[str, Any] | None
    """The state of a `StatefulDataLoader`, if that holds a dataset's."""


class SamplerState(TypedDict):
    """What a sampler and its iterator have said of themselves, after some draws."""

    draws: int
    sampler: object
    iterator: object


class OrderRecord(TypedDict):
    """What it takes to draw a pass's indices again."""

    journal: Entries
    draws: int
    last: list[int] | None
    """The first few indices of the last draw, to check the replay by."""
    is_exhausted: bool
    state: SamplerState | None


class PassRecord(TypedDict):
    """The latest pass over a loader."""

    batches: int
    """How many the loop has received."""
    fetches: int
    """How often the loader was asked for one. A wrapper may have read ahead."""
    is_exhausted: bool
    is_left: bool
    """Whether the loop has dropped its iterator, as `break` does."""
    is_over: bool
    """Whether a resume has found that the next loop begins a new pass."""
    seed: int | None
    """From which the workers' seeds derive."""
    attributes: Values | None
    """As the pass began."""
    mark: Mark
    journal: Entries
    """Of the fetches since the mark."""
    order: OrderRecord | None


class WrapperRecord(TypedDict):
    """What a wrapper adds to the position of the loader inside it."""

    epoch: int | None
    """Its count of passes as the latest one began."""
    next_epoch: int | None
    has_ended: bool
    padding: object


class Bookmark(TypedDict):
    """Where a loader stands."""

    setup: Setup
    passes: int
    attributes: Values
    generators: States
    latest: PassRecord | None
    wrapper: WrapperRecord | None


def start_mark(workers: list[WorkerRecord | None] | None = None) -> Mark:
    """Return the mark with which a pass begins."""
    return Mark(fetches=0, workers=workers or [], next_worker=0, torchdata=None)


def bare_pass(batches: int) -> PassRecord:
    """Return a pass of which nothing is known but how far it has come."""
    return PassRecord(
        batches=batches,
        fetches=batches,
        is_exhausted=False,
        is_left=False,
        is_over=False,
        seed=None,
        attributes=None,
        mark=start_mark(),
        journal={},
        order=None,
    )


def is_at_end(bookmark: Bookmark) -> bool:
    """Tell whether the loop has received the last batch of the latest pass."""
    latest = bookmark["latest"]
    wrapper = bookmark["wrapper"]
    if latest is None or (wrapper is not None and wrapper["has_ended"]):
        return True
    return latest["is_exhausted"] or latest["batches"] == bookmark["setup"]["batches"]


def adapted(bookmark: Bookmark, setup: Setup) -> Bookmark:
    """Return the nearest position that a loader with another setup has."""
    saved = bookmark["setup"]
    if saved == setup:
        return bookmark
    has_same_order = saved["ranks"] == setup["ranks"] and saved["samples"] == setup["samples"]
    new = bookmark.copy()
    new["setup"] = setup
    if not has_same_order:  # these may be rank 0's, and no other rank must read what it does
        new["attributes"] = only_epochs(bookmark["attributes"])
        new["generators"] = {}
    latest = bookmark["latest"]
    if latest is None:
        return new

    record = bare_pass(_batches_in(setup, saved, latest["batches"]))
    record["is_left"] = latest["is_left"]
    record["is_over"] = latest["is_over"]
    record["is_exhausted"] = is_at_end(bookmark)
    if has_same_order:
        record["attributes"] = latest["attributes"]
        record["order"] = _for_setup(latest["order"], saved, setup)
    elif latest["attributes"] is not None:
        record["attributes"] = only_epochs(latest["attributes"])
    new["latest"] = record
    return new


def change_notice(name: str, saved: Setup, setup: Setup) -> Notice | None:
    """Say what is no longer exact, if a loader's setup has changed."""
    words = {"ranks": "ranks", "workers": "workers", "batch_size": "samples to a batch"}
    words["samples"] = "samples"
    before: dict[str, object] = dict(saved)
    now: dict[str, object] = dict(setup)
    changed = [key for key in words if before[key] != now[key]]
    if saved["batches"] != setup["batches"] and not changed:
        words["batches"] = "batches"
        changed.append("batches")
    if not changed:
        return None
    changes = " and ".join(f"{now[key]} {words[key]}, not {before[key]}" for key in changed)
    if setup["samples"] is None:
        effect = "Its stream is read again up to the same count, so samples may repeat or be missed"
    elif changed == ["workers"]:
        effect = "It gives the same samples, but their random augmentation differs"
    else:
        effect = "It goes on as far into the epoch, but samples may repeat or be missed in that one"
    return Notice(
        "loader-changed",
        f"{name} now has {changes}, so it does not resume exactly. {effect}. With a map-style "
        "dataset, an ElasticLoader keeps its exact position on any number of ranks and workers.",
    )


def _batches_in(setup: Setup, saved: Setup, batches: int) -> int:
    """Return how many of the new batches hold as many samples as some of the saved ones."""
    if saved["batches"] is not None and saved["batches"] == setup["batches"]:
        return batches
    if saved["batch_size"] and setup["batch_size"]:
        samples = batches * saved["batch_size"] * saved["ranks"]
        batches = samples // (setup["batch_size"] * setup["ranks"])
    elif saved["batches"] and setup["batches"]:
        batches = batches * setup["batches"] // saved["batches"]
    return min(batches, setup["batches"] or batches)


def _for_setup(order: OrderRecord | None, saved: Setup, setup: Setup) -> OrderRecord | None:
    if order is None or saved["batch_size"] == setup["batch_size"]:
        return order
    return OrderRecord(journal=order["journal"], draws=0, last=None, is_exhausted=False, state=None)
