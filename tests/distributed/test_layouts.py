import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.optim.swa_utils import AveragedModel

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, DivergedError, MismatchError, StorageError
from ckptmgr.distributed import routes
from ckptmgr.storage import local
from tests.distributed.launch import MODES, in_small_pieces, launch, through_a_relay
from tests.distributed.layouts import Job, Net, assert_equal, by_name, fsdp1, fsdp2
from tests.helpers import REPO

pytestmark = pytest.mark.processes


def stop_and_resume(rank, root, layout):
    in_small_pieces()
    unbroken = Job(layout)
    unbroken.step(4)
    for mode, policy in MODES.items():
        first, sharded = Job(layout), mode == "sharded"
        first.step(2)
        with first.manager(root / mode, **policy, async_save=True) as manager:
            path = manager.save(1)
            expected = first.whole()
            first.step()  # while the save is in flight
        if rank == 0:
            file = (ckptmgr.load if sharded else torch.load)(path)
            assert_equal(by_name(file), expected)
            assert file["model"]["head.weight"].is_set_to(file["model"]["embed.weight"])
        second = Job(layout, seed=7)
        second.step(sharded)  # so that there is state to write over, or none
        with torch.no_grad():  # FSDP keeps gathered weights after this
            second.model(torch.tensor([0]))
        assert second.manager(root / mode, **policy).resume() == 2
        second.step(2)
        assert second.local_bits() == unbroken.local_bits()


@pytest.mark.parametrize(
    ("layout", "size"),
    [
        *[(layout, 3) for layout in ("ddp", "zero", "fsdp2", "fsdp1", "fsdp1-orig")],
        *[("tp", 2), ("fsdp1-grad-op", 2), ("2d", 4), ("hsdp", 4), ("fsdp2", 1), ("fsdp1-orig", 1)],
    ],
)
@pytest.mark.sampled
def test_a_resumed_run_equals_an_unbroken_one_and_a_bare_model_loads_it(tmp_path, layout, size):
    launch(stop_and_resume, tmp_path, layout, size=size)


def pass_on(rank, root, layouts, relay=False):
    """Resume and save again under each layout in turn, in every mode."""
    in_small_pieces()
    if relay:
        through_a_relay(has_links=True)
    for layout in layouts:
        for policy in MODES.values():
            job = Job(layout, seed=5)
            with job.manager(root, **policy) as manager:
                manager.save(manager.resume())


def test_a_checkpoint_moves_between_all_layouts_and_world_sizes(tmp_path):
    start = Job("plain")
    start.step(2)
    start.manager(tmp_path).save(0)
    launch(pass_on, tmp_path, ["fsdp2", "zero", "tp", "fsdp1"], size=2)
    launch(pass_on, tmp_path, ["fsdp1-orig", "ddp", "zero", "fsdp2"], True, size=3)
    end = Job("plain", seed=3)
    assert end.manager(tmp_path).resume() == 25
    assert_equal(end.whole(), start.whole())
    assert end.scheduler.state_dict() == start.scheduler.state_dict()
    assert (
        end.optimizer.state_dict()["param_groups"] == start.optimizer.state_dict()["param_groups"]
    )


def count_received(rank, root):
    job = Job("fsdp2")
    job.step()
    manager = job.manager(root / str(rank))
    size = os.path.getsize(manager.save(0))
    received = []

    start = routes.Links.start

    def counting(links, sent, parcel):
        received.append(parcel.data.nbytes if parcel else 0)
        return start(links, sent, parcel)

    routes.Links.start = counting
    assert manager.resume() == 1
    return sum(received) / size


def test_a_rank_is_sent_its_share_of_a_single_file_and_not_the_whole(tmp_path):
    for share in launch(count_received, tmp_path, size=3)[1:]:
        assert 0.25 < share < 0.5


