import copy
import threading
from types import MethodType

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from ckptmgr import CheckpointError
from ckptmgr.deploy.copying import private_copy
from tests.deploy.models import TwoInputs, needs_torchscript
from tests.helpers import assert_same

pytestmark = pytest.mark.libraries


def compile_forward(module):
    module.forward = torch.compile(module.forward, backend="eager")
    return module


def compile_in_place(module):
    module.compile(backend="eager")
    return module


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        checkpoint_wrapper,
        lambda module: torch.compile(module, backend="eager"),
        compile_forward,
        compile_in_place,
        nn.utils.weight_norm,
        nn.utils.parametrizations.weight_norm,
        pytest.param(lambda module: torch.jit.script(module), marks=needs_torchscript),
    ],
)
def test_a_copy_shares_nothing_and_has_no_wrappers(wrap):
    layer, x = nn.BatchNorm1d(4), torch.randn(5, 4)
    plain = copy.deepcopy(nn.Sequential(layer))
    model = nn.DataParallel(nn.Sequential(wrap(layer)))
    model.module.last = [x * layer.bias]  # part of a graph, which deepcopy refuses
    before = copy.deepcopy(model.state_dict())

    twin = private_copy(model)
    torch.testing.assert_close(twin(x), plain(x))
    assert [name for name in twin.state_dict() if "module" in name or "_orig_mod" in name] == []
    assert twin[0].num_batches_tracked == 1
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter.zero_()
    assert_same(model.state_dict(), before)


def test_ties_and_the_users_hooks_are_kept():
    model = TwoInputs()
    model.mix.register_forward_hook(lambda module, inputs, output: output * 0)
    twin = private_copy(model)
    assert twin.head.weight is twin.embed.weight is not model.embed.weight
    assert not twin.mix(torch.ones(4)).any()


def test_a_patched_forward_runs_the_copy():
    model = nn.Linear(4, 2, bias=False)
    original = model.forward
    model.forward = MethodType(lambda self, x: original(x) + 1, model)
    twin = private_copy(model)
    nn.init.zeros_(twin.weight)
    assert twin(torch.ones(4)).tolist() == [1, 1]


def test_what_cannot_be_copied():
    with pytest.raises(CheckpointError, match="weight has no values yet"):
        private_copy(nn.LazyLinear(3))
    with pytest.raises(CheckpointError, match="must be a torch.nn.Module"):
        private_copy({})
    (model := nn.Linear(1, 1)).lock = threading.Lock()
    with pytest.raises(CheckpointError, match="Cannot copy the model.*lock"):
        private_copy(model)


def test_a_closure_in_the_copy_refers_to_the_copy():
    model, x = nn.Module(), torch.randn(5, 4)
    model.norm, model.seen = nn.BatchNorm1d(4), []
    model.steps = [lambda x: model.norm(x), lambda x, norm=model.norm: norm(x)]
    model.norm.register_forward_hook(lambda *arguments: model.seen.append(1))
    twin = private_copy(model)
    for step in twin.steps:
        step(x)
    assert twin.norm.num_batches_tracked == 2
    assert twin.seen == [1, 1]
    assert model.norm.num_batches_tracked == 0
    assert model.seen == []
