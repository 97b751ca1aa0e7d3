"""Records back to plain data. A file chooses among the builders here, and can run nothing else."""

import io
import pickle
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ckptmgr.archive.reader import PICKLE
from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.serialization import stubs
from ckptmgr.serialization.deferring import LazyBuilders
from ckptmgr.serialization.lazy import LazyTensor, TensorReader
from ckptmgr.serialization.pickle_scan import scan_pickle
from ckptmgr.serialization.rebuilding import STORAGE_NAMES, Storages, as_damage
from ckptmgr.serialization.resolving import resolve_stubs

_STORAGE_DTYPES = {f"torch.{name}": dtype for dtype, name in STORAGE_NAMES.items()}
_STORAGE_DTYPES["torch.storage.UntypedStorage"] = torch.uint8


def _constants_of_torch(kind: type) -> dict[str, object]:
    return {str(value): value for value in vars(torch).values() if isinstance(value, kind)}


_LAYOUTS = _constants_of_torch(torch.layout)
_CONSTANTS = {
    **_constants_of_torch(torch.dtype),
    **_constants_of_torch(torch.qscheme),
    **_STORAGE_DTYPES,
    "torch.Tensor": "Tensor",
}


class Unpickled(NamedTuple):
    """A pickle's data, the classes in it that were not imported, and each record's dtype and size.

    Its tensors are lazy, and `assemble` makes them from the records that `records_for` names.
    """

    tree: Any
    unknown: list[str]
    records: dict[str, LazyTensor]


def unpickle_lazily(
    data: bytes, location: str, reader: TensorReader, record: str = PICKLE
) -> Unpickled:
    """Return what a pickle holds, without its tensors' values, which `reader` is to read later."""
    builders = LazyBuilders(reader)
    stand_ins = stubs.Stubs()
    with as_damage(location, record):
        scan = scan_pickle(data, location)
        try:
            tree = _Unpickler(data, builders, stand_ins).load()
            builders.link_views()
            if stand_ins.are_used or scan.tangled:
                tree = resolve_stubs(tree, location, scan.end)
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:
            if not stand_ins.unknown:
                raise
            # A sound file may use a class in a way that no stub can imitate.
            raise CheckpointError(untrusted(location, stand_ins.unknown)) from error
    return Unpickled(tree, stand_ins.unknown, builders.records)


def unpickle_plain(data: bytes, location: str, record: str = PICKLE) -> Any:
    """Return what a pickle holds that must have no tensor and no unknown class."""
    tree, unknown, records = unpickle_lazily(data, location, TensorReader(), record)
    if unknown:
        raise CheckpointError(untrusted(location, unknown))
    with as_damage(location, record):
        if records:
            raise ValueError("it holds a tensor")
    return tree


def unpickle_trusted(records: Mapping[str, memoryview], location: str) -> Any:
    """Return the data in verified records, importing and running whatever the pickle names.

    Large tensors use the records' memory as it is.
    """
    try:
        data = _TrustingUnpickler(records).load()
        torch._utils._validate_loaded_sparse_tensors()
    except Exception as error:
        raise CheckpointError(
            f"Cannot unpickle {location} with trust=True: {error!r}. Install what it names, or "
            "load it without trust."
        ) from error
    return data


def untrusted(subject: str, names: Sequence[str]) -> str:
    """Return the message for something that cannot do without classes that were not imported."""
    return (
        f"{subject} needs {join_truncated(names)}, and ckptmgr runs no code that a file names. If "
        "you trust the file, pass trust=True."
    )


class _Resolving(pickle.Unpickler):
    """Resolves the references to storages that `torch.save` leaves in a pickle."""

    def __init__(
        self, data: bytes | memoryview, storage: Callable[[str, torch.dtype, int, object], object]
    ) -> None:
        # Python 2 wrote bytes as text, and numpy's come through unharmed this way.
        super().__init__(io.BytesIO(data), encoding="utf-8", errors="surrogateescape")
        self._storage = storage

    def persistent_load(self, pid: Any) -> object:
        if pid[0] == "module":  # before torch 1.6, a module's class came with its source
            return pid[1]
        _, dtype, key, device, length, *view = pid
        if not isinstance(key, str) or any(view):
            raise ValueError("a storage has no name of its own")
        return self._storage(f"data/{key}", dtype, length, device)


class _Unpickler(_Resolving):
    def __init__(self, data: bytes, builders: LazyBuilders, stand_ins: stubs.Stubs) -> None:
        super().__init__(data, builders.storage)
        self._builders = builders
        self._stubs = stand_ins

    def find_class(self, module: str, name: str) -> object:
        """A pickle can set attributes on what it is given, so it gets wrappers, not originals."""
        full_name = f"{_MODULES.get(module, module)}.{name}"
        if full_name in _CONSTANTS:
            return _CONSTANTS[full_name]
        if full_name == "argparse.Namespace":
            return type("Namespace", (), {"__new__": lambda cls: Namespace()})
        build = self._builders.find(full_name) or _BUILDERS.get(full_name)
        if build is None:
            return self._stubs.stub(full_name)
        return lambda *arguments: build(*arguments)


class _TrustingUnpickler(_Resolving):
    def __init__(self, records: Mapping[str, memoryview]) -> None:
        storages = Storages(records)

        def storage(record: str, dtype: torch.dtype, length: int, device: object) -> object:
            return storages.get(record, dtype, length).typed()

        super().__init__(records[PICKLE], storage)

    def find_class(self, module: str, name: str) -> object:
        return _STORAGE_DTYPES.get(f"{module}.{name}") or super().find_class(module, name)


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


def _deque(items: object = (), maxlen: int | None = None) -> deque[object]:
    return deque(_collecting(list)(items), maxlen)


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
    "collections.deque": _deque,
    "numpy._core.multiarray.scalar": stubs.numpy_scalar,
    "pathlib.PosixPath": Path,
    "pathlib.PurePosixPath": Path,
    "pathlib.PureWindowsPath": _windows_path,
    "pathlib.WindowsPath": _windows_path,
    "torch.Size": _collecting(torch.Size),
    "torch._tensor._rebuild_from_type_v2": stubs.tensor_of_class,
    "torch.device": torch.device,
    "torch.serialization._get_layout": _LAYOUTS.__getitem__,
    "types.SimpleNamespace": lambda: SimpleNamespace(),
}
