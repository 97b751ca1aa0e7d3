"""What a resume cannot bring back is named, early, and a healthy run hears nothing."""

import re
from ast import literal_eval

import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import StepLR

from ckptmgr import CheckpointManager, ElasticLoader, MismatchError, load_weights
from ckptmgr.testing import assert_exact_resume
from tests.distributed.launch import launch
from tests.helpers import Training, codes, one_read, warned
from tests.objects.runs import Merging, X, assert_goes_on_exactly, net, step, training

pytestmark = pytest.mark.usefixtures("either_read")


@pytest.mark.parametrize("saved_mode", [True, False])
@pytest.mark.parametrize("mode", [True, False])
@pytest.mark.parametrize("way", ["resume", "load_weights"])
def test_a_load_runs_in_the_mode_of_the_save(tmp_path, saved_mode, mode, way):
    saved, model = (nn.Sequential(Merging(), nn.Dropout(0)) for _ in "ab")
    saved[0].train(saved_mode)
    path = CheckpointManager(tmp_path, model=saved).save(0)
    model.train(mode)[1].eval()
    load_weights(model, path) if way == "load_weights" else CheckpointManager(
        tmp_path, model=model
    ).resume()
    assert [part.training for part in model.modules()] == [mode, mode, False]
    torch.testing.assert_close(model(X), saved(X))


def with_table(values):
    (model := net()).register_buffer("table", values, persistent=False)
    return model


@pytest.mark.parametrize("garbage", [0.0, 7e20, float("nan")])
def test_a_buffer_that_to_empty_left_unfilled_is_named(tmp_path, caplog, garbage):
    CheckpointManager(tmp_path, model=with_table(torch.arange(40.0))).save(0)
    model = with_table(torch.arange(40.0)).to("meta")
    manager = CheckpointManager(tmp_path, model=model)
    model.to_empty(device="cpu").table.fill_(garbage)
    manager.resume()
    assert "model, table" in warned(caplog, "unsaved-buffer-differs")


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (torch.linspace(0, 1, 9), torch.linspace(0, 1, 9).bfloat16()),
        (torch.arange(9), torch.arange(99)),
        (torch.full((3, 3), -torch.inf).triu(1), torch.full((3, 3), -65504.0).triu(1)),
        (torch.ones(3, 3).bool().tril(), torch.ones(3, 3).bool().tril()),
        (torch.tensor(1j), torch.tensor(1j)),
    ],
    ids=["rounded", "longer", "mask", "bool", "complex"],
)
def test_a_buffer_that_is_as_good_as_the_same_draws_no_warning(tmp_path, caplog, saved, live):
    CheckpointManager(tmp_path, model=with_table(saved)).save(0)
    CheckpointManager(tmp_path, model=with_table(live)).resume()
    assert not caplog.text


def test_a_buffer_that_the_run_changes_is_a_cache(tmp_path, caplog):
    manager = CheckpointManager(tmp_path, model=(model := with_table(torch.zeros(4))))
    manager.save(0)
    model.table += 5
    manager.save(1)
    CheckpointManager(tmp_path, model=with_table(torch.full((4,), -9.0))).resume()
    manager.rollback(0)
    assert "table" not in caplog.text


def grow_buffer(model, optimizer):
    model.queue = torch.zeros(5)


def add_layer(model, optimizer):
    model.append(nn.PReLU())


@pytest.mark.parametrize("change", [grow_buffer, add_layer])
def test_the_first_save_warns_if_the_next_launch_would_refuse_it(tmp_path, caplog, change):
    def build():
        (model := net()).register_buffer("queue", torch.zeros(1))
        objects = {"model": model, "optimizer": optim.Adam(model[2].parameters())}
        return objects, CheckpointManager(tmp_path, **objects)

    objects, manager = build()
    manager.resume()
    change(**objects)
    manager.save(0)
    manager.save(1)
    assert codes(caplog).count("not-resumable") == 1
    with pytest.raises(MismatchError):
        build()[1].resume()
    caplog.clear()
    objects, manager = build()
    change(**objects)  # before resume(), as advised
    manager.save(manager.resume())
    assert not caplog.text


