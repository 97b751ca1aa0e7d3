"""Real libraries' layers, optimizers, metrics and loaders resume bit for bit, and in silence."""

import io
import pickle
from contextlib import suppress
from functools import partial
from itertools import chain, islice, repeat

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from ckptmgr import CheckpointError, CheckpointManager, MismatchError, load_weights
from tests.helpers import one_read
from tests.objects.runs import X, assert_goes_on_exactly, net, step, training, weights

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("either_read"),
]
WIDE = torch.linspace(-1, 1, 256).reshape(4, 64)


def quantized_base(kind, seed=None):
    import bitsandbytes as bnb

    layers = {
        "nf4": partial(bnb.nn.Linear4bit, quant_type="nf4"),
        "fp4": partial(bnb.nn.Linear4bit, compress_statistics=False),
        "int8": partial(bnb.nn.Linear8bitLt, has_fp16_weights=False),
    }
    with torch.random.fork_rng(enabled=seed is not None):
        torch.manual_seed(torch.initial_seed() if seed is None else seed)
        base = layers[kind](64, 64, bias=False)
    return nn.Sequential(base, nn.Linear(64, 2)).to("cpu")


@pytest.mark.parametrize("kind", ["nf4", "fp4", "int8"])
@pytest.mark.parametrize("skip_frozen", [False, True])
def test_bitsandbytes_layers(tmp_path, caplog, kind, skip_frozen):
    make = partial(quantized_base, kind, 5 if skip_frozen else None)
    assert_goes_on_exactly(tmp_path, training(make, inputs=WIDE, skip_frozen=skip_frozen))
    assert "ckptmgr" not in caplog.text


def test_another_four_bit_type_is_a_mismatch(tmp_path):
    CheckpointManager(tmp_path, model=quantized_base("nf4")).save(0)
    with pytest.raises(MismatchError, match="bitsandbytes__fp4"):
        CheckpointManager(tmp_path, model=quantized_base("fp4")).resume()


def ao_base(config="Int8WeightOnlyConfig"):
    from torchao import quantization

    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))
    quantization.quantize_(model[0], getattr(quantization, config)())
    model[0].requires_grad_(False)
    return model


def ao_trained():
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))
    quantize_(model, int8_weight_only_quantized_training())
    return model


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "IntxWeightOnlyConfig"])
def test_torchao_weights(tmp_path, caplog, config):
    assert_goes_on_exactly(tmp_path, training(partial(ao_base, config), inputs=WIDE))
    assert "ckptmgr" not in caplog.text


def test_torchao_weights_are_plain_tensors_in_the_file_and_restored_in_place(tmp_path):
    make = partial(ao_base, "IntxWeightOnlyConfig")  # torchao 0.16's Int8 tensor has no `qdata`
    path = CheckpointManager(tmp_path, model=(saved := make())).save(0)
    assert torch.equal(torch.load(path)["model"]["0.weight.qdata"], saved[0].weight.qdata)
    weight = (model := make())[0].weight
    weight.qdata.zero_()
    CheckpointManager(tmp_path, model=model).resume()
    assert model[0].weight is weight
    assert torch.equal(weight.qdata, saved[0].weight.qdata)


def test_another_torchao_scheme_is_a_mismatch(tmp_path):
    CheckpointManager(tmp_path, model=ao_base()).save(0)
    with pytest.raises(MismatchError, match="0.weight"):
        CheckpointManager(tmp_path, model=ao_base("IntxWeightOnlyConfig")).resume()


@pytest.mark.parametrize("make", [ao_base, partial(quantized_base, "nf4")], ids=["ao", "bnb"])
def test_quantized_layers_resume_where_tensors_are_read_into_place(tmp_path, monkeypatch, make):
    monkeypatch.setattr("ckptmgr.loading.fetch.available_bytes", lambda: 0)
    assert_goes_on_exactly(tmp_path, training(make, inputs=WIDE))


@pytest.mark.parametrize("make", [ao_base, partial(quantized_base, "nf4")], ids=["ao", "bnb"])
def test_load_weights_takes_quantized_layers(tmp_path, make):
    path = CheckpointManager(tmp_path, model=(saved := make())).save(0)
    torch.manual_seed(1)
    load_weights(model := make(), path)
    assert torch.equal(model(WIDE), saved(WIDE))


