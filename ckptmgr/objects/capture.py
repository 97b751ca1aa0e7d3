"""Turns the registered objects into the dict that a file holds."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch

from ckptmgr.errors import CheckpointError
from ckptmgr.index.entries import Role
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import ShardedTensor
from ckptmgr.objects.args import record_args
from ckptmgr.objects.fsdp import is_trainable
from ckptmgr.objects.handlers.base import Handler
from ckptmgr.objects.handlers.optimizers import OptimizerHandler
from ckptmgr.objects.metadata import ObjectMetadata, RankState, Saved
from ckptmgr.objects.module_state import bare_parameters
from ckptmgr.objects.registry import EXTRAS, Registry
from ckptmgr.serialization.indexing import Indexed, build_index
from ckptmgr.serialization.plain import tensors_in, to_plain


def expected_bytes(registry: Registry, is_left_out: Callable[[torch.Tensor], bool]) -> int:
    """Estimate the size of a checkpoint once training is under way."""
    sizes: dict[int, int] = {}
    to_come = 0
    for handler in registry.shared.values():
        if isinstance(handler, OptimizerHandler):
            to_come += handler.bytes_to_come()
            tensors = [tensor for _, tensor in tensors_in(handler.live_state())]
        else:
            tensors = [tensor for _, tensor in handler.parameters() if not is_left_out(tensor)]
        dense = (
            t for t in tensors if t.layout is torch.strided and not torch.nn.parameter.is_lazy(t)
        )
        sizes |= {id(tensor): tensor.nbytes for tensor in dense}
    return sum(sizes.values()) + to_come


class Capture:
    """One rank's state as plain data. Its tensors are still the live ones."""

    def __init__(self, registry: Registry, rank: int) -> None:
        self._registry, self._rank = registry, rank
        self.values, self.about = self._take(registry.shared, {})
        """The shared state by name, and what is recorded beside it."""
        self.whole = dict(self.values)
        """The same, with nothing left out."""
        values, about = self._take(registry.per_rank, None)
        self.own: RankState = {"state": values, "about": about}
        """This rank's own state."""
        handlers = registry.shared.items()
        self.modules = registry.shared_modules()
        self.optimizers = [name for name, h in handlers if isinstance(h, OptimizerHandler)]
        self.partial = [name for name, handler in handlers if handler.is_partial]
        """The optimizers for which this rank holds only some parameters' state."""

    def index(self, objects: Mapping[str, Saved], for_shards: bool) -> Indexed:
        """Return the shared `objects` and this rank's own state, with their tensors taken out."""
        data = {name: saved.value for name, saved in objects.items()}
        about = {name: saved.metadata for name, saved in objects.items()}
        data[EXTRAS] = {"about": about, "ranks": {self._rank: self.own}}
        if self._registry.args is not None and self._rank == 0:
            data["args"] = record_args(self._registry.args)
        return build_index(data, self._role, _may_shard if for_shards else None)

    def warnings(self) -> list[str]:
        """Return a warning for what will not resume, such as weights that nobody saves."""
        values, about = self.values | self.own["state"], self.about | self.own["about"]
        return [*self._registry.check_first_save(values, about)] + [
            f"{name} holds {count} parameters that no registered module owns, so their values are "
            "not saved. Register their module, for example in state={...}."
            for name, about in self.about.items()
            if (count := sum(group.count(None) for group in about.get("names", ())))
        ]

    def _take(
        self, handlers: Mapping[str, Handler], sharded: dict[int, ShardedTensor] | None
    ) -> tuple[dict[str, Any], dict[str, ObjectMetadata]]:
        values, about, states = {}, {}, []
        for name, handler in handlers.items():
            try:
                states.append(handler.capture())  # kept, since `sharded` goes by id
            except CheckpointError:
                raise
            except Exception as error:
                raise CheckpointError(f"Cannot get the state of {name}: {error!r}") from error
            count = len(sharded or ())
            values[name], notes = to_plain(states[-1], name, sharded)
            about[name] = to_plain(handler.describe(), name)[0]
            about[name] |= {"types": notes, "settings": self._registry.initial_settings[name]}
            if len(sharded or ()) > count:
                about[name]["sharded"] = True
        return values, about

    @cached_property
    def _optimized(self) -> set[str | None]:
        groups = (group for name in self.optimizers for group in self.about[name].get("names", ()))
        return {name for group in groups for name in group}

    @cached_property
    def _parameter_roles(self) -> dict[str, dict[str, Role]]:
        def role(name: str, tensor: torch.Tensor) -> Role:
            if not is_trainable(tensor):
                return Role.FROZEN
            if name in self._optimized:
                return Role.TRAINED
            return Role.FROZEN if self.optimizers else Role.PARAMETER

        roles = {
            name: {key: role(f"{name}.{key}", tensor) for key, tensor in bare_parameters(module)}
            for name, module in self.modules.items()
        }
        model = roles.get("model", {})
        for name in filter(self._registry.is_average, self.modules):
            roles[name] = {k: min(model.get(k, r), Role.PARAMETER) for k, r in roles[name].items()}
        return roles

    def _role(self, path: KeyPath, tensor: torch.Tensor) -> Role:
        name, inner = path[0], path[1:]
        if name in self.modules and inner:
            return self._parameter_roles[name].get(inner[0], Role.BUFFER)
        if name in self.optimizers:
            return Role.OPTIMIZER_STATE if inner[:1] == ("state",) else Role.OTHER
        if name in self.values and isinstance(tensor, torch.nn.Parameter):
            is_trained = f"{name}.{'.'.join(map(str, inner))}" in self._optimized
            return Role.TRAINED if is_trained and tensor.requires_grad else Role.PARAMETER
        return Role.OTHER


def _may_shard(path: KeyPath) -> bool:
    return path[0] != "args" and path[:2] != (EXTRAS, "about")
