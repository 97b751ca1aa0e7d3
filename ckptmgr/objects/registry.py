"""The objects that a manager saves and restores, each with its handler."""

import weakref
from collections import ChainMap, Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptmgr.data.elastic import ElasticLoader
from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.index.paths import KeyPath, show_path
from ckptmgr.logs import Notice
from ckptmgr.objects.args import record_args
from ckptmgr.objects.deepspeed.engines import EngineView
from ckptmgr.objects.deepspeed.registering import find_engines, missing_parts
from ckptmgr.objects.handler import Handler, Peers, Registration
from ckptmgr.objects.handlers import HANDLERS
from ckptmgr.objects.handlers.containers import ContainerHandler
from ckptmgr.objects.handlers.generators import GlobalStreamsHandler
from ckptmgr.objects.internals import own_children
from ckptmgr.objects.inventory import Inventory
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.settings.base import Settings
from ckptmgr.objects.settings.sizes import epoch_length
from ckptmgr.objects.walk import contents, items_of
from ckptmgr.objects.wrappers import unwrap
from ckptmgr.serialization.plain import is_record, to_plain

OWN_KEY = "ckptmgr"
"""The entry of a checkpoint's dict that has the objects' metadata and each rank's own state."""
RNG = "rng"
KEYWORDS = ("model", "optimizer", "scheduler", "scaler", "loss_balancer", "model_ema")
FILE_KEYS = {"scheduler": "lr_scheduler"}
RESERVED = {*KEYWORDS, *FILE_KEYS.values(), "epoch", "args", OWN_KEY, RNG}


class _Container(NamedTuple):
    """A registered container that holds objects, or may be given some."""

    registration: Registration
    paths: dict[str, KeyPath]
    """The way to each object in it, by the object's name."""


