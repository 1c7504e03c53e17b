"""Mistakes that people make in PyTorch extensions. A "kernel" here reads and writes through `pointer`, as C would."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

BLOCK = 8


def pointer(tensor, count=None, address=None):
    """So many elements from the tensor's address, whatever its strides and its end."""
    count = tensor.numel() if count is None else count
    if count == 0:
        return tensor.new_zeros(0)
    memory = (ctypes.c_byte * (count * tensor.element_size())).from_address(address or tensor.data_ptr())
    memory.owner = tensor  # which must outlive the pointer
    return torch.frombuffer(memory, dtype=tensor.dtype)


def as_if_contiguous(tensor):
    return pointer(tensor).view(tensor.shape)


def whole_blocks(count):
    return -(-count // BLOCK) * BLOCK


@dataclass
class Mistake:
    """A right function, with one of its passes replaced. `backward` takes the upstream gradient, output and inputs."""

    name: str
    right: Callable
    fault: str
    words: str
    forward: Callable | None = None
    backward: Callable | None = None
    shapes: tuple = ((4, 8),)
    dtypes: tuple = (torch.float64, torch.float32, torch.bfloat16)
    needs_reference: bool = False
    """Only a reference can show it. The others are checked without one too."""
    gradcheck_words: str = ""
    """What `kiln.gradcheck` says, where it finds the mistake too."""
    options: dict = field(default_factory=dict)

    def inputs(self, dtype, device="cpu"):
        return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in self.shapes]

    def run_forward(self, *inputs):
        return (self.forward or self.right)(*inputs)

    def run_backward(self, grad, output, *inputs):
        found = self.backward(grad, output, *inputs) if self.backward else torch.func.vjp(self.right, *inputs)[1](grad)
        return found if isinstance(found, tuple) else (found,)

    def function(self):
        class Function(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *inputs):
                output = self.run_forward(*inputs)
                ctx.save_for_backward(output, *inputs)
                return output

            @staticmethod
            def backward(ctx, grad):
                return self.run_backward(grad, *ctx.saved_tensors)

        return Function.apply


def square(x):
    return x * x


def square_backward(grad, y, x):
    return 2 * x * grad


def softmax(x):
    return x.softmax(-1)


def softmax_backward(grad, y, x):
    return y * (grad - (grad * y).sum(-1, keepdim=True))


def rows_taken_as_adjacent(grad, y, x):
    return 2 * x * as_if_contiguous(grad if grad.stride(-1) == 1 else grad.contiguous())


