"""Tensors, arrays and containers, restored in place because the script refers to them."""

from argparse import Namespace
from collections.abc import Iterable, KeysView, Mapping, MutableMapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch

from ckptmgr.index.arrays import Array, have_same_bits
from ckptmgr.index.paths import KeyPath
from ckptmgr.objects.containers import Sharing, are_alike, can_fill, fits, with_live, without, write
from ckptmgr.objects.handler import Handler, Registration, Watched
from ckptmgr.objects.kinds import Kind, is_code_or_object, is_stock_container, kind_of
from ckptmgr.objects.loads import Load, LoadContext, Mismatch, Turn, do_nothing
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.saved_values import revived
from ckptmgr.objects.targets import Targets
from ckptmgr.objects.walk import contents, item_at, items_of
from ckptmgr.serialization.plain import is_record

_KEYED = (MutableMapping, Namespace)


class ContainerHandler(Handler):
    """Restores an object, and whatever fits inside it at any depth, without replacing them.

    The objects inside it that have handlers of their own are saved here as None.
    """

    turn = Turn.CONTAINERS
    always_binds = True

    def __init__(self, registration: Registration) -> None:
        super().__init__(registration)
        self._built: dict[KeyPath, dict[object, int]] = {}
        """The keys that the script gave each dict and dataclass in it, with their values' ids."""
        self._removed: set[str] = set()
        """Those of them that earlier launches of the run removed."""

    def note_built(self) -> None:
        self._built = {
            path: {key: id(item) for key, item in items_of(value).items()}
            for path, value in contents(self.bare, _has_keys, every_path=False)
        }

    def watched(self) -> dict[KeyPath, Watched]:
        inside = contents(self.capture(), is_code_or_object, enters_wanted=False)
        found = {path: Watched(value) for path, value in inside}
        if is_dataclass(self.bare):
            found[()] = Watched(self.bare, list(items_of(self.bare)))
        elif kind_of(self.bare) is Kind.CONTAINER and not is_stock_container(self.bare):
            found[()] = Watched(self.bare)  # a subclass may have attributes
        return found

    def capture(self) -> Any:
        return without(self.bare, self.peers.paths_in(self.name))

    def describe(self) -> ObjectMetadata:
        """Name the script's keys that the run has removed, and those that it has repointed.

        The first are told in this way from keys that are new. If the run has put one of the
        script's values under a second key, the script still refers to it by the first.
        """
        removed = set(self._removed)
        still_there = set()
        replaced: dict[KeyPath, int] = {}
        for path, built in self._built.items():
            container = item_at(self.bare, path)
            if isinstance(container, _KEYED):
                removed.update(repr((*path, key)) for key in built.keys() - _keys(container))
            for key, item in items_of(container).items():
                if key not in built or not can_fill(item):
                    continue
                if built[key] == id(item):
                    still_there.add(id(item))
                else:
                    replaced[(*path, key)] = id(item)
        repointed = [repr(path) for path, now in replaced.items() if now in still_there]
        return {"removed": sorted(removed), "repointed": repointed}

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        found = contents(self.capture(), torch.is_tensor, every_path=False)
        return [(_dotted(path), tensor) for path, tensor in found]

    def bind(self, saved: Saved, targets: Targets) -> object:
        sharing = self._sharing(saved.metadata)
        is_in_a_module = self.peers.inventory().is_in_a_module
        return targets.in_place(saved, self.capture(), sharing, is_in_a_module)

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        live = self.capture()
        value = revived(saved, live, context.claims.placed.values)
        if not are_alike(live, value):
            raise Mismatch(f"expected {_summary(live)}, found {_summary(value)}")
        if isinstance(live, np.ndarray) and not live.flags.writeable:
            return _unchanged(live, value)
        kept = [*self.peers.paths_in(self.name), *self._gained(value, saved.metadata)]
        _check_parameters(live, value, set(kept))
        value = with_live(value, self.bare, kept)
        sharing = self._sharing(saved.metadata)

        def apply() -> None:
            self._removed = set(saved.metadata.get("removed", ()))
            context.claims.claim(self.bare)
            write(self.bare, value, context.claims, sharing)

        return Load(apply)

    def _sharing(self, metadata: ObjectMetadata) -> Sharing:
        if "repointed" not in metadata:
            return Sharing()
        paths = set(metadata["repointed"])
        if not paths:
            return Sharing(is_recorded=True, repointed=set())
        repointed = set()
        for path in self._built:
            for key, item in items_of(item_at(self.bare, path)).items():
                if repr((*path, key)) in paths:
                    repointed.add(id(item))
        return Sharing(is_recorded=True, repointed=repointed)

    def _gained(self, value: object, metadata: ObjectMetadata) -> list[KeyPath]:
        """Return the paths of the keys that the script has and the saved run never had."""
        if "removed" not in metadata:  # the file cannot tell
            return []
        removed = set(metadata["removed"])
        gained = []
        for path, built in self._built.items():
            saved = item_at(value, path)
            live = item_at(self.bare, path)
            if not (isinstance(saved, _KEYED) and isinstance(live, _KEYED)):
                continue
            has_others = not _keys(saved) <= built.keys()
            for key in _keys(live):
                if key not in built or key in _keys(saved) or repr((*path, key)) in removed:
                    continue
                # Numeric keys are data and not new settings, if the file has other keys instead.
                if not (has_others and str(key)[:1].isdigit()):
                    gained.append((*path, key))
        return gained


def _check_parameters(live: object, value: object, kept: set[KeyPath]) -> None:
    """Refuse to replace or drop a parameter, which the optimizer that holds it would not notice."""
    for path, parameter in contents(live, _is_parameter, every_path=False):
        is_kept = any(path[:length] in kept for length in range(len(path) + 1))
        found = item_at(value, path)
        if not is_kept and not fits(parameter, found):
            raise Mismatch(
                f"expected {_summary(parameter)} at {_dotted(path)}, found {_summary(found)}"
            )


def _unchanged(read_only: Array, value: Array) -> Load:
    if not have_same_bits(read_only, value):
        raise Mismatch("it is a read-only array, and has other values in the file")
    return Load(do_nothing)


def _is_parameter(value: object) -> bool:
    return isinstance(value, torch.nn.Parameter)


def _has_keys(value: object) -> bool:
    if type(value) in (tuple, np.ndarray, torch.Tensor):  # a replay buffer has millions
        return False
    return isinstance(value, _KEYED) or is_record(value)


def _keys(value: Mapping[object, object] | Namespace) -> KeysView[object]:
    if isinstance(value, Namespace):
        return vars(value).keys()
    return value.keys()


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _summary(value: object) -> str:
    kind = f"a {type(value).__name__}"
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{kind} of shape {tuple(value.shape)}"
    return kind