def test_the_first_save_warns_of_keys_that_the_module_writes_and_cannot_read(tmp_path, caplog):
    class Stamped(nn.Linear):
        def get_extra_state(self):
            return "v1"

    class Readable(Stamped):
        def set_extra_state(self, state):
            self.stamp = state

    CheckpointManager(tmp_path, model=Stamped(2, 2)).save(0)
    assert "_extra_state" in warned(caplog, "not-resumable")
    CheckpointManager(tmp_path, model=(model := Readable(2, 2))).resume()
    assert model.stamp == "v1"


def advised(error):
    return literal_eval(re.search(r"skip=(\[.*?\])\)", str(error))[1])


@pytest.mark.parametrize(("saved", "live"), [(2, 1), (1, 2)])
@pytest.mark.parametrize("room_bytes", [None, 0])
def test_the_advice_to_skip_covers_all_that_does_not_fit(
    tmp_path, monkeypatch, saved, live, room_bytes
):
    monkeypatch.setattr("ckptmgr.loading.fetch.available_bytes", lambda: room_bytes)

    def build(groups):
        model = net()
        optimizer = optim.Adam([{"params": model[i].parameters()} for i in (0, 2)[:groups]])
        objects = {"model": model, "optimizer": optimizer, "scheduler": StepLR(optimizer, 1)}
        state = {"a": torch.zeros(groups), "b": torch.zeros(groups)}
        return CheckpointManager(tmp_path, **objects, state=state)

    build(saved).save(0)
    with pytest.raises(MismatchError, match="parameter groups") as caught:
        build(live).resume(skip=["a"])
    scheduler = ["scheduler"] if live < saved else []  # it can work out a new group's rate
    assert advised(caught.value) == ["a", "optimizer", *scheduler, "b"]
    assert build(live).resume(skip=advised(caught.value)) == 1


def test_a_skipped_optimizer_takes_the_rates_of_its_scheduler(tmp_path):
    manager = (saved := Training()).manager(tmp_path)
    saved.step(5)
    manager.save(4)
    (resumed := Training()).manager(tmp_path).resume(skip=["optimizer"])
    assert resumed.optimizer.param_groups[0]["lr"] == saved.optimizer.param_groups[0]["lr"]


def test_a_model_that_does_not_fit_is_not_to_be_skipped(tmp_path):
    CheckpointManager(tmp_path, model=net()).save(0)
    with pytest.raises(MismatchError, match="init_from=") as caught:
        CheckpointManager(tmp_path, model=net()[:1]).resume()
    assert "skip=" not in str(caught.value)


def test_a_scaler_that_is_off_needs_no_state_and_one_that_is_on_does(tmp_path):
    CheckpointManager(tmp_path, model=net()).save(0)
    off, on = (torch.amp.GradScaler("cpu", enabled=enabled) for enabled in (False, True))
    assert CheckpointManager(tmp_path, model=net(), scaler=off).resume() == 1
    with pytest.raises(MismatchError, match="no state for scaler"):
        CheckpointManager(tmp_path, model=net(), scaler=on).resume()


def stock_transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    return nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), nn.BatchNorm1d(8), layer
    )


class Windowed(nn.Linear):
    """Has an index as a non-persistent buffer, and a frozen part, as timm's models may."""

    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("index", torch.arange(8).flip(0), persistent=False)
        self.norm = nn.BatchNorm1d(8).requires_grad_(False).eval()

    def forward(self, inputs):
        return self.norm(super().forward(inputs[:, self.index]))


@pytest.mark.parametrize("make", [stock_transformer, Windowed, lambda: nn.LazyLinear(2)])
def test_a_healthy_run_is_silent(tmp_path, caplog, make):
    assert_goes_on_exactly(tmp_path, training(make))
    assert not caplog.text


