import pytest
import torch

from ckptmgr import CheckpointConfig
from ckptmgr.index.boxes import Box
from ckptmgr.index.digests import digests as digests_on_device
from ckptmgr.index.shards import Shard, ShardedTensor
from ckptmgr.objects import digests

DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def joined(*parts, is_additive=True):
    ranks = {rank: digests.measure({"t": part}, is_additive) for rank, part in enumerate(parts)}
    return digests.join(ranks).get("t")


def split(tensor, axis, at):
    offsets = tuple(at * (each == axis) for each in range(tensor.ndim))
    first, second = tensor.tensor_split([at], axis)
    shards = Shard.whole(first), Shard(Box(offsets, tuple(second.shape)), second)
    return [ShardedTensor.of(tensor.shape, tensor.dtype, [shard]) for shard in shards]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", range(3))
def test_an_additive_digest_does_not_depend_on_the_cuts(monkeypatch, dtype, axis):
    tensor = torch.randint(100, (3, 5, 7)).to(dtype)
    whole = joined(tensor)
    monkeypatch.setattr(digests, "_CHUNK_BYTES", 64)
    assert whole.startswith(digests.ADDITIVE)
    assert joined(*split(tensor, axis, 2)) == whole


def test_a_missing_shard_gives_no_digest_even_if_it_is_all_zeros():
    assert joined(split(torch.zeros(4, 4), 0, 2)[0]) is None


def test_every_flipped_bit_and_every_reordering_shows():
    tensor = torch.arange(9.0).view(3, 3)
    variants = [tensor, tensor.t(), tensor.flip(0), tensor.flip(1), -tensor, tensor.view(9)]
    for bit in range(8 * tensor.nbytes):
        variants.append(tensor.clone())
        variants[-1].view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    assert len({joined(variant) for variant in variants}) == len(variants)


@pytest.mark.parametrize("tensor", [torch.tensor(2.0), torch.ones(0, 3), torch.rand(4, 6).t()])
def test_a_plain_digest_is_the_same_alone_or_in_a_batch(tensor):
    assert joined(tensor, is_additive=False) == digests.digest(tensor)


def test_the_digests_that_files_hold_never_change():
    tensor = torch.arange(6.0).view(2, 3)
    assert joined(tensor, is_additive=False) == "eaa684fa1ccbbbc42d26877c0423cd51"
    assert joined(tensor) == "sum:b86289893165ee0f7727d6f1023d8841"


def test_a_replica_with_a_stride_has_the_checksum_of_its_values():
    strided = torch.rand(10_000)[::2]
    assert digests_on_device([strided]) == digests_on_device([strided.clone()])


@pytest.mark.parametrize(("given", "meant"), [("ALL", "all"), ("true", True), ("0", False)])
def test_skip_frozen_may_come_as_text(given, meant):
    assert CheckpointConfig(directory="run", skip_frozen=given).skip_frozen == meant
