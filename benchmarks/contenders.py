"""Each library's save and load on local disk. A save ends durable, a load in the live tensors."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torch_checkpointing
import torchsnapshot
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

from benchmarks.measure import fsync

OURS = "ckptmgr"
RAW = "limit: raw direct I/O"
COPY = "limit: one memory copy"
CHUNK = 8 << 20
THREADS = 8


def fill(state, loaded):
    for key, tensor in state.tensors().items():
        tensor.copy_(loaded[key])


def torch_save(state, folder):
    torch.save(state.tensors(), folder / "file")


def torch_load(state, folder, mmap=False):
    fill(state, torch.load(folder / "file", mmap=mmap))


def dcp_writer(folder):
    return dcp.FileSystemWriter(folder, thread_count=os.cpu_count())


def meta_manager():
    config = torch_checkpointing.CheckpointManager.Config.with_sync_save()
    config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)  # on, it fails
    return config.build()


def snapshot_state(state):
    return {"state": torchsnapshot.StateDict(state.tensors())}


def raw_io(state, folder, write):
    """Move as many bytes between the disk and one small buffer, with no copy and no checksum."""
    size = -(-state.size // CHUNK) * CHUNK
    memory = mmap.mmap(-1, CHUNK, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory[:] = os.urandom(1 << 16) * (CHUNK >> 16)
    fd = os.open(folder / "file", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    if write:
        os.posix_fallocate(fd, 0, size)
    with ThreadPoolExecutor(THREADS) as pool:
        call = partial(os.pwritev if write else os.preadv, fd, [memory])
        assert sum(pool.map(call, range(0, size, CHUNK))) == size
    os.close(fd)


def durably(save):
    return lambda state, folder: (save(state, folder), fsync(folder))


BLOCKING = {
    OURS: (
        lambda state, folder: state.manager(folder).save(0),
        lambda state, folder: state.manager(folder).resume(0),
    ),
    "torch.save, torch.load": (durably(torch_save), torch_load),
    "torch.save, torch.load(mmap=True)": (durably(torch_save), partial(torch_load, mmap=True)),
    "safetensors": (
        durably(lambda state, folder: safetensors.torch.save_file(state.tensors(), folder / "f")),
        lambda state, folder: fill(state, safetensors.torch.load_file(folder / "f")),
    ),
    "DCP": (
        durably(lambda state, folder: dcp.save(state.tensors(), storage_writer=dcp_writer(folder))),
        lambda state, folder: dcp.load(state.tensors(), checkpoint_id=folder),
    ),
    "torch_checkpointing": (
        durably(lambda state, folder: meta_manager().save(f"{folder}/c", {"s": state.tensors()})),
        lambda state, folder: meta_manager().load(f"{folder}/c", into={"s": state.tensors()}),
    ),
    "torchsnapshot": (
        durably(lambda state, path: torchsnapshot.Snapshot.take(str(path), snapshot_state(state))),
        lambda state, folder: torchsnapshot.Snapshot(str(folder)).restore(snapshot_state(state)),
    ),
    RAW: (durably(partial(raw_io, write=True)), partial(raw_io, write=False)),
}


class OursInBackground:
    def __init__(self, state, folder):
        self.count = self.finished = 0
        self.manager = state.manager(folder, async_save=True, keep={"last": 1}, on_stats=self.note)
        self.manager.resume()
        self.wait = self.manager.wait
        self.close = self.manager.close

    def note(self, stats):
        self.finished += 1

    def start(self):
        self.manager.save(self.count)
        self.count += 1

    def done(self):
        return self.finished == self.count


class DcpInBackground:
    def __init__(self, state, folder):
        self.state = state
        self.folder = folder
        self.stager = DefaultStager(StagingOptions(False, False, False, False))
        self.close = self.stager.close

    def start(self):
        writer = dcp_writer(self.folder)
        tensors = self.state.tensors()
        future = dcp.async_save(tensors, storage_writer=writer, async_stager=self.stager)
        future = getattr(future, "upload_completion", future)
        self.wait = future.result
        self.done = future.done


BACKGROUND = {OURS: OursInBackground, "DCP async_save, reused stager": DcpInBackground}
