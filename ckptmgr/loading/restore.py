"""Puts a file's data into the registered objects, or changes none of them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch

from ckptmgr.errors import CheckpointError, MismatchError, join_truncated
from ckptmgr.index.shards import is_sharded
from ckptmgr.objects.copies import average_of, start_average, watch_copies
from ckptmgr.objects.handlers.base import Handler
from ckptmgr.objects.handlers.in_place import InPlaceHandler
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.handlers.objects import SchedulerHandler, StatefulHandler
from ckptmgr.objects.handlers.optimizers import OptimizerHandler
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.registry import FILE_KEYS, KEYWORDS, RNG, Registry, settings
from ckptmgr.objects.targets import Targets

Load = Callable[[], object]


def check_names(registry: Registry, keyword: str, names: str | Iterable[str] | None) -> set[str]:
    """Return the names in `skip` or `allow_missing`, refusing a misspelt one."""
    keywords = {key: name for name, key in FILE_KEYS.items()}
    given = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    result = {keywords.get(str(name), str(name)) for name in given if name is not None}
    if unknown := sorted(name for name in result - {*KEYWORDS} if not registry.names_in(name)):
        raise CheckpointError(
            f"{keyword} names {join_truncated(unknown)}, but the only registered objects are "
            f"{', '.join(registry.handlers)}."
        )
    return result.union(*map(registry.names_in, result))


class Restore:
    """One rank's restore, in steps between which the ranks agree.

    `bind` says where the tensors are to go. `begin` checks all that can be checked, then loads the
    objects that only a load can check. If that fails on any rank, `undo` puts those back.
    Otherwise the live tensors are filled, and `finish` loads the rest.
    """

    def __init__(self, registry: Registry, location: str, skip: Collection[str] = ()) -> None:
        self._registry, self._location, self._skip = registry, location, skip
        self._found: Mapping[str, Saved] = {}
        self._reasons: dict[str, tuple[str, Exception]] = {}
        self._reshaped: set[int] = set()
        self._averages: list[Load] = []
        self._modes = ExitStack()
        self._loads: dict[str, Load] = {}
        self._undos: list[Load] = []
        self._streamed: set[str] = set()
        self._saved_settings: dict[str, Mapping[str, object] | None] = {}
        self._before: dict[str, dict[str, object]] = {}
        self.warnings: list[str] = []

    def bind(self, found: Mapping[str, Saved], targets: Targets) -> dict[str, Saved]:
        """Return `found` with each lazy tensor replaced by its target on this rank, if it has one.

        An object that does not fit is left out. `begin` then refuses all such objects in one error.
        """
        handlers, bound, self._targets = self._registry.handlers, {}, targets
        if any(isinstance(handlers[name], InPlaceHandler) for name in found):
            held = (h.parameters() for h in handlers.values() if isinstance(h, InPlaceHandler))
            loose = [tensor for pairs in held for _, tensor in pairs]
            self._registry.claims.count([*loose, *self._module_tensors()])
        for name, (value, metadata) in found.items():
            count = sum(map(len, targets.late.values()))
            with self._checking(name):
                bound[name] = Saved(handlers[name].bind(value, metadata, targets), metadata)
            if sum(map(len, targets.late.values())) > count:
                self._streamed.add(name)
        return bound

    def begin(self, found: Mapping[str, Saved]) -> None:
        """Check each value against its object, and load those whose load can be undone."""
        registry, handlers, self._found = self._registry, self._registry.handlers, found
        # The global streams are noted first, since asking an object for its state may draw on them.
        self._remember(registry.rng)
        # An optimizer's state may have the shapes that its module's load is about to give it.
        for name in sorted(found, key=lambda name: not isinstance(handlers[name], ModuleHandler)):
            self._prepare(name, handlers[name], *found[name])
        started = [name for name in registry.objects if self._plan_average(name)]
        self._refuse()
        self._stale = watch_copies(registry, [*found, *started])
        self._held = registry.held_parameters()
        for name in list(self._loads):
            handler = handlers[name]
            if name == RNG or handler.is_checked():
                continue
            if name in self._streamed:
                if isinstance(handler, ModuleHandler):
                    with self._checking(name, "its load_state_dict"):
                        handler.try_out(self._loads[name], self._targets)
            else:
                self._remember(handler)
                with self._checking(name, "its load_state_dict"):
                    self._loads[name]()
                # An optimizer's load may read the weights, so it runs again once they are there.
                is_optimizer = name.partition("[")[0] == "optimizer"
                if not (is_optimizer or isinstance(handler, OptimizerHandler)):
                    del self._loads[name]
        self._refuse()
        for name in self._streamed:  # now, since a change of mode may change the weights
            if isinstance(handler := handlers[name], ModuleHandler):
                self._modes.enter_context(handler.as_saved(found[name].metadata))

    def undo(self) -> None:
        """Put back what `begin` loaded."""
        for undo in (self._modes.close, *reversed(self._undos)):
            with suppress(Exception):  # must not hide the error that led here
                undo()

    def finish(self) -> None:
        """Load the objects that passed their checks, and check the outcome."""
        registry, handlers = self._registry, self._registry.handlers
        # Containers may hold a module's own tensors, as `model.state_dict()` does. They come later,
        # and must not write over them.
        in_place = {name for name in self._loads if isinstance(handlers[name], InPlaceHandler)}
        registry.claims.reset(self._module_tensors() if in_place else ())
        with self._modes:
            for name in sorted(self._loads, key=lambda name: (name == RNG, name in in_place)):
                try:
                    self._loads[name]()
                except Exception as error:
                    raise CheckpointError(
                        f"{name} passed the checks against {self._location}, then failed to load: "
                        f"{error!r}. The objects are partly restored: build them again."
                    ) from error
        registry.claims.reset([])
        for start in self._averages:
            start()
        self._apply_rates()
        registry.require_held(self._held, self._location)
        self.warnings += self._stale()
        for name, saved in self._saved_settings.items():
            self._report_settings(name, saved)
            self.warnings += registry.warnings(name, *self._found[name])
        self._found = {}

    def _plan_average(self, name: str) -> bool:
        """If the file lacks an average, plan to start it from the model's loaded weights."""
        if name in self._found or name in self._skip or name in self._reasons:
            return False
        count = len(self._averages)
        with self._checking(name):
            average, source = average_of(self._registry, name) or (None, "")
            if average and source in self._found:
                model = ModuleHandler(self._registry.objects[source])
                if any(map(is_sharded, model.live_state().values())) > any(
                    map(is_sharded, average.live_state().values())
                ):
                    raise Mismatch(f"it cannot start from {source}, of which this rank has a shard")
                self._averages.append(partial(start_average, average, model))
        return len(self._averages) > count

    def _apply_rates(self) -> None:
        """If a scheduler was loaded but its optimizer was not, give that the scheduler's rates."""
        registry = self._registry
        fresh = [value for name, value in registry.objects.items() if name not in self._found]
        for name in self._found:
            handler = registry.handlers[name]
            if isinstance(handler, SchedulerHandler) and any(map(handler.drives, fresh)):
                handler.apply_rates()

    def _module_tensors(self) -> list[torch.Tensor]:
        handlers = self._registry.handlers.values()
        return [t for each in handlers if isinstance(each, ModuleHandler) for t in each.tensors()]

    def _prepare(self, name: str, handler: Handler, saved: object, about: ObjectMetadata) -> None:
        with self._checking(name):
            if about.get("sharded") and isinstance(handler, StatefulHandler):
                handler.require_pattern(self._registry.is_sharded())
            if isinstance(handler, OptimizerHandler):
                handler.reshaped = self._reshaped
            self._loads[name] = handler.prepare(saved, about)
            if isinstance(handler, ModuleHandler):
                self._reshaped |= handler.reshaped
        self._saved_settings[name], self._before[name] = about.get("settings"), settings(handler)

    @contextmanager
    def _checking(self, name: str, step: str = "checking it") -> Iterator[None]:
        """Note why an object does not fit. `_refuse` then raises for all of them together."""
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, Mismatch) else f"{step} raised {error!r}"
            self._reasons[name] = reason, error

    def _refuse(self) -> None:
        if not self._reasons:
            return
        (name, (reason, error)), *others = self._reasons.items()
        also = f" {join_truncated(n for n, _ in others)} cannot be loaded either." if others else ""
        if "model" in self._reasons:  # to skip it would be to go on from N with random weights
            advice = "or begin a new run from the weights that do fit, with init_from="
        else:
            advice = f"or call resume(skip={[*sorted(self._skip), *self._reasons]!r})"
        raise MismatchError(
            f"{name} does not fit {self._location}: {reason}.{also} Nothing was restored. Build it "
            f"as it was saved, {advice}."
        ) from error

    def _remember(self, handler: Handler) -> None:
        with suppress(Exception):  # an object that has no state yet has none to lose
            self._undos.append(handler.snapshot())

    def _report_settings(self, name: str, saved: Mapping[str, object] | None) -> None:
        """Warn of settings that the script changed since the run began, and the file overwrote."""
        script, before = self._registry.initial_settings[name], self._before[name]
        now = settings(self._registry.handlers[name])
        # Another tool's file does not record the initial settings, and schedulers change these.
        moving = () if saved is not None else (".lr", ".momentum", ".betas", ".weight_decay")
        first = now if saved is None else saved
        changes = [
            f"{key} is {now[key]!r}, not {before[key]!r}"
            for key in script
            if key in now and key in before and key in first and not key.endswith(moving)
            if script[key] != first[key] and before[key] != now[key]
        ]
        if changes:
            self.warnings.append(
                f"The checkpoint overwrote settings that the script changed. In {name}, "
                f"{join_truncated(changes)}. Set them again after resume()."
            )
        self._registry.initial_settings[name] = {**script, **(saved or {})}
