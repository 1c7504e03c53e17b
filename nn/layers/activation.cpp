#include "kiln/nn/activation.h"

#include "kiln/kernel/require.h"
#include "kiln/ops/softmax.h"

namespace kiln::nn {

Tensor ReLU::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return relu(x);
}

Tensor SiLU::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return silu(x);
}

Tensor Sigmoid::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return sigmoid(x);
}

Tensor Tanh::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return tanh(x);
}

Tensor LeakyReLU::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return leaky_relu(x, negative_slope_);
}

std::string LeakyReLU::extra_repr() const { return detail::concat("negative_slope=", negative_slope_); }

Tensor GELU::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return gelu(x, options_);
}

std::string GELU::extra_repr() const { return options_.approximate == Approximation::tanh ? "approximate=tanh" : ""; }

Tensor ELU::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return elu(x, alpha_);
}

std::string ELU::extra_repr() const { return detail::concat("alpha=", alpha_); }

Tensor Softplus::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return softplus(x, options_);
}

std::string Softplus::extra_repr() const {
  return detail::concat("beta=", options_.beta, ", threshold=", options_.threshold);
}

Tensor Mish::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return mish(x);
}

Tensor Hardswish::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return hardswish(x);
}

Tensor LogSigmoid::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return logsigmoid(x);
}

Tensor GLU::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return glu(x, dim_);
}

std::string GLU::extra_repr() const { return detail::concat("dim=", dim_); }

Tensor Softmax::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return softmax(x, dim_);
}

std::string Softmax::extra_repr() const { return detail::concat("dim=", dim_); }

Tensor LogSoftmax::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return log_softmax(x, dim_);
}

std::string LogSoftmax::extra_repr() const { return detail::concat("dim=", dim_); }

}  // namespace kiln::nn
