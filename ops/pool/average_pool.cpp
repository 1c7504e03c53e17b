#include "copy/channels_last.h"
#include "kiln/kernel.h"
#include "pool/record.h"

namespace kiln {
namespace {

using detail::Averaging;
using detail::PoolAttrs;
using detail::PoolAxis;
using namespace pooling;

PoolAttrs plan_average(const Tensor& x, Size2d size, const AvgPool2dOptions& options) {
  PoolAttrs attrs = plan_pooling(
      "avg_pool2d", x, size, {.stride = options.stride, .padding = options.padding, .ceil_mode = options.ceil_mode});
  attrs.averaging = options.count_include_pad ? Averaging::count_padding : Averaging::skip_padding;
  return attrs;
}

PoolAttrs plan_adaptive(const Tensor& x, Size2d output) {
  const Size2d image = checked_image("adaptive_avg_pool2d", x);
  require_size("adaptive_avg_pool2d", "output_size", output, 0);
  const auto along = [&](int64_t Size2d::*axis) {
    return PoolAxis{static_cast<int>(image.*axis), static_cast<int>(output.*axis), 1, 1, 0, 1};
  };
  return {along(&Size2d::height), along(&Size2d::width), asks_for_channels_last(x), Averaging::adaptive};
}

/// `pooled` gives the samples of the gradient op.
template <bool pooled>
std::vector<Sample> average_samples() {
  const auto sample = [](const Shape& shape, bool channels_last, const auto& plan) {
    const auto images = [&](const Shape& of) {
      return channels_last ? detail::to_channels_last(randn(of, {DType::f64})) : randn(of, {DType::f64});
    };
    const Tensor x = images(shape);
    const PoolAttrs attrs = plan(x);
    Shape output = shape;
    output[-2] = attrs.rows.output;
    output[-1] = attrs.columns.output;
    return Sample{{pooled ? images(output) : x}, attrs};
  };
  const AvgPool2dOptions ragged{.stride = 2, .padding = 1, .ceil_mode = true, .count_include_pad = false};
  return {sample({1, 8, 3, 4}, true,
                 [](const Tensor& x) {
                   return plan_average(x, 2, {.padding = {1, 0}});
                 }),
          sample({2, 4, 5}, false,
                 [&](const Tensor& x) {
                   return plan_average(x, {3, 2}, ragged);
                 }),
          sample({2, 2, 5, 2}, true, [](const Tensor& x) { return plan_adaptive(x, 3); })};
}

TensorList spread_back(const Backward& b);

const Op& average_op = define_op({
    .name = "avg_pool2d",
    .infer = [](Call& call) { infer_values(call, &PoolAxis::input, &PoolAxis::output); },
    .backward = spread_back,
    .samples = average_samples<false>,
});

const Op& spread_op = define_op({
    .name = "avg_pool2d_grad",
    .infer = [](Call& call) { infer_values(call, &PoolAxis::output, &PoolAxis::input); },
    .backward = [](const Backward& b) -> TensorList { return {average_op({b.grad()}, b.raw_attrs())}; },
    .samples = average_samples<true>,
});

TensorList spread_back(const Backward& b) {
  return {spread_op({arranged(b.grad(), b.attrs<PoolAttrs>())}, b.raw_attrs())};
}

}  // namespace

Tensor avg_pool2d(const Tensor& input, Size2d kernel_size, const AvgPool2dOptions& options) {
  return average_op({input}, plan_average(input, kernel_size, options));
}

Tensor adaptive_avg_pool2d(const Tensor& input, Size2d output_size) {
  const PoolAttrs attrs = plan_adaptive(input, output_size);
  // A reduction shares one large window among many threads.
  return output_size == Size2d(1) ? mean(input, {-2, -1}, {.keepdim = true}) : average_op({input}, attrs);
}

}  // namespace kiln
