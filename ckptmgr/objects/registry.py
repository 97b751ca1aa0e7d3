"""The objects that a manager saves and restores, and which handler each gets."""

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from ckptmgr import devices
from ckptmgr.data.elastic import ElasticLoader
from ckptmgr.distributed import is_distributed
from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.index.paths import KeyPath, show_path
from ckptmgr.index.shards import is_sharded
from ckptmgr.logs import log
from ckptmgr.objects.args import record_args
from ckptmgr.objects.deepspeed import check_engines
from ckptmgr.objects.handlers.averages import (
    AverageHandler,
    ShadowsHandler,
    average_in,
    has_shadows,
)
from ckptmgr.objects.handlers.base import Handler
from ckptmgr.objects.handlers.in_place import IN_PLACE_TYPES, Claims, InPlaceHandler, inside
from ckptmgr.objects.handlers.loaders import LoaderHandler, stateful_loader_in
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.handlers.objects import ScalerHandler, SchedulerHandler, StatefulHandler
from ckptmgr.objects.handlers.optimizers import CustomOptimizerHandler, OptimizerHandler
from ckptmgr.objects.handlers.rng import GENERATOR_TYPES, GeneratorHandler, GlobalRngHandler
from ckptmgr.objects.handlers.sharded_optimizers import (
    ShardedOptimizerHandler,
    is_sharded_optimizer,
)
from ckptmgr.objects.inner_optimizers import has_own_load, left_out
from ckptmgr.objects.internals import own_children
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import ObjectMetadata
from ckptmgr.objects.wrappers import unwrap
from ckptmgr.serialization.plain import is_record, map_tensors, settings_of, to_plain

EXTRAS = "ckptmgr"
RNG = "rng"
KEYWORDS = ("model", "optimizer", "scheduler", "scaler", "loss_balancer", "model_ema")
FILE_KEYS = {"scheduler": "lr_scheduler"}
RESERVED = {*KEYWORDS, *FILE_KEYS.values(), "epoch", "args", EXTRAS, RNG}


