#include "normalization/rows.h"

#include <limits>

#include "normalization/composed.h"

namespace kiln {
namespace normalization {
namespace {

Shape row_shape(const Tensor& x, const RowAttrs& attrs) { return x.shape().slice(x.rank() - attrs.rank, x.rank()); }

/// Checks x and the weight.
void check_rows(const Call& call) {
  const Tensor& x = call.input(0);
  const auto& attrs = call.attrs<RowAttrs>();
  check_input(call.op().name(), x, attrs.eps);
  require(attrs.rank >= 1 && attrs.rank <= x.rank(), "input ", x.shape(), " has no ", attrs.rank, " last dimensions");
  check_parameter(call.op().name(), "the weight", optional_input(call.inputs(), 1), row_shape(x, attrs), x);
}

void add_output_like_x(Call& call, DType dtype) {
  const Tensor& x = call.input(0);
  call.add_output(x.shape(), dtype, is_channels_last(x) ? strides_like(x.shape(), x) : contiguous_strides(x.shape()));
}

void check_forward(const Call& call) {
  check_rows(call);
  const Tensor& x = call.input(0);
  check_parameter(call.op().name(), "the bias", optional_input(call.inputs(), 2), row_shape(x, call.attrs<RowAttrs>()),
                  x);
}

void infer_forward(Call& call) {
  check_forward(call);
  add_output_like_x(call, call.input(0).dtype());
}

void add_gradients(Call& call) {
  const Tensor& x = call.input(0);
  const auto& attrs = call.attrs<RowAttrs>();
  add_output_like_x(call, x.dtype());
  for (int i = 0; i < attrs.summed_outputs(); ++i) call.add_output(row_shape(x, attrs), compute_dtype(x.dtype()));
}

void infer_gradient(Call& call) {
  check_rows(call);
  check_upstream(call.input(2), call.input(0));
  add_gradients(call);
}

void check_operand(const char* name, const Tensor& operand, const Tensor& x) {
  require(operand.shape() == x.shape() && is_floating(operand.dtype()), name, " is ", operand.dtype(), " ",
          operand.shape(), " but must be floating and ", x.shape());
}

void add_cast(Call& call) {
  const auto& attrs = call.attrs<RowAttrs>();
  if (!attrs.casts) return;
  require(is_floating(attrs.cast_dtype), "cannot cast to ", attrs.cast_dtype);
  add_output_like_x(call, attrs.cast_dtype);
}

void infer_fused(Call& call) {
  check_forward(call);
  const Tensor& x = call.input(0);
  const auto& attrs = call.attrs<RowAttrs>();
  require(attrs.wants_y || attrs.casts, "must give y or its cast");
  if (attrs.wants_y) add_output_like_x(call, x.dtype());
  if (call.has_input(3)) {
    check_operand("the addend", call.input(3), x);
    add_output_like_x(call, x.dtype());
  }
  add_cast(call);
}

void infer_fused_gradient(Call& call) {
  check_rows(call);
  check_operand("dy", call.input(2), call.input(0));
  if (call.has_input(3)) check_upstream(call.input(3), call.input(0));
  add_gradients(call);
  add_cast(call);
}

struct Normalized {
  Dims dims;
  Tensor rstd, normal;