def wide_net():
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8", "quantized training"])
def test_torchao_optimizers(tmp_path, caplog, name):
    from torchao import optim

    make, kind = (wide_net, getattr(optim, name)) if " " not in name else (ao_trained, optim._AdamW)
    with torch.compiler.set_stance("force_eager"):
        assert_goes_on_exactly(tmp_path, training(make, kind, WIDE))
    assert "ckptmgr" not in caplog.text


@pytest.mark.parametrize("name", ["AdamW8bit", "Lion8bit", "AdamW32bit"])
def test_bitsandbytes_optimizers(tmp_path, caplog, name):
    import bitsandbytes as bnb

    assert_goes_on_exactly(tmp_path, training(wide_net, getattr(bnb.optim, name), WIDE))
    assert "ckptmgr" not in caplog.text


def other_optimizers():
    import pytorch_optimizer as library

    adam = partial(torch.optim.Adam, lr=0.01)
    wrappers = {
        "Lookahead": lambda p: library.Lookahead(adam(p), k=2),
        "OrthoGrad": lambda p: library.OrthoGrad(adam(p)),
        "TRAC": lambda p: library.TRAC(adam(p)),
        "ScheduleFreeWrapper": lambda p: library.ScheduleFreeWrapper(adam(p)),
    }
    names = library.get_supported_optimizers()
    return {name: library.load_optimizer(name) for name in names} | wrappers


def ready(kind, parameters):
    optimizer = kind(parameters)
    getattr(optimizer, "train", bool)()
    return optimizer


def torch_resumes(kind):
    """Tell whether `torch.save` and a default `torch.load` resume this optimizer exactly."""
    file, results = io.BytesIO(), []
    for seed in (0, 1):
        optimizer = ready(kind, list((model := net(seed)).parameters()))
        if seed:
            state = torch.load(io.BytesIO(file.getvalue()))
            model.load_state_dict(state[0])
            optimizer.load_state_dict(state[1])
            torch.set_rng_state(state[2])
        for n in range(3 * seed, 7):
            step(model, optimizer)
            if n == 2:
                torch.save(
                    [model.state_dict(), optimizer.state_dict(), torch.get_rng_state()], file
                )
        results.append(weights(model))
    return results[0] == results[1] and bool(model(X).isfinite().all())


@pytest.mark.parametrize(
    "name", ["Lookahead", "OrthoGrad", "ScheduleFreeWrapper", "madgrad", "adafactor", "soap", "sm3"]
)
def test_pytorch_optimizer(tmp_path, caplog, name):
    assert_goes_on_exactly(tmp_path, training(net, partial(ready, other_optimizers()[name])))
    assert not caplog.text


def test_an_optimizer_that_draws_from_numpy(tmp_path):
    kron = partial(other_optimizers()["kron"], balance_prob=0.5)
    assert_goes_on_exactly(tmp_path, training(net, kron))


def with_options():
    """Those that keep objects in their state or hold another optimizer only when asked to."""
    import pytorch_optimizer as library

    def low_rank(kind):
        def make(parameters):
            matrices = {"params": [each for each in parameters if each.ndim == 2]}
            options = {"rank": 2, "update_proj_gap": 2, "scale": 1.0, "projection_type": "std"}
            return kind([matrices | options, {"params": [p for p in parameters if p.ndim < 2]}])

        return make

    class TwoSteps(library.SAM):
        def step(self):
            self.first_step()
            self.second_step()

    ranked = {name: low_rank(library.load_optimizer(name)) for name in ("galore", "apollo", "fira")}
    return ranked | {"sam": partial(TwoSteps, base_optimizer=torch.optim.Adam)}


@pytest.mark.parametrize("name", ["galore", "apollo", "fira", "sam"])
def test_an_optimizer_that_holds_objects(tmp_path, caplog, name):
    assert_goes_on_exactly(tmp_path, training(net, with_options()[name]))
    assert not caplog.text


