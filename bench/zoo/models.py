"""Ten ordinary models, written plainly and once for both libraries.

A model's `batch` makes NumPy arrays, and its `forward` takes them as tensors and returns the loss. `bf16` puts it under
autocast on a GPU, and `compiles_in_torch = False` says that torch.compile cannot take it. `MODELS` names them all.
"""

# mypy: ignore-errors

import itertools
import math

import numpy as np
from library import LSTM, F, grad, index_add, interpolate, nn, repeat_interleave, torch


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def perceptron(sizes, activation):
    layers = [layer for a, b in itertools.pairwise(sizes) for layer in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


class RmsNorm(nn.Module):
    """Written out, as most models do."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.weight


class LlamaBlock(nn.Module):
    def __init__(self, width=288, hidden=768):
        super().__init__()
        self.norm1, self.norm2 = RmsNorm(width), RmsNorm(width)
        self.q, self.out = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.k, self.v = nn.Linear(width, width // 2, bias=False), nn.Linear(width, width // 2, bias=False)
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x, cos, sin):
        def rotate(t):
            a, b = t.float().chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(t.dtype)

        batch, length, width = x.shape
        normed = self.norm1(x)
        q, k, v = (layer(normed).view(batch, length, -1, 48).transpose(1, 2) for layer in (self.q, self.k, self.v))
        k, v = repeat_interleave(rotate(k), 2, dim=1), repeat_interleave(v, 2, dim=1)
        mixed = F.scaled_dot_product_attention(rotate(q), k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        normed = self.norm2(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """Rotary positions, grouped queries with heads of 48, SwiGLU and a tied head."""

    bf16 = True

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(4096, 288), RmsNorm(288)
        self.blocks = nn.ModuleList([LlamaBlock() for _ in range(4)])

    def batch(self, rng):
        angles = (np.arange(256)[:, None] * 1e4 ** (-np.arange(24) / 24)).astype(np.float32)
        return rng.integers(4096, size=(32, 256)), rng.integers(4096, size=32 * 256), np.cos(angles), np.sin(angles)

    def forward(self, tokens, targets, cos, sin):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, cos, sin)
        return F.cross_entropy(F.linear(self.norm(x), self.embed.weight).flatten(0, 1), targets)


class VitBlock(nn.Module):
    def __init__(self, width=192):
        super().__init__()
        self.norm1, self.norm2, self.drop = nn.LayerNorm(width), nn.LayerNorm(width), nn.Dropout(0.1)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(0.1), nn.Linear(2 * width, width))

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(self.norm1(x)).view(batch, length, 3, 3, -1).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1 if self.training else 0.0)
        x = x + self.drop(self.out(mixed.transpose(1, 2).reshape(batch, length, width)))
        return x + self.drop(self.mlp(self.norm2(x)))


class Vit(nn.Module):
    """A vision transformer on 32x32 images: 65 tokens, with dropout in its attention."""

    bf16 = True

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 192, 4, stride=4)
        self.first, self.places = nn.Parameter(torch.zeros(1, 1, 192)), nn.Parameter(torch.zeros(1, 65, 192))
        self.blocks = nn.Sequential(*(VitBlock() for _ in range(4)))
        self.norm, self.head = nn.LayerNorm(192), nn.Linear(192, 10)

    def batch(self, rng):
        return normal(rng, 128, 3, 32, 32), rng.integers(10, size=128)

    def forward(self, images, labels):
        x = self.patches(images).flatten(2).transpose(1, 2).float()
        x = torch.cat([self.first.expand(x.shape[0], -1, -1), x], 1) + self.places
        return F.cross_entropy(self.head(self.norm(self.blocks(x))[:, 0]), labels, label_smoothing=0.1)


class UnetBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(8, inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(8, outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.time, self.skip = nn.Linear(128, outputs), nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        h = self.conv1(F.silu(self.norm1(x))) + self.time(time)[:, :, None, None]
        return self.conv2(F.silu(self.norm2(h))) + self.skip(x)


class Unet(nn.Module):
    """A diffusion model's denoiser."""

    bf16 = True

    def __init__(self):
        super().__init__()
        self.time, self.stem = perceptron([64, 128, 128], nn.SiLU), nn.Conv2d(1, 32, 3, padding=1)
        self.down1, self.down2, self.middle = UnetBlock(32, 32), UnetBlock(32, 64), UnetBlock(64, 128)
        self.up2, self.up1, self.head = UnetBlock(192, 64), UnetBlock(96, 32), nn.Conv2d(32, 1, 3, padding=1)

    def batch(self, rng):
        return normal(rng, 128, 1, 32, 32), normal(rng, 128, 1, 32, 32), rng.random(128, np.float32)

    def forward(self, images, noise, level):
        angles = 1000 * level[:, None] * torch.exp(torch.arange(32, device=level.device) * (-math.log(1e4) / 31))
        time, share = self.time(torch.cat([angles.sin(), angles.cos()], 1)), level[:, None, None, None]
        a = self.down1(self.stem((1 - share).sqrt() * images + share.sqrt() * noise), time)
        b = self.down2(F.avg_pool2d(a, 2), time)
        x = self.middle(F.avg_pool2d(b, 2), time)
        x = self.up2(torch.cat([interpolate(x, scale_factor=2), b], 1), time)
        x = self.up1(torch.cat([interpolate(x, scale_factor=2), a], 1), time)
        return F.mse_loss(self.head(x).float(), noise)


class ConvnextBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix, self.norm = nn.Conv2d(width, width, 7, padding=3, groups=width), nn.LayerNorm(width)
        self.mlp, self.scale = perceptron([width, 4 * width, width], nn.GELU), nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x + (self.scale * self.mlp(self.norm(self.mix(x).permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)


class Convnext(nn.Module):
    bf16 = True

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 64, 2, stride=2),
            ConvnextBlock(64),
            ConvnextBlock(64),
            nn.Conv2d(64, 128, 2, stride=2),
            ConvnextBlock(128),
            ConvnextBlock(128),
        )
        self.head = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 10))

    def batch(self, rng):
        return normal(rng, 128, 3, 32, 32), rng.integers(10, size=128)

    def forward(self, images, labels):
        return F.cross_entropy(self.head(self.body(images).mean((2, 3))), labels)


