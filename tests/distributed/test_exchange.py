"""Tensors on their way between ranks: in the background, by the fallback, and when a rank fails."""

import os
import signal
import socket
import threading

import pytest
import torch
import torch.distributed as dist

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, DivergedError, RankError
from ckptmgr.archive.buffers import BufferPool
from ckptmgr.distributed import exchange, routes
from ckptmgr.index.holders import Grid
from ckptmgr.index.shards import part_of
from ckptmgr.loading import stored
from ckptmgr.storage import reach
from tests.distributed.launch import MODES, collect_codes, in_small_pieces, launch, through_a_relay
from tests.distributed.layouts import Job, assert_equal, by_name
from tests.helpers import numbers
from tests.s3_server import free_port

pytestmark = pytest.mark.processes


def train_during_the_exchange(rank, root):
    in_small_pieces()
    may_send, start = threading.Event(), routes.Links.start
    routes.Links.start = lambda *arguments: (may_send.wait(), start(*arguments))[1]
    for layout in ("fsdp2", "ddp"):
        for mode in ("main", "all"):
            (job := Job(layout)).step()
            expected = job.whole()
            with job.manager(root / layout / mode, async_save=True, **MODES[mode]) as manager:
                may_send.clear()
                path = manager.save(0)
                job.step()  # no byte has moved yet
                may_send.set()
                job.step(3)
            assert_equal(by_name(torch.load(path)), expected)


def test_a_background_save_returns_before_any_byte_moves_and_training_goes_on(tmp_path):
    launch(train_during_the_exchange, tmp_path, size=3)


def count_buffers(rank, root):
    in_small_pieces()
    fresh, take = [], BufferPool.take
    BufferPool.take = lambda pool: (pool._free or fresh.append(1), take(pool))[1]
    state = {"weights": torch.arange(2_000_000.0)}
    with CheckpointManager(root, state=state, async_save=True) as manager:
        path = manager.save(0)
    assert torch.equal(ckptmgr.load(path)["weights"], state["weights"])
    return len(fresh) * 8192 / state["weights"].nbytes


def test_the_only_writer_holds_its_share_of_the_replicas_and_a_few_buffers(tmp_path):
    assert launch(count_buffers, tmp_path, size=3) == pytest.approx([1 / 3] * 3, abs=0.02)


def without_links(rank, root):
    in_small_pieces()
    said = collect_codes()
    if rank == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"
    (job := Job("fsdp2")).step()
    expected = job.whole()
    with job.manager(root, write_on="all", async_save=True, timeout=6) as manager:
        manager.save(0)
        path = manager.save(1)
        job.step()
        manager.resume()
    assert_equal(by_name(torch.load(path)), expected)
    assert_equal(job.whole(), expected)
    return said


def test_if_gloo_cannot_connect_that_is_said_once_and_the_jobs_group_serves(tmp_path):
    assert launch(without_links, tmp_path) == [["no-gloo-group"], []]


def fail_in_the_midst(rank, root, relay):
    in_small_pieces()
    if relay:
        through_a_relay()
    (job := Job("fsdp2")).step()
    pack = exchange.Exchange._pack
    for mode in ("main", "all"):
        for async_save in (False, True):
            manager = job.manager(
                root / f"{mode} {async_save}", async_save=async_save, **MODES[mode]
            )
            if rank == 2:
                exchange.Exchange._pack = lambda *arguments: 1 / 0
            with pytest.raises(CheckpointError, match="ZeroDivisionError"):
                (manager.save(0), manager.wait())
            exchange.Exchange._pack = pack
            values = job.model.embed.weight.to_local().detach()
            before = values[0, 0].item()
            values[0, 0] = torch.nan if rank == 1 else before
            with pytest.raises(DivergedError):
                (manager.save(1), manager.wait())
            values[0, 0] = before
            manager.save(2)
            manager.close()
            assert numbers(manager) == [2]
            job.step()  # the job's own group is still in step


@pytest.mark.parametrize("relay", [False, True])
def test_a_failure_in_the_exchange_reaches_every_rank_and_the_next_save_works(tmp_path, relay):
    launch(fail_in_the_midst, tmp_path, relay, size=3)


def stop_in_the_midst(rank, root, call, number, relay):
    in_small_pieces()
    if relay:
        through_a_relay()
    (job := Job("fsdp2")).step()
    manager = job.manager(root, write_on="all", async_save=call == "background", timeout=30)
    manager.save(0)
    manager.wait()
    manager._coordinator.timeout_s = manager._coordinator.background.timeout_s = 2
    if rank == 1:
        exchange.Exchange._pack = lambda *arguments: os.kill(os.getpid(), number)
    with pytest.raises(RankError, match=r"^Rank 1 ") as caught:
        manager.resume() if call == "resume" else (manager.save(1), manager.wait())
    assert "solo" not in str(caught.value)
    return numbers(manager)


@pytest.mark.parametrize(
    ("call", "number", "relay"),
    [
        ("save", signal.SIGKILL, False),
        ("background", signal.SIGSTOP, False),
        ("resume", signal.SIGSTOP, False),
        ("save", signal.SIGSTOP, True),
    ],
)
def test_a_rank_that_dies_or_freezes_while_bytes_pass_is_named(tmp_path, call, number, relay):
    arguments = tmp_path, call, number, relay
    assert launch(stop_in_the_midst, *arguments, size=3, survivors=2, limit_s=45) == [[0], [0]]


def kinds_of_parts(rank):
    def is_rule(layout):
        return all(isinstance(part_of(p, rank), Grid) for p in Job(layout).model.parameters())

    dist.barrier()
    return [is_rule(layout) for layout in ("fsdp2", "hsdp", "2d")]


def test_the_usual_layouts_are_rules_even_with_uneven_shards():
    assert launch(kinds_of_parts, size=4) == [[True] * 3] * 4


def resume_from_s3(rank, url, options, silent_port):
    def build(value, **more):
        state = {"weights": torch.full((12 << 20,), value)}
        return state, CheckpointManager(url, state=state, storage_options=options | more)

    build(1.0)[1].save(0)
    said, read, probes = collect_codes(), [], []
    fetch, probe = stored.StoredTensors.read, reach._open
    reach._open = lambda *arguments: (probes.append(1), probe(*arguments))

    def counted(tensors, chunks):
        values = fetch(tensors, chunks)
        read.extend(each.nbytes for each in values.values())
        return values

    stored.StoredTensors.read = counted
    shares = []
    for endpoints in ({}, {1: free_port(), 2: silent_port}):
        more = {"endpoint_url": f"http://127.0.0.1:{endpoints[rank]}"} if rank in endpoints else {}
        state, manager = build(0.0, **more)
        manager.resume()
        shares.append(round(sum(read) / state["weights"].nbytes, 2))
        probes.clear()
        manager.resume()
        read.clear()
        assert state["weights"].unique().tolist() == [1]
    return shares, len(probes), said


def test_a_default_resume_reads_over_every_link_that_reaches_the_store(s3):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        results = launch(resume_from_s3, *s3, silent.getsockname()[1], size=3)
    assert results == [([0.33, 1], 0, []), ([0.33, 0], 0, []), ([0.33, 0], 0, [])]
