"""Works out where a changed schedule stands, as if the run had followed it from the start."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckptmgr.objects.loads import Action, Mismatch
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.random_streams import streams_kept
from ckptmgr.objects.saved_values import revived
from ckptmgr.objects.settings import replay
from ckptmgr.objects.settings.base import Changes, Values
from ckptmgr.objects.settings.optimizers import BASE_RATE, OF_SCHEDULERS, key_of
from ckptmgr.objects.settings.replay import Scheduler, StandIn
from ckptmgr.objects.settings.schedulers import SchedulerSettings, as_saved, with_values
from ckptmgr.objects.settings.values import as_number, factor_between, like, put_into, scaled

_NEGLIGIBLE = 1e-12  # of the base rate, as at the end of a cosine
_PER_GROUP = ("base_lrs", "max_lrs", "base_momentums", "max_momentums")
_ROUNDING = 1e-4  # a rate in a float32 tensor drifts this far over many steps


class Replayable(NamedTuple):
    """A scheduler that can be replayed, what a file has for it, and the changes to apply."""

    settings: SchedulerSettings
    saved: Saved
    changes: Changes

    @property
    def twin(self) -> Scheduler:
        """The scheduler as the script built it."""
        return self.settings.twin

    def steps(self) -> float | None:
        """Return how many steps lie between that and the file, if it is a matter of steps."""
        if self.twin is None:
            return None
        start = replay.step_in(self.twin.state_dict())
        end = replay.step_in(revived(self.saved))
        if start is None or end is None or end < start:
            return None
        return end - start


class Replayed(NamedTuple):
    """A changed schedule at the saved step."""

    states: list[Saved]
    """What to load into each scheduler."""
    options: list[dict[str, object]]
    """For each group, the rate and any momentum that the schedule gives."""
    old_rates: Sequence[float | None]
    """What the old schedule gave, if that is known. Any other saved rate is the loop's doing."""
    first_base_rate: object
    """That of the first group, in the new schedule."""

    def after_load(self, groups: Sequence[dict[str, Any]]) -> Action:
        """Look at the loaded groups, and return the action that gives them the new rates."""
        updates = [dict(each) for each in self.options]
        for update, group, old in zip(updates, groups, self.old_rates, strict=False):
            rate = as_number(update["lr"])
            if rate is not None:
                update["lr"] = rate * _loops_factor(group, old)
        # A schedule is a factor on the base rate, and groups that training added follow it too.
        old = factor_between(groups[0].get(BASE_RATE), groups[0]["lr"])
        new = factor_between(self.first_base_rate, updates[0]["lr"])

        def apply() -> None:
            _update(groups, updates)
            if old is not None and new is not None:
                added = groups[len(updates) :]
                _update(added, [{"lr": _moved(group, old, new)} for group in added])

        return apply


def cycles_momentum(values: Values) -> bool:
    """Tell whether a scheduler with these settings sets the momentum too."""
    return any(key.endswith("cycle_momentum") and value for key, value in values.items())


def replayed(members: Sequence[Replayable], of_optimizer: Changes | None) -> Replayed:
    """Replay one optimizer's schedulers. `of_optimizer` is None if it is not being loaded."""
    with streams_kept():  # the script's functions may draw from them
        twins = _new_schedule(members)
        old_rates = [] if of_optimizer is None else _old_rates(members, twins, of_optimizer)

    states = []
    for member, twin in zip(members, twins, strict=True):
        scheduler = member.settings.scheduler
        state = like(scheduler.state_dict(), twin.state_dict())
        state = with_values(state, _of_added_groups(member, len(twin.optimizer.param_groups)))
        state.pop("anneal_func", None)  # SWALR's, which torch 2.8 leaves in
        saved = as_saved(state, member.saved)
        states.append(Saved(saved.value, {**saved.metadata, "class": type(scheduler).__name__}))
    scheduled = ["lr"]
    if any(cycles_momentum(_in_either(member)) for member in members):
        scheduled += ["momentum", "betas"]
    groups = twins[0].optimizer.param_groups
    options = [{name: group[name] for name in scheduled if name in group} for group in groups]
    return Replayed(states, options, old_rates, groups[0].get(BASE_RATE))


def _of_added_groups(member: Replayable, count: int) -> Values:
    """Return the lists to which the loop has appended, as it added groups beyond `count`."""
    values = member.settings.with_changes(member.saved, member.changes)
    return {key: each for key, each in values.items() if _is_longer(key, each, count)}


def _is_longer(key: str, value: object, count: int) -> bool:
    return key.endswith(_PER_GROUP) and isinstance(value, list) and len(value) > count