class Lstm(nn.Module):
    """A character model, 64 steps long."""

    compiles_in_torch = False

    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(96, 64), LSTM(64, 256), nn.Linear(256, 96)

    def batch(self, rng):
        return rng.integers(96, size=(64, 64)), rng.integers(96, size=64 * 64)

    def forward(self, tokens, targets):
        return F.cross_entropy(self.head(self.lstm(self.embed(tokens))[0]).flatten(0, 1), targets)


class Pinn(nn.Module):
    """Burgers' equation, through second derivatives."""

    compiles_in_torch = False

    def __init__(self):
        super().__init__()
        self.net = perceptron([2, 64, 64, 64, 64, 1], nn.Tanh)

    def batch(self, rng):
        return normal(rng, 8192, 2), normal(rng, 256, 2), normal(rng, 256, 1)

    def forward(self, inside, edge, known):
        inside = inside.detach().requires_grad_()
        u = self.net(inside)
        slope = grad(u.sum(), inside, create_graph=True)[0]
        bend = grad(slope[:, 0].sum(), inside, create_graph=True)[0][:, 0]
        residual = slope[:, 1] + u[:, 0] * slope[:, 0] - 0.01 / math.pi * bend
        return residual.pow(2).mean() + F.mse_loss(self.net(edge), known)


class Field(nn.Module):
    """A neural field: a narrow network on a large batch of encoded points."""

    bf16 = True

    def __init__(self):
        super().__init__()
        self.net = perceptron([32, 64, 64, 64, 64, 3], nn.ReLU)

    def batch(self, rng):
        frequencies = 2 ** np.arange(8, dtype=np.float32)
        return rng.random((2**18, 2), np.float32), rng.random((2**18, 3), np.float32), frequencies

    def forward(self, points, colours, frequencies):
        angles = (points[:, :, None] * frequencies).flatten(1) * math.pi
        return F.mse_loss(self.net(torch.cat([angles.sin(), angles.cos()], 1)).float().sigmoid(), colours)


class Ppo(nn.Module):
    """One minibatch of proximal policy optimisation."""

    def __init__(self):
        super().__init__()
        self.actor, self.critic = perceptron([17, 64, 64, 6], nn.Tanh), perceptron([17, 64, 64, 1], nn.Tanh)

    def batch(self, rng):
        return normal(rng, 256, 17), rng.integers(6, size=(256, 1)), normal(rng, 256) / 10 - 1.8, *normal(rng, 2, 256)

    def forward(self, states, actions, old, advantages, returns):
        logs = F.log_softmax(self.actor(states), -1)
        ratio = (logs.gather(1, actions).squeeze(1) - old).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        entropy = -(logs.exp() * logs).sum(-1).mean()
        return 0.5 * F.mse_loss(self.critic(states).squeeze(1), returns) - gain - 0.01 * entropy


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = perceptron([784, 400, 40], nn.ReLU), perceptron([20, 400, 784], nn.ReLU)

    def batch(self, rng):
        return rng.random((128, 784), np.float32), normal(rng, 128, 20)

    def forward(self, images, noise):
        mean, log_variance = self.encode(images).chunk(2, 1)
        logits = self.decode(mean + noise * (0.5 * log_variance).exp())
        divergence = -0.5 * (1 + log_variance - mean.pow(2) - log_variance.exp()).sum()
        return (F.binary_cross_entropy_with_logits(logits, images, reduction="sum") + divergence) / 128


class Graph(nn.Module):
    """Message passing over 20,000 nodes and 100,000 edges."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(a, b) for a, b in ((128, 64), (64, 64), (64, 8))])

    def batch(self, rng):
        edges = rng.integers(20000, size=(2, 100000))
        return normal(rng, 20000, 128), *edges, rng.random((100000, 1), np.float32) / 3, rng.integers(8, size=20000)

    def forward(self, x, sources, targets, weights, labels):
        for n, layer in enumerate(self.layers):
            x = layer(F.relu(x) if n else x)
            x = index_add(x, 0, targets, x[sources] * weights)
        return F.cross_entropy(x, labels)


MODELS = {model.__name__.lower(): model for model in (Llama, Vit, Unet, Convnext, Lstm, Pinn, Field, Ppo, Vae, Graph)}
