"""Modules, saved under the bare model's keys."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ckptmgr.errors import join_truncated
from ckptmgr.index.shards import PLAIN_TENSORS, ShardedTensor, as_sharded, copy_into, is_sharded
from ckptmgr.objects.conditions import Conditions, in_modes
from ckptmgr.objects.frozen import put_back
from ckptmgr.objects.fsdp import drop_gathered, is_managed, unflattened
from ckptmgr.objects.handlers.base import Handler, bind_shards
from ckptmgr.objects.huggingface import Descriptions
from ckptmgr.objects.internals import (
    key_loader,
    own_buffers,
    own_children,
    own_parameters,
    own_tensors,
    unsaved_names,
)
from ckptmgr.objects.loads import Mismatch
from ckptmgr.objects.metadata import ObjectMetadata
from ckptmgr.objects.module_loads import (
    check_loadable,
    has_own_load,
    load_except,
    parameters_kept,
    plainly_copied,
    rehearse,
    slots,
    to_load,
)
from ckptmgr.objects.packed import fill, flattened, is_packed, take_packed
from ckptmgr.objects.targets import Targets, can_stream
from ckptmgr.objects.wrappers import bare, parts
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain import revive


class ModuleHandler(Handler):
    """A module, however it is wrapped."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._descriptions = Descriptions()
        self._conditions: Conditions | None = None
        self._built: dict[str, torch.Size | None] = {}
        self.reshaped: set[int] = set()
        """The ids of the tensors whose saved values `prepare` could not compare with them."""
        self.digests: dict[str, str] = {}
        """For `prepare`, the live digests of the sharded parameters that the file left out."""

    def _find(self) -> nn.Module:
        return self._module

    def note_built(self) -> None:
        self._conditions = Conditions(self._find())
        self._built = _shapes(self._find())
        self._descriptions.of(self._find())  # now, so that the first save need not

    def describe(self) -> ObjectMetadata:
        metadata = self._conditions.describe(self._find()) if self._conditions else {}
        if descriptions := self._descriptions.of(self._find()):
            metadata["huggingface"] = descriptions
        return metadata

    def is_checked(self) -> bool:
        # What is sharded, lazy or quantized cannot be put back.
        with self._opened() as module:
            kinds = {type(tensor) for _, tensor in slots(module)}
            return not (has_own_load(module) and kinds <= PLAIN_TENSORS)

    def as_saved(self, metadata: ObjectMetadata) -> AbstractContextManager[None]:
        """Put the module in the train or eval mode of the save, for a moment."""
        return in_modes(self._find(), metadata.get("modes"))

    @property
    def module(self) -> nn.Module:
        """The module, with its wrappers."""
        return self._find()

    def tensors(self) -> list[torch.Tensor]:
        """Return its parameters and buffers."""
        return [*self._find().parameters(), *self._find().buffers()]

    def capture(self) -> Any:
        with self._opened() as module:
            state = module.state_dict()
            # Use the live sharded tensors. Once detached, tied DTensors look like separate ones,
            # and a `ShardedTensor` loses its shards.
            if any(is_sharded(value) or getattr(value, "is_meta", 0) for value in state.values()):
                state.update(_sharded_in(_own_state(module)))
            return flattened(state)

    def live_state(self) -> Any:
        """Return its own tensors by the bare model's keys, so that tied ones are one object."""
        with self._opened() as module:
            return flattened(_own_state(module))

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        with self._opened() as module:
            return list(module.named_parameters(remove_duplicate=False))

    def bind(self, saved: Any, metadata: ObjectMetadata, targets: Targets) -> object:
        if not isinstance(saved, dict):
            return saved
        with self._opened() as module:
            live, copied = _own_state(module), plainly_copied(module)
        sources: dict[int, set[int]] = {}
        for key in saved.keys() & live.keys():
            sources.setdefault(id(live[key]), set()).add(id(saved[key]))
        bound, has_shards = copy.copy(saved), bool(_sharded_in(live))
        for key, value in saved.items():
            tensor: Any = live.get(key)
            if not isinstance(value, LazyTensor):
                continue
            is_one = len(sources.get(id(tensor), ())) == 1  # or else the ties must be compared
            fits = is_sharded(tensor) and tensor.shape == value.shape
            if is_one and (fits or (id(tensor) in copied and can_stream(value, tensor))):
                bound[key] = targets.stream(value, tensor)
            elif tensor is None and has_shards:  # it could fill the memory, only to be refused
                bound[key] = targets.leave(value)
            else:
                bound[key] = bind_shards(targets, value, tensor)
        return bound

    def prepare(self, saved: object, metadata: ObjectMetadata) -> Callable[[], object]:
        if not isinstance(saved, Mapping):
            raise Mismatch(f"expected a state dict, found a {type(saved).__name__}")
        with self._opened() as module:
            whole = _own_state(module)
            live = flattened(whole)
            saved = revive(saved, metadata.get("types", []), live)
            saved = flattened(put_back(saved, metadata.get("frozen", {}), live, self.digests))
            _check_ties(live, saved)
            rest, taken, loads = take_packed(whole, saved)
            live = {key: value for key, value in live.items() if key in rest or key not in saved}
            # A strict load that raises has already changed the module, so it must not be the check.
            differences, shards = _differences(live, rest), _sharded_in(live)
            if differences and (shards or rehearse(module, rest, taken) != ([], [])):
                raise Mismatch("; ".join(differences))
            self.reshaped = set(map(id, whole.values() if differences else ()))
            is_plain = not has_own_load(module)
            if is_plain and not differences:
                check_loadable(module, rest)

        def load() -> None:
            with self.as_saved(metadata), self._opened() as module, parameters_kept(module):
                # In place, so that no device holds a second copy. Load hooks still see them.
                for key, tensor in shards.items():
                    copy_into(tensor, rest[key])
                for step in loads:
                    step()
                state = to_load(rest)
                state.update(shards)
                if is_plain:  # its keys are checked, and its `state_dict` may leave some out
                    module.load_state_dict(state, strict=False)
                elif faults := [key for keys in load_except(module, state, taken) for key in keys]:
                    raise Mismatch(f"only one side has {join_truncated(faults)}")
            if shards:
                drop_gathered(self._find())

        return load

    def left_over(self, saved: Mapping[str, object]) -> tuple[list[str], list[str]] | None:
        """Return the keys that are still missing and unexpected after its load hooks have run.

        None if it has no such hooks, or they fail.
        """
        with self._opened() as module:
            converts = has_own_load(module) or any(
                key_loader(type(part)) is not key_loader(nn.Module) for part in module.modules()
            )
            if not converts or _sharded_in(whole := _own_state(module)):
                return None
            return rehearse(module, saved, whole.keys() - flattened(whole).keys(), strict=False)

    def try_out(self, load: Callable[[], object], targets: Targets) -> None:
        """Run a load and undo it. Tensors that are streamed later are loaded with themselves."""
        undo = self._snapshot({id(each) for some in targets.late.values() for each in some})
        try:
            load()
        finally:
            undo()

    def snapshot(self) -> Callable[[], object]:
        return self._snapshot(set())

    def _snapshot(self, spared: set[int]) -> Callable[[], object]:
        """Copy the module to the host. The undo avoids its own load, which may convert values."""
        found = [part for _, part in parts(self._find())]
        tables = [(t, dict(t)) for part in found for t in (vars(part), *_tables(part))]
        extras = [
            (part, copy.deepcopy(part.get_extra_state()))
            for part in found
            if type(part).set_extra_state is not nn.Module.set_extra_state
        ]
        with self._opened() as module:
            live = flattened(dict(slots(module)) | _own_state(module))
        tensors = {id(t): t for t in live.values() if isinstance(t, torch.Tensor)}.values()
        values = [
            (t, t.data, t.detach().to("cpu", copy=True)) for t in tensors if id(t) not in spared
        ]

        def put_back() -> None:
            for table, items in tables:
                table.clear()
                table.update(items)
            for tensor, data, value in values:
                tensor.data = data
                fill(tensor, value)
            for part, extra in extras:
                part.set_extra_state(extra)

        return put_back

    def check(self, captured: Any) -> None:
        with self._opened() as module:
            if has_own_load(module):
                return
            packed = tuple(f"{key}." for key, tensor in slots(module) if is_packed(tensor))
            check_loadable(module, [key for key in captured if not key.startswith(packed)])
        now = _shapes(self._find())
        built = self._built
        changed = [
            key for key in captured if key in now and built.get(key, -1) not in (None, now[key])
        ]
        if changed := changed + [key for key in built if key not in now and key not in captured]:
            raise Mismatch(
                f"{join_truncated(changed)} was added, removed or reshaped since the run began. "
                "Make that change before resume(), or give the module a load hook that makes it"
            )

    def warnings(self, name: str, state: object, metadata: ObjectMetadata) -> list[str]:
        module = self._find()
        found = self._conditions.warnings(name, module, metadata) if self._conditions else []
        if state or metadata.get("frozen"):
            return found
        for _, part in parts(module):
            if callable(getattr(part, "persistent", None)):  # as torchmetrics has it
                advice = "Call persistent(True) on it"
            elif any(isinstance(value, torch.Tensor) for value in vars(part).values()):
                advice = "Make its tensors buffers, with register_buffer"
            else:
                continue
            return [*found, f"{name} has state, but its state_dict() is empty. {advice}."]
        return found

    @contextmanager
    def _opened(self) -> Iterator[nn.Module]:
        with unflattened(module := self._find()), bare(module) as root:
            yield root


