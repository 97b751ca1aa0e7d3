"""In a resume, decides who wins where the script has changed a setting, and carries that out."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ckptmgr.logs import Notice
from ckptmgr.objects.loads import Action, Mismatch
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.settings import replay, report
from ckptmgr.objects.settings.base import UNRECORDED, Change, Changes, Settings
from ckptmgr.objects.settings.optimizers import OF_SCHEDULERS, OptimizerSettings, option_in
from ckptmgr.objects.settings.schedulers import CLASS, MEMBERS, SchedulerSettings
from ckptmgr.objects.settings.schedules import Replayable, Replayed, cycles_momentum, replayed
from ckptmgr.objects.settings.values import as_number, copied

Winner = Literal["script", "checkpoint"]


class Terms(NamedTuple):
    """What decides who wins."""

    location: str
    winner: Winner | None = None
    """The user's own word."""
    resized: str | None = None
    """Says so if the number of ranks or a loader's length has changed. Scripts derive rates and
    counts of steps from those, so nobody may have meant a change."""

    def favours_script(self, change: Change) -> bool:
        """Tell whether one change takes effect."""
        if self.winner is not None:
            return self.winner == "script"
        return self.resized is None and change.is_recorded and change.is_fresh

    def reason(self) -> str:
        """Say why the checkpoint has won."""
        if self.winner is not None:
            return 'of settings="checkpoint"'
        return self.resized or "it does not record how its own script built them"


@dataclass
class _Case:
    """One object's changes, each of which stays in `overruled` or moves to another field."""

    settings: Settings
    saved: Saved
    overruled: dict[str, Change]
    applied: dict[str, Change] = field(default_factory=dict)
    conceded: dict[str, Change] = field(default_factory=dict)
    """The checkpoint has won, but these lie outside the object's state, and stay the script's."""

    def apply(self, keys: Collection[str]) -> None:
        for key in [key for key in self.overruled if key in keys]:
            self.applied[key] = self.overruled.pop(key)

    def concede(self, keys: Collection[str]) -> None:
        for key in [key for key in self.overruled if key in keys]:
            self.conceded[key] = self.overruled.pop(key)


class _Schedule(NamedTuple):
    """The names of the objects that decide the rates of some parameter groups."""

    optimizer: object
    optimizers: list[str]
    schedulers: list[str]

    @property
    def groups(self) -> list[dict[str, Any]]:
        """They are looked up each time, since torch's own load replaces them."""
        return getattr(self.optimizer, "param_groups", None) or []


@dataclass(frozen=True)
class Settled:
    """What a resume loads once the script's changes are in it, and what is left to do after."""

    values: Mapping[str, Saved]
    refusals: Mapping[str, Mismatch] = field(default_factory=dict)
    """Why some objects cannot go on with their new settings."""
    _terms: Terms = field(default=Terms(""))
    _cases: Mapping[str, _Case] = field(default_factory=dict)
    _changed: list[tuple[_Schedule, Replayed | None]] = field(default_factory=list)

    def finish(
        self, applied: Mapping[str, Changes], overruled: Mapping[str, Changes]
    ) -> list[Notice]:
        """Once every object is loaded, make the remaining changes, and return the warnings.

        Those also list the changes to other attributes that were `applied` or `overruled`.
        """
        actions: list[Action] = []
        for case in self._cases.values():
            actions.append(case.settings.after_load(case.saved, case.applied, case.overruled))
        for schedule, outcome in self._changed:
            if outcome is not None:
                actions.append(outcome.after_load(schedule.groups))
        for action in actions:
            action()
        for schedule, _ in self._changed:
            self._show_rates_to_schedulers(schedule)
        for case in self._cases.values():
            case.settings.adopt(case.saved, case.overruled)
        return self._notices(applied, overruled)

    def _show_rates_to_schedulers(self, schedule: _Schedule) -> None:
        """Keep `get_last_lr()` true."""
        for settings in _schedulers(schedule, self._cases).values():
            attributes = getattr(settings.scheduler, "__dict__", {})
            if schedule.groups and isinstance(attributes.get(replay.LAST_RATES), list):
                attributes[replay.LAST_RATES] = [copied(group["lr"]) for group in schedule.groups]

    def _notices(
        self, also_applied: Mapping[str, Changes], also_overruled: Mapping[str, Changes]
    ) -> list[Notice]:
        terms = self._terms
        own_applied = {name: case.applied for name, case in self._cases.items()}
        own_overruled = {name: _worth_a_warning(case) for name, case in self._cases.items()}
        applied = _joined(own_applied, also_applied)
        overruled = _joined(own_overruled, also_overruled)
        conceded = {name: case.conceded for name, case in self._cases.items()}
        groups = [group for schedule, _ in self._changed for group in schedule.groups]
        rates = dict.fromkeys(as_number(group.get("lr")) for group in groups)
        numbers = [rate for rate in rates if rate is not None]
        return [
            *report.applied_notice(terms.location, applied, numbers),
            *report.overruled_notice(terms.location, overruled, conceded, terms.reason()),
        ]


