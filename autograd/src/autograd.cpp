#include "kiln/autograd.h"

#include "backward_pass.h"
#include "gradient_memory.h"
#include "kiln/detail/observer.h"
#include "kiln/detail/prepared_calls.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"

namespace kiln {
namespace {

bool is_added_in_place(const Tensor& existing) {
  return existing.defined() && !existing.requires_grad() && !is_grad_enabled();
}

/// What takes the place of a leaf's `grad`. That is written in place later, so it shares its elements with nothing. It
/// lies in memory as the leaf does, so that an optimizer walks both together.
Tensor next_grad(const Tensor& leaf, const Tensor& existing, const Tensor& gradient) {
  if (existing.defined()) return detail::add_op()({existing, gradient});
  if (is_grad_enabled()) return gradient.clone();
  const Strides strides = strides_like(leaf.shape(), leaf);
  if (detail::is_sole_owner(gradient) && !gradient.requires_grad() && detail::has_strides(gradient, strides))
    return gradient;
  return detail::empty_strided(leaf.shape(), strides, leaf.dtype(), leaf.device()).copy_(gradient);
}

/// Adds each gradient to its leaf's `grad`. All that can run out of memory comes before the first change.
void accumulate(std::vector<detail::Gradient> gradients) {
  std::vector<std::pair<Tensor, Tensor>> sums;  // a `grad`, and what is added to it in place
  for (auto& [leaf, value] : gradients) {
    Tensor existing = leaf.grad();
    if (is_added_in_place(existing)) {
      sums.emplace_back(std::move(existing), std::exchange(value, Tensor()));
    } else {
      value = next_grad(leaf, existing, value);
    }
  }
  detail::run_all_or_none([&] {
    for (const auto& [sum, term] : sums) detail::add_op().into(sum, {sum, term});
  });
  for (const auto& [leaf, value] : gradients) {
    if (value.defined()) leaf.set_grad(value);
  }
}

}  // namespace

void Tensor::backward(const Tensor& upstream, const BackwardOptions& options) const {
  std::vector<detail::Gradient> gradients = detail::run_backward("backward", {*this}, {upstream}, nullptr, options);
  const GradMode mode(options.create_graph);
  const detail::PhaseScope phase(Phase::backward);
  accumulate(std::move(gradients));
}

TensorList grad(const TensorList& outputs, const TensorList& inputs, const GradOptions& options) {
  require_in("grad", options.grad_outputs.empty() || options.grad_outputs.size() == outputs.size(), "got ",
             options.grad_outputs.size(), " grad_outputs for ", outputs.size(), " outputs");
  for (size_t i = 0; i < inputs.size(); ++i) {
    require_in("grad", inputs[i].defined() && inputs[i].requires_grad(), "input ", i, " does not require a gradient");
  }
  TensorList results;
  for (const detail::Gradient& gradient : detail::run_backward("grad", outputs, options.grad_outputs, &inputs,
                                                               {options.retain_graph, options.create_graph})) {
    require_in("grad", gradient.value.defined() || options.allow_unused, "no output depends on input ", results.size(),
               ". With allow_unused its gradient is left undefined");
    results.push_back(gradient.value);
  }
  return results;
}

}  // namespace kiln
