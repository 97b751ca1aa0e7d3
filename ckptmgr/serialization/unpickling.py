"""Records back to plain data. A file chooses among the builders here, and can run nothing else."""

import io
import pickle
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ckptmgr.archive.reader import PICKLE
from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.serialization import stubs
from ckptmgr.serialization.lazy import LazyTensor, TensorReader
from ckptmgr.serialization.pickle_scan import scan_pickle
from ckptmgr.serialization.pickling import STORAGE_NAMES
from ckptmgr.serialization.rebuilding import (
    TENSOR_BUILDERS,
    Storage,
    as_damage,
    deferred,
    storages_in,
    typed,
)

_STORAGE_DTYPES = {
    **{f"torch.{name}": dtype for dtype, name in STORAGE_NAMES.items()},
    "torch.storage.UntypedStorage": torch.uint8,
}
_CONSTANTS: dict[str, object] = {
    **{str(v): v for v in vars(torch).values() if isinstance(v, torch.dtype | torch.qscheme)},
    **_STORAGE_DTYPES,
    "torch.Tensor": "Tensor",
}
_LAYOUTS = {str(v): v for v in vars(torch).values() if isinstance(v, torch.layout)}


class Unpickled(NamedTuple):
    """A pickle's data, the classes in it that were not imported, and each record's dtype and size.

    Its tensors are lazy, and `assemble` makes them from the records that `records_for` names.
    """

    tree: Any
    unknown: list[str]
    records: dict[str, LazyTensor]


def unpickle(
    records: Mapping[str, memoryview], location: str, *, root: str = PICKLE, trust: bool = False
) -> Any:
    """Return the data in verified records. Large tensors use the records' memory as it is.

    With `trust`, whatever the pickle names is imported and run. Without, it is refused.
    """
    if trust:
        try:
            data = _TrustingUnpickler(records, root).load()
            torch._utils._validate_loaded_sparse_tensors()
        except Exception as error:
            raise CheckpointError(
                f"Cannot unpickle {location} with trust=True: {error!r}. Install what it names, or "
                "load it without trust."
            ) from error
        return data
    data, unknown = _Unpickler(bytes(records[root]), location, storages_in(records), None).run(root)
    if unknown:
        raise CheckpointError(untrusted(location, unknown))
    return data


def untrusted(subject: str, names: Sequence[str]) -> str:
    """Return the message for something that cannot do without classes that were not imported."""
    return (
        f"{subject} needs {join_truncated(names)}, and ckptmgr runs no code that a file names. If "
        "you trust the file, pass trust=True."
    )


def unpickle_lazily(data: bytes, location: str, store: TensorReader) -> Unpickled:
    """Return what a pickle holds, without its records. `store` is to read the tensors later."""
    records: dict[str, LazyTensor] = {}

    def storage(name: str, dtype: torch.dtype, length: int) -> LazyTensor:
        records.setdefault(name, stored := LazyTensor((length,), dtype, store, name, False))
        return stored

    return Unpickled(*_Unpickler(data, location, storage, store).run(PICKLE), records)


class _Unpickler(pickle.Unpickler):
    """Builds tensors at once, or `defer`s them to a store."""

    def __init__(
        self, data: bytes, location: str, storage: Callable[..., object], defer: TensorReader | None
    ) -> None:
        # Python 2 wrote bytes as text, and numpy's come through unharmed this way.
        super().__init__(io.BytesIO(data), encoding="utf-8", errors="surrogateescape")
        self._data, self._location, self._storage, self._store = data, location, storage, defer
        self._views: dict[object, LazyTensor] = {}
        self._stubs = stubs.Stubs(location)

    def run(self, root: str) -> tuple[object, list[str]]:
        """Return the data, and the names that were not imported."""
        with as_damage(self._location, root):
            scan = scan_pickle(self._data, self._location)
            try:
                tree = self._stubs.settle(self.load(), scan)
            except Exception as error:
                if isinstance(error, CheckpointError | MemoryError) or not self._stubs.unknown:
                    raise
                # A sound file may use a class in a way that no stub can imitate.
                raise CheckpointError(untrusted(self._location, self._stubs.unknown)) from error
        return tree, self._stubs.unknown

    def find_class(self, module: str, name: str) -> object:
        full_name = f"{_MODULES.get(module, module)}.{name}"
        # A pickle can set attributes on what it is given, so it gets wrappers and not the
        # originals.
        if full_name in _CONSTANTS:
            return _CONSTANTS[full_name]
        if full_name == "argparse.Namespace":
            return type("Namespace", (), {"__new__": lambda cls: Namespace()})
        build = TENSOR_BUILDERS.get(full_name)
        if build and self._store:
            build = partial(deferred, build, self._store, self._views)
        if build := build or _BUILDERS.get(full_name):
            return lambda *arguments: build(*arguments)
        return self._stubs.stub(full_name)

    def persistent_load(self, pid: object) -> object:
        return _resolve(pid, self._storage)


class _TrustingUnpickler(pickle.Unpickler):
    def __init__(self, records: Mapping[str, memoryview], root: str) -> None:
        super().__init__(io.BytesIO(records[root]), encoding="utf-8")
        self._storage = storages_in(records)

    def find_class(self, module: str, name: str) -> object:
        return _STORAGE_DTYPES.get(f"{module}.{name}") or super().find_class(module, name)

    def persistent_load(self, pid: object) -> object:
        value = _resolve(pid, self._storage)
        return typed(value) if isinstance(value, Storage) else value


def _resolve(pid: Any, storage: Callable[..., object]) -> object:
    if pid[0] == "module":  # before torch 1.6, a module's class came with its source
        return pid[1]
    _, dtype, key, _, length, *view = pid
    if not isinstance(key, str) or any(view):
        raise ValueError("a storage has no name of its own")
    return storage(f"data/{key}", dtype, length)


def _windows_path(*parts: str) -> Path:
    return Path(PureWindowsPath(*parts).as_posix())


def _bytes(text: str = "", encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


def _collecting(kind: Callable[[Any], object]) -> Callable[..., Any]:
    def build(items: object = ()) -> object:
        if type(items) not in (list, tuple, dict):  # an expanded tensor can be endless
            raise TypeError(f"expected a list of items, found a {type(items).__name__}")
        return kind(items)

    return build


_MODULES = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
}
_BUILDERS: dict[str, Callable[..., object]] = {
    "_codecs.encode": _bytes,
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
    "builtins.bytes": _bytes,
    "builtins.complex": complex,
    "builtins.frozenset": _collecting(frozenset),
    "builtins.set": _collecting(set),
    "collections.Counter": _collecting(Counter),
    "collections.OrderedDict": _collecting(OrderedDict),
    "collections.defaultdict": lambda factory=None: {},
    "collections.deque": lambda items=(), maxlen=None: deque(_collecting(list)(items), maxlen),
    "numpy._core.multiarray.scalar": stubs.numpy_scalar,
    **dict.fromkeys(("pathlib.PosixPath", "pathlib.PurePosixPath"), Path),
    **dict.fromkeys(("pathlib.WindowsPath", "pathlib.PureWindowsPath"), _windows_path),
    "torch.Size": _collecting(torch.Size),
    "torch._tensor._rebuild_from_type_v2": lambda build, kind, arguments, state: build(*arguments),
    "torch.device": torch.device,
    "torch.serialization._get_layout": _LAYOUTS.__getitem__,
    "types.SimpleNamespace": lambda: SimpleNamespace(),
}
