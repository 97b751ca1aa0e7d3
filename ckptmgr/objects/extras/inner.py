"""Loads an optimizer that lies inside a registered object, as SAM's does."""

from typing import Any

from ckptmgr.objects.extras.baseline import Baseline, Node
from ckptmgr.objects.extras.places import Places
from ckptmgr.objects.extras.records import inner_handler
from ckptmgr.objects.extras.state_dicts import StateDicts
from ckptmgr.objects.homes import with_home
from ckptmgr.objects.inner_optimizers import state_of
from ckptmgr.objects.loads import Action, LoadContext
from ckptmgr.objects.metadata import Extra, Saved
from ckptmgr.objects.targets import Targets


class InnerOptimizer:
    """Has the handler that it would have if it were registered do the work."""

    def __init__(self, node: Node, baseline: Baseline, places: Places) -> None:
        self._node = node
        self._handler = inner_handler(node, baseline, places)
        self._state_dicts = StateDicts(self._handler, baseline, places)
        outer = (handler.optimizer for handler in places.registry.handlers.values())
        registered = {
            id(group) for each in outer if each is not None for group in each.param_groups
        }
        groups: list[dict[str, Any]] = node.get().param_groups
        self._shared = [group for group in groups if id(group) in registered]
        """The groups that a registered optimizer has too, and is the one to load."""

    def bind(self, extra: Extra, targets: Targets) -> Extra:
        """Say where its tensors are to go."""
        saved = self._as_saved(extra)
        return {**extra, "value": self._handler.bind(saved, targets)}

    def prepare(self, extra: Extra, context: LoadContext) -> Action:
        """Return the action that loads it."""
        saved = self._state_dicts.with_the_scripts(self._as_saved(extra))
        load = self._handler.prepare(self._state_dicts.with_objects(saved), context)
        optimizer = self._node.get()
        before = state_of(optimizer)

        def apply() -> None:
            now = state_of(optimizer)
            if now and now is not before:
                return  # the outer object's own load has loaded it
            shared = [(group, dict(group)) for group in self._shared]
            load.apply()
            for group, values in shared:
                group.update(values)

        return apply

    def _as_saved(self, extra: Extra) -> Saved:
        saved = Saved(extra["value"], {**extra["about"], "types": extra["types"]})
        return with_home(saved, self._handler.peers.inventory().device)
