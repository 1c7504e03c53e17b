"""Making tensors, reading them, and their operators."""

import copy
import operator
import pickle
import weakref

import kiln
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

NUMPY_DTYPES = ["float64", "float32", "float16", "int64", "int32", "uint8", "bool"]


def unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    moved[...] = array
    return moved


LAYOUTS = {
    "plain": lambda a: a,
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1, ::2],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "read-only": lambda a: np.broadcast_to(a, (2, 3, 4)),
    "unaligned": unaligned,
    "scalar": lambda a: a[1, 1],
    "rank 0": lambda a: np.array(a[1, 1]),
    "empty": lambda a: a[:0],
}


@pytest.mark.parametrize("name", NUMPY_DTYPES)
def test_arrays_of_any_layout_keep_their_dtype_and_values(name, device):
    for layout, arrange in LAYOUTS.items():
        array = arrange(np.arange(12).reshape(3, 4).astype(name))
        x = kiln.tensor(array, device=device)
        assert (x.dtype, x.shape, x.device) == (getattr(kiln, name), array.shape, kiln.device(device)), layout
        assert_array_equal(x.numpy(), array.astype(name), layout, strict=True)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, kiln.float32),
        (2**62 + 1, kiln.int64),
        (True, kiln.bool),
        ([], kiln.float32),
        ([[1, 2.5]], kiln.float32),
        ([1, True], kiln.int64),
        (range(3), kiln.int64),
        ([np.zeros(2), np.ones(2)], kiln.float64),
        ([np.float32(1), 2.0], kiln.float32),
    ],
)
def test_numbers_and_lists_get_pytorchs_dtypes(data, dtype):
    x = kiln.tensor(data)
    assert x.dtype is dtype
    assert x.tolist() == np.asarray(data).tolist()


def test_a_given_dtype_loses_no_precision_on_the_way():
    assert kiln.tensor([0.1], dtype=kiln.float64).item() == 0.1
    assert kiln.tensor(np.array([-3], np.int16), dtype="int32").tolist() == [-3]
    assert kiln.tensor([1.5], dtype=kiln.bfloat16).numpy().dtype == np.float32
    assert kiln.tensor(np.array([2, 0], np.uint8).view(bool)).sum().item() == 1


@pytest.mark.parametrize("data", ["text", None, [1j], 2**64, 2**63, np.zeros(2, np.int16)], ids=repr)
def test_what_no_dtype_holds_is_refused(data):
    with pytest.raises(TypeError, match="tensor: "):
        kiln.tensor(data)


@pytest.mark.parametrize(("data", "dtype"), [([1, 300], "u8"), (-1, "u8"), (2**31, "i32"), (np.uint64(2**63), "i64")])
def test_an_integer_that_does_not_fit_is_refused(data, dtype):
    with pytest.raises(kiln.Error, match="does not fit"):
        kiln.tensor(data, dtype=dtype)


def test_from_numpy_shares():
    array = np.zeros(2)
    kiln.from_numpy(array).fill_(3)
    assert array.tolist() == [3, 3]


def test_tensor_and_numpy_both_copy():
    array = np.zeros(2)
    x = kiln.tensor(array, requires_grad=True)
    array[0] = x.numpy()[1] = 1
    again = kiln.tensor(x).fill_(2)
    assert x.tolist() == [0, 0]
    assert not again.requires_grad
    assert kiln.as_tensor(x) is x


def test_dtypes_and_devices_have_names():
    x = kiln.zeros(2)
    assert x.to("f64").dtype is x.to("float64").dtype is x.to(np.float64).dtype is x.double().dtype is kiln.float64
    assert (repr(kiln.long), kiln.half.itemsize, kiln.bfloat16.is_floating_point) == ("kiln.int64", 2, True)
    assert (str(x.device), x.device.type, x.device.index) == ("cpu", "cpu", None)
    assert pickle.loads(pickle.dumps(x.device)) in {kiln.device("cpu")}
    with pytest.raises(TypeError, match="no dtype 'int8'"):
        kiln.zeros(2, dtype="int8")
    with pytest.raises(kiln.Error, match="tpu"):
        x.to("tpu")


def test_to_takes_its_targets_in_any_form(device):
    x = kiln.ones(2)
    moved = x.to(device, kiln.int32)
    assert (moved.device.type, moved.dtype, moved.cpu().tolist()) == (device, kiln.int32, [1, 1])
    assert (x.to(moved).device, x.to(moved).dtype) == (moved.device, moved.dtype)
    assert x.to(device="cpu", dtype=kiln.float32) is x
    assert x.to("cpu", copy=True).data_ptr() != x.data_ptr()


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "eq", "ne", "lt", "le", "gt", "ge"])
def test_operators_take_tensors_numbers_and_arrays_on_either_side(name, device):
    apply = getattr(operator, name)
    a, b = np.array([1.0, 2.0, 3.0]), np.array([[2.0], [0.5]])
    x = kiln.tensor(a, device=device)
    for other, plain in [(kiln.tensor(b, device=device), b), (2, 2), (2.5, 2.5), (np.float32(2), 2), (b, b)]:
        assert_allclose(apply(x, other).numpy(), apply(a, plain))
        assert_allclose(apply(other, x).numpy(), apply(plain, a))


