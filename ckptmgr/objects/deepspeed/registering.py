"""Names the parts of an engine that the script has not passed to the manager itself."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import nn

from ckptmgr.errors import CheckpointError
from ckptmgr.index.paths import show_path
from ckptmgr.index.shards import is_a
from ckptmgr.objects.deepspeed.engines import EngineView, engines_in
from ckptmgr.objects.deepspeed.parameters import is_loaded
from ckptmgr.objects.walk import contents
from ckptmgr.objects.wrappers import unwrap

PROGRESS = "deepspeed"


class EnginePart(NamedTuple):
    """Something that an engine steps or counts, as the manager is to register it."""

    name: str
    value: object
    keyword: str


def find_engines(groups: Iterable[object]) -> dict[str, EngineView]:
    """Return the engines in some mappings of objects, each by the name of what holds it."""
    engines: dict[str, EngineView] = {}
    if not is_loaded():
        return engines
    objects: dict[str, object] = {}
    for group in groups:
        objects.update(group if isinstance(group, Mapping) else {})  # the registry refuses others
    for name, module in _inside(objects, lambda value: isinstance(value, nn.Module)):
        assert isinstance(module, nn.Module)
        for engine in engines_in(module, list(engines.values())):
            engines[name] = engine
            name += "'"  # for another engine in the same module
    for name, wrapper in _inside(objects, _is_wrapped_optimizer):
        if not any(engine.has_optimizer(unwrap(wrapper)) for engine in engines.values()):
            raise CheckpointError(
                f"{name} is DeepSpeed's, and is of no use without its engine. Pass the engine as "
                "model=."
            )
    return engines


def missing_parts(
    holder: str, engine: EngineView, is_registered: Callable[[object], bool]
) -> Iterator[EnginePart]:
    """Yield an engine's progress, and its optimizer and scheduler unless they are registered."""
    if engine.optimizer is None:
        return
    scheduler = engine.raw.lr_scheduler
    prefix = "" if holder == "model" else f"{holder}_"
    if not is_registered(engine.optimizer):
        yield EnginePart(f"{prefix}optimizer", engine.optimizer, "optimizer")
    if scheduler is not None and not is_registered(unwrap(scheduler)):
        yield EnginePart(f"{prefix}scheduler", scheduler, "scheduler")
    yield EnginePart(f"{prefix}{PROGRESS}", engine, "state")


def _inside(
    objects: Mapping[str, object], is_wanted: Callable[[object], bool]
) -> Iterator[tuple[str, object]]:
    for name, value in objects.items():
        for path, found in contents(value, is_wanted, enters_wanted=False):
            yield show_path(str(name), path), found


def _is_wrapped_optimizer(value: object) -> bool:
    return is_a(value, "DeepSpeedOptimizer", "DeepSpeedOptimizerWrapper")
