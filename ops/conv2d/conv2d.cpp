// The three ops of a convolution: how each checks its inputs and shapes its output, and their backward rules.
// definition.h says what they compute, and table.cpp which kernel does it.
#include "conv2d/arguments.h"
#include "conv2d/common/images.h"
#include "conv2d/geometry.h"
#include "kiln/kernel.h"
#include "kiln/kernel/conv2d_attrs.h"

namespace kiln {
namespace detail::conv {
namespace {

/// The output's size and the padding before the image, along one axis.
struct OutputAxis {
  int64_t out, pad;
};

OutputAxis output_axis(int64_t in, int64_t filter, int64_t stride, int64_t dilation, int64_t pad, bool same) {
  const int64_t reach = (filter - 1) * dilation;
  if (same) return {in, reach / 2};
  const int64_t room = in + 2 * pad - reach;
  return {room > 0 ? ceil_div(room, stride) : 0, pad};
}

/// `x` is [N, C, H, W] or [C, H, W].
ConvGeometry geometry_for(const Shape& x, const Shape& weight, const Conv2dOptions& options) {
  const auto& [stride, padding, dilation, groups] = options;
  check_steps("conv2d", stride, padding.size(), dilation, groups);
  require_in("conv2d", !padding.is_same() || stride == Size2d(1), "\"same\" padding needs stride 1 but got ", stride);
  require_in("conv2d", x.rank() == 3 || x.rank() == 4, "input must be [N, C, H, W] or [C, H, W] but is ", x);
  require_in("conv2d", weight.rank() == 4 && weight[2] > 0 && weight[3] > 0,
             "the weight must be [K, C / groups, R, S] with R and S at least 1 but is ", weight);
  check_groups("conv2d", x, x[-3], weight, groups);

  const Size2d pad = padding.size();
  const OutputAxis rows = output_axis(x[-2], weight[2], stride.height, dilation.height, pad.height, padding.is_same());
  const OutputAxis columns = output_axis(x[-1], weight[3], stride.width, dilation.width, pad.width, padding.is_same());
  require_in("conv2d", rows.out > 0 && columns.out > 0, "the filter ", Size2d(weight[2], weight[3]), " with dilation ",
             dilation, " does not fit in the image ", Size2d(x[-2], x[-1]), " with padding ", pad);
  return geometry_from({x.rank() == 4 ? x[0] : 1, x[-3], x[-2], x[-1]}, weight, {rows.out, columns.out}, stride,
                       dilation, {rows.pad, columns.pad}, groups);
}

Shape x_shape(const ConvGeometry& g) { return {g.batch, g.in_channels, g.in_height, g.in_width}; }
Shape y_shape(const ConvGeometry& g) { return {g.batch, g.out_channels, g.out_height, g.out_width}; }
Shape weight_shape(const ConvGeometry& g) {
  return {g.out_channels, g.in_per_group(), g.filter_height, g.filter_width};
}

void check_operand(const Call& call, size_t index, const char* name, const Shape& shape) {
  const Tensor& operand = call.input(index);
  const DType dtype = call.input(0).dtype();
  require(operand.shape() == shape, name, " is ", operand.shape(), " but must be ", shape);
  require(is_floating(dtype), "needs a floating input but got ", dtype);
  require(operand.dtype() == dtype, "input is ", dtype, " but ", name, " is ", operand.dtype());
}

void add_output(Call& call, const Shape& shape, bool channels_last) {
  call.add_output(shape, call.input(0).dtype(), packed_strides(shape, channels_last));
}

void infer_forward(Call& call) {
  const ConvGeometry g = geometry_of(call);
  check_operand(call, 0, "input", x_shape(g));
  check_operand(call, 1, "the weight", weight_shape(g));
  if (call.has_input(2)) check_operand(call, 2, "the bias", {g.out_channels});
  const bool is_meant_so = g.in_channels == 1 && call.attrs<ConvAttrs>().channels_last_input;
  add_output(call, y_shape(g), lies_channels_last(call.input(0)) || is_meant_so);
}

void infer_input_grad(Call& call) {
  const ConvGeometry g = geometry_of(call);
  check_operand(call, 0, "the output's gradient", y_shape(g));
  check_operand(call, 1, "the weight", weight_shape(g));
  add_output(call, x_shape(g), lies_channels_last(call.input(0)));
}

void infer_weight_grad(Call& call) {
  const ConvGeometry g = geometry_of(call);
  check_operand(call, 0, "input", x_shape(g));
  check_operand(call, 1, "the output's gradient", y_shape(g));
  add_output(call, weight_shape(g), call.attrs<ConvAttrs>().channels_last_weight);
}

Cost cost_of(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const int64_t outputs = y_shape(g).numel();
  const int64_t elements = x_shape(g).numel() + weight_shape(g).numel() + outputs;
  return {static_cast<double>(elements * size_of(call.input(0).dtype())),
          2 * static_cast<double>(outputs) * static_cast<double>(g.patch_size())};
}

using ShapeOf = Shape (*)(const ConvGeometry&);

/// The calls that checks try, with inputs of these two shapes. Each GPU kernel accepts at least one.
std::vector<Sample> samples_of(ShapeOf first, ShapeOf second, bool takes_bias = false) {
  const ConvGeometry cases[] = {
      geometry_for({2, 2, 4, 5}, {3, 2, 3, 3}, {.padding = 1}),
      geometry_for({1, 4, 5, 6}, {2, 2, 2, 3}, {.stride = {2, 1}, .padding = {1, 0}, .dilation = {1, 2}, .groups = 2}),
      geometry_for({1, 3, 3, 4}, {3, 1, 2, 2}, {.padding = Padding::same, .groups = 3}),
      geometry_for({2, 3, 1, 6}, {3, 1, 1, 5}, {.padding = {0, 3}, .groups = 3}),
      geometry_for({0, 2, 3, 3}, {2, 2, 1, 1}, {}),
  };
  const TensorOptions f64{.dtype = DType::f64};
  std::vector<Sample> samples;
  for (const ConvGeometry& g : cases) {
    samples.push_back({{randn(first(g), f64), randn(second(g), f64)}, ConvAttrs{g, g.groups == 2}});
    if (takes_bias && g.groups != 2) samples.back().inputs.push_back(randn({g.out_channels}, f64));
  }
  const auto add_channels_last = [&](const ConvGeometry& g, bool is_first_layer = false) {
    samples.push_back(
        {{detail::to_channels_last(randn(first(g), f64)), detail::to_channels_last(randn(second(g), f64))},
         ConvAttrs{g, !is_first_layer, true}});
    if (takes_bias && !is_first_layer) samples.back().inputs.push_back(randn({g.out_channels}, f64));
  };
  add_channels_last(geometry_for({1, 4, 2, 3}, {4, 4, 3, 2}, {.padding = {1, 0}}));  // for the tensor cores
  add_channels_last(geometry_for({1, 1, 3, 2}, {8, 1, 2, 2}, {}), true);
  add_channels_last(geometry_for({1, 4, 3, 4}, {4, 1, 3, 3}, {.stride = {1, 2}, .padding = 1, .groups = 4}));
  add_channels_last(geometry_for({2, 8, 1, 2}, {4, 8, 1, 1}, {}));
  return samples;
}

TensorList forward_rule(const Backward& back);
TensorList input_grad_rule(const Backward& back);
TensorList weight_grad_rule(const Backward& back);

const Op& forward_op = define_op({
    .name = "conv2d",
    .infer = infer_forward,
    .keeps = {keep_input(0, 1), keep_input(1, 0)},
    .backward = forward_rule,
    .samples = [] { return samples_of(x_shape, weight_shape, true); },
    .cost = cost_of,
});

const Op& input_grad_op = define_op({
    .name = "conv2d_input_grad",
    .infer = infer_input_grad,
    .keeps = {keep_input(0, 1), keep_input(1, 0)},
    .backward = input_grad_rule,
    .samples = [] { return samples_of(y_shape, weight_shape); },
    .cost = cost_of,
});

const Op& weight_grad_op = define_op({
    .name = "conv2d_weight_grad",
    .infer = infer_weight_grad,
    .keeps = {keep_input(0, 1), keep_input(1, 0)},
    .backward = weight_grad_rule,
    .samples = [] { return samples_of(x_shape, y_shape); },
    .cost = cost_of,
});

/// The upstream gradient, channels-last if the input was: one copy at most then serves both products.
Tensor upstream_of(const Backward& back) {
  return back.attrs<ConvAttrs>().channels_last_input ? detail::to_channels_last(back.grad()) : back.grad();
}

TensorList forward_rule(const Backward& back) {
  const Tensor dy = upstream_of(back);
  TensorList grads(back.has_input(2) ? 3 : 2);
  if (back.needs(0)) grads[0] = input_grad_op({dy, back.input(1)}, back.raw_attrs());
  if (back.needs(1)) grads[1] = weight_grad_op({back.input(0), dy}, back.raw_attrs());
  if (back.needs(2)) grads[2] = sum(dy, {0, 2, 3});
  return grads;
}

TensorList input_grad_rule(const Backward& back) {
  const Tensor upstream = upstream_of(back);
  return {back.needs(0) ? forward_op({upstream, back.input(1)}, back.raw_attrs()) : Tensor(),
          back.needs(1) ? weight_grad_op({upstream, back.input(0)}, back.raw_attrs()) : Tensor()};
}

TensorList weight_grad_rule(const Backward& back) {
  return {back.needs(0) ? input_grad_op({back.input(1), back.grad()}, back.raw_attrs()) : Tensor(),
          back.needs(1) ? forward_op({back.input(0), back.grad()}, back.raw_attrs()) : Tensor()};
}

}  // namespace
}  // namespace detail::conv

Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias, const Conv2dOptions& options) {
  const auto geometry = detail::conv::geometry_for(input.shape(), weight.shape(), options);
  const detail::conv::ConvInputs in(input, weight, bias);
  const Tensor y = detail::conv::forward_op({in.x, in.weight, in.bias}, in.attrs(geometry));
  return input.rank() == 3 ? y.squeeze(0) : y;
}

Conv2dOptions conv2d_options(const Call& call) {
  const auto g = detail::conv::geometry_of(call);
  return {.stride = {g.stride_height, g.stride_width},
          .padding = {g.pad_top, g.pad_left},
          .dilation = {g.dilation_height, g.dilation_width},
          .groups = g.groups};
}

Attrs conv2d_attrs(const Shape& x, const Shape& weight, const Conv2dOptions& options) {
  return detail::conv::ConvAttrs{detail::conv::geometry_for(x, weight, options)};
}

}  // namespace kiln
