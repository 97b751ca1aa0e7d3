"""The plugin, and the methods of Lightning that it has to wrap."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial, wraps
from importlib import import_module
from importlib.util import find_spec
from inspect import getattr_static, signature
from pkgutil import resolve_name
from typing import Any, NamedTuple

from torch import nn

from ckptmgr.errors import CheckpointError
from ckptmgr.files import Saving
from ckptmgr.index.entries import Role
from ckptmgr.index.paths import KeyPath
from ckptmgr.integrations.lightning.hooking import Method, Trainer
from ckptmgr.integrations.lightning.own_files import read_own_file
from ckptmgr.integrations.lightning.s3_reading import reading_with, stand_in_for_s3fs
from ckptmgr.integrations.lightning.writes import WriteQueue
from ckptmgr.logs import warn
from ckptmgr.objects.module_tree import named_parameters
from ckptmgr.storage import Location, open_parent, protocol_of

# Lightning comes under two names, each with classes of its own.
_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_WEIGHTS = ("state_dict", "current_model_state")  # the second comes with weight averaging

Arguments = Mapping[str, Any]
Around = Callable[["CheckpointIO", Trainer, Arguments], AbstractContextManager[None]]


class _Settings(NamedTuple):
    async_save: bool
    check_finite: bool
    storage_options: Mapping[str, object] | None


class CheckpointIO:
    """A Lightning plugin that makes saves atomic and fast, and loads verified.

    A file holds what `torch.save` would have put in it, and opens without ckptmgr.

    Args:
        async_save: Let `ModelCheckpoint` go on once the state is copied. An old checkpoint is then
            removed only after the new one is durable, and an error is raised by a later save.
            `trainer.save_checkpoint` still blocks.
        check_finite: Refuse a save with NaN or infinity in parameters, or NaN in optimizer state.
        storage_options: For the remote filesystem.
    """

    def __init__(
        self,
        *,
        async_save: bool = False,
        check_finite: bool = True,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        self.__setstate__(_Settings(async_save, check_finite, storage_options))

    def __getstate__(self) -> _Settings:
        return self._settings

    def __setstate__(self, settings: _Settings) -> None:
        # A spawned process gets the Trainer by pickle, so this runs there too.
        _join_lightning()
        stand_in_for_s3fs()
        self._settings = settings
        self._queue = WriteQueue()
        # Lightning tells a plugin neither who is saving, nor which module. The wrappers note that.
        self._may_defer = False
        self._module: nn.Module | None = None

    def save_checkpoint(
        self,
        checkpoint: dict[str, Any],
        path: Location,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        """Write a checkpoint, in one step over any earlier one.

        Raises:
            DivergedError: If the state holds NaN or infinity; see `check_finite`.
        """
        saving = Saving(
            checkpoint,
            path,
            storage_options or self._settings.storage_options,
            pool=self._queue.free_pool(),
            verbatim=True,
            role_of=self._roles(),
        )
        if self._may_defer and saving.try_snapshot():
            self._queue.add_save(path, saving.write)
        else:
            self._queue.wait()
            saving.write()

    def load_checkpoint(
        self, path: Location, map_location: object = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read a checkpoint to the CPU. Only `weights_only=False` runs code that it names."""
        self._queue.wait()
        return read_own_file(path, self._settings.storage_options, trust=weights_only is False)

    def remove_checkpoint(self, path: Location) -> None:
        """Delete a checkpoint, once the saves before it have succeeded."""
        folder, name = open_parent(path, self._settings.storage_options)
        if self._queue.is_busy:
            self._queue.add(path, partial(folder.delete, name))
        else:
            self._queue.wait()
            folder.delete(name)

    def teardown(self) -> None:
        """Wait for the saves in flight, raise their error, and free the buffers."""
        self._queue.close()

    def _roles(self) -> Callable[[KeyPath], Role] | None:
        if not self._settings.check_finite:
            return None
        if self._module is None:
            return partial(_role, None)
        parameters = named_parameters(self._module)
        return partial(_role, {key for key, _ in parameters})

    # Lightning does these things behind a plugin's back. `_WRAPPERS` says what each one encloses.

    @contextmanager
    def _around_setup(self, trainer: Trainer, arguments: Arguments) -> Iterator[None]:
        if trainer.is_global_zero:
            _warn_if_bypassed(type(trainer.strategy))
        with reading_with(self._settings.storage_options):
            yield

    @contextmanager
    def _around_any_save(self, trainer: Trainer, arguments: Arguments) -> Iterator[None]:
        self._module = trainer.lightning_module
        try:
            yield
        finally:
            self._module = None

    @contextmanager
    def _around_callbacks_save(self, trainer: Trainer, arguments: Arguments) -> Iterator[None]:
        self._may_defer = self._settings.async_save
        try:
            yield
        finally:
            self._may_defer = False

    @contextmanager
    def _around_file_exists(self, trainer: Trainer, arguments: Arguments) -> Iterator[None]:
        self._queue.wait_for(arguments["filepath"])  # or it would give that name out again
        with reading_with(self._settings.storage_options):
            yield

    @contextmanager
    def _around_link(self, trainer: Trainer, arguments: Arguments) -> Iterator[None]:
        self._queue.wait()  # or the link would dangle
        yield

    @contextmanager
    def _around_train_end(self, trainer: Trainer, arguments: Arguments) -> Iterator[None]:
        yield
        self._queue.wait()
        trainer.strategy.barrier()  # every rank may open the best checkpoint next

    @contextmanager
    def _around_search(self, trainer: Trainer, arguments: Arguments) -> Iterator[None]:
        with reading_with(self._settings.storage_options):
            yield