def address_rounded_down(x):
    x = x.contiguous()
    return square(pointer(x, address=x.data_ptr() // 16 * 16)).view(x.shape)


def exp_in_place(x):
    pointer(x := x.contiguous()).exp_()
    return x.clone()


def result_into_upstream(grad, y, x):
    pointer(grad := grad.contiguous()).mul_(2 * x.flatten())
    return grad.clone()


def result_into_output(grad, y, x):
    pointer(y).mul_(grad.flatten())
    return y.clone()


def blocks_of(count):
    def forward(x):
        y = torch.empty(x.shape, dtype=x.dtype)
        n = count(x.numel())
        pointer(y, n).copy_(F.pad(square(x).flatten(), (0, n - x.numel()), value=1))
        return y

    return forward


def sum_masked_by_multiplying(x):
    n = whole_blocks(x.numel())
    return (pointer(x := x.contiguous(), n) * (torch.arange(n) < x.numel())).sum()


def online_logsumexp(x):
    largest, total = x.new_full(x.shape[:-1], -torch.inf).double(), 0
    for block in x.double().split(max(x.shape[-1] // 2, 1), -1):
        now = torch.maximum(largest, block.amax(-1))
        largest, total = now, total * (largest - now).exp() + (block - now[..., None]).exp().sum(-1)
    return (largest + total.log()).to(x.dtype)


def sum_in_own_dtype(x):
    if x.element_size() > 2:
        return square(x).sum(-1)
    totals = []
    for row in square(x).tolist():
        total = 0.0
        for term in row:
            fraction, exponent = math.frexp(total + term)
            total = math.ldexp(round(fraction * 256), exponent - 8)  # to bf16's 8 bits
        totals.append(total)
    return x.new_tensor(totals)


PICKS = torch.tensor([2, 0, 2, 1, 0])


def picks(table):
    return table[PICKS]


def scale_and_shift(x, weight, bias):
    return x * weight + bias


def normalise_backward(grad, y, x):
    return (grad - grad.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()


MISTAKES = [
    Mistake(
        "backward ignores the strides of 0 that `sum` gives its upstream gradient",
        square,
        "wrong_layout",
        "the upstream gradient expanded",
        backward=lambda grad, y, x: 2 * x * as_if_contiguous(grad),
        gradcheck_words="an upstream gradient with strides of 0",
    ),
    Mistake(
        "backward ignores the gaps between rows that `cat` gives it",
        square,
        "wrong_layout",
        "the upstream gradient sliced from longer rows",
        backward=rows_taken_as_adjacent,
        gradcheck_words="gaps between its rows",
    ),
    Mistake(
        "forward takes its input for contiguous",
        square,
        "wrong_layout",
        "with the operands strided, output 0 is",
        forward=lambda x: square(as_if_contiguous(x)),
        backward=square_backward,
    ),
    Mistake(
        "forward makes its input contiguous, and backward does not",
        square,
        "wrong_layout",
        "with the operands strided, the gradient of x is",
        backward=lambda grad, y, x: 2 * as_if_contiguous(x) * grad,
    ),
    Mistake(
        "vector loads take the address for aligned",
        square,
        "wrong_layout",
        "offset by one element",
        forward=address_rounded_down,
        backward=square_backward,
    ),
    Mistake(
        "forward overwrites its input",
        torch.exp,
        "modified_input",
        "x changed: its element at [0, 0]",
        forward=exp_in_place,
        backward=lambda grad, y, x: grad * y,
        gradcheck_words="the function overwrote this input",
    ),
    Mistake(
        "backward overwrites its upstream gradient",
        square,
        "modified_input",
        "the upstream gradient of output 0 changed in backward",
        backward=result_into_upstream,
        gradcheck_words="backward overwrote its upstream gradient",
    ),
    Mistake(
        "backward overwrites the saved output",
        torch.exp,
        "modified_input",
        "output 0 changed in backward",
        forward=lambda x: x.contiguous().exp(),
        backward=result_into_output,
        gradcheck_words="backward overwrote this output",
    ),
    Mistake(
        "a gradient is added into `empty`",
        picks,
        "reads_uninitialized",
        "the gradient of x is not cleared",
        backward=lambda grad, y, x: torch.empty(x.shape, dtype=x.dtype).index_add_(0, PICKS, grad),
        shapes=((3, 8),),
    ),
    Mistake(
        "the count of blocks is rounded down",
        square,
        "unwritten_output",
        "elements of output 0 were not written",
        forward=blocks_of(lambda n: n // BLOCK * BLOCK),
        backward=square_backward,
    ),
    Mistake(
        "the last block stores past the end",
        square,
        "writes_outside",
        "wrote past the end of output 0",
        forward=blocks_of(whole_blocks),
        backward=square_backward,
    ),
    Mistake(
        "a load past the end is masked by multiplying",
        torch.sum,
        "reads_outside",
        "depends on memory outside x",
        forward=sum_masked_by_multiplying,
        backward=lambda grad, y, x: grad.expand(x.shape).clone(),
    ),
    Mistake(
        "backward sums only the first 1024 elements of a row",
        softmax,
        "wrong_gradient",
        "with size 8 made 4099",
        backward=lambda grad, y, x: y * (grad - (grad * y)[..., :1024].sum(-1, keepdim=True)),
        dtypes=(torch.float64, torch.float32),
    ),
    Mistake(
        "`squeeze` drops a batch of 1",
        lambda x, weight: x + weight,
        "wrong_gradient",
        "with size 4 made 1",
        backward=lambda grad, y, x, weight: (grad.clone(), grad.squeeze().sum(0).expand(weight.shape).clone()),
        shapes=((4, 8), (8,)),
    ),
    Mistake(
        "softmax does not subtract the maximum",
        softmax,
        "wrong_values",
        "with values 64 times as large in x",
        forward=lambda x: x.exp() / x.exp().sum(-1, keepdim=True),
        backward=softmax_backward,
        dtypes=(torch.float32, torch.bfloat16),
        needs_reference=True,
    ),
    Mistake(
        "an online softmax gives NaN where a first block is all masked",
        lambda x: x.logsumexp(-1),
        "wrong_values",
        "with half a row of -inf in x",
        forward=online_logsumexp,
        backward=lambda grad, y, x: grad[..., None] * x.softmax(-1),
        needs_reference=True,
    ),
    Mistake(
        "`fmax` turns NaN into 0",
        torch.relu,
        "wrong_values",
        "with a NaN in x",
        forward=lambda x: torch.fmax(x, x.new_zeros(())),
        backward=lambda grad, y, x: grad * (x > 0),
        needs_reference=True,
    ),
    Mistake(
        "a sum is kept in bf16",
        lambda x: square(x).sum(-1),
        "wrong_values",
        "with size 8 made",
        forward=sum_in_own_dtype,
        backward=lambda grad, y, x: 2 * x * grad[..., None],
        dtypes=(torch.bfloat16,),
    ),
    Mistake(
        "backward forgets a scale",
        lambda x: softmax(x * 0.5),
        "wrong_gradient",
        "the true gradient times 2",
        backward=softmax_backward,
        gradcheck_words="off by a constant factor",
    ),
    Mistake(
        "repeated indices assign, and do not add",
        picks,
        "wrong_gradient",
        "overwritten where it should accumulate",
        backward=lambda grad, y, x: torch.zeros_like(x).index_put_((PICKS,), grad),
        shapes=((3, 8),),
        gradcheck_words="overwritten where it should accumulate",
    ),
    Mistake(
        "two gradients are returned in each other's places",
        scale_and_shift,
        "wrong_gradient",
        "d bias[",
        backward=lambda grad, y, x, weight, bias: (grad * weight, grad.sum(0), (grad * x).sum(0)),
        shapes=((4, 8), (8,), (8,)),
        gradcheck_words="d weight[",
    ),
    Mistake(
        "a norm's backward lacks the variance's term",
        lambda x: F.layer_norm(x, x.shape[-1:]),
        "wrong_gradient",
        "finite differences",
        backward=normalise_backward,
        gradcheck_words="finite differences",
    ),
    Mistake(
        "the sign is flipped where the slope is a 100,000th of the rest",
        lambda x: F.leaky_relu(x, 1e-5),
        "wrong_gradient",
        "backward gives -1e-05, finite differences 1e-05",
        backward=lambda grad, y, x: torch.where(x > 0, grad, -1e-5 * grad),
        dtypes=(torch.float64, torch.float32),
        gradcheck_words="backward gives -1e-05",
    ),
    Mistake(
        "dropout draws a new mask in backward",
        F.dropout,
        "not_repeatable",
        "changes between runs",
        backward=lambda grad, y, x: F.dropout(grad),
        options={"reference": None},
        gradcheck_words="backward gives",
    ),
    Mistake(
        "the test's outputs are empty, so a wrong rule passes",
        lambda x: square(x[:, 8:]),
        "could_not_fail",
        "no output has any elements",
        backward=lambda grad, y, x: torch.zeros_like(x),
        gradcheck_words="nothing to check",
    ),
    Mistake(
        "the test sums a softmax, which is constant, so a wrong rule passes",
        lambda x: softmax(x.double()).sum(-1).to(x.dtype),
        "could_not_fail",
        "the outputs are the same for other values",
        backward=lambda grad, y, x: torch.zeros_like(x),
    ),
]
