"""The settings of the optimizers and schedulers inside a registered object, as in an agent.

Their state is restored as extras, or by their holder's load. A checkpoint records their settings
beside that, so that a change to one is settled as it is for a registered one.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from ckptmgr.index.paths import KeyPath
from ckptmgr.objects.extras.baseline import Baseline, Node
from ckptmgr.objects.kinds import Kind
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.optimizer_groups import options_of
from ckptmgr.objects.saved_values import revived
from ckptmgr.objects.settings.base import Settings
from ckptmgr.objects.settings.optimizers import OptimizerSettings
from ckptmgr.objects.settings.replay import family_of
from ckptmgr.objects.settings.schedulers import SchedulerSettings
from ckptmgr.objects.settings.values import as_recorded, is_recordable
from ckptmgr.serialization.plain import to_plain


def ids_covered_by(known: Collection[Settings]) -> set[int]:
    """Return the ids of the groups and schedulers that some settings stand for."""
    return {id(part) for settings in known for part in _covered_by(settings)}


def inner_settings(baseline: Baseline, covered: set[int]) -> dict[KeyPath, Settings]:
    """Note the settings inside one object that are not yet `covered`, and add them to that."""
    schedulers = list(_schedulers_in(baseline))
    for node in schedulers:
        members = list(family_of(node.get()))[1:]
        covered.update(map(id, members))
    optimizers = [node for node in baseline.nodes.values() if node.is_optimizer]
    found: dict[KeyPath, Settings] = {}
    for node in (*optimizers, *schedulers):
        value = node.get()
        if id(value.param_groups[0] if node.is_optimizer else value) in covered:
            continue
        settings = OptimizerSettings(value) if node.is_optimizer else SchedulerSettings(value)
        covered.update(map(id, _covered_by(settings)))
        found[node.path] = settings
    return found


def record_of(settings: Settings, value: Any) -> tuple[object, ObjectMetadata]:
    """Return what a checkpoint has for one: the latest values, and those that the script built."""
    if isinstance(settings, OptimizerSettings):
        options = [_recordable(options_of(group)) for group in value.param_groups]
        return {"param_groups": as_recorded(options)}, settings.describe()
    state, notes = to_plain(_recordable(value.state_dict()), "scheduler")
    return state, {**settings.describe(), "types": notes, "class": type(value).__name__}


def load_settled(settings: Settings, saved: Saved, settled: Saved) -> None:
    """Give a scheduler its settled state, if the script has changed anything that it depends on."""
    if not isinstance(settings, SchedulerSettings):
        return
    if settled is not saved or settings.changes(saved):
        state = settings.scheduler.state_dict()
        settings.scheduler.load_state_dict(state | revived(settled, state))


def _schedulers_in(baseline: Baseline) -> Iterator[Node]:
    """One that lies inside another scheduler is that one's to step."""
    paths: list[KeyPath] = []
    for node in baseline.nodes.values():
        if node.kind is not Kind.OBJECT or not issubclass(node.built_as, LRScheduler):
            continue
        is_inside = any(node.path[: len(path)] == path for path in paths)
        paths.append(node.path)
        if node.path and not is_inside:
            yield node


def _covered_by(settings: Settings) -> list[object]:
    """A wrapper shares its groups with its optimizer, so an optimizer goes by those."""
    if isinstance(settings, OptimizerSettings):
        return list(settings.optimizer.param_groups)
    if isinstance(settings, SchedulerSettings):
        wrapped = getattr(settings.scheduler, "__dict__", {}).values()
        return [*family_of(settings.scheduler), *wrapped]
    return []


def _recordable(values: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in values.items() if is_recordable(value)}
