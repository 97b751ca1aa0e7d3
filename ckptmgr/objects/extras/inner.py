"""Loads an optimizer that lies inside a registered object, as SAM's does."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptmgr.objects.extras.baseline import Baseline, Node
from ckptmgr.objects.extras.places import Places
from ckptmgr.objects.extras.records import inner_handler
from ckptmgr.objects.extras.state_dicts import StateDicts
from ckptmgr.objects.homes import with_home
from ckptmgr.objects.inner_optimizers import state_of
from ckptmgr.objects.loads import Action, LoadContext
from ckptmgr.objects.metadata import Extra, Saved
from ckptmgr.objects.targets import Targets


class ChangedOption(NamedTuple):
    """An option of a group that the script now builds with another value."""

    group: int
    key: str
    old: object
    new: object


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
        self._groups: list[dict[str, Any]] = node.get().param_groups
        self._shared = [group for group in self._groups if id(group) in registered]
        """The groups that a registered optimizer has too, and is the one to load."""

    def bind(self, extra: Extra, targets: Targets) -> Extra:
        """Say where its tensors are to go."""
        saved = self._as_saved(extra)
        return {**extra, "value": self._handler.bind(saved, targets)}

    def changed_options(self, extra: Extra) -> Iterator[ChangedOption]:
        """Yield the options of its own groups that the script has changed."""
        pairs = zip(extra.get("built") or (), self._node.options or (), strict=False)
        for index, (old, new) in enumerate(pairs):
            if not any(self._groups[index] is group for group in self._shared):
                keys = [key for key in new if key in old and old[key] != new[key]]
                yield from (ChangedOption(index, key, old[key], new[key]) for key in keys)

    def prepare(self, extra: Extra, context: LoadContext, options: list[ChangedOption]) -> Action:
        """Return the action that loads it, and then sets some of the script's `options` again."""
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
            for option in options:
                optimizer.param_groups[option.group][option.key] = option.new

        return apply

    def _as_saved(self, extra: Extra) -> Saved:
        saved = Saved(extra["value"], {**extra["about"], "types": extra["types"]})
        return with_home(saved, self._handler.peers.inventory().device)
