import dataclasses
import enum
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager
from tests.helpers import assert_same


class Phase(enum.Enum):
    WARM = "warm"
    MAIN = "main"


@dataclasses.dataclass(frozen=True)
class Frozen:
    lr: float


class Model(pydantic.BaseModel):
    lr: float


Pair = namedtuple("Pair", "a b")

# What is saved, and what a bare torch.load sees.
CONVERSIONS = [
    (np.float64(0.1), 0.1),
    (np.float32(0.5), 0.5),
    (np.int8(3), 3),
    (np.bool_(True), True),
    (np.arange(4, dtype=np.uint32), torch.arange(4).to(torch.uint32)),
    (np.arange(4, dtype=">i2")[::-1], torch.tensor([3, 2, 1, 0], dtype=torch.int16)),
    (np.array(2.0), torch.tensor(2.0, dtype=torch.float64)),
    (np.array(["cat", "dog"]), ["cat", "dog"]),
    (Path("a/b"), "a/b"),
    (Phase.MAIN, "main"),
    ({Phase.WARM: Path("x"), (1, np.int64(2)): 3}, {"warm": "x", (1, 2): 3}),
    (deque([1, np.int64(2)], maxlen=3), [1, 2]),
    (defaultdict(list, a=[deque([1])]), {"a": [[1]]}),
    (frozenset({Phase.WARM}), {"warm"}),
    (Namespace(out=Path("x")), {"out": "x"}),
    *((same, same) for same in (b"", bytearray(), 1j, Counter(a=2), torch.Size([2]), 2**2000)),
    *((same, same) for same in (torch.bfloat16, torch.device("cuda:1"), torch.strided, {b""})),
]


@pytest.mark.parametrize(("value", "stored"), CONVERSIONS, ids=lambda v: type(v).__name__)
def test_torch_loads_plain_data_and_we_load_what_it_was(tmp_path, value, stored):
    ckptmgr.save({"x": value}, tmp_path / "a")
    assert_same(torch.load(tmp_path / "a"), {"x": stored})
    assert_same(ckptmgr.load(tmp_path / "a"), {"x": value})

    CheckpointManager(tmp_path, state={"box": {"x": value}}).save(0)
    CheckpointManager(tmp_path, state={"box": (box := {})}).resume()
    assert_same(box, {"x": value})


def test_deques_and_defaultdicts_go_on_working_after_a_resume(tmp_path):
    def build():
        return {"nested": defaultdict(lambda: defaultdict(lambda: 7))}

    box = build() | {"recent": deque([1, 2], maxlen=2), "counts": defaultdict(int)}
    box["nested"]["a"]["b"] = 1
    CheckpointManager(tmp_path, state={"box": box}).save(0)
    CheckpointManager(tmp_path, state={"box": (box := build())}).resume()
    assert box["recent"].maxlen == 2
    assert box["counts"]["new"] == 0
    assert box["nested"]["a"]["b"] == 1
    assert box["nested"]["a"]["c"] == 7
    assert box["nested"]["z"]["z"] == 7


@pytest.mark.parametrize("make", [Frozen, Model, lambda lr: Pair(lr, lr)])
def test_a_class_that_the_file_cannot_name_comes_from_the_live_state(tmp_path, make):
    CheckpointManager(tmp_path, state={"box": {"x": make(lr=0.5)}}).save(0)
    CheckpointManager(tmp_path, state={"box": (box := {"x": make(lr=0.0)})}).resume()
    assert_same(box, {"x": make(lr=0.5)})


def test_omegaconf_containers_are_stored_resolved(tmp_path):
    ckptmgr.save(OmegaConf.create({"b": 0.9, "betas": ["${b}", 0.99]}), tmp_path / "a")
    assert_same(torch.load(tmp_path / "a"), {"b": 0.9, "betas": [0.9, 0.99]})


def loop():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (print, r"obj\['a'\]\[1\]: a builtin_function_or_method is not plain data"),
        (torch.nn.ReLU(), "a ReLU is not plain data"),
        (np.array([None]), "ndarray of object"),
        (2**3000, "no int over 2039 bits"),
        ({object(): 1}, r"a key of obj\['a'\]\[1\]"),
        ({Phase.WARM: 1, "warm": 2}, "same plain value"),
        (loop(), "holds itself"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_with_its_key_path(tmp_path, value, message):
    with pytest.raises(CheckpointError, match=message):
        ckptmgr.save({"a": [0, value]}, tmp_path / "a")


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
TREES = st.recursive(
    KEYS | st.floats() | st.sets(st.integers()) | st.integers(0, 3).map(torch.arange),
    lambda inner: (
        st.lists(inner).flatmap(lambda x: st.sampled_from([x, tuple(x), deque(x)]))
        | st.dictionaries(KEYS, inner).flatmap(lambda x: st.sampled_from([x, OrderedDict(x)]))
    ),
    max_leaves=12,
)


@pytest.mark.slow
@given(TREES)
def test_whatever_save_accepts_loads(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "tree"
    ckptmgr.save(tree, path)
    torch.load(path)
    assert_same(ckptmgr.load(path), tree)