  Normalized(const Tensor& x, const RowAttrs& attrs) {
    for (int dim = -attrs.rank; dim < 0; ++dim) dims.push_back(dim);
    const Tensor deviation = attrs.is_centered ? x - average(x, dims) : x;
    rstd = 1 / sqrt(average(deviation * deviation, dims) + attrs.eps);
    normal = deviation * rstd;
  }
};

TensorList composed_forward(const TensorList& inputs, const Attrs& attrs) {
  const Normalized x(inputs[0], attrs.as<RowAttrs>());
  return {shifted(scaled(x.normal, optional_input(inputs, 1)), optional_input(inputs, 2))};
}

TensorList composed_gradient(const TensorList& inputs, const Attrs& raw_attrs) {
  const auto& attrs = raw_attrs.as<RowAttrs>();
  const Normalized x(widened(inputs[0]), attrs);
  const Tensor dy = widened(inputs[2]);
  const Tensor dx = gradient_through_statistics(scaled(dy, inputs[1]), x.normal, x.rstd, x.dims, attrs.is_centered);
  if (!attrs.wants_parameters) return {dx};
  const Shape shape = row_shape(dy, attrs);
  return {dx, sum_to_size(dy * x.normal, shape), sum_to_size(dy, shape)};
}

TensorList composed_fused(const TensorList& inputs, const Attrs& raw_attrs) {
  const auto& attrs = raw_attrs.as<RowAttrs>();
  const Tensor sum = shifted(inputs[0], inputs[3]), y = composed_forward({sum, inputs[1], inputs[2]}, attrs)[0];
  TensorList outputs;
  if (attrs.wants_y) outputs.push_back(y);
  if (inputs[3].defined()) outputs.push_back(sum);
  if (attrs.casts) outputs.push_back(y);
  return outputs;
}

TensorList composed_fused_gradient(const TensorList& inputs, const Attrs& attrs) {
  TensorList outputs = composed_gradient({inputs[0], inputs[1], inputs[2].to(inputs[0].dtype())}, attrs);
  outputs[0] = shifted(outputs[0], inputs[3]);
  if (attrs.as<RowAttrs>().summed_outputs() == 3) outputs.push_back(sum_to_size(outputs[0], outputs[1].shape()));
  if (attrs.as<RowAttrs>().casts) outputs.push_back(outputs[0]);
  return outputs;
}

/// Rows that move in packs and rows that do not, with each choice of parameters.
template <bool is_centered, bool for_gradient>
std::vector<Sample> samples() {
  std::vector<Sample> all;
  const auto add = [&](const Shape& shape, int rank, bool has_weight, bool has_bias) {
    const TensorOptions f64{DType::f64};
    const RowAttrs attrs{rank, 0.01, is_centered, for_gradient && has_weight};
    const Tensor x = randn(shape, f64) + 1;
    const auto parameter = [&](bool is_given) { return is_given ? randn(row_shape(x, attrs), f64) : Tensor(); };
    const Tensor last = for_gradient ? randn(shape, f64) : parameter(has_bias && is_centered);
    all.push_back({{x, parameter(has_weight), last}, attrs});
  };
  add({3, 8}, 1, true, true);
  add({2, 3, 3}, 2, true, false);
  add({5}, 1, false, true);
  add({19, 136}, 1, true, true);
  return all;
}

/// Each part with and without the others, in rows that move singly, that registers hold, and that are too long for
/// that.
template <bool for_gradient>
std::vector<Sample> fused_samples() {
  std::vector<Sample> all;
  const auto add = [&](const Shape& shape, bool is_centered, bool adds, DType incoming, std::optional<DType> cast) {
    const TensorOptions f64{DType::f64};
    const auto addend = [&](DType dtype) { return adds ? randn(shape, f64).to(dtype) : Tensor(); };
    TensorList inputs = {randn(shape, f64) + 1, randn({shape[1]}, f64)};
    if (for_gradient) {
      inputs.insert(inputs.end(), {randn(shape, f64).to(incoming), addend(DType::f64)});
    } else {
      inputs.insert(inputs.end(), {is_centered ? randn({shape[1]}, f64) : Tensor(), addend(incoming)});
    }
    all.push_back({inputs, RowAttrs{1, 0.01, is_centered, for_gradient && is_centered, cast.has_value(),
                                    cast.value_or(DType::f32), !cast || !is_centered, adds}});
  };
  add({19, 136}, true, true, DType::bf16, DType::bf16);
  add({3, 8}, false, true, DType::f16, DType::f16);
  add({3, 8}, true, true, DType::f64, {});
  add({2, 16}, true, false, DType::f64, DType::bf16);
  add({4, 7}, true, true, DType::bf16, DType::f16);
  add({2, 8200}, for_gradient, true, DType::bf16, DType::bf16);
  return all;
}

template <bool is_centered>
const Op& define_with_gradient(const std::string& name) {
  const Op& gradient_op = define_op({
      .name = name + "_grad",
      .infer = infer_gradient,
      .samples = samples<is_centered, true>,
      .reference = composed_gradient,
  });
  const auto backward = [&gradient_op](const Backward& b) {
    RowAttrs attrs = b.attrs<RowAttrs>();
    attrs.wants_parameters = b.needs(1) || b.needs(2);
    const TensorList inputs = {b.input(0), b.input(1), b.grad()};
    TensorList grads = is_grad_enabled() ? composed_gradient(inputs, attrs) : gradient_op.call(inputs, attrs);
    grads.resize(b.has_input(2) ? 3 : b.has_input(1) ? 2 : 1);
    return grads;
  };
  return define_op({
      .name = name,
      .infer = infer_forward,
      .keeps = {keep_input(0), keep_input(1)},
      .backward = backward,
      .samples = samples<is_centered, false>,
      .reference = composed_forward,
  });
}

const Op& layer_norm_op = define_with_gradient<true>("layer_norm");
const Op& rms_norm_op = define_with_gradient<false>("rms_norm");

// Only the compiler's passes call these, after the tape has done its work.
const Op& fused_op = define_op({
    .name = "fused_row_norm",
    .infer = infer_fused,
    .samples = fused_samples<false>,
    .reference = composed_fused,
});
const Op& fused_gradient_op = define_op({
    .name = "fused_row_norm_grad",
    .infer = infer_fused_gradient,
    .samples = fused_samples<true>,
    .reference = composed_fused_gradient,
});

int checked_rank(const Op& op, const Tensor& x, const Shape& normalized_shape) {
  const int rank = normalized_shape.rank();
  require_in(op.name(), rank > 0, "normalized_shape needs at least one dimension");
  require_in(op.name(), rank <= x.rank() && x.shape().slice(x.rank() - rank, x.rank()) == normalized_shape, "input is ",
             x.shape(), " but must end in normalized_shape ", normalized_shape);
  return rank;
}

}  // namespace
}  // namespace normalization

Tensor layer_norm(const Tensor& input, const Shape& normalized_shape, const Tensor& weight, const Tensor& bias,
                  const LayerNormOptions& options) {
  using namespace normalization;
  return layer_norm_op({input, weight, bias},
                       RowAttrs{checked_rank(layer_norm_op, input, normalized_shape), options.eps, true});
}

Tensor rms_norm(const Tensor& input, const Shape& normalized_shape, const Tensor& weight,
                const RmsNormOptions& options) {
  using namespace normalization;
  const double eps = options.eps.value_or(input.dtype() == DType::f64 ? std::numeric_limits<double>::epsilon()
                                                                      : std::numeric_limits<float>::epsilon());
  return rms_norm_op({input, weight}, RowAttrs{checked_rank(rms_norm_op, input, normalized_shape), eps, false});
}

}  // namespace kiln
