"""Sees to it that one restore writes only once to an object that has two names."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch.nn.parameter import is_lazy

from ckptmgr.index.shards import is_sharded
from ckptmgr.serialization.plain import is_wrapper_subclass


@dataclass(frozen=True)
class Placed:
    """The tensors, arrays and `bytes` that have been given their memory before they were read."""

    values: Mapping[int, object] = field(default_factory=dict)
    """All of them, by id. An object may keep them without a copy."""
    final: Collection[int] = ()
    """The ids of those that a copy into a live value would take apart from others."""
    taken: Collection[int] = ()
    """The ids of the live values whose memory they fill."""


class Claims:
    """The containers, arrays and tensors that one restore has written in place."""

    def __init__(
        self,
        module_tensors: Callable[[], Iterable[torch.Tensor]] = list,
        placed: Placed | None = None,
    ) -> None:
        """`module_tensors` returns the tensors that no container may write over."""
        self._module_tensors = module_tensors
        self.placed = placed or Placed()
        self._written: dict[object, object] = {}  # holds each, so that its id is not used again

    def claim(self, live: object) -> bool:
        """Tell whether `live` is still free to be written, and note that it no longer is."""
        if id(live) in self.placed.taken:
            return False
        key: object = id(live)
        if isinstance(live, torch.Tensor):
            memory = memory_of(live)
            if memory is not None:
                if memory in self._module_memory:
                    return False
                key = memory, live.storage_offset()
        is_free = key not in self._written
        self._written[key] = live
        return is_free

    @cached_property
    def _module_memory(self) -> set[object]:
        return {memory_of(tensor) for tensor in self._module_tensors()}


def memory_of(tensor: torch.Tensor) -> object:
    """Return a value that is equal for all the views of one storage. None if there is none."""
    if tensor.layout is not torch.strided or is_lazy(tensor):
        return None
    if is_sharded(tensor) or is_wrapper_subclass(tensor):  # these have no storage of their own
        return id(tensor)
    return tensor.device, tensor.untyped_storage().data_ptr()
