#pragma once

#include "kiln/nn/module.h"
#include "kiln/ops/activation.h"

namespace kiln::nn {

/// `relu` as a layer.
/// Python also takes `inplace=False`, and ignores it.
class ReLU : public Module {
 public:
  Tensor operator()(const Tensor& x) const;
};

/// `silu` as a layer.
/// Python also takes `inplace=False`, and ignores it.
class SiLU : public Module {
 public:
  Tensor operator()(const Tensor& x) const;
};

/// `sigmoid` as a layer.
class Sigmoid : public Module {
 public:
  Tensor operator()(const Tensor& x) const;
};

/// `tanh` as a layer.
class Tanh : public Module {
 public:
  Tensor operator()(const Tensor& x) const;
};

/// `leaky_relu` as a layer.
/// Python also takes `inplace=False`, and ignores it.
class LeakyReLU : public Module {
 public:
  explicit LeakyReLU(double negative_slope = 0.01) : negative_slope_(negative_slope) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  double negative_slope_;
};

/// `gelu` as a layer.
class GELU : public Module {
 public:
  explicit GELU(const GeluOptions& options = {}) : options_(options) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  GeluOptions options_;
};

/// `elu` as a layer.
/// Python also takes `inplace=False`, and ignores it.
class ELU : public Module {
 public:
  explicit ELU(double alpha = 1.0) : alpha_(alpha) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  double alpha_;
};

/// `softplus` as a layer.
class Softplus : public Module {
 public:
  explicit Softplus(const SoftplusOptions& options = {}) : options_(options) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  SoftplusOptions options_;
};

/// `mish` as a layer.
/// Python also takes `inplace=False`, and ignores it.
class Mish : public Module {
 public:
  Tensor operator()(const Tensor& x) const;
};

/// `hardswish` as a layer.
/// Python also takes `inplace=False`, and ignores it.
class Hardswish : public Module {
 public:
  Tensor operator()(const Tensor& x) const;
};

/// `logsigmoid` as a layer.
class LogSigmoid : public Module {
 public:
  Tensor operator()(const Tensor& x) const;
};

/// `glu` as a layer.
class GLU : public Module {
 public:
  explicit GLU(int64_t dim = -1) : dim_(dim) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  int64_t dim_;
};

/// `softmax` as a layer.
class Softmax : public Module {
 public:
  explicit Softmax(int64_t dim) : dim_(dim) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  int64_t dim_;
};

/// `log_softmax` as a layer.
class LogSoftmax : public Module {
 public:
  explicit LogSoftmax(int64_t dim) : dim_(dim) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  int64_t dim_;
};

}  // namespace kiln::nn
