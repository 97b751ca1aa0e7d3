"""Damaged files, and files whose checksums are right and whose contents are not."""

import random
import struct
import zipfile
from collections import Counter, OrderedDict, deque
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import ckptmgr
from ckptmgr import CheckpointError, DamagedError
from ckptmgr.archive import limits, zipformat
from ckptmgr.serialization import pickle_scan, pickling
from ckptmgr.serialization.indexing import build_index
from tests.formats.writers import save_dcp, save_legacy
from tests.helpers import Training, assert_same, counting, data_start, numbers, run_python
from tests.trials import figure, rounds

pytestmark = pytest.mark.slow

DATA = {"w": [torch.arange(3000.0) + 1, torch.arange(5) + 1], "array": np.ones(3), "n": deque([1])}


def harm(rng, good, position):
    data, kind = bytearray(good), rng.choice(["flip", "flip", "cut", "zero"])
    if kind == "flip":
        data[position] ^= 1 << rng.randrange(8)
    elif kind == "cut":
        del data[position:]
    else:
        block = data[position : position + rng.choice([4, 16, 512, 4096])]
        data[position : position + len(block)] = bytes(len(block))
    return data


def test_no_damage_gives_a_wrong_load(tmp_path):
    path, rng, outcomes = tmp_path / "a", random.Random(0), Counter()
    ckptmgr.save(DATA, path)
    good, frame = path.read_bytes(), set(range(path.stat().st_size))
    with zipfile.ZipFile(path) as archive:
        for record in archive.infolist():
            start = data_start(path, record.filename)
            frame -= set(range(start, start + record.file_size))
    targets = sorted(frame), range(len(good))
    for index in range(rounds(2000, 10_000)):
        path.write_bytes(harm(rng, good, rng.choice(targets[index % 2])))
        try:
            assert_same(ckptmgr.load(path), DATA)
            outcomes["loaded exactly"] += 1
        except DamagedError:
            outcomes["refused as damaged"] += 1
    assert outcomes["refused as damaged"] > outcomes["loaded exactly"]
    figure(f"damage: {dict(outcomes)}")


def rezip(path, records):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            archive.writestr(zipfile.ZipInfo(name), data)