def _own_state(module: nn.Module) -> dict[str, object]:
    try:
        return module.state_dict(keep_vars=True)
    except TypeError:  # an override that takes no options
        return module.state_dict()


def _tables(part: nn.Module) -> tuple[dict[str, Any], ...]:
    return own_parameters(part), own_buffers(part), own_children(part)


def _shapes(module: nn.Module) -> dict[str, torch.Size | None]:
    """Return the shapes of what it saves. FSDP1's come and go with its forward pass."""
    return {
        prefix + name: None if is_lazy(tensor) else tensor.shape
        for prefix, part in parts(module)
        if not is_managed(part)
        for name, tensor in own_tensors(part)
        if name not in unsaved_names(part)
    }


def _sharded_in(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {key: value for key, value in state.items() if is_sharded(value)}


def _differences(live: Mapping[str, object], saved: Mapping[str, object]) -> list[str]:
    shapes = []
    for key, tensor in live.items():
        if isinstance(tensor, torch.Tensor) and key in saved and not key.endswith("_extra_state"):
            value = saved[key]
            if (
                is_lazy(tensor)
                or not isinstance(value, torch.Tensor)
                or value.shape != tensor.shape
            ):
                shapes.append(f"{key} is {_form(value)} in the file and {_form(tensor)} here")
            elif tensor.layout is not value.layout or _is_unallocated(tensor):
                here = "on the meta device" if tensor.is_meta else tensor.layout
                shapes.append(f"{key} is {value.layout} in the file and {here} here")
    groups = {
        "the file lacks ": [key for key in live if key not in saved],
        "the module lacks ": [key for key in saved if key not in live],
        "": shapes,
    }
    return [label + join_truncated(items) for label, items in groups.items() if items]


def _form(value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return type(value).__name__
    return "a lazy tensor" if is_lazy(value) else tuple(value.shape)


def _is_unallocated(tensor: torch.Tensor) -> bool:
    return tensor.is_meta and not isinstance(tensor, ShardedTensor)


def _check_ties(live: Mapping[str, object], saved: Mapping[str, Any]) -> None:
    first_key: dict[int, str] = {}
    for key, tensor in live.items():
        if isinstance(tensor, torch.Tensor) and isinstance(value := saved.get(key), torch.Tensor):
            twin = first_key.setdefault(id(tensor), key)
            if twin != key and not _same(saved[twin], value):
                raise Mismatch(f"{twin} and {key} are tied here, but differ in the file")


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if is_sharded(first) or is_sharded(second):
        pairs = zip(as_sharded(first).shards, as_sharded(second).shards, strict=False)
        return first is second or all(_same(one.values, other.values) for one, other in pairs)
    if first.layout is not torch.strided or first.is_set_to(second):
        return True
    return first.shape == second.shape and torch.equal(first, second)
