#include "kiln/optim/muon.h"

#include <algorithm>

#include "kiln/ops.h"
#include "optim/options.h"

namespace kiln::optim {
namespace {

/// Keeps the singular vectors of each matrix of a stack, and takes its singular values near to 1. Each round maps each
/// value s, which the norm has brought below 1, to a s + b s^3 + c s^5. The products are in bf16 and the sums in f32.
Tensor orthogonalized(const Tensor& matrices, const MuonOptions& options) {
  const auto [a, b, c] = options.ns_coefficients;
  const auto wide = [](const Tensor& tensor) { return tensor.to(DType::f32); };
  const bool is_tall = matrices.size(1) > matrices.size(2);  // the Gram matrix is taken of the shorter side
  const Tensor norms = sqrt(sum(matrices * matrices, {1, 2}, {.keepdim = true}));
  Tensor x = (matrices / clamp(norms, options.eps)).to(DType::bf16);
  for (int64_t round = 0; round < options.ns_steps; ++round) {
    const Tensor gram = is_tall ? matmul(x.transpose(1, 2), x) : matmul(x, x.transpose(1, 2));
    const Tensor factor = (b * wide(gram) + c * wide(matmul(gram, gram))).to(DType::bf16);
    x = (a * wide(x) + wide(is_tall ? matmul(x, factor) : matmul(factor, x))).to(DType::bf16);
  }
  return x;
}

/// Takes matrices of one shape through each product together, since most are too small to fill a GPU.
void update_alike(const std::vector<Update*>& alike, const MuonOptions& options) {
  const Tensor like = alike[0]->parameter;
  // A filter has a row for each output. The order of its columns is free, so the channels go last, as they often lie.
  const auto in_order = [](const Tensor& x) { return x.transpose(1, -1); };
  TensorList directions;
  for (Update* given : alike) {
    const Tensor& gradient = given->gradient;
    const Tensor average = given->state[0] = given->state[0] + (1 - options.momentum) * (gradient - given->state[0]);
    directions.push_back(
        in_order(options.nesterov ? gradient + options.momentum * (average - gradient) : average).flatten(1));
  }
  const Tensor steps = orthogonalized(stack(directions), options);
  const auto rows = static_cast<double>(steps.size(1)), columns = static_cast<double>(steps.size(2));
  const double scale = options.adjust_lr_fn == AdjustLr::original ? std::sqrt(std::max(1.0, rows / columns))
                                                                  : 0.2 * std::sqrt(std::max(rows, columns));
  for (int64_t i = 0; Update * given : alike) {
    const Tensor step = in_order(steps[i++].view(in_order(like).shape()));
    given->parameter =
        given->parameter - given->lr * (options.weight_decay * given->parameter + scale * step.to(like.dtype()));
  }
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
    require_in(name(), group.params[i].rank() >= 2, "takes only matrices and filters, but parameter ", i, " is ",
               group.params[i].shape(), ". Give the others to another optimizer, such as AdamW");
  }
  add_group(group.params, options.lr, {"momentum_buffer"});
  options_.push_back(options);
}

void Muon::update_each(std::vector<Update>& all) const {
  std::vector<std::vector<Update*>> by_shape;
  for (Update& given : all) {
    if (given.parameter.numel() == 0) continue;
    const auto alike = std::ranges::find(by_shape, given.parameter.shape(),
                                         [](const auto& list) { return list[0]->parameter.shape(); });
    (alike == by_shape.end() ? by_shape.emplace_back() : *alike).push_back(&given);
  }
  for (const std::vector<Update*>& alike : by_shape) update_alike(alike, options_[all[0].group]);
}

}  // namespace kiln::optim
