#pragma once

#include <functional>
#include <memory>

#include "cases.h"

namespace bench {

/// A model, and one random batch for it.
struct Workload {
  std::shared_ptr<nn::Module> model;
  std::function<Tensor(const Tensor&)> logits;  ///< Runs the model.
  Tensor x, y;
  int64_t classes = 0;
  double operations = 0;  ///< Of the products in a training step.
};

/// The case's "workload" on a device: mlp, cnn, resnet9, gpt-tiny, gpt, silu-norm, depthwise or custom-op.
Workload make_workload(const Case& source, Device device);

}  // namespace bench
