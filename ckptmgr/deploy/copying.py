"""A private, whole and unwrapped copy of a model, which an export may cast and run at will."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any, overload

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from ckptmgr.deploy.errors import failing_as
from ckptmgr.errors import CheckpointError
from ckptmgr.index.shards import is_a, is_sharded
from ckptmgr.objects.deepspeed.parameters import has_slices
from ckptmgr.objects.fsdp import FLAT
from ckptmgr.objects.module_tree import all_parameters
from ckptmgr.objects.wrappers import bare

_FSDP1 = "FullyShardedDataParallel"
_FSDP2 = "FSDPModule"
_QUANTIZED = "Params4bit", "Int8Params"
_DISTRIBUTED_ATTRIBUTES = ("__composable_api", "_fsdp", "_is_fsdp", FLAT)

Omit = Callable[[nn.Module], Collection[str]]


def takes_all_ranks(model: object) -> bool:
    """Tell whether the model is sharded, so that every rank must help to copy it."""
    if not isinstance(model, nn.Module):
        return False
    has_fsdp = any(is_a(part, _FSDP1, _FSDP2) for part in model.modules())
    return has_fsdp or any(map(is_sharded, all_parameters(model)))


def require_copyable(model: nn.Module) -> None:
    """Raise if the model's modules would not work apart from the job, whatever their weights."""
    if has_slices(model):
        raise CheckpointError(
            "Cannot export a live model under ZeRO stage 3. Export its checkpoint, with "
            "`ckptmgr export`, or call load_weights on a model that is built without DeepSpeed."
        )