class Registry(Peers):
    """Handlers by name: `shared` ones are compared between ranks, and `per_rank` ones never are.

    An object inside a container has a handler of its own, under a name such as `optimizer[0]`.
    """

    def __init__(
        self,
        keywords: Mapping[str, object],
        state: Mapping[str, object] | None,
        rank_state: Mapping[str, object] | None,
        args: object,
    ) -> None:
        self.args = args
        self.shared: dict[str, Handler] = {}
        self.per_rank: dict[str, Handler] = {}
        self.handlers: Mapping[str, Handler] = ChainMap(self.per_rank, self.shared)
        """Every handler, the shared ones first."""
        self.objects: dict[str, Any] = {}
        """What each handler is for, without its wrappers if it is no module."""
        self.settings: dict[str, Settings] = {}
        """Those of each object that has any, as the script built it."""
        self.epoch_lengths: dict[str, int] = {}
        """The length of each loader, as the script built it."""
        # Weak, so that dropping a manager frees the objects at once. Left to the cycle collector,
        # a GPU model lingers, and a loader waits seconds for each of its workers.
        self._peers: Peers = weakref.proxy(self)
        self._containers: dict[str, _Container] = {}
        self._registered_ids: Counter[int] = Counter()
        self._inventory: Inventory | None = None
        self._has_begun = False
        self._has_checked_a_save = False
        self._engines = find_engines([keywords, state])

        for keyword, value in keywords.items():
            if value is not None:
                given = _as_one_module(value) if keyword == "model" else value
                self._add(Registration(keyword, given, keyword, self._peers))
        self._add_each("state", state)
        self._add_parts_of_engines()
        self._add_each("rank_state", rank_state)
        streams = Registration(RNG, None, "rank_state", self._peers)
        self.per_rank[RNG] = GlobalStreamsHandler(streams)

        if args is not None:
            record_args(args)  # refuse them now, not at the first save

    def model(self) -> object:
        return self.objects.get("model")

    def engines(self) -> Sequence[EngineView]:
        return list(self._engines.values())

    def is_registered(self, value: object) -> bool:
        return self._registered_ids[id(value)] > 0

    def paths_in(self, container: str) -> Collection[KeyPath]:
        if container not in self._containers:
            return ()
        return list(self._containers[container].paths.values())

    def inventory(self) -> Inventory:
        return self._inventory or Inventory(list(self.handlers.values()))

    @contextmanager
    def one_inventory(self) -> Iterator[None]:
        outer = self._inventory
        self._inventory = self.inventory()
        try:
            yield
        finally:
            self._inventory = outer

    def device(self) -> torch.device | None:
        """Return the accelerator that this process trains on, without starting one."""
        return self.inventory().device

    def shared_modules(self) -> dict[str, nn.Module]:
        """Return the modules among the `shared` objects, with their wrappers."""
        modules = {name: handler.module for name, handler in self.shared.items()}
        return {name: module for name, module in modules.items() if module is not None}

    def is_average(self, name: str) -> bool:
        """Tell whether an object is a module that is a moving average of another."""
        return self.handlers[name].is_average

    def places(self) -> Iterator[tuple[str, str, KeyPath]]:
        """Yield the name of each object inside a container, the container's, and the way to it."""
        for container, (_, paths) in self._containers.items():
            for name, path in paths.items():
                yield name, container, path

    def names_under(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Return, for each name, those of the handlers for that object and all that it holds."""
        found: dict[str, list[str]] = {name: [] for name in names}
        for name in self.handlers:
            containers = [name[:at] for at, character in enumerate(name) if character == "["]
            for each in (*containers, name):
                if each in found:
                    found[each].append(name)
        return found

    def refresh(self, *, is_resume: bool = False) -> None:
        """Before a save or resume, take in the objects that the script has put into containers."""
        for container in self._containers.values():
            self._add_contents(container)
        # All that a script does before its first resume() is part of building the objects.
        if is_resume and not self._has_begun:
            for handler in self.handlers.values():
                self._note_built(handler)
        self._has_begun = True

    def check_first_save(self, captured: Mapping[str, Saved]) -> list[Notice]:
        """Return the warnings for what was captured, unless an earlier save has been checked."""
        if self._has_checked_a_save:
            return []
        self._has_checked_a_save = True
        notices = []
        for name, saved in captured.items():
            notices += self.handlers[name].warnings(saved)
            try:
                self.handlers[name].check_resumable(saved.value)
            except Mismatch as reason:
                text = f"{name} is saved, but the next launch could not resume it: {reason}."
                notices.append(Notice("not-resumable", text))
        return notices

    def _add_each(self, keyword: str, objects: object) -> None:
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
            self._add(Registration(name, value, keyword, self._peers))

    def _add_parts_of_engines(self) -> None:
        for holder, engine in self._engines.items():
            for name, value, keyword in missing_parts(holder, engine, self.is_registered):
                is_taken = name in self.objects or name in self._containers
                free_name = f"engine_{name}" if is_taken else name
                self._add(Registration(free_name, value, keyword, self._peers))

    def _add(self, registration: Registration) -> None:
        handler = handler_for(registration)
        if registration.name == "model" and (handler is None or handler.module is None):
            kind = type(registration.bare).__name__
            raise CheckpointError(f"model must be a torch.nn.Module, not a {kind}.")
        if handler is not None:
            self._put(registration, handler)
        elif registration.is_data:
            self._add_container(registration)
        else:
            raise _refusal(registration)

    def _add_container(self, registration: Registration) -> None:
        name = registration.name
        value = registration.given
        has_objects = bool(_objects_in(registration))
        if not has_objects and (name in KEYWORDS or isinstance(value, tuple)):
            raise _refusal(registration)
        # A list of optimizers, say, has nothing to save but them.
        if name not in KEYWORDS or not _holds_only_objects(registration, value):
            self._put(registration, ContainerHandler(registration))
        # Other containers are assumed to stay plain data, and are not searched at every save.
        if has_objects or _has_vacancy(value):
            self._containers[name] = _Container(registration, {})
            self._add_contents(self._containers[name])

    def _add_contents(self, container: _Container) -> None:
        outer, paths = container
        objects = _objects_in(outer, known={id(self.handlers[name].bare) for name in paths})
        found = {show_path(outer.name, path): (path, item) for path, item in objects}
        for name in list(paths):
            if name not in found or unwrap(found[name][1]) is not self.handlers[name].bare:
                del paths[name]
                self._remove(name)
        for name, (path, item) in found.items():
            if name in paths:
                continue
            registration = replace(outer, name=name, given=item, is_inside=True)
            handler = handler_for(registration)
            assert handler is not None
            self._put(registration, handler)
            paths[name] = path

    def _put(self, registration: Registration, handler: Handler) -> None:
        name = registration.name
        given = registration.given
        if name in self.objects:
            raise CheckpointError(f"Two objects have the name {name!r}. Rename one.")
        # An ElasticLoader's position is the same on every rank, so their number may change.
        if registration.keyword == "rank_state" and not isinstance(given, ElasticLoader):
            self.per_rank[name] = handler
        else:
            self.shared[name] = handler
        self.objects[name] = given if isinstance(given, nn.Module) else registration.bare
        self._registered_ids[id(handler.bare)] += 1
        self._note_built(handler)

    def _note_built(self, handler: Handler) -> None:
        handler.note_built()
        settings = handler.settings()
        if settings is not None:
            self.settings[handler.name] = settings
        length = epoch_length(handler.bare)
        if length is not None:
            self.epoch_lengths[handler.name] = length

    def _remove(self, name: str) -> None:
        self._registered_ids[id(self.handlers[name].bare)] -= 1
        del self.objects[name]
        self.shared.pop(name, None)
        self.per_rank.pop(name, None)
        self.settings.pop(name, None)
        self.epoch_lengths.pop(name, None)


def handler_for(registration: Registration) -> Handler | None:
    """Return a handler of the first class that takes an object."""
    for kind in HANDLERS:
        if kind.takes(registration):
            return kind(registration)
    return None


def _is_object(container: Registration, value: object) -> bool:
    """Tell whether a value inside a container gets a handler, and is not data to be copied."""
    registration = replace(container, given=value, is_inside=True)
    return any(kind.takes(registration) for kind in HANDLERS)


def _objects_in(
    container: Registration, known: Collection[int] = ()
) -> list[tuple[KeyPath, object]]:
    """Return the objects in a container. Those with `known` ids have handlers already."""
    data_types: set[type] = set()  # a replay buffer may hold millions of one

    def is_object(value: object) -> bool:
        if type(value) in data_types:
            return False
        if id(value) in known or _is_object(container, value):
            return True
        data_types.add(type(value))
        return False

    return contents(container.given, is_object, enters_wanted=False)


def _holds_only_objects(container: Registration, value: object) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(_holds_only_objects(container, item) for item in items_of(value).values())
    return value is None or _is_object(container, value)


def _has_vacancy(value: object) -> bool:
    """Tell whether a container is empty or holds a None, and so may be given an object later."""
    items: Collection[object]
    if isinstance(value, list):
        items = value
    elif isinstance(value, MutableMapping) or is_record(value):
        items = items_of(value).values()
    else:
        return False
    return not items or any(item is None for item in items)


def _as_one_module(value: object) -> object:
    """Return a list or dict of modules as one module, with the keys that a `ModuleDict` has."""
    if not isinstance(value, Mapping | list | tuple) or not value:
        return value
    module = nn.Module()
    for key, item in items_of(value).items():
        child = _as_one_module(item)
        if not isinstance(child, nn.Module):
            return value
        own_children(module)[str(key)] = child
    return module


def _refusal(registration: Registration) -> CheckpointError:
    name = registration.name
    value = registration.bare
    if isinstance(value, type):
        kind = f"the class {value.__name__}"
    else:
        kind = f"a bare {type(value).__name__}"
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
