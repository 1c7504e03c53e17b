"""PyTorch's own ops, in which the checks must find nothing. Each has a function and a maker for each input."""

import torch
import torch.nn.functional as F


def normal(*shape):
    return lambda: torch.randn(shape)


def positive(*shape):
    return lambda: torch.rand(shape) * 2 + 0.25


def within_one(*shape):
    return lambda: torch.rand(shape) * 1.6 - 0.8


def probability(*shape):
    return lambda: torch.rand(shape) * 0.8 + 0.1


def indices(high, *shape):
    return lambda: torch.randint(high, shape)


def mask(*shape):
    return lambda: torch.rand(shape) < 0.5


def along_rows(function):
    return lambda x: function(x, -1)


X, POSITIVE, ROW = normal(3, 5), positive(3, 5), normal(5)
IMAGE = normal(2, 2, 3, 3)

OPS = {}
for names, maker in (
    ("abs neg square exp exp2 expm1 sin cos sinh cosh tanh atan asinh sigmoid erf erfc", X),
    ("log log2 log10 log1p sqrt rsqrt reciprocal lgamma digamma", POSITIVE),
    ("asin acos atanh tan erfinv", within_one(3, 5)),
):
    OPS |= {name: (getattr(torch, name), maker) for name in names.split()}
for names in ("relu relu6 leaky_relu elu selu celu gelu silu mish", "softplus softsign logsigmoid hardtanh hardswish"):
    OPS |= {name: (getattr(F, name), X) for name in names.split()}
for names in ("sum mean prod amax amin var std logsumexp", "cumsum logcumsumexp softmax log_softmax max min sort"):
    OPS |= {name: (along_rows(getattr(torch, name)), X) for name in names.split()}
OPS |= {name: (getattr(torch, name), X, ROW) for name in ("add", "sub", "mul", "maximum", "hypot", "logaddexp")}
OPS |= {name: (getattr(F, name), X, X) for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "cosine_similarity")}
OPS |= {
    "div": (torch.div, X, positive(5)),
    "pow": (torch.pow, POSITIVE, ROW),
    "atan2": (torch.atan2, X, POSITIVE),
    "lerp": (torch.lerp, X, X, probability(5)),
    "addcmul": (torch.addcmul, X, X, ROW),
    "where": (torch.where, mask(3, 5), X, ROW),
    "masked_fill": (lambda x, hidden: x.masked_fill(hidden, 2), X, mask(3, 5)),
    "clamp": (lambda x: x.clamp(-0.5, 0.75), X),
    "logit": (torch.logit, probability(3, 5)),
    "glu": (F.glu, normal(3, 4)),
    "vector_norm": (lambda x: torch.linalg.vector_norm(x, dim=-1), X),
    "normalize": (F.normalize, X),
    "topk": (lambda x: x.topk(2), X),
    "matmul": (torch.matmul, X, normal(5, 2)),
    "bmm": (torch.bmm, normal(2, 3, 4), normal(2, 4, 1)),
    "linear": (F.linear, X, normal(2, 5), normal(2)),
    "outer": (torch.outer, normal(3), ROW),
    "einsum": (lambda a, b: torch.einsum("ij,j->i", a, b), X, ROW),
    "conv1d": (F.conv1d, normal(1, 2, 5), normal(2, 2, 3)),
    "conv2d": (lambda x, weight: F.conv2d(x, weight, padding=1), normal(1, 1, 4, 4), normal(2, 1, 3, 3)),
    "conv_transpose1d": (F.conv_transpose1d, normal(1, 2, 5), normal(2, 1, 3)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2, 1), IMAGE),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 2, 1), IMAGE),
    "interpolate": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), normal(1, 1, 2, 3)),
    "layer_norm": (lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias), X, ROW, ROW),
    "rms_norm": (lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-5), X, ROW),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), normal(5, 3)),
    "group_norm": (lambda x: F.group_norm(x, 2), normal(1, 4, 3)),
    "attention": (F.scaled_dot_product_attention, *[normal(1, 1, 3, 4)] * 3),
    "cross_entropy": (F.cross_entropy, X, indices(5, 3)),
    "binary_cross_entropy_with_logits": (F.binary_cross_entropy_with_logits, X, probability(3, 5)),
    "embedding": (F.embedding, indices(3, 4), X),
    "gather": (lambda x, index: x.gather(1, index), X, indices(5, 3, 2)),
    "index_select": (lambda x, index: x.index_select(1, index), X, indices(5, 4)),
    "index_add": (lambda x, index, rows: x.index_add(0, index, rows), X, indices(3, 4), normal(4, 5)),
    "cat": (torch.cat, lambda: [X(), normal(2, 5)()]),
    "split": (lambda x: x.split(2), X),
    "pad": (lambda x: F.pad(x, (2, 1), mode="reflect"), X),
    "transpose": (lambda x: x.T, X),
    "flip": (torch.fliplr, X),
    "roll": (lambda x: x.roll(2), X),
    "tril": (torch.tril, X),
    "dropout": (F.dropout, X),
}


def inputs_of(name, dtype, device="cpu"):
    def leaf(x):
        if isinstance(x, list):
            return [leaf(one) for one in x]
        return x.to(device, dtype).requires_grad_() if x.is_floating_point() else x.to(device)

    return [leaf(make()) for make in OPS[name][1:]]
