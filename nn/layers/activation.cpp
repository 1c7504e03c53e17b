#include "kiln/nn/activation.h"

#include "kiln/ops/softmax.h"
#include "layers/layer_tools.h"

namespace kiln::nn {

Tensor ReLU::operator()(const Tensor& x) const { return run_as(*this, relu, x); }

Tensor SiLU::operator()(const Tensor& x) const { return run_as(*this, silu, x); }

Tensor Sigmoid::operator()(const Tensor& x) const { return run_as(*this, sigmoid, x); }

Tensor Tanh::operator()(const Tensor& x) const { return run_as(*this, tanh, x); }

Tensor LeakyReLU::operator()(const Tensor& x) const { return run_as(*this, leaky_relu, x, negative_slope_); }

std::string LeakyReLU::extra_repr() const { return detail::concat("negative_slope=", negative_slope_); }

Tensor GELU::operator()(const Tensor& x) const { return run_as(*this, gelu, x, options_); }

std::string GELU::extra_repr() const { return options_.approximate == Approximation::tanh ? "approximate=tanh" : ""; }

Tensor ELU::operator()(const Tensor& x) const { return run_as(*this, elu, x, alpha_); }

std::string ELU::extra_repr() const { return detail::concat("alpha=", alpha_); }

Tensor Softplus::operator()(const Tensor& x) const { return run_as(*this, softplus, x, options_); }

std::string Softplus::extra_repr() const {
  return detail::concat("beta=", options_.beta, ", threshold=", options_.threshold);
}

Tensor Mish::operator()(const Tensor& x) const { return run_as(*this, mish, x); }

Tensor Hardswish::operator()(const Tensor& x) const { return run_as(*this, hardswish, x); }

Tensor LogSigmoid::operator()(const Tensor& x) const { return run_as(*this, logsigmoid, x); }

Tensor GLU::operator()(const Tensor& x) const { return run_as(*this, glu, x, dim_); }

std::string GLU::extra_repr() const { return detail::concat("dim=", dim_); }

Tensor Softmax::operator()(const Tensor& x) const { return run_as(*this, softmax, x, dim_); }

std::string Softmax::extra_repr() const { return detail::concat("dim=", dim_); }

Tensor LogSoftmax::operator()(const Tensor& x) const { return run_as(*this, log_softmax, x, dim_); }

std::string LogSoftmax::extra_repr() const { return detail::concat("dim=", dim_); }

}  // namespace kiln::nn
