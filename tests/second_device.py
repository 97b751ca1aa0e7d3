"""A second type of device, which behaves like a GPU on a machine that has only a CPU.

Its tensors are plain ones with storages of their own. Their addresses cannot be read from the
host, and their memory is counted and limited. Every operation runs the CPU's kernel on the bytes
behind them. `install` changes torch for good, so only a process for that purpose may call it.
"""

import itertools
import warnings
import weakref
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch.utils import backend_registration

NAME = "second"
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

_KEY = "PrivateUse1"
_HOST = torch.device("cpu")
_HOST_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TOTAL_BYTES = 4 << 30
_COLLECTIVES = ("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "send", "recv_")

_point_at = torch.ops.aten.set_.source_Storage_storage_offset


class _Backend:
    """What `torch.second` offers. Each name does what it does in `torch.cuda`."""

    def __init__(self):
        self.generator = torch.Generator()
        self._has_started = False
        self._early_seed = None
        self._limit = _TOTAL_BYTES
        self._used = 0
        self._peak = 0
        self._addresses = itertools.count(1 << 60, 1 << 33)  # no process can map these

    def allocate(self, host):
        """Return a storage on the device, whose bytes are those of a storage on the host."""
        self._lazy_init()
        size = host.nbytes()
        if self._used + size > self._limit:
            raise torch.OutOfMemoryError(f"{NAME} out of memory. Tried to allocate {size} bytes.")
        self._used += size
        self._peak = max(self._peak, self._used)
        address = next(self._addresses) if size else 0
        storage = torch._C._construct_storage_from_data_pointer(address, _device(), size)
        storage.host = host
        storage.lease = _Lease()
        weakref.finalize(storage.lease, self._free, size)
        return storage

    def _free(self, size):
        self._used -= size

    def _lazy_init(self):
        """As CUDA starts, it applies an earlier seed last, over any state that has been set."""
        if not self._has_started and self._early_seed is not None:
            self.generator.manual_seed(self._early_seed)
        self._has_started = True

    def is_initialized(self):
        return self._has_started

    def is_available(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        self._lazy_init()
        return 0

    def set_device(self, device):
        self._lazy_init()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        self._early_seed = seed
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        self._lazy_init()
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def memory_allocated(self):
        return self._used

    memory_reserved = memory_allocated

    def max_memory_allocated(self):
        return self._peak

    def reset_peak_memory_stats(self):
        self._peak = self._used

    def empty_cache(self):
        pass

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=_TOTAL_BYTES)

    def set_per_process_memory_fraction(self, fraction):
        self._limit = fraction * _TOTAL_BYTES


class _Lease:
    """Lives as long as a storage does."""


_backend = _Backend()


@cache
def install():
    """Add the device to torch. The result holds its kernels, and the cache keeps that alive."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _backend)
    anything = torch.library.Library("_", "IMPL")
    anything.fallback(_run_on_host, _KEY)
    aten = torch.library.Library("aten", "IMPL")
    aten.impl("_copy_from", _copy, _KEY)
    for name in ("convolution", "convolution_backward"):  # torch would look for special ones
        aten.impl(name, partial(_run_on_host, getattr(torch.ops.aten, name).default), _KEY)
    collectives = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that they replace torch's own
        for name in _COLLECTIVES:
            collectives.impl(name, partial(_run_by_gloo, getattr(torch.ops.c10d, name)), _KEY)

    # These need an allocator or streams, which only a device that is written in C++ has.
    torch.UntypedStorage.clone = _clone_storage
    torch.serialization.register_package(1, lambda storage: None, _load_storage)
    torch.accelerator.synchronize = lambda device=None: None
    torch.autograd.set_multithreading_enabled(False)
    return anything, aten, collectives


def _device():
    return torch.device(NAME, 0)


def _is_here(value):
    return isinstance(value, torch.Tensor | torch.UntypedStorage) and value.device.type == NAME


def _behind(tensor):
    """Return a host tensor that shares the bytes of any tensor."""
    if not _is_here(tensor):
        return tensor
    storage = tensor.untyped_storage()
    if not hasattr(storage, "host"):  # torch has made it, and it has no bytes
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_HOST)
    host = torch.empty(0, dtype=tensor.dtype, device=_HOST)
    host.set_(storage.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        host = host.conj()
    return host._neg_view() if tensor.is_neg() else host


class _Call:
    """Takes the arguments of one operation to the host, and brings its results back."""

    def __init__(self):
        self._tensors = {}  # by the id of the host's, which each pair keeps alive
        self._storages = {}

    def to_host(self, value):
        if type(value) in (list, tuple):
            return type(value)(map(self.to_host, value))
        if isinstance(value, torch.device):
            return _HOST
        if not _is_here(value):
            return value
        if isinstance(value, torch.UntypedStorage):
            self._storages[id(value.host)] = value
            return value.host
        host = _behind(value)
        self._tensors[id(host)] = value, host
        self._storages[id(host.untyped_storage())] = value.untyped_storage()
        return host

    def to_device(self, value):
        if type(value) in (list, tuple):
            return type(value)(map(self.to_device, value))
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout is not torch.strided:
            raise NotImplementedError(f"The {NAME} device has only dense tensors.")
        if id(value) in self._tensors:  # it was written to, and may have another shape now
            tensor, _ = self._tensors[id(value)]
        else:
            tensor = torch._C._acc.create_empty_tensor((0,), value.dtype)
        host = value.untyped_storage()
        storage = self._storages.get(id(host))
        if getattr(storage, "host", None) is not host or storage.nbytes() != host.nbytes():
            storage = _backend.allocate(host)
        layout = value.storage_offset(), value.shape, value.stride()
        _point_at.redispatch(_HOST_KERNELS, tensor, storage, *layout)
        return tensor


def _run_on_host(operation, *args, **kwargs):
    with torch._C.DisableTorchFunction():  # such as a default device
        if operation.is_view:  # it touches no bytes
            return operation.redispatch(_HOST_KERNELS, *args, **kwargs)
        tensors = list(_tensor_arguments(operation, args, kwargs))
        _refuse_host_tensors(operation, tensors)
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        if any(isinstance(value, int | float) for _, value, _ in tensors):
            operation = operation.overloadpacket  # torch has unwrapped a scalar tensor
        call = _Call()
        args = call.to_host(args)
        kwargs = {name: call.to_host(value) for name, value in kwargs.items()}
        if is_random:
            return call.to_device(_with_own_stream(operation, args, kwargs))
        return call.to_device(operation(*args, **kwargs))


def _refuse_host_tensors(operation, tensors):
    """Like CUDA, take only scalars and indices from the host, and write nothing there."""
    for name, value, is_written in tensors:
        is_on_host = isinstance(value, torch.Tensor) and value.is_cpu
        if is_on_host and name != "indices" and (value.ndim or is_written):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {operation} found {name} on "
                f"cpu, and others on {NAME}:0."
            )


def _tensor_arguments(operation, args, kwargs):
    """Yield the name and value of each, and whether the operation writes to it."""
    for position, name, is_written in _tensor_parameters(operation):
        given = args[position] if position < len(args) else kwargs.get(name)
        if not isinstance(given, list | tuple):
            given = [given]
        for value in given:
            yield name, value, is_written


@cache
def _tensor_parameters(operation):
    return [
        (position, argument.name, argument.is_write)
        for position, argument in enumerate(operation._schema.arguments)
        if "Tensor" in str(argument.type)
    ]


def _with_own_stream(operation, args, kwargs):
    _backend._lazy_init()
    hosts_stream = torch.get_rng_state()
    torch.set_rng_state(_backend.generator.get_state())
    try:
        return operation(*args, **kwargs)
    finally:
        _backend.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts_stream)


def _run_by_gloo(operation, *args):
    """Run a collective on the bytes behind its tensors."""
    with torch._C.DisableTorchFunction():
        call = _Call()
        return call.to_device(operation(*call.to_host(args)))


def _copy(source, target, non_blocking=False):
    with torch._C.DisableTorchFunction():
        _behind(target).copy_(_behind(source))
    return target


def _clone_storage(storage):
    if _is_here(storage):
        return _backend.allocate(storage.host.clone())
    return torch.UntypedStorage(storage.nbytes(), device=storage.device).copy_(storage)


def _load_storage(storage, location):
    return _backend.allocate(storage) if location.startswith(NAME) else None
