// The rules of the ops behind the layers: products, convolution, pooling, norms, encodings and recurrence.
#include <algorithm>
#include <cmath>

#include "kiln/detail/pooling.h"
#include "kiln/kernel/builtin_attrs.h"
#include "kiln/kernel/conv2d_attrs.h"
#include "rules.h"

namespace kiln::exporter {
namespace {

Tensor affine(const Site& s) {
  const Tensor &x = s.in[0], &weight = s.in[1], &bias = s.in[2];
  if (x.rank() == 1) return linear(x.unsqueeze(0), weight, bias).squeeze(0);
  if (x.rank() == 2) return node("Gemm", {x, weight, bias}, s.out.shape(), {{"transB", 1}});
  const Tensor product = node("MatMul", {x, weight.t()}, s.out.shape());
  return bias.defined() ? product + wide(bias) : product;
}

// Convolution and pooling

Shape both_axes(Size2d size) { return {size.height, size.width}; }

/// For Conv or ConvTranspose, between the larger `image` and the `positions` of the filter in it.
Tensor convolved(const Site& s, const Tensor& image, const Tensor& positions, bool is_transposed) {
  const Conv2dOptions options = conv2d_options(s.call);
  const Shape stride = both_axes(options.stride), dilation = both_axes(options.dilation);
  Shape pads = both_axes(options.padding.size()), unreached;
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t reach = (positions.size(2 + axis) - 1) * stride[axis] + (s.in[1].size(2 + axis) - 1) * dilation[axis];
    const int64_t overhang = reach + 1 - pads[axis] - image.size(2 + axis);
    pads.push_back(std::max(pads[axis], overhang));  // "same" may pad one more at the end
    unreached.push_back(pads[-1] - overhang);
  }
  Attributes attributes = {{"strides", stride}, {"dilations", dilation}, {"pads", pads}, {"group", options.groups}};
  attributes["kernel_shape"] = s.in[1].shape().slice(2, 4);
  if (is_transposed) attributes["output_padding"] = unreached;
  return node(is_transposed ? "ConvTranspose" : "Conv", {s.in[0], s.in[1], s.in[2]}, s.out.shape(), attributes);
}

/// [outputs, inputs]: the share of each input in each window of an adaptive pooling.
Tensor window_shares(const Site& s, int64_t inputs, int64_t outputs) {
  const Tensor windows = arange(outputs, s.options(DType::i64)).unsqueeze(1),
               places = arange(inputs, windows.options());
  const Tensor is_inside = ((places + 1) * outputs > windows * inputs) & (places * outputs < (windows + 1) * inputs);
  return is_inside.to(compute_dtype(s.out.dtype())) / sum(is_inside, 1, {.keepdim = true});
}

Tensor adaptively_pooled(const Site& s) {
  const Tensor x = wide(s.in[0]);
  const Tensor narrowed = linear(x, window_shares(s, x.size(-1), s.out.size(-1)));
  return matmul(window_shares(s, x.size(-2), s.out.size(-2)), narrowed);
}

/// Programs differ on `ceil_mode`, so it becomes padding at the end, which no average counts. Padding that an average
/// does count, or that is too wide for ONNX's op, is then added first.
Tensor pooled(const Site& s, bool is_max) {
  const std::optional<detail::PoolSettings> settings = detail::settings_of(s.call);
  if (!settings) return adaptively_pooled(s);
  const Shape size = both_axes(settings->size), stride = both_axes(settings->stride);
  const Shape dilation = both_axes(settings->dilation);
  Shape pads = both_axes(settings->padding);
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t most = std::min(pads[axis] + stride[axis] - 1, (size[axis] - 1) * dilation[axis]);
    pads.push_back(settings->ceil_mode ? most : pads[axis]);
  }
  Tensor x = s.in[0].rank() == 3 ? s.in[0].unsqueeze(0) : s.in[0];
  const bool counts_padding = !is_max && settings->count_include_pad;
  if (is_max && (pads[2] >= size[0] || pads[3] >= size[1] || dilation != Shape{1, 1})) {
    x = pad(x, {pads[1], pads[3], pads[0], pads[2]}, {.value = -HUGE_VAL});
    pads = {0, 0, 0, 0};
  } else if (counts_padding && settings->ceil_mode) {
    x = pad(x, {pads[1], pads[1], pads[0], pads[0]});
    pads = {0, 0, pads[2] - pads[0], pads[3] - pads[1]};
  }
  Attributes attributes = {{"kernel_shape", size}, {"strides", stride}, {"pads", pads}};
  if (is_max) attributes["dilations"] = dilation;
  if (counts_padding && !settings->ceil_mode) attributes["count_include_pad"] = 1;
  const Shape shape{x.size(0), x.size(1), s.out.size(-2), s.out.size(-1)};
  const Tensor y = node(is_max ? "MaxPool" : "AveragePool", {x}, shape, attributes);
  return s.out.rank() == 3 ? y.squeeze(0) : y;
}

// Norms

/// A norm's parameter in its input's dtype, or else `absent` in this shape.
Tensor parameter_or(const Site& s, size_t i, int absent, const Shape& shape) {
  const DType dtype = compute_dtype(s.out.dtype());
  return s.in[i].defined() ? s.in[i].to(dtype) : full(shape, absent, s.options(dtype));
}

