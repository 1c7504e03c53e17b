"""Losses as people write them, in words that both libraries have.

Each takes a `Scope`, which gives the library and its seeded tensors. `n` is a size that changes with the seed.
"""

import math

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def dense(s, x, width):
    return s.F.linear(x, s.weight(width, x.shape[-1]), s.weight(width))


def conv(s, x, channels, size=3, **options):
    weight = s.weight(channels, x.shape[1] // options.get("groups", 1), size, size)
    return s.F.conv2d(x, weight, s.weight(channels), **{"padding": size // 2} | options)


@program
def decoder_with_shared_heads(s, n):
    tokens = s.integers(50, 3, n)
    table = s.weight(50, 48)
    x = table[tokens]
    h = x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt() * s.weight(48)
    q, k, v = (dense(s, h, 8 * heads).view(3, n, heads, 8).transpose(1, 2) for heads in (6, 2, 2))
    angles = s.data(n, 8)
    q, k = (t * angles.cos() + s.T.cat([-t[..., 4:], t[..., :4]], -1) * angles.sin() for t in (q, k))
    k, v = k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)
    scores = (q @ k.transpose(-1, -2) / math.sqrt(8)).masked_fill(s.data(n, n).abs().triu(1) > 0, -math.inf)
    x = x + dense(s, (scores.softmax(-1) @ v).transpose(1, 2).reshape(3, n, 48), 48)
    x = x + dense(s, s.F.silu(dense(s, x, 72)) * dense(s, x, 72), 48)
    return s.F.cross_entropy((x @ table.t())[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), label_smoothing=0.1)


@program
def windows_with_a_learned_bias(s, n):
    x = s.T.roll(s.data(n, 8, 8, 32), (2, 2), (1, 2))
    x = x.view(n, 2, 4, 2, 4, 32).permute(0, 1, 3, 2, 4, 5).reshape(-1, 16, 32)
    q, k, v = dense(s, s.F.layer_norm(x, (32,), s.weight(32), s.weight(32)), 96).view(-1, 16, 3, 2, 16).unbind(2)
    bias = s.weight(49, 2)[s.integers(49, 16, 16)].permute(2, 0, 1)
    y = s.F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), attn_mask=bias)
    return (x + dense(s, y.transpose(1, 2).flatten(2), 32)).var(1).mean()


@program
def experts(s, n):
    x = s.data(4 * n, 24)
    gates = s.F.linear(x, s.weight(5, 24)).softmax(-1)
    shares = gates * (gates > gates.mean(1, keepdim=True) / 4)
    hidden = s.F.gelu(s.T.einsum("nd,edh->neh", x, s.weight(5, 24, 20)))
    y = s.T.einsum("neh,ehd,ne->nd", hidden, s.weight(5, 20, 24), shares)
    return s.F.smooth_l1_loss(y, x) + gates.mean(0).pow(2).sum() + gates.logsumexp(0).mean()


@program
def graph_attention(s, n):
    x, (sources, targets) = s.data(3 * n, 10), s.integers(3 * n, 2, 20 * n)
    for width in (18, 7):
        h = dense(s, x, width)
        scores = s.F.softplus(dense(s, s.T.cat([h[sources], h[targets]], 1), 1)).exp()
        totals = s.T.zeros_like(h[:, :1]).index_add(0, targets, scores.to(h.dtype))
        terms = h[sources] * (scores / (totals[targets] + 1e-3))
        x = s.F.elu(h.scatter_add(0, targets[:, None].expand(-1, width), terms.to(h.dtype)))
    return s.F.nll_loss(x.log_softmax(1), s.integers(7, 3 * n))


@program
def gradient_penalty(s, n):
    x = s.images(n, 3, 12, 12).requires_grad_()
    h = s.F.softplus(conv(s, x, 16, 4, stride=2, padding=1))
    h = s.F.silu(s.F.group_norm(conv(s, h, 24), 4, s.weight(24), s.weight(24)))
    score = dense(s, s.F.avg_pool2d(h, 2).flatten(1), 1)
    (slope,) = s.grad(score.sum(), [x], create_graph=True)
    return (slope.flatten(1).norm(2, 1) - 1).pow(2).mean() + score.mean()


@program
def contrast(s, n):
    a, b = (s.F.normalize(dense(s, dense(s, s.data(n, width), 33).tanh(), 16), dim=-1) for width in (20, 9))
    logits, labels = a @ b.t() * s.weight(1).exp(), s.integers(n, n)
    spread = s.T.cdist(a, b).mean()
    return s.F.cross_entropy(logits, labels) + s.F.cross_entropy(logits.t(), labels) - spread


