"""One object's settings, and how they differ from those that a checkpoint records."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Final, NamedTuple

from ckptmgr.objects.loads import Action
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.settings.values import are_same, as_recorded

Values = Mapping[str, object]
"""By a key such as `param_groups[0].lr`."""

UNRECORDED: Final = "not recorded"


class Setting(NamedTuple):
    """A value as the script built it."""

    value: object
    is_argument: bool = True
    """Whether it is surely the script's choice, and no progress that merely starts somewhere."""
    can_set: bool = True
    """False for what only the script can change, such as a function's code."""


class Change(NamedTuple):
    """A setting that the script has built otherwise than the run has had it."""

    old: object
    new: object
    is_recorded: bool
    """False if `old` is only the latest value, which the loop may have made."""
    is_fresh: bool
    """False if the checkpoint has won against this very value at an earlier resume."""


Changes = Mapping[str, Change]


class Settings(ABC):
    """Notes an object's settings at the moment that it is made."""

    def __init__(self, built: Mapping[str, Setting], *, is_trained: bool = False) -> None:
        self.built = dict(built)
        if is_trained:  # it may be too late to tell how the script built the others
            self.built = {key: each for key, each in built.items() if each.is_argument}
        self._is_trained = is_trained
        self._in_force = {key: as_recorded(each.value) for key, each in self.built.items()}
        self._overruled: dict[str, object] = {}

    def describe(self) -> ObjectMetadata:
        """Return what a checkpoint records."""
        return {"settings": self._in_force, "overruled": self._overruled}

    def changes(self, saved: Saved) -> dict[str, Change]:
        """Return the settings that differ from those of the saved run."""
        record = self.record_in(saved)
        latest = self.latest_in(saved)
        overruled = saved.metadata.get("overruled", {})
        found = {}
        for key, setting in self.built.items():
            if key in record:
                old = record[key]
            elif key in latest and setting.is_argument:
                old = as_recorded(latest[key])
            elif not setting.can_set:
                old = UNRECORDED
            else:
                continue
            if are_same(old, setting.value) or self._is_made_already(key, latest, saved):
                continue
            is_fresh = key not in overruled or not are_same(overruled[key], setting.value)
            found[key] = Change(old, setting.value, key in record, is_fresh)
        return found

    def adopt(self, saved: Saved, overruled: Changes) -> None:
        """Have later checkpoints record the settings with which the resumed run goes on."""
        in_force = dict(self.record_in(saved)) if self._is_trained else {}
        in_force |= {key: as_recorded(each.value) for key, each in self.built.items()}
        in_force |= {key: change.old for key, change in overruled.items()}
        self._in_force = in_force
        self._overruled = {key: as_recorded(change.new) for key, change in overruled.items()}

    def record_in(self, saved: Saved) -> Values:
        """Return the settings that a file records. Another tool's has none."""
        return saved.metadata.get("settings") or {}

    @abstractmethod
    def latest_in(self, saved: Saved) -> Values:
        """Return the values that a load would give them, as far as the file shows."""

    def is_loaded(self, key: str, saved: Saved) -> bool:
        """Tell whether a load overwrites a setting."""
        return key in self.latest_in(saved)

    def may_be_scheduled(self, key: str) -> bool:
        """Tell whether loops often change a setting, so that its latest value says little."""
        return False

    def before_load(self, saved: Saved, applied: Changes) -> Saved:
        """Return what to load, so that the object gets some of the script's changes."""
        return saved

    @abstractmethod
    def after_load(self, saved: Saved, applied: Changes, overruled: Changes) -> Action:
        """Look at the loaded object, and return the action that gives it what it still lacks.

        Two objects may share their state, so all of them are looked at before any is changed.
        """

    def _is_made_already(self, key: str, latest: Values, saved: Saved) -> bool:
        """Tell whether an earlier launch has made the same change, after its `resume()`."""
        return key in latest and are_same(latest[key], self.built[key].value)


def is_from_first_launch(saved: Saved) -> bool:
    """Tell whether a record is as 0.1 kept it: from the run's first manager, and never updated."""
    return "overruled" not in saved.metadata