@pytest.mark.parametrize("name", ["iadd", "isub", "imul", "itruediv", "ipow"])
def test_operators_in_place_write_through_views(name, device):
    apply = getattr(operator, name)
    a = np.arange(6.0).reshape(2, 3)
    x = kiln.tensor(a, device=device)
    column = x[:, 1]
    assert apply(column, 3) is column
    apply(a[:, 1], 3)
    assert_allclose(x.numpy(), a)

    x.requires_grad = True
    with pytest.raises(kiln.Error, match="grad"):
        apply(x, 3)
    with kiln.no_grad():
        assert_allclose(apply(x, 2).numpy(), apply(a, 2))


def test_other_operators(device):
    a = np.array([[1.0, -2.0], [3.0, 0.0]])
    x = kiln.tensor(a, device=device)
    for formula in [
        lambda v: -abs(+v) @ v.T,
        lambda v: ((v > 0) & (v < 2)) | ~(v != 0),
        lambda v: (v > 0) ^ True,
        lambda v: operator.iand(v > 0, v < 2),
    ]:
        assert_array_equal(formula(x).numpy(), formula(a), strict=True)
    assert (x == None) is False  # noqa: E711
    for formula in [lambda: x + "a", lambda: x @ 2]:
        with pytest.raises(TypeError):
            formula()


def test_pythons_protocols(device):
    x = kiln.tensor([[1, 2], [3, 4]], device=device)
    assert (len(x), [row.tolist() for row in x], 3 in x, 5 in x) == (2, [[1, 2], [3, 4]], True, False)
    assert (int(x[0, 1]), float(x[1, 1]), bool(x[0, 0]), "abc"[x[0, 1]], f"{x[1, 0] / 2:.2f}") == (
        2,
        4,
        True,
        "c",
        "1.50",
    )
    assert [type(x[0, 0].to(dtype).item()) for dtype in ("f16", "u8", "bool")] == [float, int, bool]
    assert_array_equal(np.asarray(x), [[1, 2], [3, 4]])
    assert list(x[:0]) == []
    for protocol in (len, iter, operator.index):
        with pytest.raises(TypeError):
            protocol(kiln.tensor(1.0))
    with pytest.raises(kiln.Error):
        bool(x)
    with pytest.raises(kiln.Error, match="detach"):
        np.asarray(kiln.ones(1, requires_grad=True))


def test_repr():
    assert repr(kiln.tensor([[1, 2], [3, 4]])) == "tensor([[1, 2],\n        [3, 4]], dtype=kiln.int64)"
    assert repr(kiln.tensor(0.5, requires_grad=True)) == "tensor(0.5000, requires_grad=True)"
    assert repr(kiln.zeros(0, 3)) == "tensor([], size=(0, 3))"
    assert len(repr(kiln.zeros(500, 500))) < 1000


def test_copies_and_pickles_keep_all_but_the_history(device):
    x = kiln.tensor([1.5, -2], dtype=kiln.bfloat16, device=device, requires_grad=True)
    for other in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert (other.tolist(), other.dtype, other.device, other.requires_grad) == ([1.5, -2], x.dtype, x.device, True)
        assert other.data_ptr() != x.data_ptr()


def test_one_tensor_is_one_object_and_is_freed_with_it():
    before = kiln.memory_stats("cpu").allocated_bytes
    x = kiln.ones(1000, requires_grad=True)
    x.sum().backward()
    assert x.contiguous() is x
    assert len({x, x.grad, x.grad}) == 2
    reference = weakref.ref(x)
    del x
    assert reference() is None
    assert kiln.memory_stats("cpu").allocated_bytes <= before
    with pytest.raises(TypeError, match=r"kiln\.tensor"):
        kiln.Tensor()


def test_views_share_their_elements(device):
    a = np.arange(24).reshape(2, 1, 3, 4)
    x = kiln.tensor(a, device=device)
    views = [
        (x.view(6, -1), a.reshape(6, 4)),
        (x.reshape((4, 6)), a.reshape(4, 6)),
        (x.flatten(1), a.reshape(2, 12)),
        (x.unflatten(-1, (2, -1)), a.reshape(2, 1, 3, 2, 2)),
        (x.permute(3, 0, 2, 1), a.transpose(3, 0, 2, 1)),
        (x.T, a.T),
        (x.mT, a.swapaxes(-1, -2)),
        (x.squeeze(), a.squeeze()),
        (x.squeeze((0, 1, -3)), a.squeeze()),
        (x.unsqueeze(-1), a[..., None]),
        (x.expand(-1, 5, 3, 4), np.broadcast_to(a, (2, 5, 3, 4))),
        (x.narrow(3, -3, 2), a[..., 1:3]),
        (x.chunk(2, 2)[1], a[:, :, 2:]),
        (x.split([1, 3], -1)[0], a[..., :1]),
    ]
    x += 1
    for view, expected in views:
        assert_array_equal(view.numpy(), expected + 1, strict=True)
    assert kiln.tensor(1).squeeze((0,)).shape == ()
    assert (x.size(), x.size(-1), x.stride(2), x.dim(), x.numel()) == ((2, 1, 3, 4), 4, 4, 4, 24)
    with pytest.raises(IndexError, match="dimension 4"):
        x.size(4)
