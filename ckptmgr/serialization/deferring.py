"""What a pickle gets in place of torch's builders of tensors. Each returns a lazy tensor."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import torch

from ckptmgr.index.spans import overlapping, reach
from ckptmgr.serialization import rebuilding
from ckptmgr.serialization.lazy import Base, LazyTensor, TensorReader, sizes_of
from ckptmgr.serialization.rebuilding import Recipe, RecordView, Strides, row_major_strides


class _Geometry(NamedTuple):
    offset: int
    stride: Strides
    unusual_stride: Strides | None
    """The same strides, unless they are row-major."""


class _Elements(NamedTuple):
    """The elements of its record that a tensor lies between."""

    start: int
    stop: int
    tensor: LazyTensor


class LazyBuilders:
    """The builders for one pickle, whose tensors `reader` is to read later.

    Their arguments are whatever the pickle says, and a wrong one raises now or at that read.
    """

    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self._views: dict[object, LazyTensor] = {}
        self._wrapped: list[LazyTensor] = []
        self.records: dict[str, LazyTensor] = {}
        """The storages that the pickle has named."""

    def storage(self, record: str, dtype: torch.dtype, length: int, device: object) -> LazyTensor:
        """Return a whole record, as `length` elements that were on a device such as `cuda:0`."""
        storage = LazyTensor((length,), dtype, self._reader, record, False)
        if isinstance(device, str) and device != "cpu":
            storage.saved_from = device.partition(":")[0]
        self.records.setdefault(record, storage)
        return storage

    def find(self, name: str) -> Callable[..., object] | None:
        """Return what stands for one of torch's functions, given its full name."""
        builders: dict[str, Callable[..., object]] = {
            "torch._utils._rebuild_tensor": self._dense,
            "torch._utils._rebuild_tensor_v2": self._dense,
            "torch._utils._rebuild_tensor_v3": self._dense_untyped,
            "torch._utils._rebuild_qtensor": self._quantized,
            "torch._utils._rebuild_sparse_tensor": self._sparse,
            "torch._utils._rebuild_parameter": self._parameter,
            "torch._utils._rebuild_parameter_with_state": self._parameter,
            "torch.nn.parameter.Parameter": self._parameter,
        }
        return builders.get(name)

    def link_views(self) -> None:
        """Give a `base` to the tensors that overlap, and to those that are not row-major."""
        tensors = [*self._views.values(), *self._wrapped]
        if len(tensors) == len(self.records) and not any(map(attrgetter("stride"), tensors)):
            return
        by_record: dict[object, list[_Elements]] = defaultdict(list)
        for tensor in tensors:
            record, record_bytes, offset, strides = tensor.address
            if tensor.nbytes and len(strides) == len(tensor.shape):
                span = _Elements(offset, offset + reach(tensor.shape, strides) + 1, tensor)
                if span.stop * tensor.dtype.itemsize <= record_bytes:  # or else its read raises
                    by_record[record, tensor.dtype].append(span)
        for spans in by_record.values():
            for cluster in overlapping(spans):
                self._link(cluster)
            for span in spans:
                if span.tensor.stride is not None and span.tensor.base is None:
                    self._link([span])

    def _link(self, cluster: list[_Elements]) -> None:
        start, _, first = cluster[0]
        length = max(span.stop for span in cluster) - start
        distinct = {(span.tensor.address, span.tensor.shape): span.tensor for span in cluster}
        is_sparse = length * first.dtype.itemsize > sum(each.nbytes for each in distinct.values())
        if is_sparse:  # as a column that `torch.save` has stored with all of its table
            return
        address = first.address._replace(stride=(1,))
        run = LazyTensor((length,), first.dtype, self._reader, address)
        for span in cluster:
            span.tensor.base = Base(run, span.start - start)

    def _dense(
        self,
        storage: object,
        offset: int,
        size: Sequence[int],
        stride: Sequence[int],
        requires_grad: bool = False,
        hooks: object = None,
        flags: Mapping[str, bool] | None = None,
        dtype: torch.dtype | None = None,
    ) -> object:
        """Equal views of one record, which is what ties are, become one lazy tensor."""
        if not isinstance(storage, LazyTensor):
            return storage
        tensor = LazyTensor(size, dtype or storage.dtype, self._reader, None)
        tensor.saved_from = storage.saved_from
        if flags or type(storage.address) is not str or tensor.nbytes > storage.nbytes:
            arguments = storage, tensor.dtype, offset, size, stride, requires_grad, flags
            return self._made_by(Recipe(rebuilding.dense, arguments), tensor.shape, tensor.dtype)
        offset, stride, tensor.stride = _geometry(tensor.shape, offset, *stride)
        tensor.address = RecordView(storage.address, storage.nbytes, offset, stride)
        if requires_grad:
            tensor.wrap = methodcaller("requires_grad_")
            self._wrapped.append(tensor)
            return tensor
        return self._views.setdefault((tensor.address, tensor.shape, tensor.dtype), tensor)

    def _dense_untyped(
        self,
        storage: object,
        offset: int,
        size: Sequence[int],
        stride: Sequence[int],
        requires_grad: bool,
        hooks: object,
        dtype: torch.dtype,
        flags: Mapping[str, bool] | None = None,
    ) -> object:
        return self._dense(storage, offset, size, stride, requires_grad, hooks, flags, dtype)

    def _quantized(
        self,
        storage: object,
        offset: int,
        size: Sequence[int],
        stride: Sequence[int],
        quantizer: object,
        *unused: object,
    ) -> object:
        if not isinstance(storage, LazyTensor):
            return storage
        recipe = Recipe(rebuilding.quantized, (storage, offset, size, stride, quantizer))
        return self._made_by(recipe, size, storage.dtype)

    def _sparse(self, layout: torch.layout, parts: Sequence[Any]) -> LazyTensor:
        index_count = 1 if layout is torch.sparse_coo else 2
        values, shape = parts[index_count : index_count + 2]
        return self._made_by(Recipe(rebuilding.sparse, (layout, parts)), shape, values.dtype)

    def _parameter(self, data: object, requires_grad: object = True, *unused: object) -> object:
        if not isinstance(data, LazyTensor):  # it wraps some other class
            return data
        wrap = partial(torch.nn.Parameter, requires_grad=bool(requires_grad))
        if not data.is_dense:
            return self._made_by(Recipe(wrap, (data,)), data.shape, data.dtype)
        parameter = data.at(self._reader, data.address)
        parameter.wrap = wrap
        self._wrapped.append(parameter)
        return parameter

    def _made_by(self, recipe: Recipe, shape: Sequence[int], dtype: torch.dtype) -> LazyTensor:
        return LazyTensor(shape, dtype, self._reader, recipe, is_dense=False)


@lru_cache(4096)  # a model has few, and every tensor asks
def _geometry(shape: torch.Size, offset: int, *stride: int) -> _Geometry:
    sizes_of((offset, *stride))  # which checks them
    if stride == row_major_strides(shape):
        return _Geometry(offset, stride, None)
    return _Geometry(offset, stride, stride)