def _role(parameters: Collection[str] | None, path: KeyPath) -> Role:
    """Return the role of a tensor in a Lightning checkpoint, given its parameters' keys."""
    match path:
        case ("optimizer_states", _, "state", *_):
            return Role.OPTIMIZER_STATE
        case (entry, key) if entry in _WEIGHTS:
            if parameters is None:  # it may be a mask, so guard it as leniently as optimizer state
                return Role.OPTIMIZER_STATE
            return Role.PARAMETER if key in parameters else Role.BUFFER
    return Role.OTHER


def _warn_if_bypassed(strategy: type) -> None:
    own_ways = []
    for verb in ("save", "load"):
        method = getattr(strategy, f"{verb}_checkpoint")
        if not method.__qualname__.startswith(("Strategy.", "XLAStrategy.")):
            own_ways.append(verb)
    if own_ways:
        warn(
            "lightning-plugin-bypassed",
            f"{strategy.__name__} has its own way to {' and '.join(own_ways)} checkpoints, which "
            "may bypass ckptmgr's plugin. What it writes or reads itself is neither atomic nor "
            "verified.",
        )


_CONNECTOR = "trainer.connectors.checkpoint_connector:_CheckpointConnector"
_WRAPPERS = [
    ("trainer:Trainer", "save_checkpoint", CheckpointIO._around_any_save),
    (_CONNECTOR, "_parse_ckpt_path", CheckpointIO._around_search),
    ("callbacks:ModelCheckpoint", "setup", CheckpointIO._around_setup),
    ("callbacks:ModelCheckpoint", "_save_checkpoint", CheckpointIO._around_callbacks_save),
    ("callbacks:ModelCheckpoint", "file_exists", CheckpointIO._around_file_exists),
    ("callbacks:ModelCheckpoint", "_link_checkpoint", CheckpointIO._around_link),
    ("callbacks:ModelCheckpoint", "on_train_end", CheckpointIO._around_train_end),
]


@cache
def _join_lightning() -> None:
    """Make Lightning accept the plugin, and wrap its methods, once for the process."""
    installed = [name for name in _PACKAGES if find_spec(name.partition(".")[0])]
    if not installed:
        raise CheckpointError("This plugin is for Lightning. Install it: pip install lightning")
    for package in installed:
        import_module(f"{_PACKAGES[package]}.plugins").CheckpointIO.register(CheckpointIO)
        for owner, name, around in _WRAPPERS:
            _replace(resolve_name(f"{package}.{owner}"), name, partial(_enclosed, around))
        callback = import_module(f"{package}.callbacks").ModelCheckpoint
        _replace(callback, "_find_last_checkpoints", _with_protocols)


def _replace(kind: type, name: str, wrap: Callable[[Method], Method]) -> None:
    if not hasattr(kind, name):  # in a release that has no need of the wrapper
        return
    original = getattr(kind, name)
    method = wraps(original)(wrap(original))
    is_static = isinstance(getattr_static(kind, name), staticmethod)
    setattr(kind, name, staticmethod(method) if is_static else method)


def _enclosed(around: Around, original: Method) -> Method:
    """Return a method that runs inside `around`, in a Trainer that has the plugin."""
    parameters = signature(original)

    def method(*args: object, **kwargs: object) -> object:
        arguments = parameters.bind(*args, **kwargs).arguments
        trainer = _trainer_in(arguments)
        plugin = _plugin_of(trainer)
        if plugin is None:
            return original(*args, **kwargs)
        with around(plugin, trainer, arguments):
            return original(*args, **kwargs)

    return method


def _with_protocols(original: Method) -> Method:
    """Lightning drops the protocol of the last checkpoint, so on a remote store it starts over."""

    def find_last_checkpoints(callback: Any, trainer: Trainer) -> set[str]:
        paths: set[str] = original(callback, trainer)
        if _plugin_of(trainer) is None:
            return paths
        folder = callback.dirpath or trainer.default_root_dir
        if (protocol := protocol_of(folder)) == "file":
            return paths
        return paths | {f"{protocol}://{path}" for path in paths}

    return find_last_checkpoints


def _trainer_in(arguments: Arguments) -> Trainer:
    if "trainer" in arguments:
        return arguments["trainer"]
    owner = arguments["self"]  # a Trainer, or its connector
    return getattr(owner, "trainer", owner)


def _plugin_of(trainer: Trainer) -> CheckpointIO | None:
    plugin = getattr(trainer.strategy, "_checkpoint_io", None)
    return plugin if isinstance(plugin, CheckpointIO) else None