@pytest.mark.libraries
@pytest.mark.parametrize("grows_first", [False, True])
def test_a_transformers_model_with_dynamic_rope_is_silent(tmp_path, caplog, grows_first):
    from transformers import LlamaConfig, LlamaForCausalLM

    def build():
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
        sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
        config = LlamaConfig(
            **sizes, num_attention_heads=2, max_position_embeddings=4, rope_parameters=rope
        )
        return LlamaForCausalLM(config)

    model, long = build(), torch.ones(1, 64, dtype=torch.long)
    before = model.model.rotary_emb.inv_freq.clone()
    if grows_first:
        model(long)
    manager = CheckpointManager(tmp_path, model=model)
    model(long)
    assert not torch.equal(model.model.rotary_emb.inv_freq, before)
    manager.save(0)
    CheckpointManager(tmp_path, model=build().eval()).resume()
    assert "ckptmgr" not in caplog.text


@pytest.mark.parametrize("rests_frozen", [False, True])
def test_a_gan_that_toggles_requires_grad_is_silent(tmp_path, caplog, rests_frozen):
    def build():
        nets = {"G": nn.Linear(8, 8), "D": nn.Linear(8, 1)}
        optimizers = {name: optim.Adam(module.parameters()) for name, module in nets.items()}
        both = nn.Sequential(*nets.values()).requires_grad_(not rests_frozen)

        def take_step():
            for name in "DG":
                both.requires_grad_(False)
                nets[name].requires_grad_()
                step(both, optimizers[name], torch.randn(4, 8))
            nets["G"].requires_grad_(not rests_frozen)
            return both(X)

        return {"model": nets, "optimizer": optimizers}, take_step

    assert_goes_on_exactly(tmp_path, build)
    assert not caplog.text


def test_nothing_relies_on_the_default_device(tmp_path):
    def build(folder):
        with torch.device("cpu"):
            run = Training()
            for module in (run.model, run.ema.module):
                module.register_buffer("table", torch.ones(3), persistent=False)
            loader, stream = ElasticLoader([*X], 2), torch.Generator()
        state = {"loader": loader, "streams": [stream], "progress": run.progress}
        return {"run": run, "loader": loader, "manager": run.manager(folder, state=state)}

    def take_step(objects, n):
        batch = next(iter(objects["loader"]))
        with torch.device("cpu"):
            objects["run"].step()
            objects["run"].optimizer.zero_grad()
        return batch

    with torch.device("meta"):
        assert_exact_resume(build, take_step, steps=2)


def on_two_ranks(rank, root):
    """Here a load fills the live tensors in place, which one process seldom needs to."""
    from tests.objects import test_averages, test_containers, test_own_loads

    def folder():
        folder.count = getattr(folder, "count", 0) + 1
        return root / str(folder.count)

    for kind in (test_own_loads.Nesting, test_own_loads.PerTensor):
        assert_goes_on_exactly(folder(), training(net, kind))
    for saved_mode in (True, False):
        torch.manual_seed(0)
        test_a_load_runs_in_the_mode_of_the_save(folder(), saved_mode, not saved_mode, "resume")
    for test in (
        test_own_loads.test_an_optimizers_own_load_sees_the_loaded_weights,
        test_own_loads.test_an_optimizers_own_load_that_fails_is_undone,
        test_own_loads.test_a_modules_own_load_that_fails_is_undone,
        test_own_loads.test_a_hook_that_converts_values_has_no_part_in_the_undoing,
        test_own_loads.test_an_optimizer_goes_on_training_a_parameter_that_a_load_replaced,
        test_own_loads.test_a_tensor_subclass_gets_back_what_is_no_tensor_too,
        lambda path: test_own_loads.test_an_expanded_buffer_takes_any_values(path, True),
        test_containers.test_objects_and_data_at_any_depth,
        test_containers.test_dataclasses_are_restored_in_place,
        test_containers.test_a_key_that_the_script_has_gained_keeps_its_value,
        lambda path: test_averages.test_an_average_that_the_file_lacks_starts_from_it(
            path, "torch"
        ),
        lambda path: test_averages.test_init_from_starts_the_average_too(path, "torch_ema"),
    ):
        torch.manual_seed(0)
        test(folder())


@pytest.mark.processes
@one_read
def test_the_same_holds_on_two_ranks(tmp_path):
    launch(on_two_ranks, tmp_path)