def _new_schedule(members: Sequence[Replayable]) -> list[Scheduler]:
    values = [each.settings.with_changes(each.saved, each.changes) for each in members]
    twins = _twins(members, values)
    steps = [member.steps() or 0 for member in members]
    try:
        replay.advance_all(twins, steps)
    except Exception as error:
        raise Mismatch(
            f"its new schedule does not reach step {max(steps)}, where it raised {error!r}. To go "
            'on with the saved schedule, pass settings="checkpoint"'
        ) from error
    return twins


def _old_rates(
    members: Sequence[Replayable], new: Sequence[Scheduler], of_optimizer: Changes
) -> list[float | None]:
    """Return the rates that the old schedule gave at the saved step."""
    is_alone = len(members) == 1
    last = [as_number(rate) for rate in members[0].saved.value.get(replay.LAST_RATES, ())]
    if len(last) < len(new[0].optimizer.param_groups) or _has_gained_a_group(members[0]):
        return []
    fallback = last if is_alone else []
    if (is_alone and replay.forgets_rate(new[0])) or not all(map(_can_rebuild, members)):
        return fallback
    try:
        twins = _twins(members, [each.settings.latest_in(each.saved) for each in members])
        _give_old_options(twins, members, of_optimizer)
        replay.advance_all(twins, [member.steps() or 0 for member in members])
    except Exception:  # the new schedule does not depend on it
        return fallback
    return [as_number(group["lr"]) for group in twins[0].optimizer.param_groups]


def _has_gained_a_group(member: Replayable) -> bool:
    """Tell whether the script builds more groups than it did, as for a model that has grown."""
    return any(
        isinstance(change.old, list) and _is_longer(key, change.new, len(change.old))
        for key, change in member.changes.items()
    )


def _can_rebuild(member: Replayable) -> bool:
    """Tell whether the old schedule is the new one with other values in its state dict."""
    latest = member.settings.latest_in(member.saved)
    built = member.settings.built
    is_at_start = replay.step_in(member.twin.state_dict()) == 0
    return is_at_start and all(key in latest and built[key].can_set for key in member.changes)


def _twins(members: Sequence[Replayable], values: Sequence[Values]) -> list[Scheduler]:
    """Return copies of the schedulers at their first step, with some values for their settings."""
    first = members[0].twin
    rates = [each.base_lrs for each in replay.family_of(first) if "base_lrs" in vars(each)]
    optimizer = StandIn(first.optimizer.param_groups[: len(rates[0])])
    twins = []
    for member, own in zip(members, values, strict=True):
        twin = replay.twin_of(member.twin, optimizer)
        numbers = replay.detached(dict(own))
        for key, value in numbers.items():
            if _is_longer(key, value, len(optimizer.param_groups)):
                del value[len(optimizer.param_groups) :]
        twin.load_state_dict(with_values(twin.state_dict(), numbers))
        twins.append(twin)
    return twins


def _give_old_options(
    twins: Sequence[Scheduler], members: Sequence[Replayable], changes: Changes
) -> None:
    """Set the groups of the old schedule's twins as the script used to build them."""
    old_factor = math.prod(map(replay.first_factor, twins))
    new_factor = math.prod(replay.first_factor(member.twin) for member in members)
    for index, group in enumerate(twins[0].optimizer.param_groups):
        new_base = group[BASE_RATE]
        for option in OF_SCHEDULERS:
            if key_of(index, option) in changes:
                group[option] = changes[key_of(index, option)].old
        if group[BASE_RATE] == new_base and key_of(index, "lr") in changes:
            group["lr"] = changes[key_of(index, "lr")].old
        elif group[BASE_RATE] != new_base or old_factor != new_factor:
            group["lr"] = group["lr"] / (new_base * new_factor) * group[BASE_RATE] * old_factor


def _in_either(member: Replayable) -> Values:
    """Return the settings that are on in the file or in the script."""
    built = {key: each.value for key, each in member.settings.built.items() if each.value is True}
    return {**member.settings.latest_in(member.saved), **built}


def _loops_factor(group: Mapping[str, object], scheduled: float | None) -> float:
    """Return by how much the loop, or a plateau, has moved a rate away from its schedule."""
    rate = as_number(group["lr"])
    base = as_number(group.get(BASE_RATE)) or 0
    if rate is None or scheduled is None or abs(scheduled) <= _NEGLIGIBLE * base:
        return 1
    if math.isclose(rate, scheduled, rel_tol=_ROUNDING):
        return 1
    return rate / scheduled


def _moved(group: Mapping[str, object], old: float, new: float) -> object:
    """Return a group's rate once the schedule's factor is `new`, where it was `old`."""
    if abs(old) > _NEGLIGIBLE:
        return scaled(group["lr"], new / old)
    return scaled(group[BASE_RATE], new) if BASE_RATE in group else group["lr"]


def _update(groups: Sequence[dict[str, Any]], updates: Sequence[Mapping[str, object]]) -> None:
    for group, update in zip(groups, updates, strict=False):
        for option, value in update.items():
            group[option] = put_into(group.get(option), value)
