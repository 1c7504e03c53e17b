// The two directions are fused apart, and each is right without the other. The gradients go first, since they are
// recognised by the forward calls.

#include "passes.h"

namespace kiln::detail {
namespace {

using Norm = slot::BatchNorm;
using NormGrad = slot::BatchNormGrad;

/// Whether `gradient` has all that `norm` computed its output from, so that it can do so again.
bool can_recompute(const Rewriter& rewriter, const Link& norm, const Link& gradient) {
  const auto is_shared = [&](size_t i, size_t as) {
    return norm->has_input(i) ? is_same_view(norm->input(i), gradient.optional_input(as)) : !gradient->has_input(as);
  };
  const auto is_intact = [&](size_t i) {
    return !norm->has_input(i) || rewriter.last_writer(gradient.step, norm->input(i)) < norm.step;
  };
  const auto is_saved = [&](size_t input, size_t output) {
    return source_of(rewriter, gradient, input, "batch_norm", output).step == norm.step;
  };
  return is_shared(Norm::x, NormGrad::x) && is_shared(Norm::weight, NormGrad::weight) && is_intact(Norm::x) &&
         is_intact(Norm::weight) && is_intact(Norm::bias) && is_saved(NormGrad::mean, Norm::mean) &&
         is_saved(NormGrad::rstd, Norm::rstd);
}

}  // namespace

void fuse_batch_norm_relu_grad(Rewriter& rewriter, const Link& gradient) {
  const Link mask = private_source_of(rewriter, gradient, NormGrad::dy, "relu_grad");
  const Link norm = source_of(rewriter, source_of(rewriter, mask, slot::ReluGrad::y, "relu"), 0, "batch_norm");
  if (!norm || !can_recompute(rewriter, norm, gradient)) return;
  // A gradient that lies otherwise, or is broadcast, would cost a copy where the mask now arranges it.
  const Tensor &y = mask->input(slot::ReluGrad::y), &dy = mask->input(slot::ReluGrad::dy);
  if (!is_same_layout(dy, mask->output()) || !is_same_layout(y, mask->output())) return;
  TensorList inputs = gradient->inputs();
  inputs[NormGrad::dy] = dy;
  inputs.resize(NormGrad::bias);
  inputs.push_back(norm.optional_input(Norm::bias));
  rewriter.replace({mask.step, gradient.step}, gradient->outputs(),
                   [&] { return find_op("batch_norm_relu_grad").call(inputs, gradient.attrs()); });
}

void fuse_batch_norm_relu(Rewriter& rewriter, const Link& activation) {
  const Link norm = private_source_of(rewriter, activation, 0, "batch_norm");
  if (!norm || !is_same_layout(norm->output(), activation->output())) return;
  rewriter.replace({norm.step, activation.step},
                   {activation->output(), norm->output(Norm::mean), norm->output(Norm::rstd)},
                   [&] { return find_op("batch_norm_relu").call(norm->inputs(), norm.attrs()); });
}

}  // namespace kiln::detail
