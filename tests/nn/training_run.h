#pragma once

#include "support/support.h"

namespace kiln::test {

/// A run with every kind of state: dropout, groups, a schedule, a loss scale, clipping, and shuffled batches of which
/// the last is smaller. Its data is always the same; its first weights and its random sequence come from `seed`.
struct TrainingRun {
  TrainingRun(Device on, bool compiled, uint64_t seed = 1)
      : device(on), is_compiled(compiled), model(make_model(seed)) {}

  nn::Sequential make_model(uint64_t seed) const {
    manual_seed(seed);
    nn::Sequential net{nn::Linear(4, 16), nn::ReLU(), nn::Dropout(0.25), nn::Linear(16, 3)};
    net.to(device);
    return net;
  }

  io::Batches<2> make_batches() const {
    const Tensor x = arange(40, {DType::f32, device}).view({10, 4}) / 20 - 1;
    const Tensor y = tensor<int64_t>({0, 0, 1, 0, 1, 1, 2, 1, 2, 2}).to(device);
    return io::batches(x, y, {.size = 4, .shuffle = true});
  }

  Tensor eager_step(const Tensor& x, const Tensor& y) {
    const Tensor loss = nll_loss(log_softmax(model(x), -1), y);
    optimizer.zero_grad();
    scaler.scale(loss).backward();
    scaler.unscale_(optimizer);
    clip_grad_norm_(model.parameters(), 0.5);
    scaler.step(optimizer);
    scaler.update();
    return loss.detach();
  }

  /// Goes on until `steps` is `total`, and may stop in the middle of a pass.
  void train_to(int total) {
    while (steps < total) {
      for (const auto& [x, y] : batches) {
        losses += (is_compiled ? compiled_step(x, y) : eager_step(x, y)).item<double>();
        scheduler.step();
        if (++steps == total) return;
      }
    }
  }

  using Step = std::function<Tensor(const Tensor&, const Tensor&)>;

  Device device;
  bool is_compiled;
  nn::Sequential model;
  TensorList weights = model.parameters();
  optim::AdamW optimizer{
      {{.params = {weights[0], weights[2]}}, {.params = {weights[1], weights[3]}, .lr = 0.02, .weight_decay = 0}},
      {.lr = 0.05}};
  optim::Scheduler scheduler{optimizer, optim::warmup(2).then(optim::cosine(10))};
  optim::GradScaler scaler{device, {.growth_interval = 3}};
  io::Batches<2> batches = make_batches();
  int steps = 0;
  double losses = 0;
  decltype(compile(Step())) compiled_step =
      compile(Step([this](const Tensor& x, const Tensor& y) { return eager_step(x, y); }));
  Checkpoint checkpoint{model,
                        {{"optimizer", optimizer},
                         {"scheduler", scheduler},
                         {"scaler", scaler},
                         {"batches", batches},
                         {"steps", steps},
                         {"losses", losses}}};
};

/// Whether both have the same names, and the same values under each: bit for bit, unless there is a tolerance.
inline ::testing::AssertionResult are_same(const StateDict& actual, const StateDict& wanted, double tolerance = 0) {
  if (actual.size() != wanted.size())
    return ::testing::AssertionFailure() << actual.size() << " entries, not " << wanted.size();
  for (const auto& [name, tensor] : wanted) {
    if (!actual.contains(name)) return ::testing::AssertionFailure() << "no entry " << name;
    const bool is_exact = tolerance == 0 || !is_floating(tensor.dtype());
    auto result = is_exact ? has_same_bits(actual.at(name), tensor) : is_close(actual.at(name), tensor, tolerance);
    if (!result) return result << " in " << name;
  }
  return ::testing::AssertionSuccess();
}

}  // namespace kiln::test
