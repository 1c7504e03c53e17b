"""examples/train_ppo.cpp in PyTorch. On a GPU, each step that kiln compiles is one CUDA graph."""

import argparse
import math
import sys
import time

import torch
from timing import Work, capture
from torch import Tensor, nn

LONGEST_EPISODE, SOLVED_LENGTH, HORIZON, MINIBATCHES = 500, 475, 20, 8


def first_state(envs: int) -> Tensor:
    return (torch.rand(envs, 4) - 0.5) / 10


def next_state(state: Tensor, action: Tensor) -> Tensor:
    gravity, pole_mass, mass, half_length, force = 9.8, 0.1, 1.1, 0.5, 10.0
    _, speed, angle, rate = state.unbind(1)
    sin, cos = angle.sin(), angle.cos()
    push = (torch.where(action == 1, force, -force) + pole_mass * half_length * rate.square() * sin) / mass
    turning = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_mass / mass * cos.square()))
    return state + 0.02 * torch.stack([speed, push - pole_mass * half_length / mass * turning * cos, rate, turning], 1)


def has_fallen(state: Tensor) -> Tensor:
    return (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > math.radians(12))


class Training:
    def __init__(self, envs: int) -> None:
        self.net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3))
        self.scale, self.carts = torch.tensor([1.0, 1, 10, 1]), first_state(envs)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.01, fused=True, capturable=self.carts.is_cuda)
        self.tried, self.is_up, self.lengths = first_state(256), torch.ones(256, dtype=torch.bool), torch.zeros(256)

    def judge(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The actions' log probabilities, and the value."""
        out = self.net(state * self.scale)
        return out[:, :2].log_softmax(1), out[:, 2]

    def act(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """An action, its log probability, the value."""
        log_probs, value = self.judge(state)
        action = (torch.rand_like(value) < log_probs[:, 1].exp()).long()
        return action, log_probs.gather(1, action[:, None])[:, 0], value

    @torch.no_grad()
    def roll_out(self) -> list[Tensor]:
        steps, falls, state = [], [], self.carts
        for _ in range(HORIZON):
            steps.append([state, *self.act(state)])
            state = next_state(state, steps[-1][1])
            falls.append(has_fallen(state))
            state = torch.where(falls[-1][:, None], first_state(len(state)), state)
        later = self.judge(state)[1]
        for step, fell in zip(steps[::-1], falls[::-1], strict=True):
            step.append(torch.where(fell, -1.0, 0.99 * later) - step[3])
            later = step[3] + 0.95 * step[4]
        results = [torch.cat(part) for part in zip(*steps, strict=True)]
        self.carts.copy_(state)
        return results

    def learn(self) -> None:
        rollout = self.roll_out()
        for rows in torch.randperm(len(rollout[0])).chunk(MINIBATCHES):
            state, action, old_log_prob, old_value, raw = (part[rows] for part in rollout)
            log_probs, value = self.judge(state)
            ratio = (log_probs.gather(1, action[:, None])[:, 0] - old_log_prob).exp()
            advantage = (raw - raw.mean()) / (raw.std() + 1e-8)
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            self.optimizer.zero_grad()
            torch.autograd.backward(100 * nn.functional.mse_loss(value, raw + old_value) - gain)
            self.optimizer.step()

    @torch.no_grad()
    def try_out(self) -> None:
        self.lengths += self.is_up
        self.tried.copy_(torch.where(self.is_up[:, None], next_state(self.tried, self.act(self.tried)[0]), self.tried))
        self.is_up.copy_(~has_fallen(self.tried))

    def mean_length(self, try_out: Work) -> float:
        self.tried.copy_(first_state(len(self.tried)))
        self.is_up.fill_(True)
        self.lengths.zero_()
        for _ in range(LONGEST_EPISODE):
            try_out()
        return self.lengths.mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--envs", 2048), ("--rollouts", 300), ("--seed", 1)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    given = parser.parse_args()
    torch.set_default_device(given.device)
    torch.set_float32_matmul_precision("high")
    torch.manual_seed(given.seed)
    training = Training(given.envs)
    learn: Work = training.learn
    try_out: Work = training.try_out

    started, learning = time.perf_counter(), 0.0
    if training.carts.is_cuda:
        torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]  # the default cannot be captured
        learn, try_out = capture(learn, warm_up=learn).replay, capture(try_out, warm_up=try_out).replay
    for done in range(1, given.rollouts + 1):
        before = time.perf_counter()
        learn()
        training.carts[0, 0].item()  # waits for the device
        learning += (time.perf_counter() - before) * (done > 1)
        if done % 5 == 0 and training.mean_length(try_out) >= SOLVED_LENGTH:
            rate = HORIZON * given.envs * (done - 1) / learning / 1e6
            took = time.perf_counter() - started
            print(f"solved in {took:.2f} s and {done} rollouts on {given.device}, at {rate:.2f} million steps a second")
            return
    sys.exit("it did not solve the task")


if __name__ == "__main__":
    main()
