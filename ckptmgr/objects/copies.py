"""Other copies of a module's weights, which a load of that module alone would leave stale."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import islice
from types import ModuleType

import torch
from torch import nn

from ckptmgr.errors import join_truncated
from ckptmgr.index.shards import is_plain_dense
from ckptmgr.objects.handlers.averages import Part, copy_in, follows, has_shadows
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.registry import Registry
from ckptmgr.objects.value_hashes import members, reachable
from ckptmgr.objects.wrappers import parts, unwrap

_SAMPLED = 8
_MOST_SEARCHED = 20_000  # values in one object, which may be a replay buffer


def average_of(registry: Registry, name: str) -> tuple[ModuleHandler, str] | None:
    """Return an average's own weights, and the name of the registered module that it follows.

    None if the object is no average, or one of a module that is not registered.

    Raises:
        Mismatch: If `model_ema` fits no registered module.
    """
    value, is_sure = registry.objects[name], name.partition("[")[0] == "model_ema"
    if isinstance(value, Mapping):
        return None
    reasons, fitting, in_parts = [], [], []
    for source, model in registry.objects.items():
        if source == name or not isinstance(model, nn.Module) or registry.is_average(source):
            continue
        if (module := copy_in(value, model, is_sure=is_sure)) is None:
            reasons += [f"its list is not of the parameters of {source}"] * has_shadows(value)
        elif follows(value, model) is not False:
            own, whole = ModuleHandler(module).live_state(), ModuleHandler(model).live_state()
            if not (unfit := _unfit(own, whole)):
                fitting.append((ModuleHandler(module), source))
                continue
            reasons.append(f"it differs from {source} in {join_truncated(unfit)}")
            in_parts += [  # as a GAN averages its generator alone
                (ModuleHandler(Part(prefix, module)), source)
                for prefix, part in parts(model)
                if type(part) is type(unwrap(module)) and follows(value, part) is not False
                if not _unfit({prefix + key: own[key] for key in own}, whole)
            ]
    fitting = fitting or (in_parts if len(in_parts) == 1 else [])
    if fitting and (len(fitting) == 1 or fitting[0][1] == "model"):
        return fitting[0]
    if name == "model_ema" and reasons and not fitting:
        raise Mismatch(reasons[0])
    return None


def start_average(average: ModuleHandler, model: ModuleHandler) -> None:
    """Set an average to the weights that its model has now."""
    weights, state = model.live_state(), average.live_state()
    state.update({key: weights[key] for key in state})
    average.prepare(state, {})()


def watch_copies(registry: Registry, loaded: Collection[str]) -> Callable[[], list[str]]:
    """Before a load, find other objects that hold copies of the `loaded` modules' weights.

    Return a function to call after the load. It gives a warning for each copy that is stale.
    """
    others = {name: value for name, value in registry.objects.items() if name not in loaded}
    modules = {n: m for n in loaded if isinstance(m := registry.objects.get(n), nn.Module)}
    weights = {
        sample: (name, tensor)
        for name, module in (modules.items() if others else ())
        for tensor in module.parameters()
        if len(set(sample := _sample(tensor))) > 2  # zeros and ones are alike by chance
    }
    pairs = [
        (path, tensor, *weights[sample], sample)
        for name, value in (others.items() if weights else ())
        for path, tensor in islice(reachable({name: value}, _attributes), _MOST_SEARCHED)
        if isinstance(tensor, torch.Tensor) and (sample := _sample(tensor)) in weights
    ]

    def warnings() -> list[str]:
        stale: dict[str, str] = {}
        for path, tensor, source, weight, before in pairs:
            if _sample(tensor) == before != _sample(weight):
                stale.setdefault(
                    path.partition(".")[0],
                    f"{path} is a copy of the weights that {source} had before the load, and may "
                    "bring them back. Copy the weights into it again after resume().",
                )
        return list(stale.values())

    return warnings


def _unfit(average: dict[str, object], model: dict[str, object]) -> list[str]:
    def form(value: object) -> object:
        is_lazy = torch.is_tensor(value) and nn.parameter.is_lazy(value)
        return None if is_lazy else getattr(value, "shape", None)

    return [key for key in average if key not in model or form(average[key]) != form(model[key])]


def _attributes(value: object) -> list[tuple[object, object]]:
    if isinstance(value, nn.Module):
        return [*value.named_parameters(), *value.named_buffers()]
    if not (callable(value) or isinstance(value, str | ModuleType | torch.utils.data.Dataset)):
        with suppress(Exception):  # the script's objects may do anything when they are looked at
            items = enumerate(islice(members(value), _MOST_SEARCHED))
            # An optimizer's state has its parameters as keys.
            return [(at if torch.is_tensor(key) else key, item) for at, (key, item) in items]
    return []


def _sample(tensor: torch.Tensor) -> tuple[float, ...]:
    """Return the first values, rounded so that a copy in another precision has the same."""
    if not is_plain_dense(tensor) or tensor.is_meta or not tensor.is_floating_point():
        return ()
    if not tensor.is_contiguous() or not tensor.untyped_storage().nbytes():
        return ()
    return tuple(tensor.detach().view(-1)[:_SAMPLED].bfloat16().tolist())
