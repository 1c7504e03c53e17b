#pragma once

#include <memory>

#include "faults.h"

namespace kiln::test {

/// A small model with every kind of parameter that an optimizer treats apart, with buffers and with dropout.
struct MixedModel : nn::Module {
  explicit MixedModel(Device device);
  Tensor loss(const Tensor& x) const;

  nn::Linear& linear = add_module("linear", nn::Linear(4, 6));
  nn::BatchNorm1d& norm = add_module("norm", nn::BatchNorm1d(6));
  Tensor precise, narrow, strided;  // f64, bf16, and f32 with gaps
};

struct Recipe {
  bool is_compiled = false;
  bool has_adam = false;  // AdamW, a loss scale and f16 products; else SGD with momentum, in f32
};

/// Trains a MixedModel in three groups, with clipping and a schedule. Every trainer starts from the same values.
class Trainer {
 public:
  Trainer(Device device, Recipe recipe);

  /// The calls of step `number`, in order. Only the first needs memory of kiln's allocators. From step 2 on the batch
  /// is larger, so a compiled step is traced again and its arena grows.
  std::vector<std::function<void()>> calls_of_step(int number);
  void run_step(int number);

  /// The weights, the optimizer, the schedule and the loss scale.
  Snapshot state() const;
  Snapshot buffers() const;

  MixedModel model;
  std::unique_ptr<optim::Optimizer> optimizer;
  optim::Scheduler scheduler;
  optim::GradScaler scaler;

 private:
  using Step = std::function<void(const Tensor&)>;

  void step_weights(const Tensor& x);

  Device device_;
  Recipe recipe_;
  Compiled<Step> compiled_;
};

}  // namespace kiln::test
