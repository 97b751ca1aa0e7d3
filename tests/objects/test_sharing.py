"""What was one object at the save, or views of one array, is so after the load."""

import random
import sys
from collections import deque, namedtuple
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, MismatchError
from tests.distributed.launch import MODES, in_small_pieces, launch
from tests.helpers import assert_same, one_read

pytestmark = pytest.mark.usefixtures("either_read")

Transition = namedtuple("Transition", "state reward next_state")
ZEROS = {"array": np.zeros, "tensor": torch.zeros}
each_kind = pytest.mark.parametrize("zeros", ZEROS.values(), ids=ZEROS)


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def address(values):
    return values.ctypes.data if isinstance(values, np.ndarray) else values.data_ptr()


def over_the_same_addresses(tensor):
    """Return an array that must not be read, since the tensor may be on a device."""
    interface = {"version": 3, "typestr": f"|V{tensor.itemsize}", "shape": tuple(tensor.shape)}
    interface["strides"] = tuple(step * tensor.itemsize for step in tensor.stride())
    interface["data"] = tensor.data_ptr(), True
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def sharing(tree):
    """Return each place with the first that has the same object, or memory that overlaps."""
    first, spans, found = {}, [], []

    def visit(value, path):
        if isinstance(value, np.ndarray | torch.Tensor):
            array = over_the_same_addresses(value) if torch.is_tensor(value) else value
            for other_path, other in spans:
                if np.shares_memory(array, other):
                    found.append((path, other_path, address(array) - address(other)))
                    break
            spans.append((path, array))
        elif isinstance(value, tuple):
            for key, item in enumerate(value):
                visit(item, (*path, key))
        elif isinstance(value, list | dict | deque | set):
            found.append((path, first.setdefault(id(value), path)))
            if first[id(value)] == path and not isinstance(value, set):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    visit(item, (*path, key))

    visit(tree, ())
    return found


def assert_same_graph(actual, expected):
    assert_same(actual, expected)
    assert sharing(actual) == sharing(expected)


def graph(seed, length=6):
    """Return random containers that share each other, and arrays and tensors that have views."""
    draw = random.Random(seed)
    array = np.random.default_rng(seed).random((4, length))
    tensor = torch.from_numpy(array * 2).float()
    nodes = [array, tensor, array + 1, tensor + 1, {seed}]
    for table in (array, tensor):
        nodes += [table[draw.randrange(4)], table[:, draw.randrange(4)], table[1:3].T]
    for _ in range(8):
        items = draw.choices(nodes, k=3)
        kind = draw.choice([deque, tuple, lambda items: dict(enumerate(items))])
        nodes.append(kind(items))
    chosen = [array, tensor, *draw.choices(nodes, k=6), *nodes[-2:]]
    draw.shuffle(chosen)
    return dict(enumerate(chosen))


def resumed(directory, saved, live):
    CheckpointManager(directory, state=saved).save(0)
    CheckpointManager(directory, state=live).resume()


def test_any_graph_comes_back_whatever_the_script_has_built(tmp_path):
    for seed in range(8):
        saved = graph(seed)
        ckptmgr.save(saved, tmp_path / "free")
        assert_same_graph(ckptmgr.load(tmp_path / "free"), saved)
        CheckpointManager(
            tmp_path / str(seed), state={"box": saved, "own": Holder(graph(seed))}
        ).save(0)
        for box in ({}, graph(seed), graph(seed + 1), graph(seed + 2)):
            own = Holder()
            CheckpointManager(tmp_path / str(seed), state={"box": box, "own": own}).resume()
            assert_same_graph(box, saved)
            assert_same_graph(own.state, saved)


