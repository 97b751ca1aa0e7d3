"""Takes a copy of one of torch's schedulers to a later step, apart from any real optimizer."""

import copy
import inspect
import math
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.optim import lr_scheduler

from ckptmgr.objects.optimizer_groups import Group, options_of

Scheduler = Any
"""One that `can_replay`. torch declares few of the attributes of its schedulers."""

INNER = "_schedulers"
MILESTONES = "_milestones"
LAST_RATES = "_last_lr"
BOOKKEEPING = frozenset({LAST_RATES, "_step_count", "_get_lr_called_within_step", "_is_initial"})
"""With those above, the private attributes of torch's schedulers, which their state dicts have."""

_FROM_STEP_ALONE = (
    lr_scheduler.LambdaLR,
    lr_scheduler.CyclicLR,
    lr_scheduler.OneCycleLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
)
# Stepping gives an unbroken run's very bits. Past this, torch's closed form saves many seconds.
_MOST_STEPPED = 50_000
_BLOCK = 1000  # steps after which a leap is considered again


class StandIn:
    """All that a scheduler needs of its optimizer: the groups' options, here without tensors."""

    step = None

    def __init__(self, groups: Sequence[Group]) -> None:
        self.param_groups: list[dict[str, Any]] = [detached(options_of(each)) for each in groups]


def can_replay(scheduler: object) -> bool:
    """Tell whether only torch's code and the count of steps decide what a scheduler does."""
    if not isinstance(scheduler, lr_scheduler.LRScheduler):
        return False
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return False
    for name in ("step", "get_lr", "state_dict", "load_state_dict"):
        module = getattr(getattr(type(scheduler), name), "__module__", "")
        if name in vars(scheduler) or not module.startswith("torch.optim."):
            return False
    return all(map(can_replay, inner_of(scheduler)))


def inner_of(scheduler: object) -> list[Scheduler]:
    """Return the schedulers that a chained or sequential one is made of."""
    inner = getattr(scheduler, INNER, ())
    return list(inner) if isinstance(inner, list | tuple) else []


def family_of(scheduler: object) -> Iterator[Scheduler]:
    """Yield a scheduler, and those inside it at any depth."""
    yield scheduler
    for inner in inner_of(scheduler):
        yield from family_of(inner)


def active_in(scheduler: Scheduler) -> list[Scheduler]:
    """Return the innermost schedulers that have set the present rate."""
    inner = inner_of(scheduler)
    if not inner:
        return [scheduler]
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        inner = [inner[bisect_right(scheduler._milestones, scheduler.last_epoch)]]
    return [leaf for each in inner for leaf in active_in(each)]


def forgets_rate(scheduler: Scheduler) -> bool:
    """Tell whether a scheduler's last step took no notice of the rate before it."""
    return any(isinstance(leaf, _FROM_STEP_ALONE) for leaf in active_in(scheduler))


def first_factor(scheduler: Scheduler) -> float:
    """Return what `LinearLR` and `ConstantLR` have multiplied the rate by, as they were built."""
    attributes = map(vars, active_in(scheduler))
    return float(math.prod(each.get("start_factor", each.get("factor", 1)) for each in attributes))


def step_in(state: object) -> float | None:
    """Return how far a state dict has come. A loop may give warm restarts a fraction of a step."""
    if not isinstance(state, Mapping):
        return None
    step = state.get("last_epoch")
    if step is None and state.get(INNER):  # a chain leaves the count to its members
        return step_in(state[INNER][0])
    if not isinstance(step, int):
        return None
    fraction: float = state.get("T_cur", 0) % 1
    return step + fraction


def twin_of(scheduler: Scheduler, optimizer: StandIn) -> Scheduler:
    """Return a copy that can be stepped without any effect on the original."""
    twin = copy.copy(scheduler)
    for name, value in vars(scheduler).items():
        if name == "optimizer":
            twin.optimizer = optimizer
        elif name == INNER:
            setattr(twin, name, [twin_of(each, optimizer) for each in value])
        else:
            setattr(twin, name, detached(value))
    return twin


def detached(value: Any) -> Any:
    """Return a copy with numbers in place of tensors, which are far slower to step."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(map(detached, value))
    if type(value) is dict:
        return {key: detached(item) for key, item in value.items()}
    if callable(value) and not inspect.isroutine(value):  # a load writes into its attributes
        own = copy.copy(value)
        if hasattr(value, "__dict__"):
            own.__dict__ = dict(vars(value))
        return own
    return value


def advance_all(schedulers: Sequence[Scheduler], steps: Sequence[float]) -> None:
    """Step the twins of one optimizer's schedulers, each by its own count."""
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not been stepped
        if len(schedulers) > 1 and len(set(steps)) == 1:  # so the loop steps them together
            _advance_chain(schedulers, int(steps[0]))
            return
        for scheduler, count in zip(schedulers, steps, strict=True):
            if count % 1 and isinstance(scheduler, lr_scheduler.CosineAnnealingWarmRestarts):
                scheduler.step(scheduler.last_epoch + count)
            else:
                _advance(scheduler, int(count))


