"""The baselines of all the objects that a manager has."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch

from ckptmgr.errors import CheckpointError
from ckptmgr.index.paths import KeyPath
from ckptmgr.index.patterns import KeyPatterns
from ckptmgr.objects.extras.baseline import Baseline
from ckptmgr.objects.extras.gradients import GradientWatch
from ckptmgr.objects.extras.groups import sizes_of
from ckptmgr.objects.extras.inner_settings import ids_covered_by, inner_settings
from ckptmgr.objects.extras.places import Places
from ckptmgr.objects.extras.state_dicts import StateDicts
from ckptmgr.objects.fsdp import is_trainable
from ckptmgr.objects.handler import Handler
from ckptmgr.objects.loads import Turn
from ckptmgr.objects.metadata import Extra
from ckptmgr.objects.registry import KEYWORDS, Registry
from ckptmgr.objects.settings.base import Settings


@dataclass
class Tracked:
    """One registered object as the script built it, and what has been stored of it since."""

    handler: Handler
    baseline: Baseline
    trainable: dict[str, bool]
    """`requires_grad`, by the key of each parameter."""
    group_sizes: list[int]
    inner: dict[KeyPath, Settings]
    """The settings of the optimizers and schedulers inside it."""
    stored: dict[KeyPath, Extra] = field(default_factory=dict)
    """These stay stored, whatever their values. Each has only what the script had built."""

    @property
    def can_have_extras(self) -> bool:
        """Whether there is anything to follow."""
        return bool(self.baseline.roots or self.trainable or self.group_sizes)


class Extras:
    """Notes the objects when the manager is built, and again at its first `resume`."""

    def __init__(self, registry: Registry, exclude: Collection[str] = ()) -> None:
        _check_patterns(registry, exclude)
        self.registry = registry
        self.gradients = GradientWatch()
        self.tracked: dict[str, Tracked] = {}
        self.is_as_built = True
        """Whether training cannot have changed anything since the objects were noted."""
        self._excluded = KeyPatterns(exclude)
        self._has_begun = False
        self._note(registry.handlers)
        for tracked in self.tracked.values():
            if tracked.handler.turn is Turn.CONTAINERS:  # refuse it now, and not at a save
                state_dicts = StateDicts(tracked.handler, tracked.baseline, Places(registry))
                state_dicts.to_file(tracked.handler.capture(), {})

    def refresh(self, *, is_resume: bool = False) -> None:
        """Before a save or resume, and after the registry's own `refresh`, note what is new."""
        handlers = self.registry.handlers
        # All that a script does before its first resume() is part of building the objects.
        self.is_as_built = is_resume and not self._has_begun
        self._has_begun = True
        self.tracked = {
            name: each
            for name, each in self.tracked.items()
            if handlers.get(name) is each.handler and not self.is_as_built
        }
        self._note({name: each for name, each in handlers.items() if name not in self.tracked})

    def parameters_of(self, tracked: Tracked) -> dict[str, torch.Tensor]:
        """Return the parameters of an object that are not excluded."""
        return self._parameters(tracked.handler, tracked.baseline)

    def _parameters(self, handler: Handler, baseline: Baseline) -> dict[str, torch.Tensor]:
        found = self.registry.inventory().parameters_of(handler.name)
        if handler.module is None:  # a container's other tensors come and go
            found = [pair for pair in found if _is_parameter(pair[1])]
        if baseline.excluded:
            found = [pair for pair in found if not baseline.is_excluded((pair[0],))]
        first_keys = {id(tensor): key for key, tensor in reversed(found)}
        return {key: tensor for key, tensor in found if first_keys[id(tensor)] is key}

    def _note(self, handlers: Mapping[str, Handler]) -> None:
        places = Places(self.registry)
        known = list(self.registry.settings.values())
        for tracked in self.tracked.values():
            known += tracked.inner.values()
        covered = ids_covered_by(known)
        with self.registry.one_inventory():
            for name, handler in handlers.items():
                baseline = Baseline(handler, places, self._excluded)
                parameters = self._parameters(handler, baseline).items()
                trainable = {key: is_trainable(tensor) for key, tensor in parameters}
                sizes = sizes_of(handler.optimizer) if handler.optimizer is not None else []
                inner = inner_settings(baseline, covered)
                self.tracked[name] = Tracked(handler, baseline, trainable, sizes, inner)
                for optimizer in _optimizers_in(handler, baseline):
                    # DeepSpeed moves gradients into buffers of its own.
                    if not any(each.has_optimizer(optimizer) for each in self.registry.engines()):
                        self.gradients.watch(optimizer)


def _optimizers_in(handler: Handler, baseline: Baseline) -> list[torch.optim.Optimizer]:
    if handler.optimizer is not None:
        return [handler.optimizer]
    return [node.get() for node in baseline.nodes.values() if node.is_optimizer]


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _check_patterns(registry: Registry, patterns: Collection[str]) -> None:
    names = [*registry.handlers, *KEYWORDS]
    for pattern in patterns:
        alone = KeyPatterns([pattern])
        if pattern in names:
            raise CheckpointError(
                f"exclude names all of {pattern}. Do not register it, or name keys inside it, as "
                f"in '{pattern}.cache*'."
            )
        if not any(alone.may_match_in(name) for name in names):
            raise CheckpointError(
                f"exclude has {pattern!r}, but a pattern begins with the name of a registered "
                f"object, as 'model.cache*' does. Those are {', '.join(registry.handlers)}."
            )
