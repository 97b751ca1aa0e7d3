"""The values in a scheduler's state dict that are not its progress, and those of its functions."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Final

from torch.optim import lr_scheduler

from ckptmgr.errors import CheckpointError
from ckptmgr.objects.loads import Action, Mismatch
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.saved_values import revived, with_new_containers
from ckptmgr.objects.settings import replay
from ckptmgr.objects.settings.base import Changes, Setting, Settings, Values, is_from_first_launch
from ckptmgr.objects.settings.functions import Functions, Place
from ckptmgr.objects.settings.optimizers import BASE_RATE, has_stepped
from ckptmgr.objects.settings.replay import INNER, Scheduler, StandIn
from ckptmgr.objects.settings.values import argument_names, copied, is_recordable, rescaled
from ckptmgr.objects.wrappers import unwrap
from ckptmgr.serialization.plain import to_plain

PROGRESS = frozenset(
    {"last_epoch", "last_batch_iteration", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i"}
)
CLASS: Final = "class"
MEMBERS: Final = "schedulers"
"""The keys of a scheduler's class, and of the classes that it is made of."""

_NOT_SETTINGS = PROGRESS | replay.BOOKKEEPING
_KEYS = {INNER: "", replay.MILESTONES: "milestones"}
_RATES = re.compile(r"(.*[._])?(lr|learning_rate|rate|base_value)s?")
_LISTS_OF_ARGUMENTS = ("base_lrs", "min_lrs", "max_lrs", "base_values")
_OF_A_CALLABLE = re.compile(r"lr_lambdas\[|_scale_fn_custom\.")


class SchedulerSettings(Settings):
    """Applies changes to the saved progress. One of torch's is replayed instead."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        optimizer: Any = getattr(scheduler, "optimizer", None)
        self.optimizer = unwrap(optimizer)
        self._functions = Functions(scheduler, list(_places_of_functions(scheduler, "")))
        state = scheduler.state_dict()
        self.twin: Scheduler | None = None
        """A copy as the script built it, if it can be replayed."""
        if replay.can_replay(scheduler):
            self.twin = replay.twin_of(scheduler, StandIn(self.optimizer.param_groups))
            if has_stepped(self.optimizer) and replay.step_in(state) == 0:
                _begin_at_base_rates(self.twin)

        arguments = _argument_names(scheduler)
        built = {
            key: Setting(copied(value), self._is_argument(key, arguments))
            for key, value in _values_in(state).items()
            if is_recordable(value)
        }
        built |= _outside_state(scheduler, state, arguments)
        if self.twin is not None:
            built[CLASS] = Setting(_stock_class(scheduler), can_set=False)
        if self.twin is not None and replay.inner_of(scheduler):
            built[MEMBERS] = Setting(_members(scheduler), can_set=False)
        is_trained = has_stepped(self.optimizer) or (replay.step_in(state) or 0) > 0
        super().__init__(built | self._functions.settings, is_trained=is_trained)

    def record_in(self, saved: Saved) -> Values:
        record = super().record_in(saved)
        if not record or not is_from_first_launch(saved):
            return record
        record = _values_in(record)
        if self.twin is None:
            return record
        # It lacks the private attributes of torch's schedulers, which no loop changes.
        latest = self.latest_in(saved)
        known = [key for key in latest if key in self.built and self.built[key].is_argument]
        return {**{key: to_plain(latest[key], key)[0] for key in known}, **record}

    def latest_in(self, saved: Saved) -> Values:
        latest = _values_in(revived(saved))
        name = saved.metadata.get("class")
        if name is not None and hasattr(lr_scheduler, name):
            latest[CLASS] = name
        return {key: value for key, value in latest.items() if is_recordable(value)}

    def is_of_function(self, key: str) -> bool:
        """Tell whether a setting lies in a function, and so in no state dict."""
        return key in self._functions.settings

    def with_changes(self, saved: Saved, applied: Changes) -> dict[str, object]:
        """Return the latest values, with the script's changes made to them."""
        values = dict(self.latest_in(saved))
        for key in applied.keys() & values.keys():
            old, new, _, _ = applied[key]
            if _RATES.fullmatch(key):
                values[key] = rescaled(values[key], old, new)
            else:
                values[key] = copied(new)
        return values

    def before_load(self, saved: Saved, applied: Changes) -> Saved:
        if not applied:
            return saved
        values = self.with_changes(saved, applied)
        changed = {key: values[key] for key in applied if key in values}
        return as_saved(with_values(revived(saved), changed), saved)

    def after_load(self, saved: Saved, applied: Changes, overruled: Changes) -> Action:
        kept = {key: each.old for key, each in overruled.items() if self.is_of_function(key)}
        return partial(self._functions.give, kept)

    def _is_argument(self, key: str, arguments: frozenset[str]) -> bool:
        if self.twin is not None and not _OF_A_CALLABLE.search(key):
            return True
        name = key.rpartition(".")[2]
        return name.lstrip("_") in arguments or name in _LISTS_OF_ARGUMENTS


