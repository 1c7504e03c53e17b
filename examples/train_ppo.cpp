// Reinforcement learning with proximal policy optimisation (PPO): a policy learns to balance a pole on a cart.
//
// Thousands of carts are the rows of one tensor, so the physics is tensor ops on the device, and is compiled together
// with the policy. The constants are those of Gymnasium's CartPole-v1, after Barto, Sutton and Anderson (1983).
#include <kiln/kiln.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <numbers>
#include <optional>

#include "common/arguments.h"
#include "common/program.h"

using namespace kiln;
using distributions::Categorical;

namespace {

constexpr int longest_episode = 500, solved_length = 475;
constexpr int horizon = 20, minibatches = 8;  // a rollout's steps, and the updates that follow it

struct Settings {
  std::string device = "best";
  int64_t envs = 2048, rollouts = 300, seed = 1;
};

/// Gives nothing after --help.
std::optional<Settings> parse_arguments(int argc, char** argv) {
  Settings s;
  CLI::App app("Trains a policy with PPO until it solves CartPole.", "train_ppo");
  app.option_defaults()->always_capture_default()->take_last();
  app.add_option("--envs", s.envs, "Carts that run side by side")->check(CLI::Range(8, 1 << 22));
  app.add_option("--rollouts", s.rollouts, "Give up after so many")->check(CLI::Range(1, INT32_MAX));
  app.add_option("--seed", s.seed, "Decides the first weights, the starts and the actions");
  app.add_option("--device", s.device, "best, cpu, cuda or cuda:N");
  if (!example::parse_or_help(app, argc, argv)) return {};
  return s;
}

// A state is [envs, 4]: the cart's position and speed, and the pole's angle and rate of turning.

Tensor first_state(int64_t envs, Device device) { return (rand({envs, 4}, {.device = device}) - 0.5) / 10; }

/// The state 0.02 seconds later, after a push to the left (action 0) or to the right (1).
Tensor next_state(const Tensor& state, const Tensor& action) {
  constexpr double gravity = 9.8, pole_mass = 0.1, mass = 1.1, half_length = 0.5, force = 10;
  const TensorList parts = unbind(state, 1);
  const Tensor &speed = parts[1], &angle = parts[2], &rate = parts[3];
  const Tensor push = (where(action == 1, force, -force) + pole_mass * half_length * square(rate) * sin(angle)) / mass;
  const Tensor turning =
      (gravity * sin(angle) - cos(angle) * push) / (half_length * (4.0 / 3 - pole_mass / mass * square(cos(angle))));
  return state + 0.02 * stack({speed, push - pole_mass * half_length / mass * turning * cos(angle), rate, turning}, 1);
}

Tensor has_fallen(const Tensor& state) {
  return (abs(state.select(1, 0)) > 2.4) | (abs(state.select(1, 2)) > 12 * std::numbers::pi / 180);
}

/// One network gives the two actions' logits, and the value of the state: the discounted reward that is still to come.
struct Agent : nn::Module {
  nn::Sequential& body =
      add_module("body", nn::Sequential(nn::Linear(4, 64), nn::Tanh(), nn::Linear(64, 64), nn::Tanh()));
  nn::Linear& head = add_module("head", nn::Linear(64, 3));
  Tensor& scale = add_buffer("scale", tensor({1.F, 1.F, 10.F, 1.F}));  // so that each has a range of a few units

