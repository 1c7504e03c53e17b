// Convolutions that take over the work of the ops beside them.
#include <algorithm>

#include "kiln/ops/arithmetic.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// The later sum of the same dy that gives the bias's gradient.
Link bias_gradient_of(const Rewriter& rewriter, const Link& weight_grad) {
  const Tensor& dy = weight_grad->input(slot::ConvWeightGrad::dy);
  for (const int reader : rewriter.readers(weight_grad.step, dy)) {
    const Link sum = link_at(rewriter, reader, "sum");
    if (sums_over(sum, 4, {0, 2, 3}) && is_same_view(sum->input(0), dy) && sum->output().dtype() == dy.dtype())
      return sum;
  }
  return {};
}

/// The relu's gradient that made dy for these `readers` alone, if its operands lie as dy does.
Link private_mask_of(const Rewriter& rewriter, const Link& weight_grad, const std::vector<int>& readers) {
  const Tensor& dy = weight_grad->input(slot::ConvWeightGrad::dy);
  const Link mask = source_of(rewriter, weight_grad, slot::ConvWeightGrad::dy, "relu_grad");
  if (!mask || rewriter.is_visible(dy) || rewriter.readers(mask.step, dy) != readers ||
      shares_storage(weight_grad->input(slot::ConvWeightGrad::x), dy))
    return {};
  const auto lies_alike = [&](const Tensor& operand) {
    return operand.defined() && is_same_layout(operand, dy) && covers_storage(operand);
  };
  return std::ranges::all_of(mask->inputs(), lies_alike) ? mask : Link();
}

}  // namespace

void split_off_bias(Rewriter& rewriter, const Link& conv) {
  if (!conv->has_input(slot::Layer::bias) || !conv.kernel().adds_bias_apart) return;
  rewriter.replace({conv.step}, conv->outputs(), [&]() -> TensorList {
    const Tensor unbiased = conv->op()({conv->input(slot::Layer::x), conv->input(slot::Layer::weight)}, conv.attrs());
    return {unbiased + conv->input(slot::Layer::bias).unsqueeze(1).unsqueeze(2)};
  });
}

void fold_relu_into_conv(Rewriter& rewriter, const Link& relu) {
  const Link conv = private_source_of(rewriter, relu, 0, "conv2d");
  if (!conv || !(conv->device().is_cpu() || conv.kernel().has_epilogue)) return;
  if (!is_same_layout(conv->output(), relu->output()) || !covers_storage(relu->output())) return;
  rewriter.replace({conv.step, relu.step}, relu->outputs(),
                   [&] { return find_op("conv2d_relu").call(conv->inputs(), conv.attrs()); });
}

// The kernel must read the relu's output in the order in which it writes.
void fold_relu_grad_into_conv(Rewriter& rewriter, const Link& mask) {
  const Link conv = private_source_of(rewriter, mask, slot::ReluGrad::dy, "conv2d_input_grad");
  if (!conv) return;
  const Tensor &y = mask->input(slot::ReluGrad::y), &dx = conv->output();
  if (!is_same_layout(y, dx) || shares_storage(y, dx)) return;
  if (conv->device().is_cuda() && !(conv.kernel().has_epilogue && is_channels_last(dx) && is_aligned(y, 16))) return;
  rewriter.replace({conv.step, mask.step}, mask->outputs(), [&] {
    const Tensor &dy = conv->input(slot::ConvInputGrad::dy), &weight = conv->input(slot::ConvInputGrad::weight);
    return find_op("conv2d_input_relu_grad").call({dy, weight, y}, conv.attrs());
  });
}

void fold_into_conv_weight_grad(Rewriter& rewriter, const Link& weight_grad) {
  if (!weight_grad.kernel().has_epilogue) return;
  const Link sum = bias_gradient_of(rewriter, weight_grad);
  std::vector<int> steps{weight_grad.step};
  if (sum) steps.push_back(sum.step);
  const Link mask = private_mask_of(rewriter, weight_grad, steps);
  if (mask) steps.push_back(mask.step);
  if (steps.size() == 1) return;
  rewriter.replace(steps, {weight_grad->output(), sum ? sum->output() : Tensor()}, [&] {
    const Tensor& x = weight_grad->input(slot::ConvWeightGrad::x);
    const TensorList inputs =
        mask ? TensorList{x, mask->input(slot::ReluGrad::dy), mask->input(slot::ReluGrad::y)} : weight_grad->inputs();
    TensorList results = find_op("conv2d_parameter_grads").call(inputs, weight_grad.attrs());
    Tensor& dbias = results[slot::ParameterGrads::dbias];
    if (sum) dbias = dbias.view(sum->output().shape());
    return results;
  });
}

}  // namespace kiln::detail
