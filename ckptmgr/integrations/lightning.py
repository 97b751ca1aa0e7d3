"""`Trainer(plugins=CheckpointIO())`: Lightning's checkpoints, written and read by ckptmgr."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, wraps
from importlib import import_module
from typing import Any

from ckptmgr.archive.buffers import BufferPool
from ckptmgr.errors import CheckpointError, MismatchError, join_truncated
from ckptmgr.files import Saving
from ckptmgr.formats import open_checkpoint
from ckptmgr.integrations.s3_reading import S3Reading, stand_in_for_s3fs
from ckptmgr.logs import log
from ckptmgr.serialization.lazy import read
from ckptmgr.serialization.walk import Unknown, find
from ckptmgr.storage import Location, open_parent, protocol_of
from ckptmgr.threads import Background

__all__ = ["CheckpointIO"]

_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_UNUSED_BY_A_RESUME = ("hyper_parameters", "hparams_type")
_MOST_IN_FLIGHT = 2  # ModelCheckpoint saves its best and its last in a row


class CheckpointIO:
    """A Lightning plugin that makes saves atomic and fast, and loads verified.

    A file holds what `torch.save` would have put in it, and opens without ckptmgr.

    Args:
        async_save: Let `ModelCheckpoint` go on once the state is copied. An old checkpoint is then
            removed only after the new one is durable, and an error is raised by a later save.
            `trainer.save_checkpoint` still blocks.
        storage_options: For the remote filesystem.
    """

    def __init__(
        self, *, async_save: bool = False, storage_options: Mapping[str, object] | None = None
    ) -> None:
        self.__setstate__({"_async_save": async_save, "_options": storage_options})

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None
    ) -> None:
        """Write a checkpoint, in one step over any earlier one."""
        if self._in_flight >= _MOST_IN_FLIGHT or not self._last.busy:
            self._wait()
        pool, options = self._pools[self._in_flight], storage_options or self._options
        saving = Saving(checkpoint, path, options, pool=pool, verbatim=True)
        if self._may_defer and saving.try_snapshot():
            self._in_flight += 1
            self._then(path, saving.write)
        else:
            self._wait()
            saving.write()

    def load_checkpoint(
        self, path: Location, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read a checkpoint to the CPU. Only `weights_only=False` runs code that it names."""
        self._wait()
        with open_checkpoint(path, self._options, trust=weights_only is False) as source:
            data = dict(read(source.tree))
        needed = [value for key, value in data.items() if not key.endswith(_UNUSED_BY_A_RESUME)]
        if names := sorted({unknown.name for unknown in find(needed, Unknown)}):
            raise MismatchError(
                f"{source.location} needs {join_truncated(names)}, and ckptmgr runs no code that a "
                "file names. If you trust the file, pass weights_only=False to the Trainer's call."
            )
        return data

    def remove_checkpoint(self, path: Location) -> None:
        """Delete a checkpoint, once the saves before it have succeeded."""
        folder, name = open_parent(path, self._options)
        if self._last.busy:
            self._then(path, partial(folder.delete, name))
        else:
            self._wait()
            folder.delete(name)

    def teardown(self) -> None:
        """Wait for the saves in flight, raise their error, and free the buffers."""
        try:
            self._wait()
        finally:
            for pool in self._pools:
                pool.clear()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process gets the Trainer by pickle.
        return {"_async_save": self._async_save, "_options": self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._async_save, self._options = state["_async_save"], state["_options"]
        self._last, self._in_flight, self._may_defer = Background(), 0, False
        self._pending: set[str] = set()
        self._pools = [BufferPool() for _ in range(_MOST_IN_FLIGHT)]
        S3Reading.options = self._options or S3Reading.options

    def _wait(self) -> None:
        self._in_flight = 0
        self._pending.clear()
        self._last.wait()

    def _then(self, path: Location, job: Callable[[], object]) -> None:
        before, self._last = self._last, Background()

        def run() -> None:
            before.wait()  # whose error stops this job too
            job()

        self._pending.add(os.fspath(path))
        self._last.start(run)

    # `ModelCheckpoint` looks at its folder behind a plugin's back. Each of these wraps one of its
    # methods, in a Trainer that has this plugin.

    def _around_setup(self, call: Callable[[], object], trainer: Any, *_: object) -> object:
        kind = type(trainer.strategy)
        own = [
            name.partition("_")[0]
            for name in ("save_checkpoint", "load_checkpoint")
            if not getattr(kind, name).__qualname__.startswith(("Strategy.", "XLAStrategy."))
        ]
        if own and trainer.is_global_zero:
            log.warning(
                "%s has its own way to %s checkpoints, which may bypass ckptmgr's plugin. What it "
                "writes or reads itself is neither atomic nor verified.",
                kind.__name__,
                " and ".join(own),
            )
        return call()

    def _around__save_checkpoint(
        self, call: Callable[[], object], trainer: object, *_: object
    ) -> object:
        self._may_defer = self._async_save
        try:
            return call()
        finally:
            self._may_defer = False

    def _around_file_exists(
        self, call: Callable[[], object], trainer: object, path: Location
    ) -> object:
        if os.fspath(path) in self._pending:  # or it would give that name out again
            self._wait()
        return call()

    def _around__link_checkpoint(
        self, call: Callable[[], object], trainer: object, *_: object
    ) -> object:
        self._wait()  # or the link would dangle
        return call()

    def _around_on_train_end(self, call: Callable[[], object], trainer: Any, *_: object) -> None:
        call()
        self._wait()
        trainer.strategy.barrier()  # every rank may open the best checkpoint next

    def _around__find_last_checkpoints(self, call: Callable[[], Any], trainer: Any) -> set[str]:
        # It drops the protocol, and so finds nothing on a remote store and starts over.
        folders = (getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks)
        protocols = {protocol_of(folder) for folder in folders if folder} - {"file"}
        return {*(found := call()), *(f"{p}://{path}" for p in protocols for path in found)}


def _wrap(kind: Any, name: str) -> None:
    original = getattr(kind, name)

    @wraps(original)
    def method(*arguments: Any, **keywords: Any) -> Any:
        call = partial(original, *arguments, **keywords)
        given = [each for each in (*arguments, *keywords.values()) if not isinstance(each, kind)]
        trainer = next(each for each in given if hasattr(each, "strategy"))
        plugin = getattr(trainer.strategy, "_checkpoint_io", None)
        if not isinstance(plugin, CheckpointIO):
            return call()
        rest = (each for each in given if each is not trainer)
        return getattr(plugin, f"_around_{name}")(call, trainer, *rest)

    is_static = isinstance(vars(kind).get(name), staticmethod)
    setattr(kind, name, staticmethod(method) if is_static else method)


def _install() -> None:
    """Lightning comes under two names, each with classes of its own."""
    wrapped = [n.removeprefix("_around_") for n in vars(CheckpointIO) if n.startswith("_around_")]
    found = False
    for package, fabric in _PACKAGES.items():
        with suppress(ModuleNotFoundError):
            import_module(f"{fabric}.plugins").CheckpointIO.register(CheckpointIO)
            kind, found = import_module(f"{package}.callbacks").ModelCheckpoint, True
            for name in wrapped:
                if hasattr(kind, name):
                    _wrap(kind, name)
    if not found:
        raise CheckpointError("This plugin is for Lightning. Install it: pip install lightning")
    stand_in_for_s3fs()


_install()