  std::pair<Categorical, Tensor> operator()(const Tensor& state) const {
    const Tensor out = head(body(state * scale));
    return {Categorical({.logits = out.slice(1, 0, 2)}), out.select(1, 2)};
  }
};

/// Runs every cart for `horizon` steps. A fall costs 1, and starts a new episode. Gives the number of falls, and then
/// for each step and cart the state, the action, its log probability, its advantage, and the target of the value.
TensorList roll_out(const Agent& agent, const Tensor& carts) {
  constexpr double discount = 0.99, smoothing = 0.95;
  const NoGrad no_grad;
  TensorList states, actions, log_probs, values, falls, advantages(horizon);
  Tensor state = carts;
  for (int t = 0; t < horizon; ++t) {
    const auto [policy, value] = agent(state);
    states.push_back(state), values.push_back(value), actions.push_back(policy.sample());
    log_probs.push_back(policy.log_prob(actions[t]));
    state = next_state(state, actions[t]);
    falls.push_back(has_fallen(state));
    state = where(falls[t].unsqueeze(1), first_state(state.size(0), state.device()), state);
  }
  Tensor later = agent(state).second;  // the return from the next step on
  for (int t = horizon - 1; t >= 0; --t) {
    advantages[t] = where(falls[t], -1.0, discount * later) - values[t];
    later = values[t] + smoothing * advantages[t];
  }
  TensorList results = {sum(cat(falls)), cat(states), cat(actions), cat(log_probs), cat(advantages)};
  results.push_back(results.back() + cat(values));
  carts.copy_(state);
  return results;
}

/// It raises the probability of actions that did better than expected, but by a fifth at most.
Tensor ppo_loss(const Agent& agent, const TensorList& rollout, const Tensor& rows) {
  constexpr double value_weight = 100;  // values are small, since falls are rare
  const auto take = [&](int part) { return index_select(rollout[part], 0, rows); };
  const auto [policy, value] = agent(take(1));
  const Tensor ratio = exp(policy.log_prob(take(2)) - take(3)), raw = take(4);
  const Tensor advantage = (raw - mean(raw)) / (kiln::std(raw) + 1e-8);
  return value_weight * mse_loss(value, take(5)) - mean(minimum(ratio * advantage, clamp(ratio, 0.8, 1.2) * advantage));
}

/// Takes one step with each cart, and counts it for those that have never fallen.
void try_out(const Agent& agent, const Tensor& carts, const Tensor& is_up, const Tensor& lengths) {
  const NoGrad no_grad;
  lengths.copy_(lengths + is_up);
  carts.copy_(where(is_up.unsqueeze(1), next_state(carts, agent(carts).first.sample()), carts));
  is_up.copy_(~has_fallen(carts));
}

void run(const Settings& settings) {
  const Device device = Device::parse(settings.device);
  manual_seed(settings.seed);
  Agent agent;
  agent.to(device);
  optim::Adam optimizer(agent.parameters(), {.lr = 0.01});
  const Tensor carts = first_state(settings.envs, device);

  // Both are `fixed`: their host code does the same each time, and would take longer than a GPU does.
  auto learn = compile(
      [&] {
        const TensorList rollout = roll_out(agent, carts);
        for (const Tensor& rows : chunk(randperm(horizon * settings.envs, {.device = device}), minibatches)) {
          optimizer.zero_grad();
          ppo_loss(agent, rollout, rows).backward();
          optimizer.step();
        }
        return rollout[0];
      },
      {.fixed = true});
  auto test = compile(
      [&](const Tensor& state, const Tensor& is_up, const Tensor& lengths) { try_out(agent, state, is_up, lengths); },
      {.fixed = true});
  const auto mean_length = [&] {
    constexpr int64_t episodes = 256;
    const Tensor state = first_state(episodes, device), lengths = zeros({episodes}, {.device = device});
    const Tensor is_up = ones({episodes}, {DType::boolean, device});
    for (int t = 0; t < longest_episode; ++t) test(state, is_up, lengths);
    return mean(lengths).item<double>();
  };

  using Clock = std::chrono::steady_clock;
  const auto since = [](Clock::time_point then) { return std::chrono::duration<double>(Clock::now() - then).count(); };
  const auto started = Clock::now();
  const auto steps = static_cast<double>(horizon * settings.envs);
  double learning = 0;  // seconds, without the first rollout, which compiles
  std::cout << std::fixed << std::setprecision(2);
  for (int64_t done = 1; done <= settings.rollouts; ++done) {
    const auto before = Clock::now();
    const auto falls = learn().item<int64_t>();
    if (done > 1) learning += since(before);
    if (done % 5 != 0) continue;
    const double length = mean_length();
    std::cout << "rollout " << done << "  falls " << falls << "  mean episode " << length << '\n';
    if (length < solved_length) continue;
    std::cout << "solved in " << since(started) << " s on " << device << ", at "
              << steps * static_cast<double>(done - 1) / learning / 1e6 << " million steps a second\n";
    return;
  }
  throw Error("episodes do not yet last " + std::to_string(solved_length) + " steps: try more --rollouts or --envs");
}

}  // namespace

int main(int argc, char** argv) {
  return example::exit_status([&] {
    if (const std::optional<Settings> settings = parse_arguments(argc, argv)) run(*settings);
  });
}
