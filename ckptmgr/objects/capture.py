"""Turns the registered objects into the dict that a file holds."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch

from ckptmgr.errors import CheckpointError
from ckptmgr.index.entries import Role
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.shards import ShardedTensor
from ckptmgr.logs import Notice
from ckptmgr.objects.args import record_args
from ckptmgr.objects.extras.saving import ExtrasSave
from ckptmgr.objects.extras.tracking import Extras
from ckptmgr.objects.fsdp import is_trainable
from ckptmgr.objects.handler import Handler
from ckptmgr.objects.metadata import ObjectMetadata, RankState, Saved
from ckptmgr.objects.module_state import bare_parameters
from ckptmgr.objects.registry import OWN_KEY, Registry
from ckptmgr.serialization.indexing import Indexed, build_index
from ckptmgr.serialization.plain import to_plain


def expected_bytes(registry: Registry, is_left_out: Callable[[torch.Tensor], bool]) -> int:
    """Estimate the size of a checkpoint once training is under way."""
    sizes: dict[int, int] = {}
    for handler in registry.shared.values():
        sizes |= handler.expected_sizes(is_left_out)
    return sum(sizes.values())


class Capture:
    """One rank's state as plain data. Its tensors are still the live ones."""

    def __init__(self, registry: Registry, extras: Extras, rank: int) -> None:
        self._registry = registry
        self._rank = rank
        with registry.one_inventory():
            saving = ExtrasSave(extras)
            values, about = self._take(registry.shared, saving, {})
            own_values, own_about = self._take(registry.per_rank, saving, None)
            for name, metadata in saving.metadata().items():
                (about if name in about else own_about)[name] |= metadata
        self.left_out = saving.warnings()
        """A warning for each change on this rank that the checkpoint will lack."""
        self.values = values
        """The shared state by name."""
        self.about = about
        """What is recorded beside it."""
        self.whole = dict(values)
        """The shared state with nothing left out."""
        self.own: RankState = {"state": own_values, "about": own_about}
        """This rank's own state."""
        handlers = registry.shared.items()
        self.modules = registry.shared_modules()
        self.optimizers = {n: each.optimizer for n, each in handlers if each.optimizer is not None}
        self.partial = [name for name, handler in handlers if handler.is_partial]
        """The optimizers for which this rank holds only some parameters' state."""

    def index(self, objects: Mapping[str, Saved], for_shards: bool) -> Indexed:
        """Return the shared `objects` and this rank's own state, with their tensors taken out."""
        data = {name: saved.value for name, saved in objects.items()}
        about = {name: saved.metadata for name, saved in objects.items()}
        data[OWN_KEY] = {"about": about, "ranks": {self._rank: self.own}}
        if self._registry.args is not None and self._rank == 0:
            data["args"] = record_args(self._registry.args)
        return build_index(data, self._role, _may_shard if for_shards else None)

    def warnings(self) -> list[Notice]:
        """Return a warning for what will not resume, such as weights that nobody saves."""
        values = self.values | self.own["state"]
        about = self.about | self.own["about"]
        captured = {name: Saved(value, about[name]) for name, value in values.items()}
        notices = self._registry.check_first_save(captured)
        for name, metadata in self.about.items():
            count = sum(group.count(None) for group in metadata.get("names", ()))
            if count:
                text = (
                    f"{name} holds {count} parameters that no registered module owns, so their "
                    "values are not saved. Register their module, for example in state={...}."
                )
                notices.append(Notice("unowned-parameters", text))
        return notices

    def _take(
        self,
        handlers: Mapping[str, Handler],
        saving: ExtrasSave,
        sharded: dict[int, ShardedTensor] | None,
    ) -> tuple[dict[str, Any], dict[str, ObjectMetadata]]:
        values: dict[str, Any] = {}
        about: dict[str, ObjectMetadata] = {}
        states = []  # kept, since `sharded` goes by id
        for name, handler in handlers.items():
            try:
                states.append(handler.capture_described())
            except CheckpointError:
                raise
            except Exception as error:
                raise CheckpointError(f"Cannot get the state of {name}: {error!r}") from error
            sharded_before = len(sharded or ())
            values[name], notes, _ = saving.add(name, states[-1].value, sharded)
            about[name], _ = to_plain(states[-1].metadata, name)
            about[name]["types"] = notes
            about[name] |= handler.where_saved(values[name])
            if name in self._registry.settings:
                about[name] |= self._registry.settings[name].describe()
            if name in self._registry.epoch_lengths:
                about[name]["epoch_length"] = self._registry.epoch_lengths[name]
            if len(sharded or ()) > sharded_before:
                about[name]["sharded"] = True
        return values, about

    @cached_property
    def _optimized(self) -> set[str | None]:
        """The names of the parameters that some optimizer holds."""
        groups = (group for name in self.optimizers for group in self.about[name].get("names", ()))
        return {name for group in groups for name in group}

    @cached_property
    def _parameter_roles(self) -> dict[str, dict[str, Role]]:
        roles = {}
        for name, module in self.modules.items():
            roles[name] = {
                key: self._parameter_role(f"{name}.{key}", tensor)
                for key, tensor in bare_parameters(module)
            }
        model = roles.get("model", {})
        for name in filter(self._registry.is_average, self.modules):
            # No optimizer steps an average, which is frozen only where its model is.
            own = roles[name].items()
            roles[name] = {key: min(model.get(key, role), Role.PARAMETER) for key, role in own}
        return roles

    def _parameter_role(self, name: str, tensor: torch.Tensor) -> Role:
        if not is_trainable(tensor):
            return Role.FROZEN
        if name in self._optimized:
            return Role.TRAINED
        return Role.FROZEN if self.optimizers else Role.PARAMETER

    def _role(self, path: KeyPath, tensor: torch.Tensor) -> Role:
        name = path[0]
        if name in self.modules and len(path) > 1:
            return self._parameter_roles[name].get(path[1], Role.BUFFER)
        if name in self.optimizers:
            return Role.OPTIMIZER_STATE if path[1:2] == ("state",) else Role.OTHER
        is_parameter = type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter)
        if is_parameter and name in self.values:
            is_optimized = f"{name}.{'.'.join(map(str, path[1:]))}" in self._optimized
            return Role.TRAINED if is_optimized and tensor.requires_grad else Role.PARAMETER
        return Role.OTHER


def _may_shard(path: KeyPath) -> bool:
    is_metadata = path[:2] == (OWN_KEY, "about") and path[3:4] != ("extras",)
    return path[0] != "args" and not is_metadata
