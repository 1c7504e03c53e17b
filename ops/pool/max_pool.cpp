#include "kiln/kernel.h"
#include "pool/record.h"

namespace kiln {
namespace {

using detail::PoolAttrs;
using detail::PoolAxis;
using namespace pooling;

void infer_maxima(Call& call) {
  require(call.inputs().size() == 1, "takes one input but got ", call.inputs().size());
  infer_values(call, &PoolAxis::input, &PoolAxis::output);
  add_images(call, shape_of(call, &PoolAxis::output), call.attrs<PoolAttrs>().position_dtype());
}

template <int PoolAxis::*from, int PoolAxis::*to>
void infer_with_positions(Call& call) {
  infer_values(call, from, to);
  const Tensor& positions = call.input(1);
  const Shape shape = shape_of(call, &PoolAxis::output);
  const DType dtype = call.attrs<PoolAttrs>().position_dtype();
  require(positions.shape() == shape && positions.dtype() == dtype, "positions must be ", shape, " ", dtype,
          " but are ", positions.shape(), " ", positions.dtype());
}

/// The values are distinct integers, so that no small step changes a winner.
std::vector<Sample> pooling_samples() {
  const auto images = [](const Shape& shape) { return randperm(shape.numel(), {.dtype = DType::f64}).view(shape); };
  const auto sample = [](const Tensor& x, Size2d size, const MaxPool2dOptions& options = {}) {
    return Sample{{x}, plan_pooling("max_pool2d", x, size, options)};
  };
  return {sample(images({1, 2, 2, 8}), 2),
          sample(images({1, 5, 3}), 2),
          sample(images({2, 1, 4, 5}), {3, 2}, {.stride = 2, .padding = 1, .dilation = {1, 2}, .ceil_mode = true}),
          sample(images({1, 2, 3, 8}).permute({0, 3, 1, 2}), 2, {.stride = 1}),
          sample(images({2, 2, 6, 8}).permute({0, 3, 1, 2}), {2, 3}),
          sample(images({1, 9, 8}), {17, 16}, {.stride = 5, .padding = 8}),
          sample(images({0, 2, 4, 4}), 2)};
}

Tensor carry_back(const Backward& b, const Tensor& positions);

const Op& max_pool2d_op = define_op({
    .name = "max_pool2d",
    .infer = infer_maxima,
    .keeps = {keep_output(1)},
    .backward = [](const Backward& b) -> TensorList { return {carry_back(b, b.output(1))}; },
    .samples = pooling_samples,
});

/// The forward samples with their positions, and first either the input or the output.
std::vector<Sample> samples_with_positions(bool pooled) {
  std::vector<Sample> samples = pooling_samples();
  for (Sample& sample : samples) {
    const TensorList outputs = max_pool2d_op.call(sample.inputs, sample.attrs);
    sample.inputs = {pooled ? outputs[0] : sample.inputs[0], outputs[1]};
  }
  return samples;
}

const Op& pick_op = define_op({
    .name = "max_pool2d_pick",
    .infer = infer_with_positions<&PoolAxis::input, &PoolAxis::output>,
    .keeps = {keep_input(1)},
    .backward = [](const Backward& b) -> TensorList { return {carry_back(b, b.input(1))}; },
    .samples = [] { return samples_with_positions(false); },
});

const Op& grad_op = define_op({
    .name = "max_pool2d_grad",
    .infer = infer_with_positions<&PoolAxis::output, &PoolAxis::input>,
    .keeps = {keep_input(1)},
    .backward = [](const Backward& b) -> TensorList {
      return {pick_op({b.grad(), b.input(1)}, b.raw_attrs())};
    },
    .samples = [] { return samples_with_positions(true); },
});

Tensor carry_back(const Backward& b, const Tensor& positions) {
  return grad_op({arranged(b.grad(), b.attrs<PoolAttrs>()), positions}, b.raw_attrs());
}

}  // namespace

Tensor max_pool2d(const Tensor& input, Size2d kernel_size, const MaxPool2dOptions& options) {
  return max_pool2d_op.call({input}, plan_pooling("max_pool2d", input, kernel_size, options))[0];
}

}  // namespace kiln
