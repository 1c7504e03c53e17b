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

void add_output_like_x(Call& call) {
  const Tensor& x = call.input(0);
  call.add_output(x.shape(), x.dtype(),
                  is_channels_last(x) ? strides_like(x.shape(), x) : contiguous_strides(x.shape()));
}

void infer_forward(Call& call) {
  check_rows(call);
  const Tensor& x = call.input(0);
  check_parameter(call.op().name(), "the bias", optional_input(call.inputs(), 2), row_shape(x, call.attrs<RowAttrs>()),
                  x);
  add_output_like_x(call);
}

void infer_gradient(Call& call) {
  check_rows(call);
  const Tensor& x = call.input(0);
  const auto& attrs = call.attrs<RowAttrs>();
  check_upstream(call.input(2), x);
  add_output_like_x(call);
  for (int i = 0; attrs.wants_parameters && i < 2; ++i) call.add_output(row_shape(x, attrs), compute_dtype(x.dtype()));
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