@program
def coupling_flow(s, n):
    x, log_det = s.data(n, 6), 0
    for _ in range(3):
        a, b = x.chunk(2, 1)
        scale, shift = dense(s, s.F.mish(dense(s, a, 40)), 6).chunk(2, 1)
        x, log_det = s.T.cat([a, b * scale.tanh().exp() + shift], 1).flip(1), log_det + scale.tanh().sum(1)
    return (x.square().sum(1) / 2 - log_det).mean()


@program
def masked_recurrence(s, n):
    x, lengths = s.data(6, n, 10), s.integers(7, n, 1)
    inward, across, h = s.weight(36, 10), s.weight(36, 12), s.data(n, 12)
    states = s.data(6, n, 12) * 0
    for t in range(6):
        (r1, z1, n1), (r2, z2, n2) = s.F.linear(x[t], inward).chunk(3, 1), s.F.linear(h, across).chunk(3, 1)
        z = (z1 + z2).sigmoid()
        h = s.T.where(lengths > t, (1 - z) * (n1 + (r1 + r2).sigmoid() * n2).tanh() + z * h, h)
        states[t] = h
    return (dense(s, states, 1).softmax(0) * states).sum(0).pow(2).mean()


@program
def segmentation(s, n):
    skip = s.F.silu(conv(s, s.images(2, 3, 2 * n, 12), 16))
    x = s.F.batch_norm(conv(s, s.F.avg_pool2d(skip, 2), 32), None, None, s.weight(32), s.weight(32), True).tanh()
    x = x * conv(s, x.mean((2, 3), keepdim=True), 32, 1).sigmoid()
    x = s.T.cat([s.F.interpolate(x, scale_factor=2, mode="bilinear"), skip], 1)
    logits = conv(s, conv(s, x, 48, 5, groups=48), 4, dilation=2, padding=2)
    p = logits.softmax(1)
    return s.F.cross_entropy(logits, s.integers(4, 2, 2 * n, 12)) + (p.sum((0, 2, 3)) / p.pow(2).sum()).std()


@program
def style(s, n):
    x = conv(s, s.F.pad(s.images(2, 3, n, 9), (1, 1, 1, 1), mode="reflect"), 16, padding=0)
    x = s.F.pixel_shuffle(conv(s, s.F.instance_norm(x).tanh(), 32), 2)
    x = s.F.conv_transpose2d(x, s.weight(8, 5, 4, 4), s.weight(5), 2, 1)
    gram = x.flatten(2) @ x.flatten(2).transpose(1, 2) / x[0, 0].numel()
    return gram.pow(2).mean() + (x[:, :, 1:] - x[:, :, :-1]).pow(2).mean()


@program
def rays(s, n):
    points = s.data(n, 11, 3, 1) * s.data(4)
    raw = dense(s, s.F.softplus(dense(s, s.T.cat([points.sin(), points.cos()], -1).flatten(2), 30)), 4)
    alpha = 1 - (-s.F.softplus(raw[..., 3]) * 0.3).exp()
    seen = s.T.cumprod(s.T.cat([s.T.ones_like(alpha[:, :1]), 1 - alpha[:, :-1]], 1), 1)
    return s.F.mse_loss(((alpha * seen)[..., None] * raw[..., :3].sigmoid()).sum(1), s.data(n, 3))


@program
def long_advantages(s, n):
    logits, actions, returns = dense(s, s.data(500 * n, 5), 4), s.integers(4, 500 * n, 1), s.data(500 * n)
    chosen = logits.log_softmax(1).gather(1, actions)[:, 0]
    advantage = (returns - returns.mean()) / (returns.std() + 1e-8)
    return -(chosen.exp() * advantage).mean() + (logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


@program
def sound(s, n):
    x = s.F.conv1d(s.data(2, 1, 40 * n), s.weight(64, 1, 8), s.weight(64), 4)
    for dilation in (1, 4):
        gated = s.F.glu(
            s.F.conv1d(s.F.pad(x, (dilation, 0)), s.weight(128, 64, 2), s.weight(128), dilation=dilation), 1
        )
        x = x + s.F.conv1d(gated, s.weight(64, 1, 7), padding=3, groups=64)
    return s.F.conv_transpose1d(x, s.weight(64, 1, 8), stride=4).cumsum(2).pow(2).mean() / 100


@program
def mixture_density(s, n):
    logits, means, log_scales = dense(s, dense(s, s.data(n, 1), 20).tanh(), 15).view(n, 3, 5).unbind(1)
    z = (s.data(n, 1) - means) * (-log_scales).exp()
    return -(logits.log_softmax(1) - z * z / 2 - log_scales).logsumexp(1).mean()