def mutate(rng, good):
    data = bytearray(good)
    for _ in range(rng.choice([1, 1, 2, 8])):
        start, other = rng.randrange(len(data) + 1), rng.randrange(len(good))
        edge = rng.choice([b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0", b"-", b"9" * 30, b"[", b"null"])
        new = rng.choice([rng.randbytes(1), b"", edge, good[other : other + rng.randrange(40)]])
        data[start : start + rng.choice([0, 1, len(new), rng.randrange(20)])] = new
    return bytes(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", ["the zip", "data.pkl", "ckptmgr.json"])
def test_fuzzing_gives_only_our_own_errors(tmp_path, target):
    rng, outcomes = random.Random(target), Counter()
    (training := Training()).step()
    manager = training.manager(tmp_path, keep=ckptmgr.Keep(metric="m"))
    path = tmp_path / "checkpoint-0.pth"
    manager.save(0, metrics={"m": 1})
    good = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    for index in range(rounds(400, 10_000)):
        if target == "the zip":
            path.write_bytes(good[:-2000] + mutate(rng, good[-2000:]))
        else:
            name = f"archive/{target}"
            rezip(path, records | {name: mutate(rng, records[name])})
        try:
            manager.best()
            ckptmgr.load(path, keys=["model"] if index % 2 else None)
            manager.resume(skip=["optimizer", "scheduler", "scaler", "rng"])
            outcomes["loaded"] += 1
        except CheckpointError as error:
            outcomes[type(error).__name__] += 1
    assert outcomes["DamagedError"] > 0
    figure(f"fuzzing {target}: {dict(outcomes)}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["legacy", "strangers", "safetensors", "dcp"])
def test_fuzzing_other_formats_gives_only_our_own_errors(tmp_path, kind):
    rng, outcomes, path = random.Random(kind), Counter(), tmp_path / "a"
    weights = (model := torch.nn.Linear(2, 2)).state_dict()
    data = {"model": weights, "epoch": 1}
    if kind == "safetensors":
        ckptmgr.save_safetensors(weights, path, metadata={"a": [1]})
    elif kind == "dcp":
        save_dcp(data, tmp_path)
        path = tmp_path / ".metadata"
    else:
        others = [np.ones(2), np.float32(1), OmegaConf.create({"a": [1]}), model]
        save_legacy(data | {"more": others if kind == "strangers" else None}, path)
    good, source = path.read_bytes(), tmp_path if kind == "dcp" else path
    for _ in range(rounds(300, 10_000)):
        path.write_bytes(mutate(rng, good))
        try:
            ckptmgr.load(source)
            ckptmgr.load_weights(model, source)
            outcomes["loaded"] += 1
        except CheckpointError as error:
            outcomes[type(error).__name__] += 1
    assert outcomes["DamagedError"] > 0
    figure(f"fuzzing {kind}: {dict(outcomes)}")


def with_pickle(data):
    return lambda path: rezip(path, {"a/data.pkl": b"\x80\x02" + data + b"."})


def with_directory(size, entries, count=None):
    """A sparse file with `size` bytes in which there is nothing, and then a directory."""

    def write(path):
        tail = bytearray(zipformat.directory(entries, size))
        if count:  # all of the file is said to be directory
            struct.pack_into("<4Q", tail, -74, count, count, size, 0)
        with open(path, "wb") as file:
            file.seek(size)
            file.write(tail)

    return write


def entry(name, size):
    return [zipformat.DirectoryEntry(b"archive/" + name, 0, size, 1)]


def deflated_zeros(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(100 << 20))


DOUBLING = b"]q\0" + b"h\0h\0\x86q\0" * 80
# Each list is put into the one before while it is still empty.
FILLED_LATE = b"]q\0" + b"".join(b"(]q%ch%ceh%c" % (n, n, n) for n in range(1, 80)) + b"h\0"
BOMBS = {
    "count of records": with_directory(1 << 30, [], count=3_000_000),
    "directory's size": with_directory(1 << 30, [], count=1),
    "metadata's size": with_directory(1 << 30, entry(b"ckptmgr.json", (1 << 30) - 99)),
    "pickle's size": with_directory(1 << 31, entry(b"data.pkl", (1 << 31) - 99)),
    "overlaps": with_directory(99, entry(b"data.pkl", 1 << 50)),
    "nesting": with_pickle(b"})" + b"\x85" * 1_000_000 + b"Ns"),
    "count of values": with_pickle(DOUBLING),
    "holds itself": with_pickle(b"]q\0h\0a"),
    "count of values,": with_pickle(FILLED_LATE),
    "decompressed size": deflated_zeros,
    "memo index": with_pickle(b"Nr\xff\xff\xff\x7f"),
    "IndexError": with_pickle(b"\x8e" + (1 << 40).to_bytes(8, "little")),
    "does not unpickle": with_pickle(b"cbuiltins\nbytearray\n\x8a\x06\0\0\0\0\0\1\x85R"),
}
UNDER_A_CAP = """
import resource, sys, psutil, ckptmgr, ckptmgr.files
from ckptmgr.storage.local import LocalFolder
LocalFolder.workers = 1  # threads reserve address space
cap = psutil.Process().memory_info().vms + (100 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        ckptmgr.load(path)
    except ckptmgr.CheckpointError as error:
        print(str(error).replace(path, ""))
"""


def test_a_file_past_a_limit_or_its_own_size_is_refused_under_a_memory_cap(tmp_path):
    paths = [tmp_path / str(index) for index in range(len(BOMBS))]
    for path, write in zip(paths, BOMBS.values(), strict=True):
        write(path)
    result = run_python(UNDER_A_CAP, *paths, timeout=120)
    assert result.returncode == 0, result.stderr
    for reason, line in zip(BOMBS, result.stdout.splitlines(), strict=True):
        assert reason in line


def test_save_refuses_what_load_would(tmp_path, monkeypatch):
    nested = {"leaf": torch.zeros(2).to_sparse()}
    for _ in range(50):
        nested = Counter(a=nested)
    ckptmgr.save(nested, tmp_path / "deepest")
    assert_same(ckptmgr.load(tmp_path / "deepest"), nested)
    with pytest.raises(CheckpointError, match="nests over 50 deep"):
        ckptmgr.save([nested], tmp_path / "a")
    monkeypatch.setattr("ckptmgr.archive.writer.MAX_RECORDS", 5)
    with pytest.raises(CheckpointError, match="count of records is 7, and at most 5"):
        ckptmgr.save(list(torch.arange(3)), tmp_path / "a")


def nested_in(wrap, levels, inner):
    for _ in range(levels):
        inner = wrap(inner)
    return inner


def with_attribute(value):
    (holder := OrderedDict()).hidden = value
    return holder


PAST_A_LIMIT = {
    "a repeated shape": ("count of values", lambda: [torch.Size(range(5000))] * 5000),
    "deep attributes": (
        "nesting",
        lambda: nested_in(lambda x: with_attribute(nested_in(lambda y: [y], 45, x)), 5, 0),
    ),
}


@pytest.mark.parametrize(
    ("kind", "policy"),
    [
        ("a repeated shape", {}),
        ("a repeated shape", {"sharded": True}),
        ("deep attributes", {"async_save": True}),
    ],
)
def test_a_run_is_not_pruned_for_state_that_it_could_not_resume(tmp_path, kind, policy):
    limit, make = PAST_A_LIMIT[kind]
    manager, box = counting(tmp_path, 10_000, keep=ckptmgr.Keep(last=1), **policy)
    manager.save(0)
    box["value"] = make()
    with pytest.raises(CheckpointError, match=f"state to be saved is past a limit.*{limit}"):
        manager.save(1), manager.wait()
    assert numbers(manager) == [0]
    assert counting(tmp_path, 10_000)[0].resume() == 1
    with pytest.raises(CheckpointError, match=limit):
        ckptmgr.save(box, tmp_path / "free")
    assert not (tmp_path / "free").exists()


def every_kind_of_leaf():
    per_channel = torch.eye(2), torch.ones(2), torch.zeros(2), 0, torch.qint8
    tensors = [
        torch.ones([1] * 25),
        torch.eye(2).to_sparse_csr(),
        torch.nn.Parameter(torch.ones(1)),
    ]
    others = [None, 1, "a", b"", b"b", 1j, torch.Size([1] * 40), torch.device("cpu"), {1}]
    return st.sampled_from([*others, *tensors, torch.quantize_per_channel(*per_channel)])


WRAPS = [list, tuple, deque, with_attribute, lambda items: Counter(dict(enumerate(items)))]


@pytest.mark.filterwarnings("ignore")
@given(
    st.recursive(
        st.deferred(every_kind_of_leaf),
        lambda inner: st.builds(
            lambda wrap, items, repeats: wrap(items * repeats),
            *(st.sampled_from(WRAPS), st.lists(inner, max_size=3), st.integers(1, 3)),
        ),
        max_leaves=6,
    )
)
def test_the_saves_quick_bound_is_never_below_what_the_reader_measures(value):
    indexed = build_index([value])
    data = pickling.pickle_tree(indexed.tree, {e: str(n) for n, e in enumerate(indexed.tensors)})
    depth, values = pickling._bound(indexed.tree, 0, {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pickle_scan, "most_values", lambda size: values)
        patch.setattr(pickle_scan, "MAX_NESTING", depth)
        patch.setattr(limits, "MAX_NESTING", depth)
        assert pickle_scan.scan_pickle(data, "it").end == len(data)


@pytest.mark.parametrize("is_rebound", [False, True])
def test_a_tensor_cannot_hide_a_value_that_is_too_large(tmp_path, is_rebound):
    """Tensors are scanned in one step, which must count what they refer to all the same."""
    ckptmgr.save([torch.ones(1) for _ in range(100)], tmp_path / "a")
    with zipfile.ZipFile(tmp_path / "a") as archive:
        data = archive.read("archive/data.pkl")
    *_, last = pickle_scan._TENSOR.finditer(data)
    put_hooks, get_hooks = b"q" + last[11][1:], last[11]
    doubled = b"N" + put_hooks + (get_hooks + b"\x86" + put_hooks) * 22 + b"0"
    twice = b"tq\xffh\xff\x86."  # the list's items, as a tuple that is held two times
    crafted = data[: last.start()] + doubled * is_rebound + last[0] + twice
    refusal = pytest.raises(CheckpointError, match="count of values")
    with refusal if is_rebound else nullcontext():
        pickle_scan.scan_pickle(crafted, "a")