def unfilled(model: nn.Module) -> list[str]:
    """Return the names of the tensors that have no values yet."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    return [name for name, tensor in tensors if is_lazy(tensor) or tensor.is_meta]


@overload
def private_copy(model: nn.Module) -> nn.Module: ...
@overload
def private_copy(model: nn.Module, wanted: bool, omit: Omit | None) -> nn.Module | None: ...
def private_copy(
    model: nn.Module, wanted: bool = True, omit: Omit | None = None
) -> nn.Module | None:
    """Return a copy on the CPU. Each rank of a sharded model must call this, `wanted` or not.

    Tensors that `omit` finds in the bare model are left on the meta device.
    """
    if not isinstance(model, nn.Module):
        raise CheckpointError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    require_copyable(model)
    with (
        failing_as(CheckpointError, "Cannot copy the model to export it"),
        _unsharded(model),
        bare(model) as root,
    ):
        omitted = omit(root) if omit else ()
        memo = _gather(root, wanted, omitted)
        return _copy(root, memo) if wanted else None


@contextmanager
def _unsharded(model: nn.Module) -> Iterator[None]:
    """Give FSDP1 modules their own parameters, and FSDP2 modules their shards, for a moment."""
    summoning: AbstractContextManager[object] = nullcontext()
    part: Any
    for part in model.modules():
        if is_a(part, _FSDP2):  # after a forward pass it may hold a low-precision copy
            part.reshard()
        elif is_a(part, _FSDP1):
            offload = part.compute_device.type != "cpu"
            summoning = part.summon_full_params(model, writeback=False, offload_to_cpu=offload)
    with summoning:
        yield


def _gather(root: nn.Module, wanted: bool, omitted: Collection[str]) -> dict[int, object]:
    """Return whole copies of the parameters and buffers by id, as `deepcopy` remembers them."""
    if names := unfilled(root):
        raise CheckpointError(f"Cannot export the model, since {names[0]} has no values yet.")
    memo: dict[int, object] = {}
    tensor: Any
    for name, tensor in (*root.named_parameters(), *root.named_buffers()):
        if name in omitted:
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        elif is_a(tensor, *_QUANTIZED):
            continue  # they copy themselves, with their scales
        elif is_sharded(tensor):
            whole = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
        else:
            whole = tensor.detach()
        if not wanted:
            continue
        if not whole.is_meta:
            whole = whole.to("cpu", copy=True)
        if isinstance(tensor, nn.Parameter):
            whole = nn.Parameter(whole, tensor.requires_grad)
        memo[id(tensor)] = whole
    return memo


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take tensors that are part of a graph, such as `weight_norm`'s."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach().to("cpu", copy=True)
        return func(*args, **(kwargs or {}))


def _copy(root: nn.Module, memo: dict[int, Any]) -> nn.Module:
    parts = list(root.modules())
    for part in parts:
        for name, value in vars(part).items():
            if name.endswith("_hooks") and isinstance(value, dict):
                memo |= {id(hook): None for hook in value.values() if _is_distributed(hook)}
            elif is_a(value, "ProcessGroup", "DeviceMesh") or name.startswith("__composable_api"):
                memo[id(value)] = None
    # FSDP2 gives a module a class of its own, which refuses to be copied.
    swapped = [part for part in parts if is_a(part, _FSDP2)]
    for part in swapped:
        memo[id(part)] = object.__new__(type(part).__bases__[-1])
    with _Detaching():
        for part in swapped:
            memo[id(part)].__setstate__(copy.deepcopy(part.__getstate__(), memo))
        twin = copy.deepcopy(root, memo)
        for part in twin.modules():
            _tidy(vars(part), memo)
    _Rebinding(memo).apply(twin)
    if hasattr(twin, "_jit_is_scripting"):  # or a tracer trips over a LightningModule's `trainer`
        twin._jit_is_scripting = True  # type: ignore[assignment]
    return twin


class _Rebinding:
    """`deepcopy` shares functions, so a closure over the model would run the live one."""

    def __init__(self, memo: Mapping[int, object]) -> None:
        self._memo = memo
        self._functions: dict[int, FunctionType] = {}

    def apply(self, twin: nn.Module) -> None:
        """Point the functions that the copy's modules hold at the copy."""
        for part in twin.modules():
            for name, value in list(vars(part).items()):
                if _holds_function(value):
                    vars(part)[name] = self._rebound(value)

    def _rebound(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple):
            return kind(self._rebound(item) for item in value)
        if kind in (dict, OrderedDict):
            return kind({key: self._rebound(item) for key, item in value.items()})
        if isinstance(value, MethodType):  # a `forward` that was patched, around the old one
            return MethodType(self._rebound(value.__func__), value.__self__)
        if isinstance(value, FunctionType) and (value.__closure__ or value.__defaults__):
            return self._function(value)
        return value

    def _function(self, old: FunctionType) -> FunctionType:
        if id(old) in self._functions:
            return self._functions[id(old)]
        old_cells = old.__closure__ or ()
        cells = tuple(CellType() for _ in old_cells)
        new = FunctionType(old.__code__, old.__globals__, None, None, cells)
        self._functions[id(old)] = new  # now, since a function may refer to itself
        update_wrapper(new, old)
        new.__kwdefaults__ = old.__kwdefaults__
        new.__defaults__ = tuple(self._counterpart(value) for value in old.__defaults__ or ())
        for cell, old_cell in zip(cells, old_cells, strict=True):
            with suppress(ValueError):  # it is empty
                cell.cell_contents = self._counterpart(old_cell.cell_contents)
        return new

    def _counterpart(self, value: object) -> object:
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self._counterpart(value.__self__))
        if isinstance(value, FunctionType):
            return self._rebound(value)
        copied = self._memo.get(id(value))
        return value if copied is None else copied


def _holds_function(value: object) -> bool:
    if isinstance(value, dict):
        items = list(value.values())
    elif isinstance(value, list | tuple):
        items = list(value)
    else:
        items = [value]
    return any(isinstance(item, FunctionType | MethodType) for item in items)


def _is_distributed(hook: object) -> bool:
    hook = getattr(hook, "hook", hook)  # torch wraps those of `load_state_dict`
    function = getattr(hook, "func", hook)
    return str(getattr(function, "__module__", "")).startswith(("torch.distributed.", "deepspeed."))


def _tidy(attributes: dict[str, Any], memo: dict[int, object]) -> None:
    if "_original_forward" in attributes:  # accelerate has wrapped it in autocast
        attributes["forward"] = attributes.pop("_original_forward")
    for name, value in list(attributes.items()):
        if name.startswith(_DISTRIBUTED_ATTRIBUTES):
            del attributes[name]
        elif name.endswith("_hooks") and isinstance(value, dict):
            for key in [key for key, hook in value.items() if hook is None]:
                del value[key]
        elif name == "forward" and hasattr(value, "_torchdynamo_orig_callable"):
            # `model.forward = torch.compile(model.forward)` would still run the live model.
            attributes[name] = copy.deepcopy(inspect.unwrap(value, stop=inspect.ismethod), memo)