def test_frames_are_stored_once_and_two_buffers_share_them(tmp_path):
    frames = [np.full((84, 84), index, np.uint8) for index in range(51)]
    replay = deque(Transition(frames[at], 1.0, frames[at + 1]) for at in range(50))
    live = {"replay": deque(), "recent": Holder()}
    resumed(tmp_path, {"replay": replay, "recent": Holder(frames[-2:])}, live)
    assert_same_graph(live["replay"], replay)
    assert live["replay"][0].next_state is live["replay"][1].state
    assert live["replay"][-1].next_state is live["recent"].state[-1]
    path = tmp_path / "checkpoint-0.pth"
    assert path.stat().st_size < 60 * 84 * 84
    first, second, *_ = torch.load(path)["replay"]
    assert first[2] is second[0]


@pytest.mark.slow
@one_read
def test_each_further_transition_costs_the_same_and_keeps_its_types(tmp_path):
    def calls(length):
        frames = np.arange(length + 1.0)
        windows = [frames[at : at + 2] for at in range(length)]
        replay = deque(Transition(each, np.float32(1), each) for each in windows)
        replay[7] = Transition(None, Path("a"), 0)
        tally = count()
        sys.setprofile(lambda *_: next(tally))
        try:
            resumed(tmp_path / str(length), {"replay": replay}, {"replay": (live := deque())})
        finally:
            sys.setprofile(None)
        assert_same(live, replay)
        assert address(live[-1].state) == address(live[-2].next_state) + 8
        return next(tally)

    calls(10)
    few, more, most = map(calls, (1000, 1300, 1600))
    assert most - more < 1.1 * (more - few)  # a call for each pair would exceed it
    about = torch.load(tmp_path / "1000/checkpoint-0.pth")["ckptmgr"]["about"]
    assert [kind for _, kind, _ in about["replay"]["types"]] == ["items", "deque"]


@each_kind
@pytest.mark.parametrize("order", [1, -1])
def test_a_view_follows_its_array_and_never_writes_where_it_was_built(tmp_path, zeros, order):
    def build(row):
        table = zeros((4, 3))
        return dict([("cursor", {"row": table[row]}), ("data", {"table": table})][::order])

    saved = build(2)
    saved["data"]["table"][2] = 7
    live = build(0)
    table = live["data"]["table"]
    resumed(tmp_path, saved, live)
    assert live["data"]["table"] is table
    assert_same_graph(live, saved)


@each_kind
def test_views_that_are_as_they_were_built_stay_the_scripts(tmp_path, zeros):
    def build():
        table, line, columns = zeros((4, 3)), zeros(10), zeros((50, 4))
        views = [table[1], table, line[:6], line[4:], columns[:, 0], columns[:, 1]]
        return {"views": views, "registered": table[2]}

    saved = build()
    for number, view in enumerate(saved["views"]):
        view += number + 1
    live = build()
    views = list(live["views"])
    resumed(tmp_path, saved, live)
    assert list(map(id, live["views"])) == list(map(id, views))
    assert_same_graph(live, saved)


@pytest.mark.parametrize("make", [lambda: np.zeros(2), lambda: torch.zeros(2), lambda: [0]])
def test_values_that_the_run_took_apart_are_apart_even_if_they_are_equal(tmp_path, make):
    live = dict.fromkeys(["current", "best"], make())
    resumed(tmp_path, {"box": {"current": make(), "best": make()}}, {"box": live})
    live["current"][0] = 1
    assert live["best"][0] == 0


@dataclass
class Search:
    best: object
    current: object


@pytest.mark.parametrize("make", [lambda: np.zeros(2), lambda: [0]])
def test_the_value_that_the_run_gave_a_second_name_is_the_one_that_is_kept(tmp_path, make):
    search = Search(make(), make())
    manager = CheckpointManager(tmp_path, state={"search": search})
    search.best = search.current
    search.current[0] = 5
    manager.save(0)
    for number in (1, 2):
        search = Search(make(), current := make())
        manager = CheckpointManager(tmp_path, state={"search": search})
        manager.resume()
        manager.save(number)
        assert search.best is search.current is current
        assert current[0] == 5


