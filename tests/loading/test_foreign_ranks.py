import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import ckptmgr
from ckptmgr import MismatchError, NotFoundError
from tests.distributed.launch import launch
from tests.formats.writers import save_legacy
from tests.helpers import Training, assert_same
from tests.loading.test_foreign import mae_style

pytestmark = pytest.mark.processes


def take_in(rank, root):
    def seen(name):
        return root / (name if rank == 0 else "only-rank-0-sees-it")

    def fresh(name, **keywords):
        training = Training(seed=rank + 1, wrap=DistributedDataParallel, **keywords.pop("size", {}))
        return training, training.manager(seen(name), state=None, **keywords)

    saved = ckptmgr.load(root / "old.pth")
    for trust in (False, True):
        training, manager = fresh(f"run-{trust}")
        assert manager.resume(seen("old.pth"), trust=trust) == 5
        assert_same(training.model.module.state_dict(), saved["model"])
        assert_same(training.optimizer.state_dict()["state"], saved["optimizer"]["state"])
    manager.save(5)
    assert fresh("run-True")[1].resume(seen("old.pth")) == 6
    with pytest.raises(NotFoundError):
        fresh("other")[1].resume(seen("absent.pth"))

    training, manager = fresh("warm", init_from=seen("old.pth"))
    assert manager.resume() == 0
    for module in (training.model.module, training.ema.module):
        assert_same(module.state_dict(), saved["model"])
    with pytest.raises(MismatchError, match="mismatched"):
        fresh("warm", init_from=seen("old.pth"), size={"width": 3})[1].resume()
    return True


def test_every_rank_gets_what_rank_0_alone_can_see(tmp_path):
    (saved := Training()).step(3)
    save_legacy(mae_style(saved, 4), tmp_path / "old.pth")
    assert launch(take_in, tmp_path) == [True, True]


def save_in_shards(rank, path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(15.0).view(3, 5)
    parts = {f"by{axis}": distribute_tensor(whole, mesh, [Shard(axis)]) for axis in (0, 1)}
    dcp.save(parts | {"row": distribute_tensor(whole[:1], mesh, [Shard(0)])}, checkpoint_id=path)


def test_tensors_that_dcp_sharded_come_out_whole(tmp_path):
    launch(save_in_shards, tmp_path)
    whole, loaded = torch.arange(15.0).view(3, 5), ckptmgr.load(tmp_path)
    assert_same(dict(sorted(loaded.items())), {"by0": whole, "by1": whole, "row": whole[:1]})
