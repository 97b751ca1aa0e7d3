"""Tensors, arrays and containers, restored in place because the script refers to them."""

from argparse import Namespace
from collections.abc import Iterable, KeysView, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from ckptmgr.index.paths import KeyPath
from ckptmgr.objects.containers import are_alike, fits, with_live, without, write
from ckptmgr.objects.handler import Handler, Registration
from ckptmgr.objects.loads import Load, LoadContext, Mismatch, Turn
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.saved_values import revived
from ckptmgr.objects.targets import Targets, can_stream
from ckptmgr.objects.walk import contents, item_at
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.walk import walk

_KEYED = (MutableMapping, Namespace)


class ContainerHandler(Handler):
    """Restores an object, and whatever fits inside it at any depth, without replacing them.

    The objects inside it that have handlers of their own are saved here as None.
    """

    turn = Turn.CONTAINERS

    def __init__(self, registration: Registration) -> None:
        super().__init__(registration)
        self._built: dict[KeyPath, set[object]] = {}
        """The keys that the script gave each dict in it."""
        self._removed: set[str] = set()
        """Those of them that earlier launches of the run removed."""

    def note_built(self) -> None:
        found = contents(self.bare, lambda value: isinstance(value, _KEYED))
        self._built = {path: set(_keys(value)) for path, value in found}

    def capture(self) -> Any:
        return without(self.bare, self.peers.paths_in(self.name))

    def describe(self) -> ObjectMetadata:
        """Name the script's keys that the run has removed, to tell them from keys that are new."""
        removed = set(self._removed)
        for path, keys in self._built.items():
            now = item_at(self.bare, path)
            if isinstance(now, _KEYED):
                removed.update(repr((*path, key)) for key in keys - _keys(now))
        return {"removed": sorted(removed)}

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        found = contents(self.capture(), torch.is_tensor)
        return [(_dotted(path), tensor) for path, tensor in found]

    def bind(self, saved: Saved, targets: Targets) -> object:
        arrays = {path for path, kind, _ in saved.metadata.get("types", []) if kind == "array"}
        inventory = self.peers.inventory()

        def target(path: KeyPath, value: LazyTensor) -> object:
            live = item_at(self.bare, path)
            is_alike = can_stream(value, live) and live.dtype == value.dtype and path not in arrays
            if is_alike and inventory.is_alone(live):
                return targets.stream(value, live)
            return targets.shards_like(value, live)

        return walk(saved.value, LazyTensor, target)

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        live = self.capture()
        value = revived(saved, live)
        if not are_alike(live, value):
            raise Mismatch(f"expected {_summary(live)}, found {_summary(value)}")
        kept = [*self.peers.paths_in(self.name), *self._gained(value, saved.metadata)]
        _check_parameters(live, value, set(kept))
        value = with_live(value, self.bare, kept)

        def apply() -> None:
            self._removed = set(saved.metadata.get("removed", ()))
            context.claims.claim(self.bare)
            write(self.bare, value, context.claims)

        return Load(apply)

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
            has_others = not _keys(saved) <= built
            for key in _keys(live):
                if key not in built or key in _keys(saved) or repr((*path, key)) in removed:
                    continue
                # Numeric keys are data and not new settings, if the file has other keys instead.
                if not (has_others and str(key)[:1].isdigit()):
                    gained.append((*path, key))
        return gained


def _check_parameters(live: object, value: object, kept: set[KeyPath]) -> None:
    """Refuse to replace or drop a parameter, which the optimizer that holds it would not notice."""
    for path, parameter in contents(live, lambda item: isinstance(item, torch.nn.Parameter)):
        is_kept = any(path[:length] in kept for length in range(len(path) + 1))
        found = item_at(value, path)
        if not is_kept and not fits(parameter, found):
            raise Mismatch(
                f"expected {_summary(parameter)} at {_dotted(path)}, found {_summary(found)}"
            )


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
