"""The manager's other features under DeepSpeed, and what it refuses."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from ckptmgr import (
    CheckpointError,
    CheckpointManager,
    DivergedError,
    Every,
    MismatchError,
    load_weights,
)
from tests.deepspeed.jobs import (
    Net,
    Plain,
    engine_for,
    feed,
    local_state,
    noting,
    save,
    start_deepspeed,
    tokens_for,
    train,
)
from tests.distributed.launch import collect_codes, launch
from tests.helpers import assert_same, numbers, run_python
from tests.trials import rounds

pytestmark = pytest.mark.libraries

LAYOUTS = rounds([2, 3], [0, 1, 2, 3])


def weights_of(engine, folder):
    return torch.load(save(folder, engine.global_steps, engine))["model"]


def warm_starts_reach_the_master_weights(stage, folder):
    source = Plain(seed=5)
    path = source.manager(folder / "source").save(0)
    expected = source.net.state_dict()

    def by_init_from(engine):
        CheckpointManager(folder / "new", model=engine, init_from=path).resume()

    def by_skipping(engine):
        CheckpointManager(folder / "source", model=engine).resume(skip=["optimizer", "scheduler"])

    ways = [by_init_from, by_skipping, lambda engine: load_weights(engine.module, path)]
    outcomes = []
    for number, start in enumerate(ways):
        engine = engine_for(stage, "bf16", net=Net(number))
        with torch.no_grad():
            engine(tokens_for(0))  # after which ZeRO-3 keeps its small parameters whole
        start(engine)
        found = weights_of(engine, folder / str(number))
        assert_same(found["mix.weight"], expected["mix.weight"])
        with torch.no_grad():
            outcomes.append(engine(tokens_for(0)))
    with torch.no_grad():
        assert outcomes == [source.net.bfloat16()(tokens_for(0))] * 3
    if stage:
        with pytest.raises(CheckpointError, match="Pass the engine itself"):
            load_weights(engine.module.mix, path, prefix="mix")


def a_script_may_write_into_the_parameters(stage, folder):
    def clamp(engine):
        for parameter in engine.module.mix.parameters():
            getattr(parameter, "ds_tensor", parameter).data.clamp_(-0.1, 0.1)
        engine.empty_partition_cache()

    unbroken = engine_for(stage, "bf16")
    train(unbroken, range(2))
    clamp(unbroken)
    saved = torch.load(save(folder, 1, unbroken))["model"]["mix.weight"]
    assert saved.bfloat16().abs().max() == torch.tensor(0.1).bfloat16()
    assert not torch.equal(saved, saved.bfloat16().float())

    engine = engine_for(stage, "bf16", net=Net(1))
    CheckpointManager(folder, model=engine).resume()
    assert_same(local_state(engine), local_state(unbroken))
    other = engine_for(2 if stage == 3 else 3, "bf16", net=Net(1))
    CheckpointManager(folder, model=other).resume()
    assert_same(weights_of(other, folder / "other")["mix.weight"], saved)


def nan_is_refused(stage, folder):
    engine = engine_for(stage, "bf16")
    train(engine, range(1))
    manager = CheckpointManager(folder, model=engine)
    manager.save(0)
    partition, state = next(iter(engine.optimizer.optimizer.state.items()))
    for tensor in (partition.data, state["exp_avg"]):
        if dist.get_rank() == 1 or not stage:
            tensor.view(-1)[0] = torch.nan
        with pytest.raises(DivergedError):
            manager.save(1)
        manager.rollback(0)
    manager.save(1)


def maybe_save_waits_for_the_end_of_a_step(stage, folder):
    def build(seed):
        return engine_for(stage, "bf16", net=Net(seed), accumulate=3)

    unbroken = build(0)
    train(unbroken, range(4))
    engine = build(0)
    policy = {"every": Every(count=4), "stop_signals": ["SIGTERM"]}
    with CheckpointManager(folder, model=engine, **policy) as manager:
        for batch in range(manager.resume(), 7):
            feed(engine, batch)
            manager.maybe_save(batch)
        assert numbers(manager) == [5]
        os.kill(os.getpid(), signal.SIGTERM)
        for batch in (7, 8):
            assert not manager.should_stop
            feed(engine, batch)
            manager.maybe_save(batch)
        assert manager.should_stop

    engine = build(1)
    manager = CheckpointManager(folder, model=engine)
    assert manager.resume() == 9
    feed(engine, 100)  # a rollback must drop these gradients
    for batch in range(manager.rollback(8), 12):
        feed(engine, batch)
    assert_same(local_state(engine), local_state(unbroken))


def a_save_inside_a_step_warns(stage, folder):
    said = collect_codes()
    engine = engine_for(stage, accumulate=3)
    manager = CheckpointManager(folder, model=engine, every=Every(count=4))
    for batch in range(4):
        feed(engine, batch)
    assert manager.maybe_save(3)  # as after an epoch, which the next call may be far from
    engine = engine_for(stage, accumulate=3)
    for batch in range(CheckpointManager(folder, model=engine).resume(), 6):
        feed(engine, batch)
    assert engine.global_steps == 2
    assert said == (["saved-inside-step"] * 2 if dist.get_rank() == 0 else [])


def frozen_weights_may_be_left_out(stage, folder):
    engine = engine_for(stage, "bf16")
    with CheckpointManager(folder, model=engine, skip_frozen="all") as manager:
        manager.resume()
        train(engine, range(1))
        assert "frozen.weight" not in torch.load(manager.save(0))["model"]
    other = engine_for(stage, "bf16", net=Net(1))
    CheckpointManager(folder, model=other, skip_frozen="all").resume()
    assert_same(local_state(other), local_state(engine))


def a_misfit_changes_nothing(stage, folder):
    Plain(optimizer=lambda groups: torch.optim.SGD(groups, 0.1)).manager(folder).save(0)
    engine, twin = engine_for(stage, "bf16", net=Net(1)), engine_for(stage, "bf16", net=Net(1))
    with pytest.raises(MismatchError, match="SGD"):
        CheckpointManager(folder, model=engine).resume()
    assert_same(local_state(engine), local_state(twin))


def a_parameter_that_had_no_gradient_starts_from_zero(stage, folder):
    job = Plain().train(range(2))
    del job.optimizer.state[job.net.embedding.weight]
    job.manager(folder).save(1)
    engine = engine_for(stage, "bf16")
    train(engine, range(1))
    manager = CheckpointManager(folder, model=engine)
    manager.resume()
    state = torch.load(manager.save(2))["optimizer"]["state"]
    assert_same(state[1], job.optimizer.state[job.net.mix.weight])
    assert stage == 0 or not state[0]["exp_avg"].any()


def the_script_may_change_the_rate_and_add_tokens(stage, folder):
    def doubled(groups):
        return torch.optim.AdamW(groups, lr=0.02, weight_decay=0.1)

    engine = engine_for(stage, "bf16")
    manager = CheckpointManager(folder, model=engine)
    train(engine, range(2))
    old = torch.load(manager.save(1))

    grown = engine_for(stage, "bf16", net=Net(1, tokens=14), optimizer=doubled)
    manager = CheckpointManager(folder, model=grown)
    manager.resume(allow_missing=["model.head.*"])
    assert grown.get_lr() == pytest.approx([0.02 * 0.9**2] * 2)
    new = torch.load(manager.save(2))
    assert_same(new["model"]["head.weight"][:11], old["model"]["head.weight"])
    assert_same(
        new["model"]["head.bias"][11:], Net(1, tokens=14).head.bias.data[11:].bfloat16().float()
    )
    moment = old["optimizer"]["state"][0]["exp_avg"]
    assert_same(new["optimizer"]["state"][0]["exp_avg"], torch.cat([moment, torch.zeros(3, 7)]))
    assert new["ckptmgr"]["about"]["model"]["masters"] == {}
    train(grown, range(2, 3))


def several_engines_share_a_manager(stage, folder):
    import deepspeed

    def build(seed):
        config = {"train_batch_size": 12, "zero_optimization": {"stage": 3}}
        reference, *_ = deepspeed.initialize(model=Net(seed), config=config)
        actor, critic = (engine_for(stage, "bf16", net=Net(seed + each)) for each in (1, 2))
        state = {"critic": critic, "reference": reference}
        return actor, critic, reference, CheckpointManager(folder, model=actor, state=state)

    *saved, manager = build(0)
    for engine in saved[:2]:
        train(engine, range(2))
    assert {"optimizer", "critic_optimizer", "critic_deepspeed"} < {*torch.load(manager.save(1))}
    *resumed, manager = build(10)
    manager.resume()
    for engine, expected in zip(resumed[:2], saved, strict=False):
        assert_same(local_state(engine), local_state(expected))
    with torch.no_grad():
        assert resumed[2](tokens_for(0)) == saved[2](tokens_for(0))


def it_exports_unless_the_parameters_are_sliced(stage, folder):
    engine = engine_for(stage)
    export = {"formats": ["safetensors"], "inputs": (tokens_for(0),)}
    if stage == 3:
        with pytest.raises(CheckpointError, match="ZeRO stage 3"):
            CheckpointManager(folder, model=engine, export=export)
        return
    manager = CheckpointManager(folder, model=engine, export=export)
    train(engine, range(2))
    manager.maybe_save(1)
    net = Net(1)
    load_weights(net, manager.finish()["safetensors"].path)
    assert_close(net.state_dict(), Plain().train(range(2)).net.state_dict(), rtol=0, atol=1e-5)


CHECKS = [
    warm_starts_reach_the_master_weights,
    a_script_may_write_into_the_parameters,
    nan_is_refused,
    maybe_save_waits_for_the_end_of_a_step,
    a_save_inside_a_step_warns,
    frozen_weights_may_be_left_out,
    a_misfit_changes_nothing,
    a_parameter_that_had_no_gradient_starts_from_zero,
    the_script_may_change_the_rate_and_add_tokens,
    several_engines_share_a_manager,
    it_exports_unless_the_parameters_are_sliced,
]


def run_the_checks(rank, root):
    start_deepspeed()
    for check in CHECKS:
        for stage in LAYOUTS:
            with noting((check.__name__, stage)):
                check(stage, root / check.__name__ / str(stage))


def test_the_managers_features_work_on_an_engine(tmp_path):
    launch(run_the_checks, tmp_path, limit_s=280)


def build_what_is_refused(rank, folder):
    deepspeed = start_deepspeed()
    from deepspeed.moe.layer import MoE
    from deepspeed.pipe import PipelineModule

    def refuses(reason, **objects):
        with pytest.raises(CheckpointError, match=reason):
            CheckpointManager(folder, **objects)

    def engine_of(model, **config):
        adam = {"type": "AdamW", "params": {"torch_adam": True}}
        config = {"train_batch_size": 2, "optimizer": adam, **config}
        return deepspeed.initialize(model=model, config=config)[0]

    engine = engine_for(2)
    refuses("Pass the engine as model=", optimizer=engine.optimizer)
    engine.optimizer.offload_states()
    with pytest.raises(CheckpointError, match="reload_states"):
        save(folder, 0, engine)
    with pytest.raises(CheckpointError, match="do not make up whole"):
        save(folder, 0, engine_for(3), solo=True)

    muon = {"type": "Muon", "params": {"torch_adam": True}}
    refuses(
        "Muon", model=engine_of(nn.Linear(4, 4), optimizer=muon, zero_optimization={"stage": 1})
    )
    refuses("hpz", model=engine_for(3, zero={"zero_hpz_partition_size": 2}))
    on_nvme = engine_for(3, zero={"offload_optimizer": {"device": "cpu"}})
    on_nvme.zero_offload_optimizer().device = "nvme"  # to build one takes libaio and a compiler
    refuses("NVMe", model=on_nvme)
    refuses("MoE", model=engine_of(nn.Sequential(MoE(4, nn.Linear(4, 4), 2, ep_size=2))))
    layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
    refuses("pipeline", model=engine_of(PipelineModule(layers, num_stages=2)))


def test_what_a_checkpoint_would_miss_is_refused(tmp_path):
    launch(build_what_is_refused, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_manager_does_not_import_deepspeed(tmp_path):
    code = """
import sys, torch, ckptmgr
ckptmgr.CheckpointManager(sys.argv[1], model=torch.nn.Linear(1, 1)).save(0)
print("deepspeed" in sys.modules)
"""
    assert run_python(code, tmp_path).stdout == "False\n"