def other_state(rank, root, sharded):
    mesh = init_device_mesh("cpu", (2,))

    class Tracker:
        def __init__(self, value):
            self.mean = distribute_tensor(torch.arange(15.0).view(3, 5) * value, mesh, [Shard(1)])

        def state_dict(self):
            return {"mean": self.mean}

        def load_state_dict(self, state):
            self.mean = state["mean"]

    def build(value):
        torch.manual_seed(value)
        ema, state = fsdp2(Net()), {"tracker": Tracker(value), "box": [Tracker(value + 1).mean]}
        return CheckpointManager(root, model_ema=ema, state=state, sharded=sharded), ema, state

    manager, ema, state = build(1)
    manager.save(0)
    again, ema_again, state_again = build(5)
    kept = state_again["box"][0]
    again.resume()
    assert state_again["tracker"].mean.placements == (Shard(1),)
    assert_equal(state_again["tracker"].mean.to_local(), state["tracker"].mean.to_local())
    assert_equal(kept.to_local(), state["box"][0].to_local())
    assert_equal(ema_again.gate.weight.full_tensor(), ema.gate.weight.full_tensor())


@pytest.mark.parametrize("sharded", [False, True])
def test_dtensors_are_restored_wherever_they_are_registered(tmp_path, sharded):
    launch(other_state, tmp_path, sharded)


def refuse_shards(rank, root):
    def refused(message, **keywords):
        with pytest.raises(CheckpointError, match=message):
            CheckpointManager(root, **keywords).save(0)

    job = Job("fsdp2")
    job.step()
    weight = job.model.gate.weight
    refused("Give the manager every rank", model=job.model, solo=True)
    refused("only a manager's shared state", rank_state={"w": {"w": weight}})
    refused("do not make up whole", state={"w": {f"w{rank}": job.model.embed.weight}})
    unreduced = DTensor.from_local(torch.ones(2), weight.device_mesh, [Partial()])
    refused("yet to be reduced", state={"w": unreduced})
    job.optimizer.state[weight]["own"] = torch.zeros(3)
    refused("this rank's shard alone", model=job.model, optimizer=job.optimizer)
    with pytest.raises(CheckpointError, match="it is sharded"):
        ckptmgr.save(job.model.state_dict(), root / "loose.pth")
    for options in ({}, {"use_orig_params": True}):
        wrapper = fsdp1(inner := Net(), **options)
        refused("Register the wrapper itself", model=inner)
        refused("one shard of a parameter", state={"w": [*wrapper.parameters()]})
        refused("not registered", optimizer=torch.optim.Adam(wrapper.parameters()))


def test_one_shard_is_never_saved_as_the_whole(tmp_path):
    launch(refuse_shards, tmp_path)
    assert os.listdir(tmp_path) == []


