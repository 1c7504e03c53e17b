#pragma once

#include "kiln/nn/module.h"

namespace kiln::nn {

/// `dropout` in training mode, and nothing outside it.
/// Python also takes `inplace=False`, and ignores it.
class Dropout : public Module {
 public:
  explicit Dropout(double p = 0.5);
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  double p_;
};

/// `dropout2d` in training mode, and nothing outside it.
/// Python also takes `inplace=False`, and ignores it.
class Dropout2d : public Module {
 public:
  explicit Dropout2d(double p = 0.5);
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  double p_;
};

/// Reshapes dimensions `start_dim` to `end_dim` into one: by default all but the batch's.
class Flatten : public Module {
 public:
  explicit Flatten(int64_t start_dim = 1, int64_t end_dim = -1) : first_(start_dim), last_(end_dim) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  int64_t first_, last_;
};

/// Returns its input. It keeps the place of a layer that is left out, so that the others keep their names.
class Identity : public Module {
 public:
  Tensor operator()(const Tensor& x) const { return x; }
};

}  // namespace kiln::nn
