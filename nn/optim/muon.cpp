#include "kiln/optim/muon.h"

#include "kiln/ops/arithmetic.h"
#include "kiln/ops/math.h"
#include "kiln/ops/matmul.h"
#include "kiln/ops/reduce.h"
#include "optim/options.h"

namespace kiln::optim {
namespace {

/// Keeps a matrix's singular vectors, and takes its singular values near to 1. Each round maps each value s, which the
/// norm has brought below 1, to a s + b s^3 + c s^5. The products are in bf16 and the sums in f32.
Tensor orthogonalized(const Tensor& matrix, const MuonOptions& options) {
  const auto [a, b, c] = options.ns_coefficients;
  const auto wide = [](const Tensor& tensor) { return tensor.to(DType::f32); };
  const bool is_tall = matrix.size(0) > matrix.size(1);  // the Gram matrix is taken of the shorter side
  Tensor x = (matrix / clamp(norm(matrix), options.eps)).to(DType::bf16);
  for (int64_t round = 0; round < options.ns_steps; ++round) {
    const Tensor gram = is_tall ? matmul(x.transpose(0, 1), x) : matmul(x, x.transpose(0, 1));
    const Tensor factor = (b * wide(gram) + c * wide(matmul(gram, gram))).to(DType::bf16);
    x = (a * wide(x) + wide(is_tall ? matmul(x, factor) : matmul(factor, x))).to(DType::bf16);
  }
  return x.to(matrix.dtype());
}

}  // namespace

Muon::Muon(const TensorList& parameters, const MuonOptions& options)
    : Muon(std::vector{MuonGroup{parameters}}, options) {}

Muon::Muon(const std::vector<MuonGroup>& groups, const MuonOptions& options) : Optimizer("Muon"), defaults_(options) {
  require_parameters(name(), groups);
  for (const MuonGroup& group : groups) add_param_group(group);
}

void Muon::add_param_group(const MuonGroup& group) {
  const MuonOptions options{group.lr.value_or(defaults_.lr),
                            group.weight_decay.value_or(defaults_.weight_decay),
                            group.momentum.value_or(defaults_.momentum),
                            group.nesterov.value_or(defaults_.nesterov),
                            group.ns_coefficients.value_or(defaults_.ns_coefficients),
                            group.eps.value_or(defaults_.eps),
                            group.ns_steps.value_or(defaults_.ns_steps),
                            group.adjust_lr_fn.value_or(defaults_.adjust_lr_fn)};
  check_option(name(), "weight_decay", options.weight_decay);
  check_option(name(), "momentum", options.momentum);
  check_option(name(), "eps", options.eps);
  require_in(name(), options.ns_steps >= 0 && options.ns_steps < 100, "ns_steps must be in [0, 100), but is ",
             options.ns_steps);
  for (const double coefficient : options.ns_coefficients)
    require_in(name(), std::isfinite(coefficient), "ns_coefficients must be finite, but one is ", coefficient);
  for (size_t i = 0; i < group.params.size(); ++i) {
    if (!group.params[i].defined()) continue;  // `add_group` says so
    require_in(name(), group.params[i].rank() == 2, "takes only matrices, but parameter ", i, " is ",
               group.params[i].shape(), ". Give the others to another optimizer, such as AdamW");
  }
  add_group(group.params, options.lr, {"momentum_buffer"});
  options_.push_back(options);
}

void Muon::update(Update& given) const {
  if (given.parameter.numel() == 0) return;
  const MuonOptions& options = options_[given.group];
  const Tensor& gradient = given.gradient;
  const Tensor average = given.state[0] = given.state[0] + (1 - options.momentum) * (gradient - given.state[0]);
  const Tensor direction = options.nesterov ? gradient + options.momentum * (average - gradient) : average;
  const auto rows = static_cast<double>(gradient.size(0)), columns = static_cast<double>(gradient.size(1));
  const double scale = options.adjust_lr_fn == AdjustLr::original ? std::sqrt(std::max(1.0, rows / columns))
                                                                  : 0.2 * std::sqrt(std::max(rows, columns));
  given.parameter = given.parameter -
                    given.lr * (options.weight_decay * given.parameter + scale * orthogonalized(direction, options));
}

}  // namespace kiln::optim
