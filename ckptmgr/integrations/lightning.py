"""`Trainer(plugins=CheckpointIO())`: Lightning's checkpoints, written and read by ckptmgr."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from ckptmgr.archive.buffers import BufferPool
from ckptmgr.errors import CheckpointError, log
from ckptmgr.files import Saving, load
from ckptmgr.integrations.s3_listing import S3Listing, stand_in_for_s3fs
from ckptmgr.state.plain import to_plain
from ckptmgr.storage import Location, open_parent
from ckptmgr.threads import Background

__all__ = ["CheckpointIO"]

_SETTINGS = ("hyper_parameters", "datamodule_hyper_parameters")
_MOST_IN_FLIGHT = 2  # ModelCheckpoint saves its best and its last in a row


class CheckpointIO:
    """A Lightning plugin that makes saves atomic and fast, and loads verified.

    The files are Lightning's own, and open without ckptmgr.

    Args:
        async_save: Return once the state is copied, and write in the background. An old checkpoint
            is then removed only after the new one is durable. An error is raised by a later call.
        storage_options: For the remote filesystem.
    """

    def __init__(
        self, *, async_save: bool = False, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._async_save, self._options = async_save, storage_options
        self._warned: set[str] = set()
        self._reset()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None
    ) -> None:
        """Write a checkpoint, in one step over any earlier one."""
        if self._in_flight >= _MOST_IN_FLIGHT or not self._last.busy:
            self.wait()
        pool, options = self._pools[self._in_flight], storage_options or self._options
        saving = Saving(self._plain(checkpoint), path, options, pool=pool)
        if self._async_save and saving.writer.try_snapshot():
            self._in_flight += 1
            self._then(saving.write)
        else:
            self.wait()
            saving.write()

    def load_checkpoint(
        self, path: Location, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read a checkpoint to the CPU. Only `weights_only=False` runs code that it names."""
        self.wait()
        return dict(load(path, trust=weights_only is False, storage_options=self._options))

    def remove_checkpoint(self, path: Location) -> None:
        """Delete a checkpoint, once the saves before it have succeeded."""
        folder, name = open_parent(path, self._options)
        if self._last.busy:
            self._then(partial(folder.delete, name))
        else:
            self.wait()
            folder.delete(name)

    def wait(self) -> None:
        """Wait for the background saves, and raise their error."""
        self._in_flight = 0
        self._last.wait()

    def teardown(self) -> None:
        """Wait, and free the buffers. The Trainer calls this when it has finished."""
        try:
            self.wait()
        finally:
            self._reset()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process gets the Trainer by pickle.
        return {name: vars(self)[name] for name in ("_async_save", "_options", "_warned")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def _reset(self) -> None:
        self._last, self._in_flight = Background(), 0
        self._pools = [BufferPool() for _ in range(_MOST_IN_FLIGHT)]
        S3Listing.options = self._options or S3Listing.options

    def _then(self, job: Callable[[], object]) -> None:
        before, self._last = self._last, Background()

        def run() -> None:
            before.wait()  # whose error stops this job too
            job()

        self._last.start(run)

    def _plain(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Leave out the hyperparameters that only a pickle could hold."""
        result = {k: v for k, v in checkpoint.items() if not str(k).endswith("hparams_type")}
        for group in result.keys() & _SETTINGS:
            values = dict(result[group])
            for name in [*values]:
                try:
                    to_plain(values[name], name)
                except CheckpointError:
                    del values[name]
                    self._warn_once(f"{group}[{name!r}]")
            result[group] = values
        return result

    def _warn_once(self, name: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            log.warning(
                "%s is not plain data, and is not saved. Pass it to load_from_checkpoint, and name "
                "it in save_hyperparameters(ignore=...).",
                name,
            )


def _register() -> None:
    """Lightning comes under two names, each with a base class of its own."""
    bases = []
    for package in ("lightning.fabric", "lightning_fabric"):
        with suppress(ModuleNotFoundError):
            bases.append(import_module(f"{package}.plugins").CheckpointIO)
    if not bases:
        raise CheckpointError("This plugin is for Lightning. Install it: pip install lightning")
    for base in bases:
        base.register(CheckpointIO)
    stand_in_for_s3fs()


_register()
