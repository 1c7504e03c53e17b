"""x[key] and x[key] = value, against NumPy."""

import kiln
import numpy as np
import pytest
from numpy import s_
from numpy.testing import assert_array_equal

ARRAY = np.arange(120.0).reshape(2, 3, 4, 5)

KEYS = [
    *(1, -2, np.int32(1), (), ..., None, s_[:], s_[1, 2, 3, 4], s_[..., 1], s_[None, 0, ..., None, 1:]),
    *(s_[:, -2:, ::3], s_[5:], s_[:, 2:1], s_[-(10**30) : 10**30 : 10**30], [], [1, 0, 1], s_[:, [[0, -1], [1, 1]]]),
    *(s_[[0, 1], [2, 0]], s_[:, [[0], [2]], [1, -1]], s_[[1, 0], :, [3, 1]], s_[:, [0, 2], None, [1, 3]]),
    *(s_[0, [1, 2], [0, 3], 1:], s_[..., np.array(-2)], s_[:, np.array([2, 0], np.int32)], s_[[], []]),
    *(ARRAY % 7 == 0, ARRAY < 0, [True, False], s_[:, ARRAY[0, :, :, 0] % 2 == 0], s_[[True, False], :, [1, 2]]),
    *(np.array(True), np.array(False)),
]


def with_tensors(key, device):
    if isinstance(key, tuple):
        return tuple(with_tensors(item, device) for item in key)
    return kiln.tensor(key, device=device) if isinstance(key, np.ndarray) else key


def check_key(key, device):
    expected = np.asarray(ARRAY[key])
    values = np.asarray(-1.0 - np.arange(expected.size).reshape(expected.shape))
    for given in (key, with_tensors(key, device)):
        x = kiln.tensor(ARRAY, device=device, requires_grad=True)
        assert_array_equal(x[given].numpy(), expected, f"reading {key}", strict=True)

        x[given].backward(kiln.tensor(values, device=device))
        gradient = np.bincount(expected.ravel().astype(int), values.ravel(), ARRAY.size)  # each element is its place
        assert_array_equal(x.grad.numpy().ravel(), gradient, f"the gradient of {key}")

        for value in (-1, values):
            written, y = ARRAY.copy(), kiln.tensor(ARRAY, device=device)
            written[key] = value
            y[given] = with_tensors(value, device)
            assert_array_equal(y.numpy(), written, f"writing {key}")


@pytest.mark.parametrize("number", range(len(KEYS)))
def test_reading_gradients_and_writing(number, device):
    check_key(KEYS[number], device)


def test_random_keys(device):
    random = np.random.default_rng(0)
    for round in range(60):
        key = []
        for size in ARRAY.shape[: random.integers(5)]:
            start, stop = random.integers(-6, 7, 2)
            picks = random.integers(-size, size, [(), (2,), (3, 1)][round % 2 and random.integers(1, 3)])
            key += [None] * (random.random() < 0.2)
            key.append(picks if random.random() < 0.5 else slice(start, stop, random.integers(1, 4)))
        check_key(tuple(key), device)


def test_ints_are_applied_before_index_tensors_as_in_pytorch():
    assert_array_equal(kiln.tensor(ARRAY)[0, :, [1, 2]].numpy(), ARRAY[0][:, [1, 2]])


def test_assignment_broadcasts_converts_and_may_overlap(device):
    x = kiln.arange(6, device=device).view(2, 3)
    x[:, 1:] = x[:, :-1]
    assert x.tolist() == [[0, 0, 1], [3, 3, 4]]
    x[0] = kiln.tensor([[[7.5]]])
    x[1] += 1
    x[[0, 1], [0, 2]] *= 2
    assert x.tolist() == [[14, 7, 7], [4, 4, 10]]
    x[:, [2, 0]] = [1, 2]
    assert x.tolist() == [[2, 7, 1], [2, 4, 1]]


@pytest.mark.parametrize("key", [0, [0], np.array([True, False])], ids=repr)
def test_assignment_never_cuts_a_gradient_silently(key):
    tracked, plain = kiln.ones(2, requires_grad=True), kiln.zeros(2)
    with pytest.raises(kiln.Error, match="grad"):
        tracked[key] = 2
    plain[key] = tracked[1] * 3
    assert (tracked.tolist(), plain.tolist()) == ([1, 1], [3, 0])
    assert kiln.grad(plain.sum(), tracked)[0].tolist() == [0, 3]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (2, "index 2"),
        (s_[:, -4], "index -4"),
        (10**30, "out of range"),
        (s_[0, 0, 0], "too many"),
        (s_[..., ...], "only one"),
        (s_[::-1], "flip"),
        ([2], "2"),
        ([-3], "-3"),
        (s_[[0], [3]], "3"),
        (s_[[0, 1], [0, 1, 2]], "broadcast"),
        ([0.5], "float64"),
        ([True, False, True], "mask"),
    ],
)
def test_a_bad_key_is_an_index_error(key, message):
    x = kiln.zeros(2, 3)
    with pytest.raises(IndexError, match=message):
        x[key]
    with pytest.raises(IndexError, match=message):
        x[key] = 1
    assert not x.any()


@pytest.mark.parametrize("key", [0.5, "a", True, s_[0.5:]], ids=repr)
def test_a_key_of_another_type_is_a_type_error(key):
    with pytest.raises(TypeError):
        kiln.zeros(2)[key]
