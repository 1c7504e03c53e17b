#include <cmath>

#include "elementwise/widened.h"
#include "kiln/autocast.h"
#include "kiln/kernel.h"
#include "reduce/cpu_engine.h"
#include "reduce/record.h"
#include "reduce/reducers.h"

namespace kiln {
namespace detail {
namespace {

std::vector<Sample> sum_samples() {
  std::vector<Sample> samples = reduction_samples();
  samples.push_back(reduction_sample({0, 3}, 0b01, 0b01));
  samples.push_back({{randint(0, 256, {5, 8}, {.dtype = DType::u8})}, ReduceAttrs{0b01, 0b01}});
  return samples;
}

const Op& sum_op = define_op({
    .name = "sum",
    .infer =
        [](Call& call) {
          const DType dtype = call.input(0).dtype();
          add_reduced_output(call, is_floating(dtype) ? dtype : DType::i64);
        },
    .kernels = {cpu_reduction_kernel<Sum>(Total::plain)},
    .backward = [](const Backward& b) -> TensorList { return {lined_up(b, b.grad()).expand(b.input_shape(0))}; },
    .samples = sum_samples,
    .cost = reduction_cost,
});

const Op& mean_op = define_op({
    .name = "mean",
    .infer = infer_floating_reduction,
    .kernels = {cpu_reduction_kernel<Sum>(Total::mean)},
    .backward = [](const Backward& b) -> TensorList {
      const int64_t length = reduced_length(b.input_shape(0), b.attrs<ReduceAttrs>());
      return {lined_up(b, b.grad() / std::max<int64_t>(length, 1)).expand(b.input_shape(0))};
    },
    .samples = reduction_samples,
    .cost = reduction_cost,
});

/// Dividing by infinity where the norm is 0 makes every derivative 0 there. A 16-bit norm was rounded, or may have
/// overflowed, so it is found again.
TensorList norm_backward(const Backward& b) {
  const Tensor x = widened(b.input(0));
  const Tensor length = x.dtype() == b.input_dtype(0) ? b.output() : find_op("norm")({x}, b.raw_attrs());
  return {x / lined_up(b, where(length == 0, HUGE_VAL, length)) * lined_up(b, b.grad())};
}

const Op& norm_op = define_op({
    .name = "norm",
    .infer = infer_floating_reduction,
    .kernels = {cpu_reduction_kernel<Sum>(Total::euclidean_norm)},
    .keeps = {keep_input(0), keep_output()},
    .backward = norm_backward,
    .samples = reduction_samples,
    .reference = [](const TensorList& in, const Attrs& attrs) -> TensorList {
      return {sqrt(sum_op({in[0] * in[0]}, attrs))};
    },
    .cost = reduction_cost,
});

/// x^p for x >= 0, with every derivative 0 at x = 0, where some would be infinite.
Tensor power_flat_at_zero(const Tensor& x, double p) {
  const Tensor is_zero = x == 0;
  return where(is_zero, 0, pow(where(is_zero, 1, x), p));
}

}  // namespace
}  // namespace detail

Tensor sum(const Tensor& x, const Dims& dims, const ReduceOptions& options) {
  return detail::reduce(detail::sum_op, autocast_up(x), dims, options);
}

Tensor mean(const Tensor& x, const Dims& dims, const ReduceOptions& options) {
  return detail::mean_op({x}, detail::reduce_attrs("mean", x, dims, options.keepdim));
}

Tensor norm(const Tensor& x, const Dims& dims, const NormOptions& options) {
  const double p = options.p;
  require_in("norm", p > 0, "p must be positive but is ", p);
  require_in("norm", is_floating(x.dtype()), "needs a floating dtype but got ", x.dtype());
  const detail::ReduceAttrs attrs = detail::reduce_attrs("norm", x, dims, options.keepdim);
  const Tensor input = autocast_up(x);
  if (p == 2) return detail::norm_op({input}, attrs);
  if (p == 1) return detail::sum_op({abs(input)}, attrs);
  if (std::isinf(p)) return amax(abs(input), dims, {options.keepdim});
  // Measured in the largest, the powers can neither overflow nor all vanish.
  const Tensor sizes = abs(widened(input));
  const Tensor top = x.numel() > 0 ? amax(sizes.detach(), dims, {.keepdim = true}) : sum(sizes.detach(), dims, {true});
  const Tensor unit = where((top > 0) * (top < HUGE_VAL), top, 1);
  const Tensor total = detail::sum_op({detail::power_flat_at_zero(sizes / unit, p)}, attrs);
  return (detail::power_flat_at_zero(total, 1 / p) * unit.reshape(total.shape())).to(input.dtype());
}

Tensor sum_to_size(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  const auto require_fit = [&](bool fits) {
    require_in("sum_to_size", fits, shape, " does not broadcast to the input's shape ", x.shape());
  };
  const int leading = x.rank() - shape.rank();
  require_fit(leading >= 0);
  detail::ReduceAttrs attrs{(1U << leading) - 1, (1U << leading) - 1};
  for (int dim = leading; dim < x.rank(); ++dim) {
    if (shape[dim - leading] == x.shape()[dim]) continue;
    require_fit(shape[dim - leading] == 1);
    attrs.reduced |= 1U << dim;
  }
  return detail::reduce(detail::sum_op, x, attrs);
}

}  // namespace kiln
