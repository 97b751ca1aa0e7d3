"""Records back to plain data. A file chooses among the builders here, and can name nothing else."""

import io
import pickle
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptmgr.archive.pickle_scan import scan_pickle
from ckptmgr.archive.reader import PICKLE, damaged
from ckptmgr.errors import CheckpointError
from ckptmgr.state.pickling import STORAGE_NAMES

# Smaller records are copied out, so that an optimizer's step counts do not pin whole buffers.
_ADOPT_BYTES = 16 << 10

_CONSTANTS: dict[str, Any] = {
    **{str(v): v for v in vars(torch).values() if isinstance(v, torch.dtype | torch.qscheme)},
    **{f"torch.{name}": dtype for dtype, name in STORAGE_NAMES.items()},
    "torch.storage.UntypedStorage": torch.uint8,
    "torch.Tensor": "Tensor",
    "torch.nn.parameter.Parameter": "Parameter",
}
_LAYOUTS = {str(v): v for v in vars(torch).values() if isinstance(v, torch.layout)}


class _Storage(NamedTuple):
    data: torch.UntypedStorage
    dtype: torch.dtype


class _Absent:
    """Stands for a tensor whose records were not read."""

    def __init__(self, records: set[str]) -> None:
        self.records = records


def unpickle(
    records: Mapping[str, memoryview], location: str, *, root: str = PICKLE, partial: bool = False
) -> Any:
    """Return the data in verified records. Large tensors use the records' memory as it is.

    With `partial`, tensors whose records are missing become placeholders for `records_needed`.
    """
    try:
        return _Unpickler(records, location, root, partial).load()
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise damaged(location, f"{root} does not unpickle ({error!r})") from error


def from_bytes(records: Mapping[str, bytearray]) -> Any:
    """Undo `to_bytes`."""
    return unpickle({name: memoryview(data) for name, data in records.items()}, "a rank's state")


def records_needed(value: Any) -> set[str]:
    """Return the records that the placeholders in `value` stand for."""
    needed: set[str] = set()
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, _Absent):
            needed |= item.records
        elif isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple | set):
            pending += item
        if isinstance(item, OrderedDict | Namespace):
            pending.append(vars(item))
    return needed


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, records: Mapping[str, memoryview], location: str, root: str, partial: bool
    ) -> None:
        scan_pickle(data := bytes(records[root]), location)
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self._records, self._location, self._partial = records, location, partial
        self._storages: dict[str, torch.UntypedStorage] = {}

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{_MODULES.get(module, module)}.{name}"
        # A pickle can set attributes on what it is handed, so it gets throwaways, not originals.
        if full_name in _CONSTANTS:
            return _CONSTANTS[full_name]
        if full_name == "argparse.Namespace":
            return type("Namespace", (), {"__new__": lambda cls: Namespace()})
        if full_name in _TENSOR_BUILDERS and self._partial:
            return lambda *arguments: _build_if_present(_TENSOR_BUILDERS[full_name], arguments)
        if build := _TENSOR_BUILDERS.get(full_name) or _BUILDERS.get(full_name):
            return lambda *arguments: build(*arguments)
        raise CheckpointError(
            f"{self._location} needs {full_name}, and ckptmgr runs no code that a file names. If "
            "you trust the file, open it with torch.load(weights_only=False) and save plain data."
        )

    def persistent_load(self, pid: Any) -> _Storage | _Absent:
        _, dtype, key, _, length = pid
        name = f"data/{key}"
        if name not in self._records and self._partial:
            return _Absent({name})
        data = self._records[name]
        if len(data) != length * dtype.itemsize:
            raise ValueError(f"{name} has {len(data)} bytes, not {length * dtype.itemsize}")
        if name not in self._storages:
            self._storages[name] = _storage_over(data)
        return _Storage(self._storages[name], dtype)


def _storage_over(data: memoryview) -> torch.UntypedStorage:
    if not data:
        return torch.UntypedStorage(0, device="cpu")
    tensor = torch.frombuffer(data, dtype=torch.uint8)
    adopt = len(data) >= _ADOPT_BYTES and tensor.data_ptr() % 16 == 0
    return (tensor if adopt else tensor.clone()).untyped_storage()