def test_a_list_is_filled_in_place_where_only_its_second_place_is_built(tmp_path):
    episode = [np.ones(2)]
    live = {"all": [], "open": (mine := [])}
    resumed(tmp_path, {"box": {"all": [[1], episode], "open": episode}}, {"box": live})
    assert live["all"][1] is live["open"] is mine
    assert_same(mine, episode)


def test_a_shared_list_may_hold_an_object(tmp_path):
    def build(seed):
        inner = [random.Random(seed), seed]
        return {"a": inner, "b": inner}

    resumed(tmp_path, {"box": build(1)}, {"box": (live := build(2))})
    assert live["a"] is live["b"]
    assert (live["a"][0].random(), live["a"][1]) == (random.Random(1).random(), 1)


def test_parameters_stay_the_optimizers_though_the_file_has_them_tied(tmp_path):
    tied = nn.Parameter(torch.ones(2))
    live = [nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))]
    parameters = list(live)
    resumed(tmp_path, {"box": [tied, tied]}, {"box": live})
    assert list(map(id, live)) == list(map(id, parameters))
    assert_same(live, [tied, tied])


def test_a_refused_resume_leaves_arrays_as_they_were(tmp_path):
    CheckpointManager(tmp_path, state={"a": np.ones(3), "b": np.ones(3)}).save(0)
    with pytest.raises(MismatchError, match="b does not fit"):
        CheckpointManager(tmp_path, state={"a": (a := np.zeros(3)), "b": np.zeros(4)}).resume()
    assert not a.any()


@one_read
def test_a_part_of_a_file_keeps_the_types_of_what_it_shares_with_the_rest(tmp_path):
    inner = deque([np.ones(2), np.zeros(2)], maxlen=2)
    ckptmgr.save({"a": inner, "b": [inner, inner[0]]}, tmp_path / "a")
    assert_same_graph(ckptmgr.load(tmp_path / "a", keys="b"), {"b": [inner, inner[0]]})


def doubled(times):
    value = [np.ones(2), {"count": 1}]
    for _ in range(times):
        value = [value, value]
    return value


def assert_doubled(value, times):
    for _ in range(times):
        assert value[0] is value[1]
        value = value[0]
    assert_same(value, doubled(0))


def rank_graphs(rank):
    open_episode = []
    log = {"all": [[rank]] * rank + [open_episode], "open": open_episode, "rank": rank}
    equal_values = [np.ones(2)] * 2 if rank else [np.ones(2), np.ones(2)]
    return {"same": graph(0, 2000), "own": graph(rank + 1, 2000), "log": log, "equal": equal_values}


def share_on_ranks(rank, root):
    in_small_pieces()
    for mode, policy in MODES.items():
        state = rank_graphs(rank) | {"deep": [doubled(14), rank]}
        own = {"mine": graph(rank + 5, 2000)}
        CheckpointManager(root / mode, state=state, rank_state=own, **policy).save(0)
        live = {name: type(value)() for name, value in state.items()} | {"same": graph(9, 2000)}
        mine = {}
        CheckpointManager(root / mode, state=live, rank_state={"mine": mine}, **policy).resume()
        assert_doubled(live.pop("deep")[0], 14)
        assert_same_graph(live, rank_graphs(rank))
        assert_same_graph(mine, own["mine"])

        # Written out in full it would never end, which the file's limits rule out.
        endless = CheckpointManager(root / "endless", state={"a": [doubled(40), rank]}, **policy)
        with pytest.raises(CheckpointError, match="repeats included"):
            endless.save(0)


@pytest.mark.processes
@one_read
def test_every_rank_gets_back_what_it_shared_in_every_mode(tmp_path):
    launch(share_on_ranks, tmp_path)
    assert_same_graph(torch.load(tmp_path / "main/checkpoint-0.pth")["log"], rank_graphs(0)["log"])
