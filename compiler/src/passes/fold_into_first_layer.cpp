#include "kiln/detail/first_layer.h"
#include "links.h"
#include "passes.h"

namespace kiln::detail {
namespace {

bool has_few_channels(const Link& conv) { return conv && CallAccess::kernel(*conv.call).name == few_channels_kernel; }

void fold_relu(Rewriter& rewriter, const Link& relu) {
  const Link conv = private_source_of(rewriter, relu, 0, "conv2d");
  if (!conv || !(conv->device().is_cpu() || has_few_channels(conv))) return;
  if (!is_same_layout(conv->output(), relu->output()) || !covers_storage(relu->output())) return;
  rewriter.replace({conv.step, relu.step}, relu->outputs(),
                   [&] { return find_op("conv2d_relu").call(conv->inputs(), conv.attrs()); });
}

/// The later sum of the same dy that gives the bias's gradient.
Link bias_gradient_of(const Rewriter& rewriter, const Link& weight_grad) {
  const Tensor& dy = weight_grad->input(1);
  for (const int reader : rewriter.readers(weight_grad.step, dy)) {
    const Link sum = link_at(rewriter, reader, "sum");
    if (sum && sums_each_channel(*sum.call) && is_same_view(sum->input(0), dy) && sum->output().dtype() == dy.dtype())
      return sum;
  }
  return {};
}

/// The relu's gradient that made dy for these `readers` alone, if its operands lie as dy does.
Link private_mask_of(const Rewriter& rewriter, const Link& weight_grad, const std::vector<int>& readers) {
  const Tensor& dy = weight_grad->input(1);
  const Link mask = source_of(rewriter, weight_grad, 1, "relu_grad");
  if (!mask || rewriter.is_visible(dy) || rewriter.readers(mask.step, dy) != readers ||
      shares_storage(weight_grad->input(0), dy))
    return {};
  const auto lies_alike = [&](const Tensor& operand) {
    return operand.defined() && is_same_layout(operand, dy) && covers_storage(operand);
  };
  return lies_alike(mask->input(0)) && lies_alike(mask->input(1)) ? mask : Link();
}

void fold_gradients(Rewriter& rewriter, const Link& weight_grad) {
  if (!has_few_channels(weight_grad)) return;
  const Link sum = bias_gradient_of(rewriter, weight_grad);
  std::vector<int> steps{weight_grad.step};
  if (sum) steps.push_back(sum.step);
  const Link mask = private_mask_of(rewriter, weight_grad, steps);
  if (mask) steps.push_back(mask.step);
  if (steps.size() == 1) return;
  rewriter.replace(steps, {weight_grad->output(), sum ? sum->output() : Tensor()}, [&] {
    const Tensor& x = weight_grad->input(0);
    const TensorList inputs = mask ? TensorList{x, mask->input(1), mask->input(0)} : weight_grad->inputs();
    TensorList results = find_op("conv2d_parameter_grads").call(inputs, weight_grad.attrs());
    if (sum) results[1] = results[1].view(sum->output().shape());
    return results;
  });
}

}  // namespace

void fold_into_first_layer(Rewriter& rewriter) {
  for (int step = 0; step < rewriter.size(); ++step) {
    fold_relu(rewriter, link_at(rewriter, step, "relu"));
    fold_gradients(rewriter, link_at(rewriter, step, "conv2d_weight_grad"));
  }
}

}  // namespace kiln::detail