def _build_if_present(build: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    needed = records_needed(arguments)
    return _Absent(needed) if needed else build(*arguments)


def _check_bounds(storage: _Storage, offset: int, size: Any, stride: Any) -> None:
    """`set_` would grow a storage that is too small, with whatever was in memory."""
    if all(size):
        last = offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
        if (last + 1) * storage.dtype.itemsize > storage.data.nbytes():
            raise ValueError(f"a tensor of shape {tuple(size)} reaches past its record")


def _dense(
    storage: _Storage,
    offset: int,
    size: Any,
    stride: Any,
    requires_grad: bool = False,
    hooks: object = None,
    flags: Mapping[str, bool] | None = None,
) -> torch.Tensor:
    _check_bounds(storage, offset, size, stride)
    tensor = torch.empty(0, dtype=storage.dtype, device="cpu")
    tensor.set_(storage.data, offset, size, stride)
    if flags:
        tensor = tensor.conj().resolve_conj() if flags.get("conj") else tensor
        tensor = -tensor if flags.get("neg") else tensor
    return tensor.requires_grad_() if requires_grad else tensor


def _dense_untyped(storage: _Storage, *arguments: Any) -> torch.Tensor:
    *window, dtype = arguments[:6]
    return _dense(_Storage(storage.data, dtype), *window, *arguments[6:])


def _quantized(storage: _Storage, offset: int, size: Any, stride: Any, *rest: Any) -> Any:
    _check_bounds(storage, offset, size, stride)
    typed = torch.TypedStorage(wrap_storage=storage.data, dtype=storage.dtype, _internal=True)
    return torch._utils._rebuild_qtensor(typed, offset, size, stride, rest[0], False, OrderedDict())


def _sparse(layout: torch.layout, parts: Any) -> torch.Tensor:
    check = bool(torch.sparse.check_sparse_tensor_invariants.is_enabled())  # as torch.load does
    if layout is torch.sparse_coo:
        coalesced = parts[3] if len(parts) > 3 else None
        return torch.sparse_coo_tensor(
            *parts[:3], device="cpu", check_invariants=check, is_coalesced=coalesced
        )
    return torch.sparse_compressed_tensor(
        *parts, layout=layout, device="cpu", check_invariants=check
    )


def _parameter(data: torch.Tensor, requires_grad: bool, *hooks_and_attributes: Any) -> Any:
    return torch.nn.Parameter(data, requires_grad)


class _NumpyType:
    """Takes the place of `numpy.dtype`, whose own pickled state can describe Python objects."""

    def __init__(self, code: str, *flags: bool) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


def _numpy_scalar(kind: _NumpyType, data: bytes) -> Any:
    return np.frombuffer(data, np.dtype(kind.order + kind.code))[0].item()


def _bytes(text: str = "", encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


def _collecting(kind: Callable[[Any], Any]) -> Callable[..., Any]:
    def build(items: Any = ()) -> Any:
        if type(items) not in (list, tuple, dict):  # an expanded tensor can be endless
            raise TypeError(f"expected a list of items, found a {type(items).__name__}")
        return kind(items)

    return build


_MODULES = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "pathlib._local": "pathlib",
}
_TENSOR_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _dense,
    "torch._utils._rebuild_tensor_v2": _dense,
    "torch._utils._rebuild_tensor_v3": _dense_untyped,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": lambda build, kind, arguments, state: build(*arguments),
}
_BUILDERS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": _bytes,
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
    "builtins.bytes": _bytes,
    "builtins.complex": complex,
    "builtins.set": _collecting(set),
    "collections.Counter": _collecting(Counter),
    "collections.OrderedDict": _collecting(OrderedDict),
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "numpy.dtype": _NumpyType,
    "pathlib.PosixPath": Path,
    "pathlib.WindowsPath": Path,
    "torch.Size": _collecting(torch.Size),
    "torch.device": torch.device,
    "torch.serialization._get_layout": _LAYOUTS.__getitem__,
}