def fail_midway(rank, root, sharded, write_on):
    in_small_pieces()
    os.environ["GROUP_RANK"] = str(rank // 2)
    job = Job("fsdp2")
    job.step()
    folder = root / str(rank // 2) if write_on == "node" else root
    manager = job.manager(folder, sharded=sharded, write_on=write_on)
    manager.save(0)
    dist.barrier()  # rank 0 removes the file's temporary name last
    writer = local._UploadShare if write_on == "all" else local._Upload
    before, write = sorted(os.listdir(folder)), writer.write

    def full_disk(self, view, offset):
        if offset > 40_000:
            raise StorageError("No space left on device", 28)
        write(self, view, offset)

    if rank == (0 if write_on == "main" and not sharded else 2):
        writer.write = full_disk
    with pytest.raises(StorageError, match=r"^(On rank \d: )?No space"):
        manager.save(1)
    writer.write = write
    shard = job.model.embed.weight.to_local().detach()
    kept = shard.clone()
    shard[:] = torch.nan if rank == 1 else kept
    with pytest.raises(DivergedError, match=r"weight.* holds NaN"):
        manager.save(1)
    shard[:] = kept
    assert sorted(os.listdir(folder)) == before
    job.step()  # the group's collectives are still in step
    manager.save(1)
    assert manager.resume() == 2


@pytest.mark.parametrize(
    ("sharded", "write_on"), [(False, "main"), (False, "node"), (False, "all"), (True, "main")]
)
def test_a_failure_on_one_rank_raises_on_all_and_the_next_save_works(tmp_path, sharded, write_on):
    launch(fail_midway, tmp_path, sharded, write_on, size=3)


def mismatch(rank, root, sharded):
    job = Job("fsdp2")
    job.step()
    job.manager(root, sharded=sharded).save(0)
    model = Net()
    model.blocks[1].up = nn.Linear(50, 93)
    before = [tensor.to_local().clone() for tensor in fsdp2(model).parameters()]
    with pytest.raises(MismatchError, match=r"blocks.1.up.weight is \(92, 50\) in the file"):
        CheckpointManager(root, model=model).resume()
    assert_equal([tensor.to_local() for tensor in model.parameters()], before)
    dist.barrier()


@pytest.mark.parametrize("sharded", [False, True])
def test_a_sharded_model_that_does_not_fit_is_left_alone(tmp_path, sharded):
    launch(mismatch, tmp_path, sharded)


def flatten_unequal_steps(rank, root):
    with pytest.raises(MismatchError, match="took different steps.*use_orig_params"):
        Job("fsdp1").manager(root).resume()
    assert Job("fsdp1-orig").manager(root).resume() == 1


def test_state_that_a_flat_parameter_cannot_hold_is_refused(tmp_path):
    job = Job("plain")
    job.step()
    job.optimizer.state[job.model.gate.bias]["step"] += 1
    job.manager(tmp_path).save(0)
    launch(flatten_unequal_steps, tmp_path)


def warm_start(rank, root):
    expected = torch.load(root / "a/checkpoint-0.pth")["model"]
    for layout in ("fsdp2", "tp", "fsdp1", "fsdp1-orig"):
        first, second, third = (Job(layout, seed) for seed in (1, 2, 3))
        ckptmgr.load_weights(first.model, root / "a/checkpoint-0.pth")
        second.manager(root / "new", init_from=root / "a/checkpoint-0.pth").resume()
        assert third.manager(root / "new").resume(root / "foreign.pth") == 1
        for job in (first, second, third):
            job.manager(root / "out", sharded=True).save(0, name=layout)
            assert_equal(ckptmgr.load(root / f"out/checkpoint-{layout}.pth")["model"], expected)


def test_a_sharded_model_takes_weights_and_other_writers_files(tmp_path):
    job = Job("plain")
    job.step()
    data = torch.load(job.manager(tmp_path / "a").save(0))
    torch.save({key: data[key] for key in data if key != "ckptmgr"}, tmp_path / "foreign.pth")
    launch(warm_start, tmp_path)


def large_own_state(rank, root, sharded):
    job, own = Job("fsdp2"), {"order": torch.arange(5000) + rank}
    keywords = {"rank_state": {"own": own}, "args": {"mean": torch.ones(5000)}, "sharded": sharded}
    job.manager(root, **keywords).save(0)
    own.clear()
    job.manager(root, **keywords).resume()
    assert_equal(own, {"order": torch.arange(5000) + rank})


@pytest.mark.parametrize("sharded", [False, True])
def test_each_rank_gets_its_own_large_tensors_back(tmp_path, sharded):
    launch(large_own_state, tmp_path, sharded)


def below_the_root(rank, root):
    ema = fully_shard(AveragedModel(nn.Linear(4, 4)), mesh=init_device_mesh("cpu", (2,)))
    manager, inputs = CheckpointManager(root, model_ema=ema), torch.ones(4)
    with torch.no_grad():
        expected = ema(inputs)  # which leaves the root's parameters gathered
        manager.save(0)
        manager.save(0, name="again")
        ema(inputs)
        manager.rollback(0)
        assert_equal(ema(inputs), expected)


def test_the_root_of_fsdp2_may_lie_above_the_module(tmp_path):
    launch(below_the_root, tmp_path)


def cannot_be_sharded(rank, root):
    def wrapped(job):
        methods = {name: getattr(job.optimizer, name) for name in ("state_dict", "load_state_dict")}
        return job.manager(root / "wrapped", optimizer=SimpleNamespace(**methods))

    (job := Job("fsdp2")).step()
    wrapped(job).save(0)
    with pytest.raises(MismatchError, match="register that optimizer itself"):
        wrapped(Job("fsdp2")).resume()
    model = fully_shard(torch.nn.Linear(3, 2), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(MismatchError, match="cannot be checked while sharded"):
        CheckpointManager(REPO / "tests/golden/format-1/frozen", model=model).resume(0)


def test_state_that_cannot_be_sharded_again_says_why(tmp_path):
    launch(cannot_be_sharded, tmp_path)
