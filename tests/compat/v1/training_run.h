#pragma once

#include <kiln/kiln.h>

#include <algorithm>

namespace v1 {

using namespace kiln;

struct Net : nn::Module {
  nn::Linear& first = add_module("first", nn::Linear(4, 4, {.bias = false}));
  nn::BatchNorm1d& norm = add_module("norm", nn::BatchNorm1d(4));
  nn::Dropout& drop = add_module("drop", nn::Dropout(0.25));
  nn::Linear& second = add_module("second", nn::Linear(4, 4));
  nn::Linear& head = add_module("head", nn::Linear(4, 3));

  Net() { second.weight = first.weight; }
  Tensor operator()(const Tensor& x) { return head(tanh(second(drop(tanh(norm(first(x))))))); }
};

/// A run with every kind of part that a checkpoint holds. A pass over its data takes 5 steps.
struct TrainingRun {
  Tensor points = sin(pow(arange(160.0), 1.25)).view({40, 4});
  Tensor labels = argmax(points.slice(1, 0, 3), 1);
  io::Batches<2> batches = io::batches(points, labels, {.size = 8, .shuffle = true});

  Net model;
  nn::Linear average{4, 3};  // follows the head
  optim::AdamW adamw{{{.params = {model.first.weight, model.second.bias}},
                      {.params = model.norm.parameters(), .lr = 0.01, .weight_decay = 0}},
                     {.lr = 0.05, .weight_decay = 0.1}};
  optim::SGD sgd{model.head.parameters(), {.lr = 0.1, .momentum = 0.9}};
  optim::Scheduler scheduler{adamw, optim::warmup(3).then(optim::cosine(20))};
  optim::GradScaler scaler{Device::cpu(), {.init_scale = 1024, .growth_interval = 4}};
  Tensor total_loss = zeros({}, {.dtype = DType::f64});
  int steps = 0;
  int64_t rows = 0;
  float last_loss = 0;
  double best_loss = 100;

  Checkpoint checkpoint{model,
                        {{"adamw", adamw},
                         {"sgd", sgd},
                         {"scheduler", scheduler},
                         {"scaler", scaler},
                         {"batches", batches},
                         {"average", average},
                         {"total_loss", total_loss},
                         {"steps", steps},
                         {"rows", rows},
                         {"last_loss", last_loss},
                         {"best_loss", best_loss}}};

  Tensor step(const Tensor& x, const Tensor& y) {
    model.zero_grad();
    const Tensor loss = cross_entropy(model(x), y);
    scaler.scale(loss).backward();
    scaler.step(adamw);
    scaler.step(sgd);
    scaler.update();
    const NoGrad no_grad;
    average.weight.copy_(0.5 * (average.weight + model.head.weight));
    total_loss += loss;
    return loss.detach();
  }

  void train_until(int last_step, bool compiled = false) {
    auto compiled_step = compile([this](const Tensor& x, const Tensor& y) { return step(x, y); });
    while (true) {
      for (const auto& [x, y] : batches) {
        last_loss = (compiled ? compiled_step(x, y) : step(x, y)).item<float>();
        best_loss = std::min<double>(best_loss, last_loss);
        rows += x.size(0);
        scheduler.step();
        if (++steps == last_step) return;
      }
    }
  }
};

}  // namespace v1
