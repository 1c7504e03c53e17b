// conv2d_input_grad, cleared where input 2, a relu's output, is not positive. A pass of `compile` calls it; it has no
// backward rule.
#include "conv2d/cpu_direct.h"
#include "kiln/kernel.h"

namespace kiln::detail {
namespace {

const Op& input_grad() { return find_op("conv2d_input_grad"); }

void infer(Call& call) {
  input_grad().record().infer(call);
  const Tensor &y = call.input(2), &dx = call.output();
  require(y.shape() == dx.shape() && y.dtype() == dx.dtype(), "the relu's output is ", y.dtype(), " ", y.shape(),
          " but the gradient is ", dx.dtype(), " ", dx.shape());
}

std::vector<Sample> samples() {
  std::vector<Sample> samples = input_grad().record().samples();
  for (Sample& each : samples) each.inputs.push_back(relu(input_grad()(each.inputs, each.attrs) * -1 + 0.5));
  return samples;
}

const Op& op = define_op({
    .name = "conv2d_input_relu_grad",
    .infer = infer,
    .kernels = {gated_cpu_conv_kernel(ConvPass::input_grad)},
    .samples = samples,
    .reference = [](const TensorList& inputs, const Attrs& attrs) -> TensorList {
      return {find_op("relu_grad")({inputs[2], input_grad()({inputs[0], inputs[1]}, attrs)})};
    },
    .cost = [](const Call& call) { return input_grad().record().cost(call); },
});

}  // namespace
}  // namespace kiln::detail
