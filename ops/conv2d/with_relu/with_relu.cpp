// The three convolution ops, with the work of their neighbours folded in, which saves a trip through memory. Only the
// passes of `compile` call them, so they have no backward rule.
//
//   op                       inputs                                outputs
//   conv2d_relu              x, weight, optional bias              relu(y)
//   conv2d_input_relu_grad   dy, weight, a relu's output           dx, cleared where that output is not positive
//   conv2d_parameter_grads   x, dy, optionally a relu's output     dweight and dbias, of dy cleared likewise
#include "conv2d/with_relu/plain.h"
#include "kiln/kernel.h"

namespace kiln::detail {
namespace conv::with_relu {
namespace {

const Op& forward() { return find_op("conv2d"); }
const Op& input_grad() { return find_op("conv2d_input_grad"); }
const Op& weight_grad() { return find_op("conv2d_weight_grad"); }

void check_relu_output(const Tensor& y, const char* gradient_name, const Tensor& gradient) {
  require(y.shape() == gradient.shape() && y.dtype() == gradient.dtype(), "the relu's output is ", y.dtype(), " ",
          y.shape(), " but ", gradient_name, " is ", gradient.dtype(), " ", gradient.shape());
}

const Op& relu_op = define_op({
    .name = "conv2d_relu",
    .infer = [](Call& call) { forward().record().infer(call); },
    .samples = [] { return forward().record().samples(); },
    .reference = [](const TensorList& inputs, const Attrs& attrs) -> TensorList {
      return {relu(forward()(inputs, attrs))};
    },
    .cost = [](const Call& call) { return forward().record().cost(call); },
});

void infer_input_relu_grad(Call& call) {
  input_grad().record().infer(call);
  check_relu_output(call.input(2), "the gradient", call.output());
}

std::vector<Sample> input_relu_grad_samples() {
  std::vector<Sample> samples = input_grad().record().samples();
  for (Sample& each : samples) each.inputs.push_back(relu(input_grad()(each.inputs, each.attrs) * -1 + 0.5));
  return samples;
}

const Op& input_relu_grad_op = define_op({
    .name = "conv2d_input_relu_grad",
    .infer = infer_input_relu_grad,
    .samples = input_relu_grad_samples,
    .reference = [](const TensorList& inputs, const Attrs& attrs) -> TensorList {
      return {find_op("relu_grad")({inputs[2], input_grad()({inputs[0], inputs[1]}, attrs)})};
    },
    .cost = [](const Call& call) { return input_grad().record().cost(call); },
});

void infer_parameter_grads(Call& call) {
  weight_grad().record().infer(call);
  const Tensor& dy = call.input(1);
  call.add_output({dy.size(1)}, dy.dtype());
  if (call.has_input(2)) check_relu_output(call.input(2), "its gradient", dy);
}

std::vector<Sample> parameter_grads_samples() {
  std::vector<Sample> samples = weight_grad().record().samples();
  for (Sample& masked : weight_grad().record().samples()) {
    const Tensor dy = masked.inputs[1];
    masked.inputs.push_back(relu((-dy).copy_(randint(-2, 3, dy.shape()))));  // in its layout
    samples.push_back(masked);
  }
  return samples;
}

Cost parameter_grads_cost(const Call& call) {
  Cost cost = weight_grad().record().cost(call);
  if (call.has_input(2)) cost.bytes += static_cast<double>(call.input(2).nbytes());
  return cost;
}

const Op& parameter_grads_op = define_op({
    .name = "conv2d_parameter_grads",
    .infer = infer_parameter_grads,
    .samples = parameter_grads_samples,
    .reference = [](const TensorList& inputs, const Attrs& attrs) -> TensorList {
      const bool is_masked = inputs.size() > 2 && inputs[2].defined();
      const Tensor dy = is_masked ? find_op("relu_grad")({inputs[2], inputs[1]}) : inputs[1];
      return {weight_grad()({inputs[0], dy}, attrs), sum(dy, {0, 2, 3})};
    },
    .cost = parameter_grads_cost,
});

}  // namespace
}  // namespace conv::with_relu

Kernel conv::plain_conv_on_cpu() { return {.name = "plain", .run = each_index_on_cpu<PlainWithRelu>}; }

}  // namespace kiln::detail
