"""Decides which bytes of which tensors become records, and how to get at them."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from ckptmgr.archive.buffers import Allocator, allocate_staging
from ckptmgr.archive.writer import Fetch, Record

# Tensor.numpy() would do, but it marks the storage as not resizable for good.
_view_of_address = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))
_READ_ONLY = 0x100


def why_unsavable(tensor: torch.Tensor) -> str | None:
    """Return why a tensor cannot be saved, or None if it can."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        if torch.nn.parameter.is_lazy(tensor):
            return "it belongs to a lazy layer that has not run yet"
        if type(tensor).__name__ in ("DTensor", "ShardedTensor", "FlatParameter"):
            return "it is one rank's shard, and sharded state is not supported"
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return f"a {type(tensor).__name__} is more than its bytes"
    if tensor.is_meta:
        return "it is on the meta device and has no data"
    if tensor.is_nested or tensor.is_mkldnn:
        return "nested and MKL-DNN tensors are not supported"
    if tensor.dtype in (torch.quint4x2, torch.quint2x4):
        return f"{tensor.dtype} is not supported"
    if tensor.layout is torch.strided and tensor.numel():
        stored = tensor.untyped_storage().nbytes()
        return (
            "its storage has been freed" if _span(tensor).end * tensor.itemsize > stored else None
        )
    return None


class View(NamedTuple):
    """A tensor as a window on a record, in elements."""

    key: str
    record_length: int
    offset: int
    stride: tuple[int, ...]


class _Span(NamedTuple):
    start: int
    end: int
    tensor: torch.Tensor


class Placement:
    """Gives dense tensors their records.

    Tensors that overlap in memory share one record, so ties survive. No record is larger than the
    tensors in it, so a small view never drags in its whole storage.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.records: list[Record] = []
        self.views: dict[int, View] = {}  # by the id of the tensor
        self._devices: set[torch.device] = set()
        groups: dict[object, list[_Span]] = defaultdict(list)
        for tensor in tensors:
            if tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):
                storage = (tensor.untyped_storage().data_ptr(), tensor.dtype, tensor.device)
                groups[storage].append(_span(tensor))
            else:
                self._add_compact([tensor])
        for spans in groups.values():
            for cluster in _overlapping(spans):
                self._add(cluster)

    def wait_for_devices(self) -> Allocator:
        """Wait for any stream that may still write the tensors. Return how to stage them."""
        gpus = [device for device in self._devices if device.type == "cuda"]
        for device in gpus:
            torch.cuda.synchronize(device)
        return _allocate_pinned if gpus else allocate_staging

    def _add(self, spans: list[_Span]) -> None:
        start, first = spans[0].start, spans[0].tensor
        length = max(span.end for span in spans) - start
        same: dict[object, list[torch.Tensor]] = defaultdict(list)
        for span in spans:
            same[span.start, span.tensor.shape, span.tensor.stride()].append(span.tensor)
        if length > sum(tied[0].numel() for tied in same.values()) or not (
            first.is_cpu or first.is_cuda
        ):
            for tied in same.values():
                self._add_compact(tied)
            return
        size = length * first.element_size()
        if first.is_cpu:
            data = _view_of_address(first.data_ptr(), size, _READ_ONLY)
        else:
            data = _fetcher(lambda: _bytes_from(first, size), size)
        key = self._record(first, size, data)
        for span in spans:
            self.views[id(span.tensor)] = View(
                key, length, span.start - start, span.tensor.stride()
            )

    def _add_compact(self, tied: list[torch.Tensor]) -> None:
        first, size = tied[0], tied[0].numel() * tied[0].element_size()

        def compact() -> torch.Tensor:
            # On the host, so that a save cannot run a device out of memory.
            return _bytes_from(first.detach().cpu().resolve_conj().resolve_neg().contiguous(), size)

        key = self._record(first, size, _fetcher(compact, size))
        stride = torch.empty(first.shape, device="meta").stride()
        for tensor in tied:
            self.views[id(tensor)] = View(key, first.numel(), 0, stride)

    def _record(self, tensor: torch.Tensor, size: int, data: memoryview | Fetch) -> str:
        key = str(len(self.records))
        self.records.append(Record(f"data/{key}", size, data, owner=tensor))
        self._devices.add(tensor.device)
        return key


def _span(tensor: torch.Tensor) -> _Span:
    start = int(tensor.storage_offset())
    if tensor.is_contiguous():
        return _Span(start, start + tensor.numel(), tensor)
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return _Span(start, start + reach + 1, tensor)


def _overlapping(spans: list[_Span]) -> list[list[_Span]]:
    clusters: list[list[_Span]] = []
    end = 0
    for span in sorted(spans, key=lambda span: span.start):
        if span.start >= end:
            clusters.append([])
        clusters[-1].append(span)
        end = max(end, span.end)
    return clusters


def _bytes_from(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Return `size` bytes of a tensor's storage, from its first element on."""
    start = tensor.storage_offset() * tensor.element_size()
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), start, (size,), (1,))


def _fetcher(produce: Callable[[], torch.Tensor], size: int) -> Fetch:
    """Return a `Fetch` that holds what `produce` gives only while its record is being copied."""
    held: list[torch.Tensor] = []

    def fetch(view: memoryview, offset: int) -> None:
        if not held:
            held.append(produce())
        torch.frombuffer(view, dtype=torch.uint8).copy_(held[0][offset : offset + len(view)])
        if offset + len(view) == size:
            held.clear()

    return fetch


def _allocate_pinned(size: int) -> memoryview:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data
    except RuntimeError:  # the system limits pinned memory; a slower save beats none
        return allocate_staging(size)
