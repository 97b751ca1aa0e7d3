"""What stands in a saved value for a tensor, array or `bytes` until it has been given memory."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from ckptmgr.index.arrays import as_tensor, is_numeric
from ckptmgr.index.spans import is_dense
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain.buffers import array_over
from ckptmgr.serialization.rebuilding import row_major_strides


class Form(NamedTuple):
    """What a stored tensor comes back as."""

    kind: Literal["tensor", "array", "bytes", "bytearray"]
    dtype: np.dtype[Any] | None = None
    """That of an array."""

    def suits(self, tensor: LazyTensor) -> bool:
        """Tell whether a file's tensor has values, and is what a save makes of this form."""
        if not (tensor.is_dense and tensor.nbytes):
            return False
        if self.kind == "tensor" or (self.dtype is not None and is_numeric(self.dtype)):
            return True
        if tensor.dtype is not torch.uint8:
            return False
        if self.dtype is not None:
            return tensor.shape[-1:] == (self.dtype.itemsize,)
        return len(tensor.shape) == 1 and tensor.nbytes > 1  # Python shares one-byte values


class NewValue(NamedTuple):
    """A new value, and the tensor through which it is filled."""

    value: object
    target: torch.Tensor


@dataclass(slots=True, eq=False)
class Pending:
    """One saved value, however often it occurs."""

    tensor: LazyTensor
    form: Form
    may_wait: bool
    """Whether it may be filled after the checks, as live memory is."""
    device: torch.device | None = None
    """Its home, if it has one."""

    @property
    def run(self) -> LazyTensor:
        """The stored tensor that it is a view of, or else its own."""
        return self.tensor.base.run if self.tensor.base else self.tensor

    @property
    def offset(self) -> int:
        """Where it begins in its `run`, in elements."""
        return self.tensor.base.offset if self.tensor.base else 0

    @property
    def strides(self) -> tuple[int, ...]:
        """Its strides in its `run`, in elements."""
        return self.tensor.stride or row_major_strides(self.tensor.shape)

    @property
    def is_whole_run(self) -> bool:
        """Whether it has each element of its `run` once."""
        if self.tensor.base is None:
            return True
        return self.tensor.nbytes == self.run.nbytes and is_dense(self.tensor.shape, self.strides)

    @property
    def array_shape(self) -> tuple[int, ...]:
        """The shape of an array, whose tensor may have one more axis for each element's bytes."""
        assert self.form.dtype is not None
        return self.tensor.shape if is_numeric(self.form.dtype) else self.tensor.shape[:-1]

    @property
    def can_be_view(self) -> bool:
        """Whether it can lie in a new, row-major tensor that has the values of its `run`."""
        if self.tensor.base is None and self.tensor.stride is not None:
            return False
        if self.form.dtype is not None:
            return self.form.dtype.isnative or not is_numeric(self.form.dtype)
        return self.form.kind == "tensor"

    def allocate(self, device: torch.device) -> NewValue:
        """Return a value with memory of its own."""
        tensor = self.tensor
        value: Any
        if self.form.kind == "tensor":
            target = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            return NewValue(self._from_tensor(target), target)
        if self.form.kind == "array":
            value = np.empty(self.array_shape, self.form.dtype)
        elif self.form.kind == "bytes":
            value = bytes(tensor.nbytes)  # it is filled before any other code sees it
        else:
            value = bytearray(tensor.nbytes)
        return NewValue(value, as_tensor(value))

    def view_of(self, run: torch.Tensor) -> object:
        """Return the value as a view of memory that holds its `run`."""
        offset = int(run.storage_offset()) + self.offset
        return self._from_tensor(run.as_strided(self.tensor.shape, self.strides, offset))

    def _from_tensor(self, values: torch.Tensor) -> object:
        if self.form.dtype is not None:
            return array_over(values, self.form.dtype)
        return self.tensor.wrap(values.detach()) if self.tensor.wrap else values
