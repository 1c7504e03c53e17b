// var, std and logsumexp, each in one pass.
#include "reduce/statistics.h"

#include <limits>

#include "elementwise/widened.h"
#include "kiln/autocast.h"
#include "kiln/kernel.h"
#include "reduce/cpu_engine.h"
#include "reduce/record.h"

namespace kiln {
namespace detail {
namespace {

/// Runs another reduction over the same dimensions, and keeps them.
Tensor reduce_alike(std::string_view op, const Tensor& x, const ReduceAttrs& attrs) {
  return find_op(op)({x}, ReduceAttrs{.reduced = attrs.reduced, .correction = attrs.correction});
}

/// A large mean is rounded by as much as the values may differ, so what it leaves over is taken off too.
Tensor less_its_mean(const Tensor& x, const ReduceAttrs& attrs) {
  const Tensor shifted = x - reduce_alike("mean", x.detach(), attrs);
  return shifted - reduce_alike("mean", shifted, attrs);
}

double divisor_of(const Shape& shape, const ReduceAttrs& attrs) {
  return std::max(static_cast<double>(reduced_length(shape, attrs)) - attrs.correction, 0.0);
}

TensorList var_backward(const Backward& b) {
  const auto& attrs = b.attrs<ReduceAttrs>();
  const Tensor slope = lined_up(b, widened(b.grad())) * (2 / divisor_of(b.input_shape(0), attrs));
  return {less_its_mean(widened(b.input(0)), attrs) * slope};
}

/// Dividing by infinity where the deviation is 0 makes every derivative 0 there. A 16-bit one was rounded, so it is
/// found again.
TensorList std_backward(const Backward& b) {
  const auto& attrs = b.attrs<ReduceAttrs>();
  const Tensor x = widened(b.input(0));
  const Tensor deviation = x.dtype() == b.input_dtype(0) ? lined_up(b, b.output()) : reduce_alike("std", x, attrs);
  const Tensor slope = lined_up(b, widened(b.grad())) / divisor_of(x.shape(), attrs);
  return {less_its_mean(x, attrs) / where(deviation == 0, HUGE_VAL, deviation) * slope};
}

std::vector<Sample> variance_samples() {
  const auto sample = [](const Shape& shape, const ReduceAttrs& attrs) {
    return Sample{{randn(shape, {DType::f64})}, attrs};
  };
  return {sample({3, 11}, {0b11, 0b11, 1}),   sample({2, 8}, {0b10, 0b00, 0}),  sample({3, 8}, {0b01, 0b01, 1}),
          sample({17, 3}, {0b10, 0b10, 0.5}), sample({70, 2}, {0b01, 0b01, 1}), sample({2, 3, 2}, {0b101, 0b001, 1})};
}

Tensor composed_variance(const Tensor& x, const ReduceAttrs& attrs) {
  const Tensor centred = less_its_mean(x, attrs);
  return find_op("sum")({centred * centred}, attrs) / divisor_of(x.shape(), attrs);
}

const Op& var_op = define_op({
    .name = "var",
    .infer = infer_floating_reduction,
    .kernels = {cpu_reduction_kernel<Variance>(variance_mode)},
    .keeps = {keep_input(0)},
    .backward = var_backward,
    .samples = variance_samples,
    .reference = [](const TensorList& in, const Attrs& attrs) -> TensorList {
      return {composed_variance(in[0], attrs.as<ReduceAttrs>())};
    },
    .cost = reduction_cost,
});

const Op& std_op = define_op({
    .name = "std",
    .infer = infer_floating_reduction,
    .kernels = {cpu_reduction_kernel<Variance>(variance_mode)},
    .keeps = {keep_input(0), keep_output()},
    .backward = std_backward,
    .samples = variance_samples,
    .reference = [](const TensorList& in, const Attrs& attrs) -> TensorList {
      return {sqrt(composed_variance(in[0], attrs.as<ReduceAttrs>()))};
    },
    .cost = reduction_cost,
});

/// The softmax. A large result is rounded coarsely, so it serves only as a shift, which is held finite. The weights sum
/// to 0 only where every element is -infinity, and the gradient there is 0.
TensorList logsumexp_backward(const Backward& b) {
  const Tensor x = widened(b.input(0));
  const double most = x.dtype() == DType::f64 ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
  const Tensor weights = exp(x - clamp(lined_up(b, widened(b.output().detach())), -most, most));
  const Tensor total = reduce_alike("sum", weights, b.attrs<ReduceAttrs>());
  return {weights * (lined_up(b, b.grad()) / where(total == 0, 1, total))};
}

const Op& logsumexp_op = define_op({
    .name = "logsumexp",
    .infer = infer_floating_reduction,
    .kernels = {cpu_reduction_kernel<LogSumExp>(nullptr)},
    .keeps = {keep_input(0), keep_output()},
    .backward = logsumexp_backward,
    .samples = variance_samples,
    .reference = [](const TensorList& in, const Attrs& attrs) -> TensorList {
      return {log(find_op("sum")({exp(in[0])}, attrs))};
    },
    .cost = reduction_cost,
});

Tensor reduce_with_correction(const Op& op, const Tensor& x, const Dims& dims, const VarOptions& options) {
  ReduceAttrs attrs = reduce_attrs(op.name(), x, dims, options.keepdim);
  attrs.correction = options.correction;
  return op({x}, attrs);
}

}  // namespace
}  // namespace detail

Tensor var(const Tensor& x, const Dims& dim, const VarOptions& options) {
  return detail::reduce_with_correction(detail::var_op, x, dim, options);
}

Tensor std(const Tensor& x, const Dims& dim, const VarOptions& options) {
  return detail::reduce_with_correction(detail::std_op, x, dim, options);
}

Tensor logsumexp(const Tensor& x, const Dims& dim, const ReduceOptions& options) {
  return detail::reduce(detail::logsumexp_op, is_floating(x.dtype()) ? autocast_up(x) : x.to(DType::f32), dim, options);
}

}  // namespace kiln
