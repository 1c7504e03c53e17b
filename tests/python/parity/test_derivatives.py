"""Derivatives of functions, beside torch.autograd.functional."""

import kiln
import numpy as np
import pytest
import torch
from torch.autograd import functional

from .compare import assert_close, full_precision  # noqa: F401


def tensors(library, device, *shapes):
    rng = np.random.default_rng(len(shapes))
    return tuple(library.tensor(rng.standard_normal(shape)).to(device) for shape in shapes)


def assert_all_close(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert_close(ours, theirs, 1e-10, "a derivative")
        return
    assert isinstance(ours, tuple)
    for a, b in zip(ours, theirs, strict=True):
        assert_all_close(a, b)


def several(a, b, unused):
    return (a @ b).tanh(), (a * a).sum() * b.exp().sqrt(), a, b.detach() * 2


INPUTS, OUTPUTS = ((2, 3), (3,), ()), ((2,), (3,), (2, 3), (3,))
CASES = {
    "vjp": lambda lib, make: lib.vjp(several, make(*INPUTS), make(*OUTPUTS)),
    "vjp of a number": lambda lib, make: lib.vjp(lambda x: x.sin().sum(), *make((4,))),
    "jvp": lambda lib, make: lib.jvp(several, make(*INPUTS), make(*INPUTS)),
    "jvp of a number": lambda lib, make: lib.jvp(lambda x: x.sin().expand(3), *make(())),
    "jacobian": lambda lib, make: lib.jacobian(several, make(*INPUTS)),
    "jacobian of one": lambda lib, make: lib.jacobian(lambda x: x.softmax(0)[1:], *make((3, 2))),
    "jacobian by a tensor given twice": lambda lib, make: lib.jacobian(lambda a, b: a * b.sin(), make((2,)) * 2),
    "hessian": lambda lib, make: lib.hessian(lambda *xs: several(*xs)[0].sum(), make(*INPUTS)),
    "hessian of a line": lambda lib, make: lib.hessian(lambda x: x.sum(), *make((2, 2))),
}


@pytest.mark.parametrize("name", CASES)
def test_values(name, device):
    theirs = CASES[name](functional, lambda *shapes: tensors(torch, "cpu", *shapes))
    with kiln.no_grad():
        assert_all_close(CASES[name](kiln, lambda *shapes: tensors(kiln, device, *shapes)), theirs)


def test_forward_mode(device):
    ours = kiln.jacobian(several, tensors(kiln, device, *INPUTS), strategy="forward-mode")
    assert_all_close(ours, functional.jacobian(several, tensors(torch, "cpu", *INPUTS)))


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_each_row_of_a_batch(strategy, device):
    (x, w), (their_x, their_w) = (tensors(*side, (4, 2, 3), (3, 5)) for side in ((kiln, device), (torch, "cpu")))
    theirs = torch.vmap(torch.func.jacrev(lambda row: (row @ their_w).softmax(-1)))(their_x)
    assert_all_close(kiln.batch_jacobian(lambda rows: (rows @ w).softmax(-1), x, strategy=strategy), theirs)
    assert kiln.batch_jacobian(lambda rows: rows[:, :0, 0], x, strategy=strategy).shape == (4, 0, 2, 3)


LOSSES = {
    "vjp": lambda lib, f, x: lib.vjp(f, x, x.cos(), create_graph=True)[1],
    "jvp": lambda lib, f, x: sum(lib.jvp(f, x, x.cos(), create_graph=True)),
    "jacobian": lambda lib, f, x: lib.jacobian(f, x, create_graph=True),
    "hessian": lambda lib, f, x: lib.hessian(lambda x: f(x).sum(), x, create_graph=True),
}


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_of_a_derivative(name, compiles, device):
    def gradients(library, x, w):
        loss = LOSSES[name](library, lambda at: (w @ at).tanh() * x, x).pow(2).sum()
        return (kiln.grad if library is kiln else torch.autograd.grad)(loss, (x, w))

    ours, theirs = ([t.requires_grad_() for t in tensors(*s, (3,), (3, 3))] for s in ((kiln, device), (torch, "cpu")))
    run = kiln.compile(gradients) if compiles else gradients
    for _ in range(2):
        assert_all_close(run(kiln, *ours), gradients(functional, *theirs))
    assert ours[0].grad is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: kiln.vjp(kiln.sin, x), r"vjp: needs a v for output 0 of shape \[2\]"),
        (lambda x: kiln.jvp(kiln.sin, x, x[:1]), r"jvp: input 0 is \[2\] on cpu but its v is \[1\]"),
        (lambda x: kiln.jacobian(kiln.sin, x.long()), "jacobian: input 0 must be floating"),
        (lambda x: kiln.jacobian(lambda x: 1, x), "jacobian: the function's result must be a Tensor"),
        (lambda x: kiln.hessian(kiln.sin, x), "hessian: the function must give one floating number"),
        (lambda x: kiln.batch_jacobian(kiln.sum, x), "batch_jacobian: needs a row of the output for each row"),
    ],
)
def test_errors(call, message):
    with pytest.raises((kiln.Error, TypeError), match=message):
        call(kiln.ones(2))