def settle(objects: Mapping[str, Settings], terms: Terms, values: Mapping[str, Saved]) -> Settled:
    """Compare the objects' settings with the `values` that they are to load. Change no object."""
    cases = {}
    for name, settings in objects.items():
        if name in values:
            cases[name] = _decide(settings, values[name], terms)
    schedules = list(_schedules(cases))
    changed = [schedule for schedule in schedules if _apply_whole(schedule, cases)]

    revised = dict(values)
    refusals = {}
    for name, case in cases.items():
        try:
            _concede_the_rest(case, terms)
            revised[name] = case.settings.before_load(case.saved, case.applied)
        except Mismatch as mismatch:
            refusals[name] = mismatch

    outcomes: list[tuple[_Schedule, Replayed | None]] = []
    for schedule in changed:
        members = _members(schedule, cases)
        if not members:
            outcomes.append((schedule, None))
            continue
        of_optimizer = cases[schedule.optimizers[0]].applied if schedule.optimizers else None
        try:
            outcome = replayed(list(members.values()), of_optimizer)
        except Mismatch as mismatch:
            refusals[next(iter(members))] = mismatch
            continue
        revised.update(zip(members, outcome.states, strict=True))
        outcomes.append((schedule, outcome))
    return Settled(revised, refusals, terms, cases, outcomes)


def _decide(settings: Settings, saved: Saved, terms: Terms) -> _Case:
    changes = settings.changes(saved)
    case = _Case(settings, saved, dict(changes))
    case.apply({key for key, change in changes.items() if terms.favours_script(change)})
    return case


def _schedules(cases: Mapping[str, _Case]) -> Iterator[_Schedule]:
    """Bring the objects together by their groups, which a wrapper shares with its optimizer."""
    found: dict[int, _Schedule] = {}
    for name, case in cases.items():
        settings = case.settings
        if not isinstance(settings, OptimizerSettings | SchedulerSettings):
            continue
        groups = getattr(settings.optimizer, "param_groups", None) or []
        key = id(groups[0]) if groups else id(settings)
        schedule = found.setdefault(key, _Schedule(settings.optimizer, [], []))
        if isinstance(settings, OptimizerSettings):
            schedule.optimizers.append(name)
        else:
            schedule.schedulers.append(name)
    return iter(found.values())


def _schedulers(schedule: _Schedule, cases: Mapping[str, _Case]) -> dict[str, SchedulerSettings]:
    found = {name: cases[name].settings for name in schedule.schedulers}
    return {name: each for name, each in found.items() if isinstance(each, SchedulerSettings)}


def _apply_whole(schedule: _Schedule, cases: Mapping[str, _Case]) -> bool:
    """If any change to a schedule applies, apply all: half of one is nobody's. Tell whether."""
    options = {"lr", *OF_SCHEDULERS}
    keys: dict[str, Collection[str]] = {}
    for name, settings in _schedulers(schedule, cases).items():
        keys[name] = settings.built.keys()
        if cycles_momentum({key: each.value for key, each in settings.built.items()}):
            options |= {"momentum", "betas"}
    for name in schedule.optimizers:
        keys[name] = {key for key in cases[name].settings.built if option_in(key) in options}
    if not any(key in own for name, own in keys.items() for key in cases[name].applied):
        return False
    for name, own in keys.items():
        cases[name].apply(own)
    return True


def _concede_the_rest(case: _Case, terms: Terms) -> None:
    """Deal with the changes to what no load overwrites, and refuse those that no load survives."""
    settings = case.settings
    if isinstance(settings, SchedulerSettings) and terms.winner != "script":
        # Another class may count its steps in other units, so only the user can allow that.
        _refuse_other_class({**case.overruled, **case.applied}.get(CLASS))
        _refuse_other_class(case.overruled.get(MEMBERS))
    for key, change in list(case.overruled.items()):
        if change.old == UNRECORDED:
            del case.overruled[key]
    outside = {key for key in case.overruled if not settings.is_loaded(key, case.saved)}
    if not all(settings.built[key].can_set for key in outside):
        case.concede(outside)  # a function is the script's, or else wholly as it was
    elif terms.winner == "checkpoint":
        case.concede({key for key in outside if case.overruled[key].is_fresh})


def _refuse_other_class(change: Change | None) -> None:
    if change is not None and change.old != UNRECORDED:
        raise Mismatch(
            f"it was saved by {change.old}, and this is {change.new}. To go on with the new "
            'schedule from the saved step, pass settings="script"'
        )


def _members(schedule: _Schedule, cases: Mapping[str, _Case]) -> dict[str, Replayable]:
    """Return the schedulers to replay. Any other keeps its saved progress."""
    schedulers = _schedulers(schedule, cases)
    families = (list(replay.family_of(each.scheduler)) for each in schedulers.values())
    inner = {id(each) for family in families for each in family[1:]}
    members = {}
    for name, settings in schedulers.items():
        member = Replayable(settings, cases[name].saved, cases[name].applied)
        if id(settings.scheduler) not in inner and member.steps() is not None:
            members[name] = member
    return members


def _joined(first: Mapping[str, Changes], second: Mapping[str, Changes]) -> dict[str, Changes]:
    return {name: {**second.get(name, {}), **first.get(name, {})} for name in (*first, *second)}


def _worth_a_warning(case: _Case) -> dict[str, Change]:
    return {
        key: change
        for key, change in case.overruled.items()
        if change.is_fresh and (change.is_recorded or not case.settings.may_be_scheduled(key))
    }
