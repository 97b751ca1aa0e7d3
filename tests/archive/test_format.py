import json
import os
import random
import shutil
import zipfile
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckptmgr
from ckptmgr.archive.buffers import BufferPool
from ckptmgr.archive.metadata import Metadata
from ckptmgr.archive.reader import ArchiveReader, read_archive
from ckptmgr.archive.writer import ArchiveWriter, Chunk, end_of, join_crcs, lay_out, pieces
from ckptmgr.storage import local
from tests.helpers import data_start, write_run


@given(sizes=st.lists(st.integers(0, 700), max_size=8), cuts=st.lists(st.floats(0, 1), max_size=3))
def test_records_survive_wherever_chunks_and_writers_cut_them(tmp_path_factory, sizes, cuts):
    expected = {f"data/{n}": random.Random(n).randbytes(size) for n, size in enumerate(sizes)}
    places = lay_out((name, len(data)) for name, data in expected.items())
    offsets, pool, written = range(0, end_of(places) + 1, 128), BufferPool(), {}
    pool.resize(128)
    bounds = [0, *sorted(int(cut * (len(offsets) - 1)) for cut in cuts), len(offsets)]
    spans = [offsets[start:stop] for start, stop in pairwise(bounds)]
    writers = [ArchiveWriter(places, span, pool) for span in spans]
    writers[-1].end_with({"data.pkl": b"."}, Metadata())

    def filled(offset):
        for index, piece, at in pieces(places, offset, buffer := pool.take()):
            piece[:] = expected[f"data/{index}"][at : at + len(piece)]
        return Chunk(offset, buffer)

    def sink(view, offset):
        written[offset] = bytes(view)

    for writer, span in zip(writers, spans, strict=True):
        writer.write(map(filled, span), sink, workers=3)
    crcs = join_crcs(writer.crcs for writer in writers)
    for writer in writers:
        writer.finish(crcs, sink, workers=3)
    path = tmp_path_factory.getbasetemp() / "chunks"
    path.write_bytes(b"".join(written[offset] for offset in sorted(written)))

    ours = read_archive(local.LocalFolder(str(path.parent)), path.name, ArchiveReader.read)
    with zipfile.ZipFile(path) as theirs:
        for name, data in (expected | {"data.pkl": b"."}).items():
            assert theirs.read(f"archive/{name}") == data
            assert ours[name] == data
            assert data_start(path, name) % 64 == 0


def test_the_metadata_is_strict_json_and_the_last_record(tmp_path):
    manager = write_run(tmp_path, [])
    path = manager.save(3, metrics={"loss": float("nan"), "top": float("-inf"), "acc": 0.5})
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        metadata = json.loads(archive.read(names[-1]), parse_constant=pytest.fail)
    assert names[-1] == "archive/ckptmgr.json"
    assert "archive/.format_version" not in names
    assert metadata["format"] == 3
    assert metadata["number"] == 3
    assert metadata["world_size"] == 1
    assert metadata["metrics"] == {"loss": "NaN", "top": "-Infinity", "acc": 0.5}
    assert metadata["versions"]["torch"] == torch.__version__
    assert repr(manager.checkpoints()[0].metrics) == "{'loss': nan, 'top': -inf, 'acc': 0.5}"


def test_listing_takes_at_most_two_small_reads_of_a_file(tmp_path, monkeypatch):
    tensors = {"box": [torch.zeros(1) for _ in range(2000)]}
    ckptmgr.CheckpointManager(tmp_path, state=tensors).save(0, metrics={"loss": 1})
    reads, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *a: (reads.append(len(a[1][0])), preadv(*a))[1])
    assert ckptmgr.list_checkpoints(tmp_path)[0].metrics == {"loss": 1}
    assert len(reads) == 2
    assert max(reads) <= 4096


@pytest.mark.slow
@pytest.mark.soak
def test_more_than_65535_records(tmp_path):
    ckptmgr.save(list(torch.arange(66_000)), tmp_path / "a")
    for load in (ckptmgr.load, torch.load):
        assert torch.equal(torch.stack(load(tmp_path / "a")), torch.arange(66_000))


@pytest.mark.slow
def test_a_record_and_an_offset_past_4_gib(tmp_path):
    free_memory = pytest.importorskip("psutil").virtual_memory().available
    if min(shutil.disk_usage(tmp_path).free, free_memory) < 6 << 30:
        pytest.skip("needs 6 GiB of memory and of disk")
    size, marks = (4 << 30) + 4099, [0, (2 << 30) + 1, (4 << 30) + 4098]
    big = torch.empty(size, dtype=torch.uint8)  # untouched pages take no memory
    big[marks] = torch.tensor([1, 2, 3], dtype=torch.uint8)
    ckptmgr.save({"big": big, "after": torch.arange(5)}, tmp_path / "a")
    for load in (ckptmgr.load, lambda path: torch.load(path, mmap=True)):
        data = load(tmp_path / "a")
        assert len(data["big"]) == size
        assert data["big"][marks].tolist() == [1, 2, 3]
        assert data["after"].tolist() == [0, 1, 2, 3, 4]
    (tmp_path / "a").unlink()