@pytest.mark.soak
@one_read
def test_all_of_pytorch_optimizer_that_trains_with_its_defaults(tmp_path, caplog):
    by_torch, resumed, failures = [], [], {}
    for name, kind in other_optimizers().items():
        try:
            step(model := net(), ready(kind, list(model.parameters())))
        except Exception:  # it needs a closure, a Hessian, a process group or other arguments
            continue
        with suppress(pickle.UnpicklingError):
            by_torch += [name] * torch_resumes(kind)
        try:
            assert_goes_on_exactly(tmp_path / name, training(net, partial(ready, kind)))
            resumed.append(name)
        except (AssertionError, CheckpointError) as error:
            failures[name] = str(error)[:300]
    print(f"\nOf {len(other_optimizers())} optimizers, {len(resumed) + len(failures)} train.")
    print(f"{len(resumed)} resume exactly, and {len(by_torch)} do with torch.save.")
    assert not failures
    assert len(resumed) > len(by_torch) > 50
    assert not caplog.text


def metrics():
    import torchmetrics as tm

    errors = {"mse": tm.MeanSquaredError(), "rmse": tm.MeanSquaredError(squared=False)}
    return tm.MetricCollection(errors | {"rank": tm.SpearmanCorrCoef(), "r": tm.PearsonCorrCoef()})


@pytest.mark.parametrize("is_persistent", [False, True])
def test_torchmetrics(tmp_path, caplog, is_persistent):
    def build():
        (scores := metrics()).persistent(is_persistent)

        def take_step():
            scores.update(torch.rand(5), torch.rand(5))
            return torch.stack([*scores.compute().values()])

        return {"rank_state": {"scores": scores}}, take_step

    assert_goes_on_exactly(tmp_path, build)
    assert not caplog.text


@pytest.fixture
def accelerator():
    from accelerate import Accelerator, DataLoaderConfiguration
    from accelerate.state import AcceleratorState

    def make(**options):
        return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))

    yield make
    AcceleratorState._reset_state(reset_partial_state=True)


LOADERS = {
    "shuffled": ({"shuffle": True}, {}),
    "seedable": ({"shuffle": True}, {"use_seedable_sampler": True}),
    "own generator": ({"shuffle": True, "generator": torch.Generator}, {}),
    "a worker": ({"shuffle": True, "num_workers": 1}, {}),
    "dispatched": ({"shuffle": True}, {"dispatch_batches": True}),
    "stateful": ({"shuffle": True}, {"use_stateful_dataloader": True}),
    "stateful worker": (
        {"shuffle": True, "num_workers": 1},
        {"use_stateful_dataloader": True},
    ),
}


def noisy(samples):
    return torch.stack(samples) + torch.rand(())


def prepared(make_accelerator, kind):
    options, settings = LOADERS[kind]
    options = {k: v().manual_seed(4) if callable(v) else v for k, v in options.items()}
    loader = DataLoader(torch.arange(88.0).reshape(11, 8) / 88, 3, collate_fn=noisy, **options)
    optimizer = torch.optim.AdamW((model := net()).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    accelerator = make_accelerator(**settings)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    batches = chain.from_iterable(repeat(loader))

    def take_step():
        step(model, optimizer, batch := next(batches))
        scheduler.step()
        return model(batch) + torch.rand(())

    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return objects | {"rank_state": {"loader": loader}}, take_step


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("stop", [1, 3, 4, 6])
@pytest.mark.sampled
def test_what_accelerate_has_prepared(tmp_path, caplog, accelerator, kind, stop):
    assert_goes_on_exactly(tmp_path, partial(prepared, accelerator, kind), stop, steps=10)
    assert "ckptmgr" not in caplog.text


def test_a_prepared_loader_that_was_saved_between_two_epochs(tmp_path, accelerator):
    def build():
        keywords, _ = prepared(accelerator, "seedable")
        loader = keywords["rank_state"]["loader"]
        return keywords, lambda: torch.cat([*islice(loader, 99)])

    assert_goes_on_exactly(tmp_path, build, stop=2, steps=4)


def test_a_prepared_optimizer_is_checked_as_the_one_inside(tmp_path, accelerator):
    def manager(kind):
        optimizer = accelerator().prepare(kind((model := net()).parameters()))
        return CheckpointManager(tmp_path, model=model, optimizer=optimizer)

    manager(torch.optim.Adam).save(0)
    with pytest.raises(MismatchError, match="saved by Adam, and this is Adamax"):
        manager(torch.optim.Adamax).resume()
