import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckptmgr
from ckptmgr import CheckpointError
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, on unusual tensors

DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
SAVABLE = torch.storage._dtype_to_storage_type_map().keys() | torch.storage._new_dtypes()
PLAIN_DTYPES = sorted((d for d in DTYPES & SAVABLE if not str(d).startswith("torch.q")), key=str)
LOADS = ckptmgr.load, torch.load, lambda path: torch.load(path, mmap=True)


def loaded_every_way(value, directory):
    ckptmgr.save(value, directory / "ours")
    return [load(directory / "ours") for load in LOADS]


@pytest.mark.parametrize("dtype", PLAIN_DTYPES, ids=str)
def test_every_dtype_keeps_every_bit(tmp_path, dtype):
    raw = torch.randint(2 if dtype is torch.bool else 256, (3, 32), dtype=torch.uint8)
    tensor = raw.view(dtype)
    tensors = [tensor, tensor[1], tensor[0, 1], tensor[:0], tensor[:0]]
    torch.save(tensors, tmp_path / "theirs")
    for result in (*loaded_every_way(tensors, tmp_path), ckptmgr.load(tmp_path / "theirs")):
        assert_same(result, tensors)


def grid():
    return torch.arange(24.0).reshape(4, 6)


KINDS = {
    "transposed": lambda: grid().t(),
    "stepped": lambda: grid()[::2, 1::3],
    "expanded": lambda: torch.arange(3.0).expand(1000, 3),
    "windows": lambda: torch.arange(10.0).unfold(0, 4, 2),
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "conjugate": lambda: torch.randn(4, dtype=torch.complex64).conj(),
    "negative": lambda: torch.randn(4, dtype=torch.complex64).conj().imag,
    "empty": lambda: torch.zeros(2, 0, 3),
    "with grad": lambda: grid().requires_grad_(),
    "parameter": lambda: torch.nn.Parameter(grid()),
    "frozen": lambda: torch.nn.Parameter(grid(), requires_grad=False),
    "coo": lambda: grid().to_sparse(),
    "coo, repeats": lambda: torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], (3,)),
    "coo, empty": lambda: torch.zeros(3, 3).to_sparse(),
    "csr": lambda: grid().to_sparse_csr(),
    "csc": lambda: grid().to_sparse_csc(),
    "bsr": lambda: grid().to_sparse_bsr((2, 2)),
    "bsc": lambda: grid().to_sparse_bsc((2, 2)),
    "quantized": lambda: torch.quantize_per_tensor(grid(), 0.5, 3, torch.qint8),
    "quantized by channel": lambda: torch.quantize_per_channel(
        grid(), torch.rand(4) + 0.1, torch.arange(4), 0, torch.quint8
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tensor(tmp_path, kind):
    tensor = KINDS[kind]()
    torch.save(tensor, tmp_path / "theirs")
    for result in (*loaded_every_way(tensor, tmp_path), ckptmgr.load(tmp_path / "theirs")):
        assert_same(result, tensor)
        if kind in ("transposed", "expanded", "channels last"):
            assert result.stride() == tensor.stride()
        if tensor.is_sparse:
            assert result.is_coalesced() == tensor.is_coalesced()


def test_tied_tensors_are_stored_once_and_stay_tied(tmp_path):
    base = torch.zeros(100_000)
    for row, whole, twin in loaded_every_way([base[5:10], base, base.detach()], tmp_path):
        whole[7] = 1
        assert row[2] == twin[7] == 1
    assert (tmp_path / "ours").stat().st_size < 410_000


def test_a_view_does_not_drag_in_its_storage(tmp_path):
    base = torch.randn(1000, 1000)
    views = [base[3], base[:, 3], base[:, 3]]
    for result in loaded_every_way(views, tmp_path):
        assert_same(result, views)
        assert result[1].data_ptr() == result[2].data_ptr()
    assert (tmp_path / "ours").stat().st_size < 12_000


def test_one_storage_seen_as_two_dtypes(tmp_path):
    views = [base := torch.randn(8), base.view(torch.int16)]
    for result in loaded_every_way(views, tmp_path):
        assert_same(result, views)


def test_a_strided_tensor_that_spans_chunks(tmp_path):
    tensor = torch.randn(3_000_000, 2)[:, 0]
    for result in loaded_every_way(tensor, tmp_path):
        assert torch.equal(result, tensor)


AXIS = st.tuples(st.integers(0, 4), st.integers(0, 9))


@given(st.lists(st.tuples(st.integers(0, 30), st.lists(AXIS, max_size=3)), max_size=5))
def test_any_set_of_views_on_one_storage(tmp_path_factory, windows):
    base = torch.arange(120.0)
    views = [
        base.as_strided([size for size, _ in axes], [step for _, step in axes], offset)
        for offset, axes in windows
    ]
    for result in loaded_every_way(views, tmp_path_factory.getbasetemp()):
        assert_same(result, views)


def test_saving_leaves_a_tensor_resizable(tmp_path):
    tensor = torch.zeros(4)
    ckptmgr.save(tensor, tmp_path / "a")
    assert tensor.resize_(1000).numel() == 1000


def test_a_default_device_does_not_leak_into_saving_or_loading(tmp_path):
    tensors = [grid(), grid()[:, ::4], grid().to_sparse()]
    with torch.device("meta"):
        ckptmgr.save(tensors, tmp_path / "a")
        result = ckptmgr.load(tmp_path / "a")
    assert_same(result, tensors)


def freed():
    tensor = torch.zeros(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (torch.nn.UninitializedParameter, "lazy layer"),
        (lambda: torch.nested.nested_tensor([torch.zeros(2)]), "nested"),
        (freed, "freed"),
        (lambda: torch.quantize_per_tensor(grid(), 2.0, 0, torch.quint4x2), "not supported"),
    ],
)
def test_a_tensor_without_plain_bytes_is_refused(tmp_path, make, reason):
    with pytest.raises(CheckpointError, match=rf"obj\['a'\]\[0\]: .*{reason}"):
        ckptmgr.save({"a": [make()]}, tmp_path / "a")
    assert not list(tmp_path.iterdir())
