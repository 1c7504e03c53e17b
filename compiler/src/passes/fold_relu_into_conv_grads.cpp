#include "kiln/kernel/layout.h"
#include "links.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// Whether the kernel would read the relu's output in the order in which it writes.
bool can_gate(const Call& conv, const Tensor& y) {
  const Tensor& dx = conv.output();
  if (!is_same_layout(y, dx) || shares_storage(y, dx)) return false;
  return !conv.device().is_cuda() ||
         (is_channels_last(dx) && CallAccess::kernel(conv).name == "mma" && is_aligned(y, 16));
}

}  // namespace

void fold_relu_into_conv_grads(Rewriter& rewriter) {
  for (int step = 0; step < rewriter.size(); ++step) {
    const Link relu_grad = link_at(rewriter, step, "relu_grad");
    const Link conv = private_source_of(rewriter, relu_grad, 1, "conv2d_input_grad");
    if (!conv || !can_gate(*conv.call, relu_grad->input(0))) continue;
    rewriter.replace({conv.step, relu_grad.step}, relu_grad->outputs(), [&] {
      return find_op("conv2d_input_relu_grad")
          .call({conv->input(0), conv->input(1), relu_grad->input(0)}, conv.attrs());
    });
  }
}

}  // namespace kiln::detail
