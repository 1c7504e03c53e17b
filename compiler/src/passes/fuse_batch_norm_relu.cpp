// The two directions are fused apart, and each is right without the other. The gradients go first, since they are
// recognised by the forward calls.
#include "links.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// Whether `gradient` has all that `norm` computed its output from, so that it can do so again.
bool can_recompute(const Rewriter& rewriter, const Link& norm, const Link& gradient) {
  const auto is_shared = [&](size_t i) {
    return norm->has_input(i) ? is_same_view(norm->input(i), gradient.optional_input(i)) : !gradient->has_input(i);
  };
  const auto is_intact = [&](size_t i) {
    return !norm->has_input(i) || rewriter.last_writer(gradient.step, norm->input(i)) < norm.step;
  };
  const auto is_saved = [&](size_t input, size_t output) {
    return source_of(rewriter, gradient, input, "batch_norm", output).step == norm.step;
  };
  return is_shared(0) && is_shared(1) && is_intact(0) && is_intact(1) && is_intact(2) && is_saved(3, 1) &&
         is_saved(4, 2);
}

void fuse_gradient(Rewriter& rewriter, const Link& gradient) {
  const Link mask = private_source_of(rewriter, gradient, 2, "relu_grad");
  const Link norm = source_of(rewriter, source_of(rewriter, mask, 0, "relu"), 0, "batch_norm");
  // A gradient that lies otherwise, or is broadcast, would cost a copy where the mask now arranges it.
  if (!norm || !is_same_layout(mask->input(1), mask->output()) || !can_recompute(rewriter, norm, gradient)) return;
  if (!is_same_layout(mask->input(0), mask->output())) return;
  TensorList inputs = gradient->inputs();
  inputs[2] = mask->input(1);
  inputs.resize(5);
  inputs.push_back(norm.optional_input(2));
  rewriter.replace({mask.step, gradient.step}, gradient->outputs(),
                   [&] { return find_op("batch_norm_relu_grad").call(inputs, gradient.attrs()); });
}

void fuse_forward(Rewriter& rewriter, const Link& activation) {
  const Link norm = private_source_of(rewriter, activation, 0, "batch_norm");
  if (!norm || !is_same_layout(norm->output(), activation->output())) return;
  rewriter.replace({norm.step, activation.step}, {activation->output(), norm->output(1), norm->output(2)},
                   [&] { return find_op("batch_norm_relu").call(norm->inputs(), norm.attrs()); });
}

}  // namespace

void fuse_batch_norm_relu(Rewriter& rewriter) {
  for (int step = 0; step < rewriter.size(); ++step)
    fuse_gradient(rewriter, link_at(rewriter, step, "batch_norm_grad"));
  for (int step = 0; step < rewriter.size(); ++step) fuse_forward(rewriter, link_at(rewriter, step, "relu"));
}

}  // namespace kiln::detail
