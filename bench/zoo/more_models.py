"""Five models of other families than those in models.py, which says how to write one. Run them with `--models`."""

# mypy: ignore-errors

import numpy as np
from library import F, nn, torch


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


class Dcgan(nn.Module):
    """A generator and its critic on 64x64 images, with both losses in one step."""

    def __init__(self):
        super().__init__()
        generator = [nn.ConvTranspose2d(64, 256, 4, bias=False), nn.BatchNorm2d(256), nn.ReLU()]
        for width in (256, 128, 64):
            generator += [
                nn.ConvTranspose2d(width, width // 2, 4, 2, 1, bias=False),
                nn.BatchNorm2d(width // 2),
                nn.ReLU(),
            ]
        self.generator = nn.Sequential(*generator, nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh())
        critic = [nn.Conv2d(3, 32, 4, 2, 1), nn.LeakyReLU(0.2)]
        for width in (32, 64, 128):
            critic += [nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False), nn.BatchNorm2d(2 * width), nn.LeakyReLU(0.2)]
        self.critic = nn.Sequential(*critic, nn.Conv2d(256, 1, 4))

    def batch(self, rng):
        return normal(rng, 64, 3, 64, 64), normal(rng, 64, 64, 1, 1)

    def forward(self, images, noise):
        real, fake = self.critic(images).flatten(), self.critic(self.generator(noise)).flatten()
        return F.softplus(-real).mean() + F.softplus(fake).mean()


class WavenetBlock(nn.Module):
    def __init__(self, dilation, width=64):
        super().__init__()
        self.dilation = dilation
        self.gates, self.mix = nn.Conv1d(width, 2 * width, 2, dilation=dilation), nn.Conv1d(width, 2 * width, 1)

    def forward(self, x):
        signal, gate = self.gates(F.pad(x, (self.dilation, 0))).chunk(2, 1)
        residual, skip = self.mix(signal.tanh() * gate.sigmoid()).chunk(2, 1)
        return (x + residual) * 0.7071, skip


class Wavenet(nn.Module):
    """Causal, dilated convolutions with gates, over 2048 samples of sound."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, 64), nn.Conv1d(64, 256, 1)
        self.blocks = nn.ModuleList([WavenetBlock(2**i) for i in range(6)])

    def batch(self, rng):
        return rng.integers(256, size=(8, 2048)), rng.integers(256, size=(8, 2048))

    def forward(self, samples, targets):
        x, total = self.embed(samples).transpose(1, 2), 0
        for block in self.blocks:
            x, skip = block(x)
            total = total + skip
        return F.cross_entropy(self.head(F.relu(total)), targets)


class MixerBlock(nn.Module):
    def __init__(self, tokens=64, width=128):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.across = nn.Sequential(nn.Linear(tokens, 256), nn.GELU(), nn.Linear(256, tokens))
        self.within = nn.Sequential(nn.Linear(width, 512), nn.GELU(), nn.Linear(512, width))

    def forward(self, x):
        x = x + self.across(self.norm1(x).transpose(1, 2)).transpose(1, 2)
        return x + self.within(self.norm2(x))


class Mixer(nn.Module):
    """Perceptrons across and within the patches of an image."""

    bf16 = True

    def __init__(self):
        super().__init__()
        self.patches, self.blocks = nn.Linear(48, 128), nn.Sequential(*(MixerBlock() for _ in range(4)))
        self.norm, self.head = nn.LayerNorm(128), nn.Linear(128, 100)

    def batch(self, rng):
        return normal(rng, 128, 3, 32, 32), rng.integers(100, size=128)

    def forward(self, images, labels):
        x = images.reshape(-1, 3, 8, 4, 8, 4)
        x = self.blocks(self.patches(x.permute(0, 2, 4, 3, 5, 1).reshape(-1, 64, 48)).float())
        return F.cross_entropy(self.head(self.norm(x).mean(1)), labels)


class Recommender(nn.Module):
    """Embeddings of eight fields, their products in pairs, and a perceptron."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList([nn.Embedding(rows, 32) for rows in (50000, 20000, 5000, 1000, 200, 50, 12, 3)])
        self.dense = nn.Sequential(nn.Linear(13, 128), nn.ReLU(), nn.Linear(128, 32), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(32 + 81, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1))

    def batch(self, rng):
        fields = np.stack([rng.zipf(1.3, 4096) % table.weight.shape[0] for table in self.tables], 1)
        return fields, normal(rng, 4096, 13), rng.integers(2, size=4096).astype(np.float32)

    def forward(self, fields, numbers, clicks):
        dense = self.dense(numbers)
        vectors = torch.stack([dense] + [table(fields[:, i]) for i, table in enumerate(self.tables)], 1)
        pairs = (vectors @ vectors.transpose(1, 2)).flatten(1)
        return F.binary_cross_entropy_with_logits(self.top(torch.cat([dense, pairs], 1)).squeeze(1), clicks)


class MobileBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        wide, self.adds = 4 * inputs, stride == 1 and inputs == outputs
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.Hardswish()),
            *(nn.Conv2d(wide, wide, 3, stride, 1, groups=wide, bias=False), nn.BatchNorm2d(wide), nn.Hardswish()),
        )
        self.squeeze, self.excite = nn.Linear(wide, inputs), nn.Linear(inputs, wide)
        self.project = nn.Sequential(nn.Conv2d(wide, outputs, 1, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.body(x)
        y = self.project(y * self.excite(F.relu(self.squeeze(y.mean((2, 3))))).sigmoid()[:, :, None, None])
        return x + y if self.adds else y


class Mobilenet(nn.Module):
    """Inverted residuals with squeeze and excitation."""

    bf16 = True

    def __init__(self):
        super().__init__()
        blocks = [MobileBlock(*sizes) for sizes in ((16, 24, 1), (24, 40, 2), (40, 40, 1), (40, 80, 2), (80, 80, 1))]
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.Hardswish(), *blocks)
        self.head = nn.Linear(80, 10)

    def batch(self, rng):
        return normal(rng, 128, 3, 32, 32), rng.integers(10, size=128)

    def forward(self, images, labels):
        return F.cross_entropy(self.head(self.body(images).mean((2, 3))), labels)


MODELS = {model.__name__.lower(): model for model in (Dcgan, Wavenet, Mixer, Recommender, Mobilenet)}
