"""A cluster in small: each rank reaches MinIO through a rate-limited link of its own."""

import io
import os
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from s3torchconnector import S3ClientConfig
from s3torchconnector._s3client import S3Client
from s3torchconnector.dcp import S3StorageReader, S3StorageWriter
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks import remote, workloads
from benchmarks.measure import Results
from benchmarks.proxy import link
from tests.distributed.launch import launch
from tests.s3_server import BUCKET

LINK_BYTES_PER_S = 25e6
REGION = "us-east-1"
RANKS = (1, 2, 4)
LAYOUTS = ("DDP", "FSDP2")
ALL = 'ckptmgr, write_on="all"'
MAIN = "ckptmgr, the default"
SHARDS = "ckptmgr, sharded=True"
DCP = "DCP"
UPLOAD = "rank 0's torch.save"
SNAPSHOT = "Background save"


def task(action, layout, ranks):
    return f"{action}, {layout} on {ranks}"


class Ours:
    def __init__(self, state, endpoint, **policy):
        self.manager = remote.manager(state, endpoint, **policy)
        self.manager.resume()  # as a run begins, which also makes its connections

    def save(self):
        self.manager.save(0)

    def load(self):
        self.manager.resume()


class Dcp:
    def __init__(self, state, endpoint):
        self.objects = state.model, state.optimizer
        config = S3ClientConfig(force_path_style=True)
        self.connector = S3Client(REGION, endpoint=endpoint, s3client_config=config)

    def storage(self, kind):
        storage = kind(REGION, f"s3://{BUCKET}/dcp")
        storage.fs._client = self.connector  # they take no endpoint themselves
        return storage

    def tensors(self, **options):
        model, optimizer = get_state_dict(*self.objects, options=StateDictOptions(**options))
        return {"model": model, "optimizer": optimizer}

    def restore(self, tensors, **options):
        model, optimizer = self.objects
        options = StateDictOptions(**options)
        set_model_state_dict(model, tensors["model"], options=options)
        set_optimizer_state_dict(model, optimizer, tensors["optimizer"], options=options)

    def save(self):
        dcp.save(self.tensors(), storage_writer=self.storage(S3StorageWriter))

    def load(self):
        dcp.load(tensors := self.tensors(), storage_reader=self.storage(S3StorageReader))
        self.restore(tensors)


class Upload(Dcp):
    def __init__(self, state, endpoint):
        super().__init__(state, endpoint)
        self.client = remote.bare_client(endpoint)

    def save(self):
        tensors = self.tensors(full_state_dict=True, cpu_offload=True)
        if dist.get_rank() == 0:
            torch.save(tensors, file := io.BytesIO())
            file.seek(0)
            self.client.upload_fileobj(file, BUCKET, "upload.pth")

    def load(self):
        tensors = {"model": {}, "optimizer": {}}
        if dist.get_rank() == 0:
            self.client.download_fileobj(BUCKET, "upload.pth", file := io.BytesIO())
            file.seek(0)
            tensors = torch.load(file)
        self.restore(tensors, full_state_dict=True, broadcast_from_rank0=True)


CONTENDERS = {
    ALL: lambda *given: Ours(*given, write_on="all"),
    SHARDS: lambda *given: Ours(*given, sharded=True),
    MAIN: Ours,
    DCP: Dcp,
    UPLOAD: Upload,
}


def build(layout):
    """24 layers with AdamW: 264 MB."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(957, 957) for _ in range(24)))
    if layout == "DDP":
        return workloads.State(DistributedDataParallel(model), ema=False)
    for part in (*model, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return workloads.State(model, ema=False)


def on_rank(rank, links, server, environment, layout, repeats):
    os.environ.update(environment)
    (endpoint, received) = links[rank]
    state = build(layout)
    results = Results()
    size = dist.get_world_size()
    results.add("sizes", "cluster", bytes=state.size)

    @contextmanager
    def timing(action, name):
        before = received.value
        with results.timing(task(action, layout, size), name, state.size, ready=dist.barrier):
            yield
            dist.barrier()
        results.add(task(action, layout, size), name, received=received.value - before)

    def clear():
        dist.barrier()
        if rank == 0:
            remote.empty(server)
        dist.barrier()

    names = [ALL, DCP, UPLOAD] if layout == "DDP" else [ALL]
    if size == RANKS[-1]:
        names = [*CONTENDERS, *[ALL, SHARDS] * (repeats - 1)]
    for name in names:
        contender = CONTENDERS[name](state, endpoint)
        with timing("Save", name):
            contender.save()
        probe = state.trained[-1].detach()
        probe = probe.to_local() if layout == "FSDP2" else probe
        expected = probe.clone()
        probe.zero_()
        with timing("Resume", name):
            contender.load()
        assert probe.equal(expected), f"{name} did not load"
        clear()
    if size != RANKS[-1]:
        return results.plain()
    for name, policy in ((ALL, {"write_on": "all"}), (MAIN, {})):
        manager = remote.manager(state, server, async_save=True, **policy)
        with timing(SNAPSHOT, name):
            manager.save(0)
        manager.close()
        clear()
    return results.plain()


def cluster(results, root, repeats):
    """Whatever one link carries is slow, and varies little, so that is timed only once."""
    with remote.minio(root) as server, ExitStack() as stack:
        links = [stack.enter_context(link(server, LINK_BYTES_PER_S)) for _ in range(RANKS[-1])]
        environment = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        for layout in LAYOUTS:
            for size in RANKS:
                arguments = links, server, environment, layout, repeats
                results.add_ranks(launch(on_rank, *arguments, size=size, limit_s=3600))
