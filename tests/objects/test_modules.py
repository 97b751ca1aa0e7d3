import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

from ckptmgr import CheckpointManager, MismatchError
from tests.helpers import assert_same

pytestmark = pytest.mark.usefixtures("either_read")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Linear(3, 3)  # really called that
        self.block = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))


def compiled(module):
    return torch.compile(module, backend="eager")


def inner(wrap):
    def apply(net):
        net.block = wrap(net.block)
        return net

    return apply


WRAPPERS = {
    "parallel": nn.DataParallel,
    "compiled parallel": lambda net: compiled(nn.DataParallel(net)),
    "parallel compiled": lambda net: nn.DataParallel(compiled(net)),
    "compiled block": inner(compiled),
    "checkpointed block": inner(checkpoint_wrapper),
    "all": lambda net: compiled(inner(lambda b: compiled(checkpoint_wrapper(b)))(net)),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_wrappers_leave_no_trace_in_the_file_and_stay_in_place(tmp_path, kind):
    expected = (net := Net()).state_dict()
    wrapped = WRAPPERS[kind](net)
    structure = list(wrapped.named_modules())
    path = CheckpointManager(tmp_path, model=wrapped).save(0)
    assert_same(torch.load(path)["model"], expected)
    assert torch.load(path)["model"]._metadata == expected._metadata
    assert list(wrapped.named_modules()) == structure

    target = (net := Net()).state_dict()
    CheckpointManager(tmp_path, model=WRAPPERS[kind](net)).resume()
    assert_same(target, expected)


def language_model(tied):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    if tied:
        model[1].weight = model[0].weight
    return model


def test_tied_weights_stay_tied(tmp_path):
    path = CheckpointManager(tmp_path, model=(saved := language_model(True))).save(0)
    CheckpointManager(tmp_path, model=(model := language_model(True))).resume()
    stored = torch.load(path)["model"]
    assert stored["0.weight"].data_ptr() == stored["1.weight"].data_ptr()
    assert model[1].weight is model[0].weight
    assert_same(model.state_dict(), saved.state_dict())


def test_untied_weights_do_not_load_into_tied_ones(tmp_path):
    CheckpointManager(tmp_path, model=language_model(False)).save(0)
    with pytest.raises(MismatchError, match="0.weight and 1.weight are tied here"):
        CheckpointManager(tmp_path, model=language_model(True)).resume()


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda: nn.BatchNorm1d(4), r"block.1.weight is \(3,\) in the file and \(4,\) here"),
        (nn.Identity, "the module lacks block.1.weight"),
        (lambda: nn.Sequential(nn.PReLU()), "the file lacks block.1.0.weight"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(tmp_path, last, message):
    CheckpointManager(tmp_path, model=Net()).save(0)
    net = Net()
    net.block[1] = last()
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(MismatchError, match=message):
        CheckpointManager(tmp_path, model=net).resume()
    assert_same(net.state_dict(), before)


def test_a_model_on_the_meta_device_is_refused(tmp_path):
    CheckpointManager(tmp_path, model=Net()).save(0)
    with pytest.raises(MismatchError, match="on the meta device"):
        CheckpointManager(tmp_path, model=Net().to("meta")).resume()


@pytest.mark.filterwarnings("ignore")
def test_modules_that_size_themselves_load(tmp_path):
    from torch.ao.quantization import PerChannelMinMaxObserver

    def build():
        old_style = nn.utils.weight_norm(nn.Linear(4, 4))  # which deepcopy fails on
        model = nn.Sequential(nn.LazyLinear(4), PerChannelMinMaxObserver(), old_style)
        return model, torch.optim.Adam(model.parameters())

    saved, optimizer = build()
    saved(torch.randn(2, 7)).sum().backward()
    optimizer.step()
    CheckpointManager(tmp_path, model=saved, optimizer=optimizer).save(0)
    model, resumed = build()
    CheckpointManager(tmp_path, model=model, optimizer=resumed).resume()
    assert_same(model.state_dict(), saved.state_dict())
    assert_same(resumed.state_dict(), optimizer.state_dict())


def test_a_lazy_layer_stays_lazy_if_the_rest_does_not_fit(tmp_path):
    CheckpointManager(tmp_path, model=nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))).save(0)
    model = nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 3))
    with pytest.raises(MismatchError):
        CheckpointManager(tmp_path, model=model).resume()
    assert model[0].has_uninitialized_params()


class PlainEma:
    def __init__(self, model):
        self.ema, self.updates, self.decay = copy.deepcopy(model), 0, 0.9


class ModuleEma(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.module, self.updates = copy.deepcopy(model), 0


@pytest.mark.parametrize(
    ("wrap", "weights", "counter"),
    [
        (AveragedModel, "module", "n_averaged"),
        (PlainEma, "ema", "updates"),
        (ModuleEma, "module", "updates"),
    ],
)
def test_an_ema_has_bare_keys_and_keeps_its_count(tmp_path, wrap, weights, counter):
    saved = wrap(compiled(Net()))
    setattr(saved, counter, getattr(saved, counter) + 7)
    path = CheckpointManager(tmp_path, model=Net(), model_ema=saved).save(0)
    assert list(torch.load(path)["model_ema"]) == list(Net().state_dict())
    CheckpointManager(tmp_path, model=Net(), model_ema=(ema := wrap(Net()))).resume()
    assert getattr(ema, counter) == 7
    assert_same(getattr(ema, weights).state_dict(), getattr(saved, weights)._orig_mod.state_dict())


def test_a_wrapper_may_replace_its_copy_and_move_its_decay(tmp_path):
    manager = CheckpointManager(tmp_path, model_ema=(saved := PlainEma(Net())))
    saved.ema, saved.decay, saved.started = Net(), 0.99, True
    manager.save(0)
    (ema := PlainEma(Net())).started = False
    CheckpointManager(tmp_path, model_ema=ema).resume()
    assert_same(ema.ema.state_dict(), saved.ema.state_dict())
    assert ema.decay == 0.99
    assert ema.started is True


def test_a_plain_copy_with_a_child_called_module_is_not_a_wrapper(tmp_path):
    path = CheckpointManager(tmp_path, model_ema=(ema := Net())).save(0)
    assert_same(torch.load(path)["model_ema"], ema.state_dict())
