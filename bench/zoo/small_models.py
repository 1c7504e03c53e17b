"""Small networks of other widths, depths, activations, losses and batch sizes than the zoo's, in its form."""

# mypy: ignore-errors

import numpy as np
from library import F, grad, nn, torch
from models import normal, perceptron


class Fit(nn.Module):
    """A perceptron that fits random targets."""

    rows, sizes, activation = 4096, (8, 64, 64, 1), nn.ReLU

    def __init__(self):
        super().__init__()
        self.net = perceptron(self.sizes, self.activation)

    def batch(self, rng):
        return normal(rng, self.rows, self.sizes[0]), normal(rng, self.rows, self.sizes[-1])

    def forward(self, x, y):
        return F.mse_loss(self.net(x).float(), y)


class Narrow(Fit):
    rows, sizes, activation, bf16 = 2**18, (3, 32, 32, 32, 32, 32, 32, 4), nn.SiLU, True


class Odd(Fit):
    rows, sizes, activation = 50000, (11, 50, 75, 33, 2), nn.GELU


class Wide(Fit):
    rows, sizes, bf16 = 2**17, (48, 128, 128, 128, 3), True


class Widest(Fit):
    rows, sizes, bf16 = 2**16, (64, 256, 256, 256, 4), True


class Critic(Fit):
    rows, sizes = 256, (23, 256, 256, 1)


class Classifier(Fit):
    rows, sizes, activation = 1000, (54, 100, 100, 7), nn.ELU

    def batch(self, rng):
        return normal(rng, self.rows, self.sizes[0]), rng.integers(self.sizes[-1], size=self.rows)

    def forward(self, x, labels):
        return F.cross_entropy(self.net(x), labels, label_smoothing=0.1)


class Dqn(Fit):
    rows, sizes = 128, (4, 120, 84, 2)

    def batch(self, rng):
        return normal(rng, self.rows, 4), rng.integers(2, size=(self.rows, 1)), *normal(rng, 2, self.rows, 4)

    def forward(self, states, actions, rewards, next_states):
        with torch.no_grad():
            wanted = rewards[:, 0] + 0.99 * self.net(next_states).amax(1)
        return F.smooth_l1_loss(self.net(states).gather(1, actions).squeeze(1), wanted)


class Residual(Fit):
    """Blocks with a skip, a norm and dropout."""

    rows, sizes, bf16 = 2**15, (20, 48), True

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            [nn.Sequential(nn.LayerNorm(48), perceptron([48, 96, 48], nn.GELU), nn.Dropout(0.1)) for _ in range(2)]
        )

    def forward(self, x, y):
        x = self.net(x).float()
        for block in self.blocks:
            x = x + block(x)
        return F.l1_loss(x, y)


class Distance(Fit):
    """A signed distance field whose gradient is held to length 1. The input joins again half way."""

    rows, sizes, activation, compiles_in_torch = 2**14, (3, 64, 61), nn.Softplus, False

    def __init__(self):
        super().__init__()
        self.rest = perceptron([64, 64, 1], nn.Softplus)

    def batch(self, rng):
        return normal(rng, self.rows, 3), rng.random((self.rows, 1), np.float32)

    def forward(self, points, known):
        points = points.detach().requires_grad_()
        distance = self.rest(torch.cat([F.softplus(self.net(points)), points], 1))
        slope = grad(distance.sum(), points, create_graph=True)[0]
        return F.l1_loss(distance, known) + 0.1 * (slope.pow(2).sum(1).sqrt() - 1).pow(2).mean()


class Ode(Fit):
    """Six Euler steps through one network."""

    rows, sizes, activation = 512, (6, 40, 40, 6), nn.Tanh

    def forward(self, x, y):
        for _ in range(6):
            x = x + 0.1 * self.net(x)
        return F.mse_loss(x, y)


MODELS = {
    model.__name__.lower(): model
    for model in (Narrow, Odd, Wide, Widest, Critic, Classifier, Dqn, Residual, Distance, Ode)
}
