"""Numpy arrays of every layout and dtype, and bytes."""

import numpy as np
import pytest
import torch

import ckptmgr
from ckptmgr import CheckpointManager, MismatchError
from ckptmgr.serialization.plain import converting
from tests.distributed.launch import MODES, in_small_pieces, launch
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("error")

ROW = np.dtype([("done", "?"), ("state", "<f4", (3,)), ("name", "S2")])


def read_only(array):
    array.flags.writeable = False
    return array


def arrays(seed, folder, rows=360):
    """Return arrays that can be filled in place."""

    def table(dtype=np.float32):
        return np.random.default_rng(seed).integers(1, 100, (rows, 12)).astype(dtype)

    records = np.zeros(rows, ROW)
    records["state"] = table()[:, :3]
    mapped = np.memmap(folder / f"mapped{seed}", np.float32, "w+", shape=(rows, 12))
    mapped[:] = table()
    return {
        "plain": table(),
        "column-major": np.asfortranarray(table()),
        "stepped": table()[::2, 1::3],
        "reversed": table()[::-1, ::-1],
        "swapped": table(">f8"),
        "swapped scalar": np.array(seed, ">i4"),
        "field": records.copy()["state"],
        "records": records,
        "some records": records.copy()[::-2],
        "times": table("M8[s]"),
        "long long": table(np.ulonglong),
        "flags": table() > 50,
        "mapped": mapped,
    }


def others(seed, size=1 << 20):
    """Return the values that a resume replaces."""
    blob = np.random.default_rng(seed).bytes(size + 1)
    return {
        "read-only": read_only(np.arange(2100.0) + seed),
        "broadcast": np.broadcast_to(np.arange(3) + seed, (5, 3)),
        "empty": np.zeros((0, seed), ROW),
        "record": np.ones(1, ROW)[0],
        "time": np.datetime64(seed, "D"),
        "text": np.array([f"{seed}é"] * (size // 4)),
        "bytes": blob,
        "bytes again": blob,
        "array over bytes": np.frombuffer(blob, np.uint8),
        "bytearray": bytearray(blob),
    }


def plain(values):
    return {k: np.asarray(v) if isinstance(v, np.ndarray) else v for k, v in values.items()}


def test_save_and_load(tmp_path):
    saved = arrays(1, tmp_path) | others(1)
    ckptmgr.save(saved, tmp_path / "a")
    assert_same(ckptmgr.load(tmp_path / "a"), plain(saved))
    bare = torch.load(tmp_path / "a")
    for key in ("reversed", "swapped", "field", "read-only", "broadcast"):
        assert bare[key].tolist() == saved[key].tolist()
    assert bare["bytes"].numpy().tobytes() == saved["bytes"]


def assert_resumes(folder, seed=1, size=1 << 20, **policy):
    folder.mkdir(exist_ok=True)
    saved = arrays(seed, folder) | others(seed, size)
    expected = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in plain(saved).items()}
    with CheckpointManager(folder, state={"box": saved}, **policy) as manager:
        manager.save(0)
        saved["reversed"][:] = saved["plain"][:] = 0  # a background save has its own copy
    built = arrays(seed + 10, folder)
    for box in ({}, built | others(seed + 10, 1000)):
        CheckpointManager(folder, state={"box": box}, **policy).resume()
        assert_same(plain(box), expected)
        assert box["bytes"] is box["bytes again"]
    assert all(box[key] is built[key] for key in built)


@pytest.mark.parametrize("async_save", [False, True])
def test_a_resume_fills_in_place_what_fits(tmp_path, either_read, async_save):
    assert_resumes(tmp_path, async_save=async_save)


def resume_on_ranks(rank, root):
    in_small_pieces()
    converting._MOST_PICKLED_BYTES = 0
    for mode, policy in MODES.items():
        assert_resumes(root / mode, rank + 1, size=4000, async_save=mode == "main", **policy)


@pytest.mark.processes
def test_they_pass_between_ranks_in_pieces(tmp_path):
    launch(resume_on_ranks, tmp_path)


def test_a_few_bytes_are_bytes_to_torch_too_and_many_leave_the_pickle(tmp_path):
    blobs = [bytes([number]) * 100_000 for number in range(30)] + [b"short"]
    ckptmgr.save(blobs, tmp_path / "a")
    assert [type(each) for each in torch.load(tmp_path / "a")] == (
        [bytes] * 10 + [torch.Tensor] * 20 + [bytes]
    )
    assert ckptmgr.load(tmp_path / "a") == blobs


def test_a_read_only_array_is_kept_if_it_has_the_saved_values(tmp_path, either_read):
    def build(value):
        return {"table": read_only(np.full(3, value)), "box": [read_only(np.full(3, value))]}

    CheckpointManager(tmp_path, state=build(1)).save(0)
    inner = (live := build(1))["box"][0]
    CheckpointManager(tmp_path, state=live).resume()
    assert live["box"][0] is inner
    with pytest.raises(MismatchError, match="read-only"):
        CheckpointManager(tmp_path, state=build(2)).resume()


def test_a_secret_in_long_bytes_is_masked_in_args(tmp_path):
    args = {"command": b" " * 2_000_000 + b"--token SEKRET"}
    path = CheckpointManager(tmp_path, args=args).save(0)
    assert b"SEKRET" not in torch.load(path)["args"]["command"]
