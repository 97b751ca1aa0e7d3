"""Modules that override one of torch's methods, and take fewer arguments than torch's does."""

import copy

import pytest
import torch
from torch import nn

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, MismatchError
from ckptmgr.testing import assert_exact_resume
from tests.helpers import assert_same

pytestmark = pytest.mark.usefixtures("either_read")

METHODS = [
    "named_parameters",
    "named_buffers",
    "named_modules",
    "named_children",
    "parameters",
    "buffers",
    "modules",
    "children",
    "state_dict",
    "load_state_dict",
    "train",
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.base = nn.Parameter(torch.arange(3.0), requires_grad=False)
        self.register_buffer("mean", torch.rand(3))

    def forward(self, inputs):
        return self.linear(inputs) + self.base - self.mean


def narrow(method):
    """Return a block whose `method` takes no option."""
    stock = getattr(nn.Module, method)
    if method == "load_state_dict":
        return type("Narrow", (Block,), {method: lambda self, state: stock(self, state)})()
    return type("Narrow", (Block,), {method: lambda self: stock(self)})()


def tensors(block):
    return [block.linear.weight, block.linear.bias, block.base, block.mean]


@pytest.mark.parametrize("place", ["root", "child", "in a dict"])
@pytest.mark.parametrize("method", METHODS)
def test_it_is_saved_and_resumed(tmp_path, caplog, method, place):
    def build(folder="run", **policy):
        block = narrow(method)
        model = {"root": block, "child": nn.Sequential(block), "in a dict": {"a": block}}[place]
        optimizer = torch.optim.Adam(tensors(block)[:2])
        objects = {"model": model, "optimizer": optimizer, "state": {"other": {"n": 0}}}
        return block, optimizer, CheckpointManager(tmp_path / folder, **objects, **policy)

    saved, saved_optimizer, manager = build(skip_frozen=True)
    manager.resume()
    saved(torch.rand(3)).sum().backward()
    saved_optimizer.step()
    saved.training = False  # so that a load must switch modes
    path = manager.save(0)

    block, optimizer, manager = build()
    assert manager.resume(skip=["other"]) == 1
    assert_same(tensors(block), tensors(saved))
    assert_same(optimizer.state_dict(), saved_optimizer.state_dict())
    assert block.training

    block, _, manager = build("new", init_from=path)
    manager.resume()
    assert_same(tensors(block), tensors(saved))
    assert not caplog.text


@pytest.mark.parametrize("method", METHODS)
def test_the_free_functions_and_the_self_test_take_it(tmp_path, method):
    saved = narrow(method)
    ckptmgr.save_safetensors(saved, tmp_path / "weights.safetensors")
    block = narrow(method)
    ckptmgr.load_weights(block, tmp_path / "weights.safetensors")
    assert_same(tensors(block), tensors(saved))

    def build(folder):
        model = narrow(method)
        manager = CheckpointManager(folder, model=model, model_ema=copy.deepcopy(model))
        return {"model": model, "manager": manager}

    assert_exact_resume(build, lambda run, _: run["model"].mean.add_(torch.rand(3)), steps=2)


def test_a_misfit_is_still_refused_before_anything_changes(tmp_path):
    CheckpointManager(tmp_path, model=nn.Linear(3, 3)).save(0)
    block = narrow("load_state_dict")
    before = copy.deepcopy(tensors(block))
    with pytest.raises(MismatchError, match="the module lacks weight"):
        CheckpointManager(tmp_path, model=block).resume()
    assert_same(tensors(block), before)


def test_a_training_loop_called_train_is_never_run(tmp_path):
    class Agent(Block):
        def train(self, loader):
            raise AssertionError("this is a whole training loop")

    saved = Agent()
    saved.training = False
    CheckpointManager(tmp_path, model=saved).save(0)
    agent = Agent()
    CheckpointManager(tmp_path, model=agent).resume()
    assert_same(tensors(agent), tensors(saved))
    assert "train" not in vars(agent)


def test_a_child_whose_keys_no_parent_could_load_is_refused_at_the_save(tmp_path):
    class Compact(Block):
        def state_dict(self):
            return {"mean": self.mean}

        def load_state_dict(self, state):
            self.mean.copy_(state["mean"])

    saved = Compact()
    with pytest.raises(CheckpointError, match=r"Cannot save inner .* in state="):
        CheckpointManager(tmp_path, model={"inner": saved}).save(0)
    CheckpointManager(tmp_path, state={"inner": saved}).save(0)
    block = Compact()
    CheckpointManager(tmp_path, state={"inner": block}).resume()
    assert_same(block.mean, saved.mean)
