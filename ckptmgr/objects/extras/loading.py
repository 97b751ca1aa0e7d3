"""The extras of all the objects in one resume. They go in last, after every object's own load."""

import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from functools import partial

from ckptmgr.index.paths import KeyPath
from ckptmgr.logs import Notice
from ckptmgr.objects.comm_hooks import COMM_HOOK, bucket_contents, can_lay_out, lay_out
from ckptmgr.objects.extras import groups
from ckptmgr.objects.extras.baseline import Node
from ckptmgr.objects.extras.buckets import other_buckets
from ckptmgr.objects.extras.decoding import Decoder
from ckptmgr.objects.extras.gradients import GradientLoad
from ckptmgr.objects.extras.inner import InnerOptimizer
from ckptmgr.objects.extras.keys import (
    ADDED,
    FILLED,
    STATE_DICT,
    TRAINABLE,
    is_gradient,
    name_of,
    path_of,
)
from ckptmgr.objects.extras.places import Places
from ckptmgr.objects.extras.putting import Putter
from ckptmgr.objects.extras.records import Recorder, built_for
from ckptmgr.objects.extras.report import Report, Source, other_constants
from ckptmgr.objects.extras.saving import remember
from ckptmgr.objects.extras.state_dicts import StateDicts
from ckptmgr.objects.extras.tracking import Extras
from ckptmgr.objects.fsdp import is_trainable, owner_of
from ckptmgr.objects.kinds import Kind, are_same_constants
from ckptmgr.objects.loads import Action, Load, LoadContext, Mismatch
from ckptmgr.objects.metadata import Extra, Saved
from ckptmgr.objects.modes import in_modes
from ckptmgr.objects.random_streams import streams_kept
from ckptmgr.objects.supplement import Supplement
from ckptmgr.objects.targets import Targets

_Extras = dict[KeyPath, Extra]

_RECENT_S = 3600


class ExtrasResume(Supplement):
    """One attempt to resume one checkpoint."""

    def __init__(self, extras: Extras, source: Source) -> None:
        self._extras = extras
        self._source = source
        self._places = Places(extras.registry)
        self._report = Report()
        self._objects: dict[str, _ObjectResume] = {}
        self._undos = ExitStack()

    def fit(self, values: Mapping[str, Saved]) -> dict[str, Saved]:
        """Return the values with what stays the script's. Give optimizers their added groups."""
        fitted = {}
        for name, saved in values.items():
            each = _ObjectResume(self._extras, name, self._places, self._source, self._report)
            self._objects[name] = each
            each.fit_groups(saved, self._undos)
            fitted[name] = each.select(each.state_dicts.with_the_scripts(saved))
        return fitted

    def undo(self) -> None:
        """Take back what `fit` did to the optimizers, unless the resume has come to `commit`."""
        self._undos.close()

    def commit(self) -> None:
        """Say that the checks have passed on every rank."""
        self._undos.pop_all()

    def bind(self, name: str, saved: Saved, targets: Targets) -> Saved:
        return self._objects[name].bind(saved, targets)

    def with_objects(self, name: str, saved: Saved) -> Saved:
        return self._objects[name].state_dicts.with_objects(saved)

    def prepare(self, name: str, saved: Saved, context: LoadContext) -> Load | None:
        return self._objects[name].prepare(saved, context)

    def warnings(self, values: Mapping[str, Saved]) -> list[Notice]:
        """After the load, return what the user should know."""
        notices = self._report.warnings(self._source)
        for name, saved in values.items():
            notices += other_constants(self._extras.tracked[name], saved)
        return notices


