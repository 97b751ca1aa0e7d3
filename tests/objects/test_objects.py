import random
from collections import deque

import numpy as np
import pytest
import torch

from ckptmgr import CheckpointError, CheckpointManager, MismatchError
from tests.helpers import assert_same

pytestmark = pytest.mark.usefixtures("either_read")


def test_containers_and_tensors_are_restored_in_place(tmp_path):
    def build(value):
        return {
            "tensor": torch.nn.Parameter(torch.full((2,), value)),
            "array": np.full(2, value),
            "list": [value] * int(value),
            "deque": deque([value], maxlen=2),
            "set": {value},
            "dict": {str(value): 1, "inner": {"tensor": torch.full((2,), value)}},
        }

    CheckpointManager(tmp_path, state=build(3.0)).save(0)
    state = build(1.0)
    inner = state["dict"]["inner"]["tensor"]
    CheckpointManager(tmp_path, state=state).resume()
    assert_same(state, build(3.0))
    assert state["dict"]["inner"]["tensor"] is inner


def test_one_live_tensor_in_two_places_takes_both_saved_values(tmp_path):
    CheckpointManager(tmp_path, state={"pair": [torch.tensor(1), torch.tensor(2)]}).save(0)
    CheckpointManager(tmp_path, state={"pair": (pair := [torch.tensor(0)] * 2)}).resume()
    assert pair == [1, 2]


def test_a_container_that_starts_with_the_models_tensors_does_not_overwrite_them(tmp_path):
    def build():
        model, zero = torch.nn.Linear(1, 1), torch.zeros(())
        state = {"best": model.state_dict(), "a": {"x": zero}, "b": {"x": zero}, "net": model}
        return state | {"own": [model.weight]}

    saved, resumed = build(), build()
    saved["best"].update(weight=torch.full((1, 1), 7.0))
    saved["b"]["x"] = torch.ones(())
    CheckpointManager(tmp_path, state=saved).save(0)
    CheckpointManager(tmp_path, state=resumed).resume()
    assert resumed["own"][0] is resumed["net"].weight
    assert_same(resumed.pop("net").state_dict(), saved.pop("net").state_dict())
    assert_same(resumed, saved)


def test_a_nested_parameter_is_restored_or_refused_but_never_replaced(tmp_path):
    def build(*values):
        return {"box": {"pair": (torch.nn.Parameter(torch.tensor(values)), "label")}}

    CheckpointManager(tmp_path, state=build(1.0)).save(0)
    parameter = (state := build(0.0))["box"]["pair"][0]
    CheckpointManager(tmp_path, state=state).resume()
    assert state["box"]["pair"][0] is parameter
    assert parameter == 1
    with pytest.raises(MismatchError, match=r"Parameter of shape \(2,\) at pair.0"):
        CheckpointManager(tmp_path, state=build(0.0, 0.0)).resume()


DRAWS = {
    "torch": (
        lambda: torch.Generator().manual_seed(1),
        lambda g: torch.rand(1, generator=g).item(),
    ),
    "python": (lambda: random.Random(1), lambda g: g.gauss()),
    "numpy": (lambda: np.random.default_rng(1), lambda g: g.random()),
    "philox": (lambda: np.random.Generator(np.random.Philox(1)), lambda g: g.random()),
    "legacy": (lambda: np.random.RandomState(1), lambda g: g.randn()),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_a_generator_goes_on_where_it_was(tmp_path, kind):
    make, draw = DRAWS[kind]
    draw(saved := make())
    CheckpointManager(tmp_path, rank_state={"g": saved}).save(0)
    CheckpointManager(tmp_path, rank_state={"g": (resumed := make())}).resume()
    assert draw(resumed) == draw(saved) != draw(make())


def test_the_global_streams_go_on_unless_skipped(tmp_path):
    def draw():
        return random.gauss(), np.random.randn(), torch.randn(1).item()

    draw()
    (manager := CheckpointManager(tmp_path)).save(0)
    expected = draw()
    manager.resume(skip=["rng"])
    assert not set(draw()) & set(expected)
    manager.resume()
    assert draw() == expected


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (torch.zeros(2), torch.zeros(3), r"expected a Tensor of shape \(3,\), found .* \(2,\)"),
        ([1], {}, "expected a dict, found a list"),
        (random.Random(), np.random.default_rng(), "another kind of generator"),
    ],
)
def test_state_of_another_shape_or_kind_does_not_fit(tmp_path, saved, live, message):
    CheckpointManager(tmp_path, state={"x": saved}).save(0)
    with pytest.raises(MismatchError, match=message):
        CheckpointManager(tmp_path, state={"x": live}).resume()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"state": {"step": 3}}, "'step' is a bare int, which resume.. cannot change in place"),
        ({"state": {"epoch": {}}}, "cannot use the name 'epoch'"),
        ({"state": {"a": {}}, "rank_state": {"a": {}}}, "rank_state cannot use the name 'a'"),
        ({"state": [1]}, "state must map names to objects"),
        ({"state": {"a": {"f": iter([])}}}, r"Cannot save a\['f'\]"),
        ({"model": {"weight": 1}}, "model must be a torch.nn.Module, not a dict"),
        ({"optimizer": []}, "optimizer must be an object with state_dict"),
        ({"optimizer": torch.optim.SGD}, "not the class SGD"),
    ],
)
def test_what_cannot_be_carried_is_refused_when_the_manager_is_built(tmp_path, keywords, message):
    with pytest.raises(CheckpointError, match=message):
        CheckpointManager(tmp_path, **keywords)
