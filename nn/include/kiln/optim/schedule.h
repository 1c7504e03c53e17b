#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "kiln/optim/optimizer.h"

namespace kiln::optim {

/// The factor by which learning rates are multiplied at each step, from step 0.
class Schedule {
 public:
  /// One's own, as PyTorch's LambdaLR: `Schedule([](int64_t step) { return 1 / std::sqrt(step + 1.0); })`. With a
  /// length, another can follow it.
  explicit Schedule(std::function<double(int64_t)> factor, std::optional<int64_t> length = {});

  /// The factor at a step.
  double operator()(int64_t step) const;
  /// This schedule for its length, and then `next` from its own step 0: `warmup(100).then(cosine(900))`.
  Schedule then(const Schedule& next) const;

 private:
  std::function<double(int64_t)> factor_;
  std::optional<int64_t> length_;
};

/// A straight line from `start_factor`, by default 1 / (steps + 1), to 1, where it stays: PyTorch's LinearLR.
Schedule warmup(int64_t steps, std::optional<double> start_factor = {});

/// Half a cosine from 1 to `end_factor`, where it stays: CosineAnnealingLR, whose eta_min is `end_factor` times lr.
Schedule cosine(int64_t steps, double end_factor = 0);

/// 1, multiplied by `gamma` every `step_size` steps without end: StepLR.
Schedule step_decay(int64_t step_size, double gamma = 0.1);

/// Options of `one_cycle`.
struct OneCycleOptions {
  double pct_start = 0.3;         ///< The share of the steps in which the rate rises.
  double div_factor = 25;         ///< The first rate is the peak divided by this.
  double final_div_factor = 1e4;  ///< The last rate is the first divided by this.
  bool linear = false;            ///< Straight lines in place of half cosines.
};

/// Up to 1 and down again: OneCycleLR, with each group's rate as its max_lr. The momentum is not cycled.
Schedule one_cycle(int64_t total_steps, const OneCycleOptions& options = {});

/// Sets each group's learning rate to its base rate times a schedule's factor. The base rate is the last that you gave
/// the group before the scheduler was made, in its options or with `set_lr`: never one that another scheduler set.
class Scheduler {
 public:
  /// Sets the rates of step 0. The optimizer must stay where it is while this is used.
  Scheduler(Optimizer& optimizer, Schedule schedule);

  /// Sets the rates of the next step, with one launch and no wait for a GPU.
  void step();
  /// How often `step` was called, counting the runs that this one resumed.
  int64_t step_count() const { return step_count_; }

  /// "step" and "base_lrs".
  StateDict state_dict() const;
  /// Copies `state` in, and sets the rates of its step. After an error nothing has changed.
  void load_state_dict(const StateDict& state);

 private:
  friend class detail::StateLoader;

  std::vector<double> base_lrs() const;
  void go_to(int64_t step);
  void stage(detail::StateLoader& loader);

  Optimizer* optimizer_;
  Schedule schedule_;
  std::vector<double> base_lrs_;  // of the groups that there were at the last step
  int64_t step_count_ = 0;
};

}  // namespace kiln::optim
