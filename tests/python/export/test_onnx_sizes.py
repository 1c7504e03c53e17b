"""Sizes that the host code computes come out right at other sizes, or the export is refused."""

# ruff: noqa: F811

import math
import os
import random

import kiln
import numpy as np
import pytest
from onnx_runs import export, needs_onnx  # noqa: F401

pytestmark = needs_onnx

LENGTH = {"input": {1: "length"}}
TABLE = kiln.arange(2400.0).view(300, 8).sin()


def causal(x):
    scores = x @ x.transpose(1, 2) / math.sqrt(x.shape[1])
    return scores.masked_fill(kiln.ones(scores.shape[1:]).triu(1).bool(), -math.inf).softmax(-1)


def written_in_place(x):
    y = kiln.zeros(x.shape[0], x.shape[1] + 1, 8)
    row = y[:, -1]
    y[:, 1:, ::2] = x[..., :4]
    y.transpose(0, 1)[0] += 1
    x *= 2
    return y, row, x


def in_windows(x):
    b, t, _ = x.shape
    padded = kiln.pad(x, (0, 0, 0, -t % 7))
    return padded.view(b * ((t + 6) // 7), 7, 8).cumsum(1).view(b, -1, 8)[:, :t]


# Each takes [batch, length, 8].
FOLLOWED = {
    "heads": lambda x: x.view(*x.shape[:2], 2, 4).transpose(1, 2).reshape(x.shape[0] * 2, x.shape[1], 4),
    "rows": lambda x: x.reshape(x.shape[0] * x.shape[1], 8) / (x.shape[0] * x.shape[1]),
    "positions": lambda x: x + TABLE[: x.shape[1]],
    "last positions": lambda x: x + TABLE[300 - x.shape[1] :],
    "causal": causal,
    "attention": lambda x: kiln.scaled_dot_product_attention(x, x, x, is_causal=True),
    "rotary": lambda x: kiln.rotary_embedding(x),
    "arange": lambda x: (kiln.arange(x.shape[1]), kiln.arange(x.shape[0], x.shape[0] + x.shape[1], 3)),
    "linspace": lambda x: x * kiln.linspace(-1, 2, x.shape[1])[:, None],
    "divisors": lambda x: (x.sum(1) / x.shape[1], x.sum() / x.numel(), x.sum(0) / max(x.shape[0] - 1, 1)),
    "deviation": lambda x: (x.var((0, 2)), x.std(1, correction=0), x.prod(1)),
    "functions": lambda x: x * x.shape[1] ** -0.5 + math.log(x.shape[1]) + 1 / (x.shape[0] + 3),
    "tensor of sizes": lambda x: x.sum() * kiln.tensor([x.shape[0], 3, x.shape[1] + 1]).float().sqrt(),
    "ends": lambda x: (x[:, -1], x[:, 1:] - x[:, :-1], x[:, :3], x[:, -40:], x[:, ::4], x[-1]),
    "halves": lambda x: (x[:, : x.shape[1] // 2], x[:, x.shape[1] // 8 * 8 :], x[:, : x.shape[1] * 3 // 4]),
    "bounded": lambda x: (x.topk(min(x.shape[1], 20), 1).values, x * (x.shape[1] > 100)),
    "windows": in_windows,
    "sorted": lambda x: x.permute(1, 0, 2).unsqueeze(0).transpose(0, 2).sort(1).values,
    "rolled": lambda x: (x.roll(1, 1), x.roll(-3, 1), x.roll(12, 0), x.roll(16)),
    "repeated": lambda x: (x.repeat(2, 1, 1), x[:1].repeat(x.shape[0], 3, 1), x.repeat_interleave(2, 1)),
    "eye": lambda x: x @ x.mT + kiln.eye(x.shape[1]) + kiln.diag(x[0, :, 0]),
    "resized": lambda x: (kiln.interpolate(x.mT, 5, mode="linear"), kiln.interpolate(x, x.shape[1] * 2 + 1)),
    "pooled": lambda x: (kiln.adaptive_avg_pool1d(x.mT, 3), kiln.max_pool1d(x.mT, 2, ceil_mode=True)),
    "distances": lambda x: kiln.cdist(x, x + 1) + kiln.einsum("btd,bsd,bu->bts", x, x, x[..., 0]),
    "picked": lambda x: (x[kiln.arange(x.shape[0]), x[..., 0].argmax(1)], x.mT[:, kiln.tensor([1, -1])]),
    "masked": lambda x: (x[x > 0] * (2 * x)[x > 0], x[x[..., 0] > 1].sum(0), (x > 2).nonzero()),
    "written": written_in_place,
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_computed_sizes_are_followed(name, export):
    example = kiln.randn(*((1, 1, 8) if len(name) % 2 else (4, 4, 8)))  # in which sizes are easily mistaken
    exported = export(FOLLOWED[name], example, dynamic_axes=LENGTH)
    for batch, length in (1, 1), (1, 23), (11, 1), (3, 2), (13, 101), (2, 299):
        exported.check(FOLLOWED[name], kiln.randn(batch, length, 8))


NOT_FOLLOWED = {
    "loop": (lambda x: sum(x[:, t] for t in range(x.shape[1])), "does other work with .*length=.*loop"),
    "unbind": (lambda x: kiln.stack([row.exp() for row in x]), "does other work with batch="),
    "long chunks": (lambda x: kiln.cat([part.exp() for part in x.split(1000, 1)], 1), "does other work"),
    "branch": (lambda x: x.exp() if x.shape[1] > 600 else x.sin(), "calls (sin|exp) in place of"),
    "branch at one": (lambda x: x.exp() if x.shape[0] == 1 else x.sin(), "does other work with batch=1"),
    "branch on tens": (lambda x: x if x.shape[1] % 10 else -x, "does other work with .*length=10"),
    "branch on views": (lambda x: x.mT if x.shape[1] % 2 else x, "does other work"),
    "branch on both": (lambda x: -x if x.shape[0] > 50 and x.shape[1] > 50 else x, "does other work"),
    "host table": (lambda x: x + kiln.tensor(np.arange(x.shape[1]))[:, None], "reads a constant of"),
    "window": (lambda x: kiln.avg_pool1d(x.mT, x.shape[1]), "avg_pool2d has other operands, results or options"),
    "odd formula": (lambda x: x * math.sin(x.shape[1]), "mul gets a number .* no usual formula"),
    "float rounding": (lambda x: x[:, : int(x.shape[1] * 0.7)], "slice gets a number .* no usual formula"),
    "late read": (lambda x: x * x.sum().item() if x.shape[0] > 99 else x, r"item: cannot be exported.* \(with batch="),
    "fixed batch": (lambda x: x + kiln.ones(4, 1, 8), '"batch" cannot vary(.|\n)*dynamic_batch'),
}


@pytest.mark.parametrize("name", NOT_FOLLOWED)
def test_what_cannot_follow_a_size_is_refused(name, export, tmp_path):
    function, message = NOT_FOLLOWED[name]
    x = kiln.randn(4, 6, 8)
    with pytest.raises(kiln.Error, match=f"^export_onnx: .*{message}"):
        export(function, x, dynamic_axes=LENGTH)
    assert list(tmp_path.iterdir()) == []
    export(function, x, dynamic_batch=False).check(function, x)


def test_a_loop_over_a_fixed_size_is_unrolled(export):
    function = NOT_FOLLOWED["loop"][0]
    export(function, kiln.randn(2, 5, 8)).check(function, kiln.randn(7, 5, 8))


def test_a_range_excuses_a_branch_and_is_checked_at_each_run(export):
    function = NOT_FOLLOWED["branch"][0]
    exported = export(function, kiln.randn(2, 5, 8), dynamic_axes=LENGTH, ranges={"length": (2, 600)})
    exported.check(function, kiln.randn(3, 600, 8))
    for length in 1, 601:
        with pytest.raises(Exception, match="length must be from 2 to 600"):
            exported.run(np.zeros((3, length, 8), np.float32))


def test_a_squeezed_batch_of_one_keeps_its_dimension(export):
    head = kiln.nn.Linear(8, 3)
    exported = export(lambda x: head(x.mean(1, keepdim=True).squeeze()).softmax(-1), kiln.randn(1, 5, 8))
    x = kiln.randn(1, 5, 8)
    assert exported.sizes()["output"] == ["batch", 3]
    np.testing.assert_allclose(exported.run(x.numpy())[0], head(x.mean(1)).softmax(-1).detach().numpy(), atol=1e-6)


def test_too_few_traces_with_the_same_views_are_refused(export):
    with pytest.raises(kiln.Error, match="does other work with batch=1"):
        export(lambda x: x.squeeze() + 1, kiln.randn(2, 1, 3), ranges={"batch": (1, 2)})


def test_pictures_of_any_size(export):
    down, up = kiln.nn.Conv2d(3, 4, 3, stride=2, padding=1), kiln.nn.ConvTranspose2d(4, 3, 4, 2, 1)

    def model(x):
        small = kiln.avg_pool2d(down(x), 3, 2, 1, ceil_mode=True)
        tokens = small.flatten(2).mT.softmax(1).mT.reshape(small.shape)
        return x + kiln.interpolate(up(kiln.group_norm(tokens, 2)), x.shape[2:], mode="bilinear", align_corners=True)

    exported = export(model, kiln.randn(2, 3, 16, 16), dynamic_axes={"input": {2: "height", -1: "width"}})
    assert exported.sizes()["output"] == ["batch", 3, "height", "width"]
    for shape in (1, 3, 37, 10), (3, 3, 5, 64), (1, 3, 2, 3):
        exported.check(model, kiln.randn(*shape))


def test_a_cache_of_keys_that_grows(export):
    def step(x, past):
        keys = kiln.cat([past, x], 1)
        new, old = x.shape[1], past.shape[1]
        sees = kiln.arange(old + new) <= kiln.arange(old, old + new)[:, None]
        return kiln.scaled_dot_product_attention(x + TABLE[old : old + new], keys, keys, attn_mask=sees), keys

    axes = {"x": {1: "new"}, "past": {1: "old"}}
    exported = export(step, (kiln.randn(1, 1, 8), kiln.randn(1, 3, 8)), input_names=["x", "past"], dynamic_axes=axes)
    for batch, new, old in (2, 5, 0), (1, 1, 77), (3, 20, 11):
        exported.check(step, kiln.randn(batch, new, 8), kiln.randn(batch, old, 8))


# Each takes a tensor of rank 3, a size of the program's input and a generator, and gives a tensor of rank 3.
STEPS = [
    lambda x, n, r: x.permute(r.sample(range(3), 3)),
    lambda x, n, r: x.reshape(x.shape[0] * x.shape[1], 1, -1),
    lambda x, n, r: x.flatten(1).unsqueeze(r.randrange(3)),
    lambda x, n, r: x[:, :: r.randint(1, 3), r.choice([slice(-2, None), slice(3)])],
    lambda x, n, r: x[: (x.shape[0] + 1) // 2],
    lambda x, n, r: kiln.cat([x, x.sin()], r.randrange(3)),
    lambda x, n, r: kiln.pad(x, (r.randint(0, 2), n % r.randint(2, 5)), value=0.5),
    lambda x, n, r: x.softmax(r.randrange(3)) * n,
    lambda x, n, r: x - x.sum(r.randrange(3), keepdim=True) / (n + r.randint(0, 2)),
    lambda x, n, r: (x @ x.mT).tanh().tril(r.randint(-1, 1)),
    lambda x, n, r: x.cumsum(r.randrange(3)).flip(r.randrange(3)) / math.sqrt(n),
    lambda x, n, r: x + kiln.arange(x.shape[2]) / x.shape[2],
    lambda x, n, r: x.amax(1, keepdim=True).expand(-1, n, -1),
    lambda x, n, r: x.sort(r.randrange(3)).values,
    lambda x, n, r: [y := x.clone(), y[:, -1].mul_(n), y.mT[:, 0].add_(1)][0],
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILN_ONNX_PROGRAMS", "12"))))
def test_random_programs(seed, export):
    def program(x):
        r, sizes = random.Random(seed), x.shape
        for _ in range(6):
            x = r.choice(STEPS)(x, r.choice(sizes), r)
        return x

    r = random.Random(seed)
    exported = export(program, kiln.randn(r.randint(1, 3), r.randint(1, 4), 3), dynamic_axes=LENGTH)
    for _ in range(4):
        exported.check(program, kiln.randn(r.randint(1, 14), r.randint(1, 14), 3), tolerance=1e-3)