class _ObjectResume:
    def __init__(
        self, extras: Extras, name: str, places: Places, source: Source, report: Report
    ) -> None:
        tracked = extras.tracked[name]
        self._extras = extras
        self._tracked = tracked
        self._baseline = tracked.baseline
        self._places = places
        self._source = source
        self._report = report
        self._parameters = extras.parameters_of(tracked)
        self._gradients = GradientLoad(self._parameters, tracked.handler.module)
        self._putter = Putter(tracked.baseline, Decoder(tracked.baseline, places))
        self.state_dicts = StateDicts(tracked.handler, tracked.baseline, places)

    def fit_groups(self, saved: Saved, undos: ExitStack) -> None:
        optimizer = self._tracked.handler.optimizer
        if optimizer is None or "extras" not in saved.metadata:
            return
        built = self._tracked.group_sizes
        added = saved.metadata["extras"].get(ADDED, {}).get("value", ())
        if added or groups.sizes_of(optimizer) != built:
            undos.callback(groups.groups_as_they_are(optimizer))
            groups.drop_added(optimizer, built, saved)
            groups.add_missing(optimizer, added, saved, self._extras.registry.inventory())

    def select(self, saved: Saved) -> Saved:
        """Return a saved object with only the extras that this launch is to get."""
        if not saved.metadata.get("extras"):
            return saved
        extras = saved.metadata["extras"]
        wanted = {
            key: extra
            for key, extra in extras.items()
            if not self._baseline.is_excluded(path_of(key)) and self._is_wanted(key, extra)
        }
        return Saved(saved.value, {**saved.metadata, "extras": wanted})

    def bind(self, saved: Saved, targets: Targets) -> Saved:
        if not saved.metadata.get("extras"):
            return saved
        bound = {}
        for key, extra in saved.metadata["extras"].items():
            if is_gradient(extra):
                bound[key] = self._gradients.bind(key[0], extra, targets)
            elif "kind" in extra or key[0] == COMM_HOOK:  # the hook may run before it is loaded
                bound[key] = extra
            elif key[-1] == STATE_DICT:
                bound[key] = self._inner(key).bind(extra, targets)
            else:
                bound[key] = self._putter.bind(self._holder(key), key[-1], extra, targets)
        return Saved(saved.value, {**saved.metadata, "extras": bound})

    def prepare(self, saved: Saved, context: LoadContext) -> Load | None:
        if "extras" not in saved.metadata:  # nothing says what its run had changed
            return None
        offered = saved.metadata["extras"].items()
        extras = {key: extra for key, extra in offered if not self._gives_way(key, extra)}
        actions: dict[KeyPath, Action] = {}
        for key, extra in extras.items():
            try:
                actions[key] = self._action(key, extra, context)
            except Mismatch as reason:
                self._miss(key, extra, str(reason))
        self._leave_out_halves(extras, actions)
        reversals = [] if self._extras.is_as_built else self._reversals(actions)
        self._putter.forget()
        buckets = other_buckets(self._tracked.handler, saved.metadata)

        def apply() -> None:
            if buckets is not None:
                self._fit_buckets(buckets, extras, actions, context)
            for action in (*reversals, *actions.values()):
                action()
            restored = {key: extras[key] for key in actions}
            self._tracked.stored.clear()
            remember(self._tracked, {key: self._as_stored(key, restored[key]) for key in restored})
            self._report.restored += dict.fromkeys(map(self._name_of, restored))

        module = self._tracked.handler.module
        if module is None or not (actions or reversals):
            return Load(apply)
        # An attribute may go with the mode, as a flag that says that an adapter is merged does.
        return Load(apply, around=partial(in_modes, module, saved.metadata.get("modes")))

    def _fit_buckets(
        self,
        buckets: list[list[int]],
        extras: _Extras,
        actions: dict[KeyPath, Action],
        context: LoadContext,
    ) -> None:
        """Give DDP the saved buckets, and renew the actions for its hook. Or else drop those."""
        module = self._tracked.handler.module
        assert module is not None
        keys = [key for key in actions if key[0] == COMM_HOOK]
        if can_lay_out(module, buckets):
            with streams_kept(self._extras.registry.device()):
                lay_out(module, buckets)
        if bucket_contents(module) == buckets:
            putter = Putter(self._baseline, Decoder(self._baseline, self._places))
            for key in keys:
                actions[key] = putter.prepare(key, self._holder(key), extras[key], context)
            return
        for key in keys:
            del actions[key]
        self._report.missed[self._name_of((COMM_HOOK,))] = "DDP has other buckets now"

    def _name_of(self, key: KeyPath) -> str:
        return name_of(self._baseline.name, key)

    def _holder(self, key: KeyPath) -> Node:
        return self._baseline.nodes[key[:-1]]

    def _inner(self, key: KeyPath) -> InnerOptimizer:
        return InnerOptimizer(self._holder(key), self._baseline, self._places)

    def _is_wanted(self, key: KeyPath, extra: Extra) -> bool:
        if "kind" in extra:
            return True
        holder = self._baseline.nodes.get(key[:-1])
        if holder is None or holder.get() is None or not _can_hold(holder, key[-1]):
            self._report.missed[self._name_of(key)] = "this launch builds nothing like it"
            return False
        return True

    def _is_new_setting(self, key: KeyPath, extra: Extra) -> bool:
        if "kind" in extra or key[-1] in (FILLED, STATE_DICT):
            return False
        holder = self._holder(key)
        if not _is_built_otherwise(holder, key[-1], extra):
            return False
        # Or else the script has merely done by itself what the saved run had done.
        return not are_same_constants(built_for(holder, key[-1])["built"], extra.get("value"))

    def _gives_way(self, key: KeyPath, extra: Extra) -> bool:
        """Tell whether a value that the script has changed takes the place of an extra."""
        if not self._is_new_setting(key, extra):
            return False
        new = built_for(self._holder(key), key[-1])["built"]
        if _is_a_time(new):
            return True
        self._report.settings.append(f"{self._name_of(key)} was {extra['built']!r} and is {new!r}")
        return self._source.script_wins

    def _as_stored(self, key: KeyPath, extra: Extra) -> Extra:
        """Whoever has won, a changed setting is settled, and later saves record the new one."""
        if key[-1] == STATE_DICT or self._is_new_setting(key, extra):
            return {}
        return extra

    def _action(self, key: KeyPath, extra: Extra, context: LoadContext) -> Action:
        kind = extra.get("kind")
        if is_gradient(extra):
            return self._gradients.prepare(key[0], extra, context.streamed, self._extras.gradients)
        if kind == TRAINABLE:
            return self._freezing(key[0], is_trainable=extra["value"])
        if kind is not None:  # `fit_groups` has added them
            return lambda: None
        holder = self._holder(key)
        if key[-1] == STATE_DICT:
            return self._of_optimizer(key, extra, context)
        if key[-1] == FILLED and _is_built_otherwise(holder, FILLED, extra):
            new = built_for(holder, FILLED)["built"]
            raise Mismatch(f"it was built with the shape {extra['built']}, and now with {new}")
        return self._putter.prepare(key, holder, extra, context)

    def _of_optimizer(self, key: KeyPath, extra: Extra, context: LoadContext) -> Action:
        inner = self._inner(key)
        options = list(inner.changed_options(extra))
        for group, option, old, new in options:
            name = f"{self._name_of(key)}.param_groups[{group}].{option}"
            self._report.settings.append(f"{name} was {old!r} and is {new!r}")
        return inner.prepare(extra, context, options if self._source.script_wins else [])

    def _freezing(self, key: str, *, is_trainable: bool) -> Action:
        if key not in self._parameters:
            raise Mismatch("the parameter is gone")
        return partial(owner_of(self._parameters[key]).requires_grad_, is_trainable)

    def _miss(self, key: KeyPath, extra: Extra, reason: str) -> None:
        """What hangs on a layer may be a mere cache. To go on without anything else loses it."""
        name = self._name_of(key)
        if "kind" not in extra and not (self._holder(key).is_in_layer and key[-1] != STATE_DICT):
            raise Mismatch(f"{name} cannot be restored, since {reason}")
        self._report.missed[name] = reason

    def _leave_out_halves(self, extras: _Extras, actions: dict[KeyPath, Action]) -> None:
        """A layer that lacks one of its extras gets none, since those may describe that one."""
        owners = {key: self._holder(key).owner for key in extras if "kind" not in extras[key]}
        incomplete = {owner for key, owner in owners.items() if key not in actions}
        for key, owner in owners.items():
            if owner in incomplete:
                actions.pop(key, None)

    def _reversals(self, restored: Collection[KeyPath]) -> list[Action]:
        """In a rollback, return what takes back the changes that came only after the save."""
        tracked = self._tracked
        state = None
        with suppress(Exception):  # some objects have no state until they are used or loaded
            state = tracked.handler.capture()
        records = Recorder(tracked.handler, self._baseline, self._places, {}).records(state, {})
        reversals: list[Action] = []
        if self._parameters:
            reversals.append(partial(self._gradients.clear, self._extras.gradients.unused()))
        for key, (change, _) in records.kept.items():
            if key in restored or (*change.holder.path, FILLED) in restored:
                continue
            failed = {self._name_of(key): "it cannot be taken back"}
            on_failure = partial(self._report.missed.update, failed)
            reversals.append(self._putter.reversal(change.holder, change.label, on_failure))
        for name, parameter in self._parameters.items():
            built = tracked.trainable.get(name)
            if built is not None and built != is_trainable(parameter):
                reversals.append(self._freezing(name, is_trainable=built))
        return reversals


def _can_hold(holder: Node, label: object) -> bool:
    if label == STATE_DICT:
        return bool(holder.options)
    if label == FILLED:
        return holder.kind not in (Kind.OBJECT, Kind.OTHER)
    return holder.kind in (Kind.OBJECT, Kind.CONTAINER)


def _is_built_otherwise(holder: Node, label: object, extra: Extra) -> bool:
    now = built_for(holder, label)
    if "built" not in extra or "built" not in now:
        return False
    return bool(extra["built"] != now["built"]) and repr(extra["built"]) != repr(now["built"])


def _is_a_time(value: object) -> bool:
    """Each launch builds a timer anew, and nobody means anything by that."""
    clocks = (time.time(), time.monotonic())
    return type(value) is float and any(
        0 <= now - value < min(_RECENT_S, now / 2) for now in clocks
    )
