import pytest
import torch
import torch.distributed as dist

import ckptmgr
from ckptmgr import CheckpointManager, MismatchError
from tests.distributed.launch import MODES, launch
from tests.distributed.layouts import LAYOUTS, Net, assert_equal

pytestmark = pytest.mark.processes

ADAPTER = ["calls", "gate.weight", "gate.bias"]


def tuned(layout, adapter_seed=0, base_offset=0):
    torch.manual_seed(0)
    model = Net().requires_grad_(False)
    model.blocks[1].up.weight[-1, -1] += base_offset
    torch.manual_seed(adapter_seed)
    model.gate.requires_grad_().reset_parameters()
    wrapped = LAYOUTS[layout](model)
    if layout == "tp":  # torch 2.8 makes the parameters that it splits trainable
        model.requires_grad_(False).gate.requires_grad_()
    return wrapped


def manager(root, model, **policy):
    return CheckpointManager(root, model=model, skip_frozen="all", **policy)


def pass_on(rank, root, layouts):
    for layout, policy in zip(layouts, MODES.values(), strict=True):
        with manager(root, tuned(layout, adapter_seed=1), **policy) as run:
            path = run.save(run.resume())
        assert [*ckptmgr.load(path)["model"]] == ADAPTER
        with pytest.raises(MismatchError, match=r"where blocks\.1\.up\.weight had other values"):
            manager(root, tuned(layout, base_offset=1)).resume()
    warm = root.with_name(f"warm-{dist.get_world_size()}")
    assert manager(warm, tuned("fsdp2"), init_from=path).resume() == 0
    with pytest.raises(MismatchError, match="load its base weights first"):
        manager(warm, tuned("fsdp2", base_offset=1), init_from=path).resume()
    with pytest.raises(MismatchError, match="Only init_from can check a sharded base"):
        ckptmgr.load_weights(tuned("fsdp2"), path)


def test_sharded_frozen_weights_are_left_out_and_resume_under_any_layout(tmp_path):
    root, start = tmp_path / "run", tuned("plain")
    CheckpointManager(root, model=start, skip_frozen=True).save(0)
    launch(pass_on, root, ["tp", "ddp", "fsdp2"], size=2)
    launch(pass_on, root, ["fsdp2", "fsdp1-orig", "fsdp1-orig"], size=3)
    end = tuned("plain", 2)
    assert CheckpointManager(root, model=end).resume() == 7
    assert_equal(end.state_dict(), start.state_dict())


def change_the_base(rank, root, layout, skip_frozen):
    model = tuned(layout)
    run = CheckpointManager(root, model=model, skip_frozen=skip_frozen)
    run.save(0)
    stored = []
    for number, block in enumerate(getattr(model, "module", model).blocks, 1):
        if layout == "ddp":
            block.up.weight.data[0, 0] += 1
        elif rank == dist.get_world_size() - 1:
            block.up.weight.to_local()[0, 0] += 1
        stored.append([key for key in torch.load(run.save(number))["model"] if key not in ADAPTER])
    return stored


@pytest.mark.parametrize(("layout", "skip_frozen"), [("ddp", True), ("fsdp2", "all")])
def test_a_change_is_stored_whichever_rank_hashes_it(tmp_path, layout, skip_frozen):
    stored, _ = launch(change_the_base, tmp_path, layout, skip_frozen)
    assert stored == [["blocks.0.up.weight"], ["blocks.0.up.weight", "blocks.1.up.weight"]]


def differ_from_the_start(rank, root, skip_frozen):
    run = CheckpointManager(root, model=tuned("plain", base_offset=rank), skip_frozen=skip_frozen)
    return [*torch.load(run.save(run.resume()))["model"]]


@pytest.mark.parametrize(("skip_frozen", "extra"), [(True, []), ("all", ["blocks.1.up.weight"])])
def test_a_base_that_differs_by_rank_is_rank_0s_or_is_stored(tmp_path, skip_frozen, extra):
    stored, _ = launch(differ_from_the_start, tmp_path, skip_frozen)
    assert {*stored} == {*ADAPTER, *extra}