def _advance(scheduler: Scheduler, steps: int) -> None:
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        _advance_sequence(scheduler, steps)
    else:
        _advance_chain([scheduler], steps)


def _advance_sequence(sequence: Scheduler, steps: int) -> None:
    """Take each phase at once, up to the step on which the next one begins."""
    end = sequence.last_epoch + steps
    while sequence.last_epoch < end:
        phase = bisect_right(sequence._milestones, sequence.last_epoch)
        stop = min([*sequence._milestones[phase:], end])
        _advance(inner_of(sequence)[phase], stop - 1 - sequence.last_epoch)
        sequence.last_epoch = stop - 1
        sequence.step()


def _advance_chain(chain: Sequence[Scheduler], steps: int) -> None:
    if steps <= 0:
        return
    members = [each for scheduler in chain for each in family_of(scheduler)]
    leaves = [each for each in members if not inner_of(each)]
    has_phases = any(isinstance(each, lr_scheduler.SequentialLR) for each in members)
    forgets = any(isinstance(leaf, _FROM_STEP_ALONE) for leaf in leaves)
    left = steps - 1
    if forgets and has_phases:
        _step(chain, left)
    elif forgets:  # the last step alone decides the rate
        for leaf in leaves:
            _skip(leaf, left)
    else:
        while left and (left <= _MOST_STEPPED or has_phases or not _can_leap(leaves)):
            block = min(left, _BLOCK)
            with _groups_as_one(leaves):
                _step(chain, block)
            left -= block
        if left:
            _leap(leaves, left)
    _step(chain, 1)


def _can_leap(leaves: Sequence[Scheduler]) -> bool:
    """Tell whether each has a closed form, and it does not matter in which order they step."""
    moving = [leaf for leaf in leaves if not _is_spent(leaf)]
    if not all(hasattr(leaf, "_get_closed_form_lr") for leaf in moving):
        return False
    return len(moving) == 1 or not any(map(_floor_of, moving))


def _leap(leaves: Sequence[Scheduler], steps: int) -> None:
    for leaf in leaves:
        if _is_spent(leaf):
            _skip(leaf, steps)
            continue
        floor = _floor_of(leaf)
        before = leaf._get_closed_form_lr()
        _skip(leaf, steps)
        after = leaf._get_closed_form_lr()
        for group, start, end in zip(leaf.optimizer.param_groups, before, after, strict=True):
            if start == floor:
                group["lr"] = end
            else:
                group["lr"] = floor + (group["lr"] - floor) * (end - floor) / (start - floor)


def _is_spent(leaf: Scheduler) -> bool:
    """Tell whether a warm-up, or another scheduler of a fixed length, has had its last effect."""
    length = getattr(leaf, "total_iters", getattr(leaf, "anneal_epochs", None))
    return length is not None and leaf.last_epoch > length


def _floor_of(leaf: Scheduler) -> float:
    return getattr(leaf, "eta_min", 0)


def _step(chain: Sequence[Scheduler], steps: int) -> None:
    for _ in range(steps):
        for scheduler in chain:
            scheduler.step()


def _skip(scheduler: Scheduler, steps: int) -> None:
    """Move a scheduler's counters, and leave the rate as it is."""
    scheduler.last_epoch += steps
    scheduler._step_count += steps
    if isinstance(scheduler, lr_scheduler.CosineAnnealingWarmRestarts):
        scheduler.T_cur += steps
        while scheduler.T_cur >= scheduler.T_i:
            scheduler.T_cur -= scheduler.T_i
            scheduler.T_i *= scheduler.T_mult


@contextmanager
def _groups_as_one(leaves: Sequence[Scheduler]) -> Iterator[None]:
    """Put many groups' rates into one array, so that a step costs what it does for a few."""
    optimizer = leaves[0].optimizer
    groups = optimizer.param_groups
    if len(groups) <= 3:  # numbers are then faster
        yield
        return
    options = [option for option in ("lr", "swa_lr") if option in groups[0]]
    joined = {option: np.array([group[option] for group in groups]) for option in options}
    lists = [{key: vars(leaf)[key] for key in _per_group_lists(leaf)} for leaf in leaves]
    optimizer.param_groups = [joined]
    for leaf, own in zip(leaves, lists, strict=True):
        leaf.base_lrs = [np.array(own["base_lrs"])]
        if "lr_lambdas" in own:
            leaf.lr_lambdas = [_as_one_function(own["lr_lambdas"])]
    yield
    optimizer.param_groups = groups
    for group, rate in zip(groups, joined["lr"].tolist(), strict=True):
        group["lr"] = rate
    for leaf, own in zip(leaves, lists, strict=True):
        vars(leaf).update(own)
        leaf._last_lr = [group["lr"] for group in groups]


def _per_group_lists(leaf: Scheduler) -> list[str]:
    return [name for name in ("base_lrs", "lr_lambdas") if name in vars(leaf)]


def _as_one_function(functions: Sequence[Callable[[int], float]]) -> Callable[[int], object]:
    if all(each is functions[0] for each in functions):
        return functions[0]
    return partial(_call_each, functions)


def _call_each(functions: Sequence[Callable[[int], float]], step: int) -> object:
    return np.array([function(step) for function in functions])