Results batch_normalised(const Site& s) {
  const auto& options = s.attrs<BatchNormOptions>();
  require(!options.training || !s.in[3].defined(),
          "cannot be exported in training mode, in which it moves its running ",
          "statistics. Export the module itself, or name it in the option `module`");
  if (options.training) return by_reference(s);
  TensorList inputs = {s.in[0]};
  for (size_t i = 1; i <= 4; ++i) inputs.push_back(parameter_or(s, i, i == 1 ? 1 : 0, {s.out.size(1)}));
  return node("BatchNormalization", inputs, s.out.shape(), {{"epsilon", options.eps}});
}

Tensor layer_normalised(const Site& s) {
  const auto& attrs = s.attrs<detail::RowNormAttrs>();
  const Shape row = s.out.shape().slice(s.out.rank() - attrs.rank, s.out.rank());
  const TensorList inputs = {s.in[0], parameter_or(s, 1, 1, row),
                             s.in[2].defined() ? parameter_or(s, 2, 0, row) : Tensor()};
  return node("LayerNormalization", inputs, s.out.shape(), {{"axis", -attrs.rank}, {"epsilon", attrs.eps}});
}

// Sequences

Tensor encoded_positions(const Site& s) {
  const auto& [dim, options] = s.attrs<PositionalEncodingAttrs>();
  const int64_t pairs = dim / 2;
  const double steps = pairs > 1 ? static_cast<double>(pairs) - options.downscale_freq_shift : 1;
  const Tensor frequencies = exp(arange(pairs, s.options(DType::f64)) * (-std::log(options.max_period) / steps));
  const Tensor angles = s.in[0].to(DType::f64).unsqueeze(-1) * (frequencies * options.scale);
  using enum EncodingLayout;
  TensorList waves = {sin(angles), cos(angles)};
  if (options.layout == planar_cos_sin || options.layout == interleaved_cos_sin) std::swap(waves[0], waves[1]);
  const bool is_planar = options.layout == planar_sin_cos || options.layout == planar_cos_sin;
  const Tensor table = is_planar ? cat(waves, -1) : stack(waves, -1).flatten(-2);
  return dim % 2 == 1 ? pad(table, {0, 1}) : table;
}

/// One direction of one layer: whole_ops.cpp lists the inputs. onnxruntime runs both ops only in f32.
Results recurred(const Site& s) {
  const bool is_lstm = s.in[7].defined(), has_batch = s.in[0].rank() == 3;
  const auto in_gate_order = [&](const Tensor& weight) {
    const TensorList gate = chunk(weight.to(DType::f32), is_lstm ? 4 : 3);
    return cat(is_lstm ? TensorList{gate[0], gate[3], gate[1], gate[2]} : TensorList{gate[1], gate[0], gate[2]});
  };
  const auto bias_of = [&](size_t i) {
    return s.in[i].defined() ? in_gate_order(s.in[i]) : zeros({s.in[1].size(0)}, s.options(DType::f32));
  };
  const Tensor x = (has_batch ? s.in[0] : s.in[0].unsqueeze(1)).to(DType::f32), &lengths = s.in[5];
  const Shape state{1, x.size(1), s.out.size(-1)};
  TensorList inputs = {x, in_gate_order(s.in[1]).unsqueeze(0), in_gate_order(s.in[2]).unsqueeze(0),
                       cat({bias_of(3), bias_of(4)}).unsqueeze(0),
                       lengths.defined() ? lengths.to(DType::i32) : lengths};
  for (size_t i = 6; i < s.call.inputs().size(); ++i) inputs.push_back(s.in[i].to(DType::f32).reshape(state));

  const bool from_end = s.attrs<detail::ScanAttrs>().reverse;
  Attributes attributes = {{"hidden_size", state[2]}, {"direction", from_end ? "reverse" : "forward"}};
  if (!is_lstm) attributes["linear_before_reset"] = 1;
  const Tensor steps = node(is_lstm ? "LSTM" : "GRU", inputs, {x.size(0), 1, state[1], state[2]}, attributes);
  TensorList results = {steps.view(s.out.shape())};
  for (int i = 1; i < std::ssize(s.call.outputs()); ++i) {
    const Tensor last = result(steps, i, state, DType::f32);
    const Tensor kept = lengths.defined() ? where(lengths.unsqueeze(1) > 0, last, inputs[4 + i]) : last;
    results.push_back(kept.view(s.call.output(i).shape()));
  }
  return results;
}

}  // namespace

Rules layer_rules() {
  return {
      {"matmul",
       [](const Site& s) {
         return node("MatMul", {s.in[0], s.in[1]}, s.out.shape());
       }},
      {"linear", affine},
      {"conv2d", [](const Site& s) { return convolved(s, s.in[0], s.out, false); }},
      {"conv2d_input_grad", [](const Site& s) { return convolved(s, s.out, s.in[0], true); }},
      {"max_pool2d", [](const Site& s) { return pooled(s, true); }},
      {"avg_pool2d", [](const Site& s) { return pooled(s, false); }},
      {"batch_norm", batch_normalised},
      {"layer_norm", layer_normalised},
      {"layer_norm_grad", by_reference},
      {"rms_norm", by_reference},
      {"rms_norm_grad", by_reference},
      {"group_statistics", by_reference},
      {"group_norm", by_reference},
      {"group_norm_grad", by_reference},
      {"positional_encoding", encoded_positions},
      {"whole recurrent", recurred},
  };
}

}  // namespace kiln::exporter