def with_values(state: object, values: Values) -> Any:
    """Return a copy of a state dict with other values for those of the settings that it has."""
    result = with_new_containers(state)
    for key, holder, index in _places_in(result, ""):
        if key in values:
            holder[index] = values[key]
    return result


def as_saved(state: object, saved: Saved) -> Saved:
    """Return a state dict in the form that a handler loads, in place of a `saved` one."""
    try:
        plain, notes = to_plain(state, "scheduler")
    except CheckpointError as error:
        raise Mismatch(f"its new settings are not plain data: {error}") from error
    return Saved(plain, {**saved.metadata, "types": notes})


def _outside_state(scheduler: object, state: object, names: frozenset[str]) -> dict[str, Setting]:
    """Return the arguments that a state dict leaves out, as DeepSpeed's do. No load sets them."""
    in_state = state.keys() if isinstance(state, Mapping) else ()
    found = {}
    for name, value in getattr(scheduler, "__dict__", {}).items():
        if name in in_state or name in PROGRESS or not isinstance(value, int | float | list):
            continue
        if (name in names or name in _LISTS_OF_ARGUMENTS) and is_recordable(value):
            found[name] = Setting(copied(value), can_set=False)
    return found


def _begin_at_base_rates(twin: Scheduler) -> None:
    """A new scheduler for a trained optimizer, as in a notebook, finds the last one's rates."""
    for group in twin.optimizer.param_groups:
        if BASE_RATE in group:
            group["lr"] = group[BASE_RATE] * replay.first_factor(twin)


def _values_in(state: object) -> dict[str, object]:
    return {key: holder[index] for key, holder, index in _places_in(state, "")}


def _places_in(node: object, prefix: str) -> Iterator[Place]:
    """Yield each setting in a state dict, at any depth, since a scheduler may hold another."""
    if isinstance(node, list):
        children: list[tuple[str, Any]] = [(f"{prefix}[{at}]", at) for at in range(len(node))]
    elif isinstance(node, Mapping):
        names = [name for name in node if isinstance(name, str) and name not in _NOT_SETTINGS]
        children = [(_joined(prefix, _KEYS.get(name, name)), name) for name in names]
    else:
        return
    for key, index in children:
        if _is_branch(node[index]):
            yield from _places_in(node[index], key)
        elif not (key.endswith(("lr_lambdas", "_scale_fn_custom")) or callable(node[index])):
            yield Place(key, node, index)


def _is_branch(value: object) -> bool:
    if isinstance(value, list):
        return any(type(item) is dict for item in value)
    return isinstance(value, dict) and bool(value) and all(type(key) is str for key in value)


def _joined(prefix: str, name: str) -> str:
    return ".".join(filter(None, (prefix, name)))


def _places_of_functions(scheduler: object, prefix: str) -> Iterator[Place]:
    attributes = getattr(scheduler, "__dict__", {})
    functions = attributes.get("lr_lambdas")
    if isinstance(functions, list):
        for at in range(len(functions)):
            yield Place(_joined(prefix, f"lr_lambda[{at}]"), functions, at)
    if "_scale_fn_custom" in attributes:
        yield Place(_joined(prefix, "scale_fn"), attributes, "_scale_fn_custom")
    for at, inner in enumerate(replay.inner_of(scheduler)):
        yield from _places_of_functions(inner, f"{prefix}[{at}]")


def _argument_names(scheduler: object) -> frozenset[str]:
    functions = [holder[index] for _, holder, index in _places_of_functions(scheduler, "")]
    kinds = {type(each) for each in (*replay.family_of(scheduler), *functions)}
    return frozenset(name for kind in kinds for name in argument_names(kind))


def _stock_class(scheduler: object) -> str:
    stock = (kind for kind in type(scheduler).__mro__ if kind.__module__.startswith("torch.optim."))
    return next(stock).__name__


def _members(scheduler: object) -> str:
    return ", ".join(_stock_class(each) for each in list(replay.family_of(scheduler))[1:])
