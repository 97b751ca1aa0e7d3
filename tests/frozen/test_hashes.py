import pytest
import torch

from ckptmgr import CheckpointConfig, devices
from ckptmgr.frozen import hashes, sums
from ckptmgr.index.boxes import Box
from ckptmgr.index.digests import digests
from ckptmgr.index.shards import Shard, ShardedTensor
from ckptmgr.objects.digests import digest

DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def joined(*parts):
    ranks = {rank: hashes.Hasher().measure({"t": part}) for rank, part in enumerate(parts)}
    return hashes.join(ranks).get("t")


def as_on_a_device(monkeypatch):
    monkeypatch.setattr(devices, "is_host", lambda tensor: False)
    monkeypatch.setattr(devices, "piece_bytes", lambda tensors: 128)


def split(tensor, axis, at):
    offsets = tuple(at * (each == axis) for each in range(tensor.ndim))
    first, second = tensor.tensor_split([at], axis)
    shards = Shard.whole(first), Shard(Box(offsets, tuple(second.shape)), second)
    return [ShardedTensor.of(tensor.shape, tensor.dtype, [shard]) for shard in shards]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", range(3))
def test_a_hash_depends_on_neither_the_cuts_nor_the_device(monkeypatch, dtype, axis):
    data = torch.randint(2 if dtype is torch.bool else 256, (3, 5, 7 * dtype.itemsize))
    tensor = data.byte().view(dtype)
    whole = joined(tensor)
    monkeypatch.setattr(sums, "_HOST_PIECE_BYTES", 64)
    assert whole.startswith(hashes.PREFIX)
    assert joined(*split(tensor, axis, 2)) == whole
    as_on_a_device(monkeypatch)
    assert joined(tensor) == joined(*split(tensor, axis, 2)) == whole


def test_a_missing_shard_gives_no_digest_even_if_it_is_all_zeros():
    assert joined(split(torch.zeros(4, 4), 0, 2)[0]) is None


def test_every_flipped_bit_and_every_reordering_shows():
    tensor = torch.arange(9.0).view(3, 3)
    variants = [tensor, tensor.t(), tensor.flip(0), tensor.flip(1), -tensor, tensor.view(9)]
    for bit in range(8 * tensor.nbytes):
        variants.append(tensor.clone())
        variants[-1].view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    assert len({joined(variant) for variant in variants}) == len(variants)


def test_the_hashes_that_files_hold_never_change(monkeypatch):
    tensor = torch.arange(6.0).view(2, 3)
    others = [torch.tensor(-2.0), torch.rand(4, 6).t(), torch.randn(3, dtype=torch.cfloat).conj()]
    assert digest(tensor) == "eaa684fa1ccbbbc42d26877c0423cd51"
    assert joined(tensor) == "sum:b86289893165ee0f7727d6f1023d8841"
    on_host = [joined(each) for each in (tensor, *others)]
    as_on_a_device(monkeypatch)
    assert [joined(each) for each in (tensor, *others)] == on_host


def test_only_a_tensor_that_has_changed_is_summed_again(monkeypatch):
    summed = []
    monkeypatch.setattr(hashes, "weighted_sums", lambda some: summed.append(len(some)) or some)
    hasher = hashes.Hasher()
    tensors = {"still": torch.rand(5), "moving": torch.rand(5)}
    for _ in range(4):
        hasher.forget_unused()
        hasher.measure(tensors)
        tensors["moving"][3] += 1
    assert summed == [2, 1, 1, 1]


def test_a_replica_with_a_stride_has_the_checksum_of_its_values():
    strided = torch.rand(10_000)[::2]
    assert digests([strided]) == digests([strided.clone()])


@pytest.mark.parametrize(("given", "meant"), [("ALL", "all"), ("true", True), ("0", False)])
def test_skip_frozen_may_come_as_text(given, meant):
    assert CheckpointConfig(directory="run", skip_frozen=given).skip_frozen == meant
