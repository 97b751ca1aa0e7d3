"""The digest that decides what is stored, in the form for the host and in that for devices."""

import random

import pytest
import torch

from ckptmgr.index import digests as module
from ckptmgr.index.digests import digests

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16]
DTYPES += [torch.float32, torch.float64, torch.complex64, torch.complex128]


@pytest.fixture(params=["host", "device"], autouse=True)
def _both_forms(request, monkeypatch):
    monkeypatch.setattr(module, "_PIECE_BYTES", 1024)
    monkeypatch.setattr("ckptmgr.devices.piece_bytes", lambda tensors: 1024)
    monkeypatch.setattr("ckptmgr.devices.is_host", lambda tensor: request.param == "host")


def random_bytes(dtype, count=601):
    return torch.randint(2 if dtype is torch.bool else 256, (count, dtype.itemsize)).byte()


def assert_all_differ(variants, dtype):
    different = {variant.numpy().tobytes() for variant in variants}
    assert len(different) > 1
    assert len(set(digests([each.view(dtype).flatten() for each in variants]))) == len(different)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_single_bit_counts(dtype):
    data = random_bytes(dtype)
    variants = [data]
    for row in (0, 1, 300, 600):
        for bit in range(1 if dtype is torch.bool else 8 * dtype.itemsize):
            variants.append(data.clone())
            variants[-1][row, bit // 8] ^= 1 << bit % 8
    assert_all_differ(variants, dtype)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_flipped_signs_do_not_cancel(dtype):
    for data in (random_bytes(dtype), torch.zeros(601, dtype.itemsize, dtype=torch.uint8)):
        variants = [data]
        for rows in (slice(None), slice(0, 600), slice(0, 2), slice(0, 9, 8), slice(0, 512, 256)):
            variants.append(data.clone())
            variants[-1][rows, -1] ^= 0x80
        assert_all_differ([*variants, ~data], dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_swapped_elements_count(dtype):
    data, rng = random_bytes(dtype), random.Random(0)
    variants = [data, data.flip(0), data.roll(8, 0), data.roll(256, 0)]
    for _ in range(50):
        first, second = rng.sample(range(len(data)), 2)
        variants.append(data.clone())
        variants[-1][[first, second]] = data[[second, first]]
    assert_all_differ(variants, dtype)


def test_only_the_values_count_and_not_their_memory():
    values = torch.randn(70, 30, dtype=torch.complex64)
    spaced = torch.zeros(70, 61, dtype=torch.complex64)[:, 1::2].copy_(values)
    alike = [values, values.T.contiguous().T, spaced, values.conj().resolve_conj().conj()]
    assert len(set(digests(alike))) == 1
    odd = torch.arange(12, dtype=torch.uint8)
    assert len(set(digests([odd[3:11], odd[3:11].clone()]))) == 1


def test_the_size_of_a_devices_pieces_does_not_count(monkeypatch):
    values = [torch.randn(33, 35).half().T, torch.arange(3001).byte()[1:], torch.ones(0)]
    expected = digests(values)
    monkeypatch.setattr("ckptmgr.devices.piece_bytes", lambda tensors: 192)
    assert digests(values) == expected