class Registry:
    """Handlers by name: `shared` are equal on all ranks, and `per_rank` are not.

    An object inside a container has a handler of its own, under a name such as `optimizer[0]`.
    """

    def __init__(
        self,
        keywords: Mapping[str, object],
        state: Mapping[str, object] | None,
        rank_state: Mapping[str, object] | None,
        args: object,
        always_stored: Collection[str] = (),
    ) -> None:
        self.always_stored = always_stored
        """The model's keys that `skip_frozen` must not leave out."""
        self.claims = Claims()
        # Weak, so that dropping a manager frees the objects at once. Left to the cycle collector,
        # a GPU model lingers, and a loader waits seconds for each of its workers.
        self._self: Registry = weakref.proxy(self)
        self.shared: dict[str, Handler] = {}
        self.per_rank: dict[str, Handler] = {}
        self.objects: dict[str, Any] = {}
        """What each handler is for, without its wrappers if it is no module."""
        self.initial_settings: dict[str, dict[str, object]] = {RNG: {}}
        """Each object's settings at the start of the run. A resume takes them from the file."""
        self.paths: dict[str, tuple[str, KeyPath]] = {}
        """For each object inside a container, that container's name and the way to it."""
        self._containers: dict[str, tuple[object, dict[str, Handler]]] = {}
        self._has_begun = self._is_checked = False
        for name, value in keywords.items():
            if value is not None:
                self._add(name, _joined(value) if name == "model" else value, self.shared)
        self._register("state", state, self.shared)
        self._register("rank_state", rank_state, self.per_rank)
        self.rng = GlobalRngHandler(partial(Registry.device, self._self))
        self.per_rank[RNG] = self.rng  # last: other loads may draw from it
        self.args = args
        if args is not None:
            record_args(args)
        for message in check_engines(self.objects):
            if not is_distributed() or torch.distributed.get_rank() == 0:
                log.warning("%s", message)

    @property
    def handlers(self) -> dict[str, Handler]:
        """Every handler, in the order of loading."""
        return self.shared | self.per_rank

    def shared_modules(self) -> dict[str, nn.Module]:
        """Return the modules that are equal on all ranks, with their wrappers."""
        return {n: h.module for n, h in self.shared.items() if isinstance(h, ModuleHandler)}

    def names_in(self, name: str) -> list[str]:
        """Return the names of the handlers for an object and for all that it holds."""
        return [each for each in self.handlers if each == name or each.startswith(f"{name}[")]

    def refresh(self, *, is_resume: bool = False) -> None:
        """Before a save or resume, take in the objects that the script has put into containers."""
        for name in self._containers:
            self._add_contents(name)
        # All that a script does before its first resume() is part of building the objects.
        for handler in self.handlers.values() if is_resume and not self._has_begun else ():
            handler.note_built()
        self._has_begun = True

    def warnings(self, name: str, state: object, metadata: ObjectMetadata) -> list[str]:
        """Return a warning for each thing that a checkpoint with this state cannot restore."""
        handler = self.handlers[name]
        found = handler.warnings(name, state, metadata)
        if isinstance(handler, OptimizerHandler | StatefulHandler) and not (
            isinstance(handler, SchedulerHandler | ShardedOptimizerHandler)
        ):
            found += [
                f"{name}.{path} is an optimizer whose state {name}.state_dict() leaves out. "
                f"Register it too, as in state={{'inner': {name}.{path}}}."
                for path in left_out(self.objects[name], state, self.objects.values())
            ]
        return found

    def check_first_save(
        self, values: Mapping[str, object], metadata: Mapping[str, ObjectMetadata]
    ) -> Iterator[str]:
        """Yield the warnings for what was captured, unless an earlier save has been checked."""
        is_first, self._is_checked = not self._is_checked, True
        for name, state in values.items() if is_first else ():
            yield from self.warnings(name, state, metadata[name])
            try:
                self.handlers[name].check(state)
            except Mismatch as reason:
                yield f"{name} is saved, but the next launch could not resume it: {reason}."

    def held_parameters(self) -> set[str]:
        """Return the names of the parameters that some optimizer holds."""
        optimizers = (
            h.optimizer for h in self.handlers.values() if isinstance(h, OptimizerHandler)
        )
        held = {
            id(t) for each in optimizers for group in each.param_groups for t in group["params"]
        }
        return (
            {name for name, tensor in self._parameters() if id(tensor) in held} if held else set()
        )

    def require_held(self, before: set[str], location: str) -> None:
        """Raise if a load has replaced parameters that an optimizer held `before`."""
        if lost := sorted(before - self.held_parameters()):
            raise CheckpointError(
                f"Loading {location} replaced {join_truncated(lost)}, so the optimizer no longer "
                "trains it. Have the load copy into the parameter, and build the objects again."
            )

    def is_average(self, name: str) -> bool:
        """Tell whether an object is a module that is a moving average of another."""
        is_named = name.partition("[")[0] == "model_ema"
        return isinstance(self.handlers[name], ModuleHandler if is_named else AverageHandler)

    def is_sharded(self) -> bool:
        """Tell whether this rank holds only a share of some module or optimizer."""
        is_partial = any(handler.is_partial for handler in self.shared.values())
        return is_partial or any(is_sharded(tensor) for _, tensor in self._parameters())

    def device(self) -> torch.device | None:
        """Return the accelerator that this process trains on, without starting one."""
        return devices.in_use(tensor for _, tensor in self._parameters())

    def _parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        for name, handler in self.handlers.items():
            if not self.is_average(name):
                yield from ((f"{name}.{key}", tensor) for key, tensor in handler.parameters())

    def _register(self, keyword: str, objects: object, into: dict[str, Handler]) -> None:
        if objects is None:
            return
        if not isinstance(objects, Mapping):
            raise CheckpointError(
                f"{keyword} must map names to objects, as in {keyword}={{'loader': loader}}; "
                f"got a {type(objects).__name__}."
            )
        for name, value in objects.items():
            if not isinstance(name, str) or name in RESERVED or name in self.objects:
                raise CheckpointError(
                    f"{keyword} cannot use the name {name!r}. Pick a string that is not in use and "
                    f"is none of {join_truncated(sorted(RESERVED), len(RESERVED))}."
                )
            self._add(name, value, into)

    def _add(self, name: str, value: object, into: dict[str, Handler]) -> None:
        is_container = isinstance(value, (*IN_PLACE_TYPES, tuple)) or is_record(value)
        if name == "model" or not is_container or _is_stateful(value):
            self._put(name, value, self._handler_for(name, value), into)
            return
        has_objects = any(inside(value, _needs_handler))
        if not has_objects and (name in KEYWORDS or isinstance(value, tuple)):
            raise _refusal(name, value)
        handler = InPlaceHandler(value, self.claims)
        if not (name in KEYWORDS and _only_objects(value)):
            self._put(name, value, handler, into)
        # Other containers are assumed to stay plain data, and are not searched at every save.
        if has_objects or _has_vacancy(value):
            self._containers[name] = value, into
            self._add_contents(name)
        if name in into:
            to_plain(handler.capture(), name, {})  # refuse it now, not at the first save

    def _add_contents(self, container: str) -> None:
        value, into = self._containers[container]
        found = {show_path(container, p): (p, item) for p, item in inside(value, _needs_handler)}
        for name in [name for name, (owner, _) in self.paths.items() if owner == container]:
            if name not in found or unwrap(found[name][1]) is not unwrap(self.objects[name]):
                del self.paths[name], self.objects[name]
                (self.shared if name in self.shared else into).pop(name)
        for name, (path, item) in found.items():
            if name not in self.paths:
                self._put(name, item, self._handler_for(name, item), into)
                self.paths[name] = container, path
        if isinstance(handler := into.get(container), InPlaceHandler):
            handler.apart = [path for path, _ in found.values()]

    def _put(self, name: str, value: object, handler: Handler, into: dict[str, Handler]) -> None:
        if name in self.objects:
            raise CheckpointError(f"Two objects have the name {name!r}. Rename one.")
        # An ElasticLoader's position is the same on every rank, so their number may change.
        (self.shared if isinstance(value, ElasticLoader) else into)[name] = handler
        self.objects[name] = value if isinstance(value, nn.Module) else unwrap(value)
        self.initial_settings[name] = settings(handler)
        handler.note_built()

    def _handler_for(self, name: str, given: Any) -> Handler:
        value, role, model = unwrap(given), name.partition("[")[0], self.objects.get("model")
        if isinstance(value, AveragedModel):
            return AverageHandler(value, "module")
        is_average = role == "model_ema" or (not _is_stateful(value) and hasattr(value, "decay"))
        if is_average and (attribute := average_in(value, model)):
            return AverageHandler(value, attribute)
        if isinstance(value, nn.Module):
            return ModuleHandler(given)
        if name == "model":
            raise CheckpointError(f"model must be a torch.nn.Module, not a {type(value).__name__}.")
        if isinstance(value, torch.optim.Optimizer) and hasattr(value, "param_groups"):
            parameters = partial(Registry._parameters, self._self)
            if is_sharded_optimizer(value):
                return ShardedOptimizerHandler(value, parameters)
            kind = CustomOptimizerHandler if has_own_load(value) else OptimizerHandler
            return kind(value, parameters)
        if stateful_loader_in(value) is not None:
            return LoaderHandler(value)
        if isinstance(value, DataLoader) and not getattr(value, "use_stateful_dataloader", True):
            raise CheckpointError(
                f"{name} cannot save its position. Give the Accelerator that prepares it "
                "dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)."
            )
        if _is_stateful(value):
            if has_shadows(value):
                return ShadowsHandler(value, model)
            if role == "scheduler" or isinstance(value, LRScheduler):
                return SchedulerHandler(value)
            if role == "scaler" or isinstance(value, torch.amp.GradScaler):
                return ScalerHandler(value)
            return StatefulHandler(value)
        if isinstance(value, GENERATOR_TYPES) and name not in KEYWORDS:
            return GeneratorHandler(value)
        raise _refusal(name, value)


