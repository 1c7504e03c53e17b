#include "conv2d/with_relu/plain.h"

#include "conv2d/cpu_direct.h"
#include "elementwise/each_index.h"
#include "kiln/detail/first_layer.h"
#include "kiln/kernel.h"
#include "reduce/plan.h"

namespace kiln::detail {
namespace {

const OpRecord& forward() { return find_op("conv2d").record(); }
const OpRecord& weight_grad() { return find_op("conv2d_weight_grad").record(); }

const Op& relu_op = define_op({
    .name = "conv2d_relu",
    .infer = [](Call& call) { forward().infer(call); },
    .kernels = {gated_cpu_conv_kernel(ConvPass::forward)},
    .samples = [] { return forward().samples(); },
    .reference = [](const TensorList& inputs, const Attrs& attrs) -> TensorList {
      return {relu(find_op("conv2d")(inputs, attrs))};
    },
    .cost = [](const Call& call) { return forward().cost(call); },
});

void infer_parameter_grads(Call& call) {
  weight_grad().infer(call);
  const Tensor& dy = call.input(1);
  call.add_output({dy.size(1)}, dy.dtype());
  if (!call.has_input(2)) return;
  const Tensor& y = call.input(2);
  require(y.shape() == dy.shape() && y.dtype() == dy.dtype(), "the relu's output is ", y.dtype(), " ", y.shape(),
          " but its gradient is ", dy.dtype(), " ", dy.shape());
}

std::vector<Sample> parameter_grads_samples() {
  std::vector<Sample> samples = weight_grad().samples();
  for (Sample& masked : weight_grad().samples()) {
    const Tensor dy = masked.inputs[1];
    masked.inputs.push_back(relu((-dy).copy_(randint(-2, 3, dy.shape()))));  // in its layout
    samples.push_back(masked);
  }
  return samples;
}

const Op& parameter_grads_op = define_op({
    .name = "conv2d_parameter_grads",
    .infer = infer_parameter_grads,
    .kernels = {{.name = "plain", .run = each_index_on_cpu<PlainParameterGrads>}},
    .samples = parameter_grads_samples,
    .reference = [](const TensorList& inputs, const Attrs& attrs) -> TensorList {
      const bool is_masked = inputs.size() > 2 && inputs[2].defined();
      const Tensor dy = is_masked ? find_op("relu_grad")({inputs[2], inputs[1]}) : inputs[1];
      return {find_op("conv2d_weight_grad")({inputs[0], dy}, attrs), sum(dy, {0, 2, 3})};
    },
    .cost =
        [](const Call& call) {
          Cost cost = weight_grad().cost(call);
          if (call.has_input(2)) cost.bytes += static_cast<double>(call.input(2).nbytes());
          return cost;
        },
});

}  // namespace

bool sums_each_channel(const Call& sum) {
  return sum.input(0).rank() == 4 && sum.attrs<ReduceAttrs>().reduced == 0b1101;
}

}  // namespace kiln::detail
