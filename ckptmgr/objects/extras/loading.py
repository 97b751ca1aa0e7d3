"""The extras of all the objects in one resume. They go in last, after every object's own load."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from torch import nn
from torch.optim import Optimizer

from ckptmgr.index.paths import KeyPath
from ckptmgr.index.patterns import pattern_for
from ckptmgr.logs import Notice
from ckptmgr.objects.comm_hooks import COMM_HOOK, bucket_contents, can_lay_out, lay_out
from ckptmgr.objects.extras import groups
from ckptmgr.objects.extras.attribute_settings import changed_setting, is_a_time
from ckptmgr.objects.extras.baseline import Node
from ckptmgr.objects.extras.buckets import other_buckets
from ckptmgr.objects.extras.changes import built_members
from ckptmgr.objects.extras.decoding import Decoder
from ckptmgr.objects.extras.gradients import GradientLoad
from ckptmgr.objects.extras.inner import InnerOptimizer
from ckptmgr.objects.extras.inner_settings import load_settled
from ckptmgr.objects.extras.keys import (
    ADDED,
    FILLED,
    STATE_DICT,
    TRAINABLE,
    dotted,
    is_gradient,
    name_of,
    path_of,
)
from ckptmgr.objects.extras.places import Places
from ckptmgr.objects.extras.putting import Putter
from ckptmgr.objects.extras.records import Recorder, built_for
from ckptmgr.objects.extras.report import ExtrasReport, Source, other_constants
from ckptmgr.objects.extras.saving import remember
from ckptmgr.objects.extras.state_dicts import StateDicts
from ckptmgr.objects.extras.tracking import Extras
from ckptmgr.objects.fsdp import is_trainable, owner_of
from ckptmgr.objects.kinds import Kind
from ckptmgr.objects.loads import Action, Load, LoadContext, Mismatch
from ckptmgr.objects.metadata import Extra, Saved
from ckptmgr.objects.modes import in_modes
from ckptmgr.objects.random_streams import streams_kept
from ckptmgr.objects.settings.settling import Settled, settle
from ckptmgr.objects.supplement import Supplement
from ckptmgr.objects.targets import Targets

_Extras = dict[KeyPath, Extra]


class ExtrasResume(Supplement):
    """One attempt to resume one checkpoint."""

    def __init__(self, extras: Extras, source: Source) -> None:
        self._extras = extras
        self._source = source
        self._places = Places(extras.registry)
        self._report = ExtrasReport()
        self._objects: dict[str, _ObjectResume] = {}
        self._undos = ExitStack()
        self._unused = extras.gradients.unused()  # before a rollback drops any group
        self._inner_loads: list[Action] = []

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

    def settle(self, values: Mapping[str, Saved]) -> Settled:
        """Decide on the changed settings of the objects, and of their optimizers and schedulers."""
        objects = dict(self._extras.registry.settings)
        inner: dict[str, Saved] = {}
        holders = {}
        for holder, saved in values.items():
            records = saved.metadata.get("inner", {})
            for path, settings in self._extras.tracked[holder].inner.items():
                if path in records:
                    name = dotted(holder, path)
                    objects[name] = settings
                    inner[name] = Saved(*records[path])
                    holders[name] = holder
        settled = settle(objects, self._source.terms(), {**values, **inner})
        for name, saved in inner.items():
            load = partial(load_settled, objects[name], saved, settled.values[name])
            self._inner_loads.append(load)
        return replace(
            settled,
            values={name: settled.values[name] for name in values},
            refusals={holders.get(name, name): why for name, why in settled.refusals.items()},
        )

    def finish(self, settled: Settled) -> list[Notice]:
        """After the load, make the remaining changes to settings. Return the warnings for all."""
        for load in self._inner_loads:
            load()
        return settled.finish(self._report.applied, self._report.overruled)

    def bind(self, name: str, saved: Saved, targets: Targets) -> Saved:
        return self._objects[name].bind(saved, targets)

    def with_objects(self, name: str, saved: Saved) -> Saved:
        return self._objects[name].state_dicts.with_objects(saved)

    def prepare(self, name: str, saved: Saved, context: LoadContext) -> Load | None:
        return self._objects[name].prepare(saved, context, self._unused)

    def warnings(self, values: Mapping[str, Saved]) -> list[Notice]:
        """After the load, return what the user should know."""
        notices = self._report.warnings(self._source)
        for name, saved in values.items():
            notices += other_constants(self._extras.tracked[name], saved)
        return notices


class _ObjectResume:
    def __init__(
        self, extras: Extras, name: str, places: Places, source: Source, report: ExtrasReport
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
        if "extras" not in saved.metadata:
            return
        extras = saved.metadata["extras"]
        optimizer = self._tracked.handler.optimizer
        if optimizer is not None:
            added = extras.get(ADDED, {}).get("value", ())
            self._fit_groups_of(optimizer, self._tracked.group_sizes, added, saved, undos)
            return  # it gives its groups to the optimizers inside it
        for key, extra in extras.items():
            node = self._baseline.nodes.get(key[:-1])
            if key[-1] == STATE_DICT and node is not None and node.is_optimizer:
                inner = Saved(extra["value"], extra["about"])
                added = extra.get("added", ())
                self._fit_groups_of(node.get(), node.group_sizes, added, inner, undos)

    def _fit_groups_of(
        self,
        optimizer: Optimizer,
        built: Sequence[int],
        added: Collection[str],
        saved: Saved,
        undos: ExitStack,
    ) -> None:
        if added or groups.sizes_of(optimizer) != list(built):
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

    def prepare(self, saved: Saved, context: LoadContext, unused: set[int]) -> Load | None:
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
        reversals = [] if self._extras.is_as_built else self._reversals(actions, unused)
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
        if holder is None or holder.get() is None or not _can_hold(holder, key[-1], extra):
            self._report.missed[self._name_of(key)] = "this launch builds nothing like it"
            return False
        return True

    def _built_now(self, key: KeyPath, extra: Extra) -> Extra:
        return {} if "kind" in extra else built_for(self._holder(key), key[-1])

    def _gives_way(self, key: KeyPath, extra: Extra) -> bool:
        """Tell whether a value that the script has changed takes the place of an extra."""
        change = changed_setting(extra, self._built_now(key, extra))
        if change is None:
            return False
        if is_a_time(change.new):
            return True
        holder = dotted(self._baseline.name, key[:-1])
        if self._source.terms().favours_script(change):
            self._report.applied.setdefault(holder, {})[str(key[-1])] = change
            return True
        if change.is_fresh:
            in_force = change._replace(old=extra.get("value"))
            self._report.overruled.setdefault(holder, {})[str(key[-1])] = in_force
        return False

    def _as_stored(self, key: KeyPath, extra: Extra) -> Extra:
        """Return what later saves are to record of the script, for an extra that is restored."""
        if "kind" in extra:
            return extra
        now = self._built_now(key, extra)
        change = changed_setting(extra, now)
        return now if change is None else {"built": change.old, "overruled": change.new}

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
            return self._inner(key).prepare(extra, context)
        now = self._built_now(key, extra)
        _check_shape(self._name_of(key), extra.get("shape"), now.get("shape"))
        return self._putter.prepare(key, holder, extra, context)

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

    def _reversals(self, restored: Collection[KeyPath], unused: set[int]) -> list[Action]:
        """In a rollback, return what takes back the changes that came only after the save."""
        tracked = self._tracked
        state = None
        with suppress(Exception):  # some objects have no state until they are used or loaded
            state = tracked.handler.capture()
        records = Recorder(tracked.handler, self._baseline, self._places, {}).records(state, {})
        reversals: list[Action] = []
        if self._parameters:
            reversals.append(partial(self._gradients.clear, unused))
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
                # It may have left its optimizer too, whose `zero_grad` would then miss it.
                reversals.append(partial(setattr, owner_of(parameter), "grad", None))
        return reversals


def _can_hold(holder: Node, label: object, extra: Extra) -> bool:
    if label == STATE_DICT:
        return holder.is_optimizer
    if label == FILLED:
        return holder.kind not in (Kind.OBJECT, Kind.OTHER)
    if "built" in extra and issubclass(holder.built_as, nn.Module):  # another may be there now
        return label in built_members(holder) or hasattr(holder.built_as, str(label))
    return holder.kind in (Kind.OBJECT, Kind.CONTAINER)


def _check_shape(name: str, old: tuple[int, ...] | None, new: tuple[int, ...] | None) -> None:
    """Raise if the script now builds a tensor or an array with another shape."""
    if old is None or new is None or old == new:
        return
    reason = f"it was built with the shape {tuple(old)}, and now with {new}"
    if old and old[1:] == new[1:] and old < new:
        reason += f"; allow_missing=[{pattern_for(name)!r}] keeps its old rows"
    raise Mismatch(reason)