def settings(handler: Handler) -> dict[str, object]:
    """Return a handler's settings as plain values that compare with `==`."""
    values = {}
    for key, value in handler.settings().items():
        try:
            plain = to_plain(value, key)[0]
        except CheckpointError:  # the save reports it, with its whole path
            continue
        values[key] = map_tensors(plain, None, lambda tensor, _: tensor.tolist())
    return values


def _is_stateful(value: object) -> bool:
    # A dict may answer for any attribute, with a new item or a KeyError.
    owner = type(value) if isinstance(value, Mapping) else value
    methods = (getattr(owner, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def _needs_handler(value: object) -> bool:
    """Tell whether a value inside a container is an object, and not data to be copied."""
    if isinstance(value, (nn.Module, *GENERATOR_TYPES)):
        return True
    return _is_stateful(value) and not (isinstance(value, IN_PLACE_TYPES) or is_record(value))


def _has_vacancy(value: object) -> bool:
    """Tell whether a container is empty or holds a None, and so may be given an object later."""
    items = settings_of(value) if is_record(value) else value
    if not isinstance(items, MutableMapping | list):
        return False
    values = items if isinstance(items, list) else items.values()
    return not items or any(item is None for item in values)


def _only_objects(value: object) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(_only_objects, value.values() if isinstance(value, Mapping) else value))
    return value is None or _needs_handler(value)


def _joined(value: object) -> Any:
    """Return a list or dict of modules as one module, with the keys that a `ModuleDict` has."""
    if not isinstance(value, Mapping | list | tuple) or not value:
        return value
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    children = {str(key): _joined(item) for key, item in items}
    if not all(isinstance(child, nn.Module) for child in children.values()):
        return value
    module = nn.Module()
    own_children(module).update(children)
    return module


def _refusal(name: str, value: object) -> CheckpointError:
    kind = f"the class {value.__name__}" if isinstance(value, type) else None
    kind = kind or f"a bare {type(value).__name__}"
    if name in KEYWORDS:
        return CheckpointError(
            f"{name} must be an object with state_dict and load_state_dict, or a list or dict of "
            f"such objects, not {kind}."
        )
    advice = "Give it state_dict and load_state_dict."
    with suppress(CheckpointError):
        to_plain(value, name)
        advice = f"Put it in a dict, as in {{'progress': {{{name!r}: ...}}}}."
    return CheckpointError(f"{name!r} is {kind}, which resume() cannot change in place. {advice}")
