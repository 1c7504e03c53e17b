#include "factory/arange.h"

#include "kiln/detail/ramp.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

using detail::ArangeAttrs;

void run_on_cpu(const Call& call) {
  const Tensor& out = call.input(0);
  with_dtype(out.dtype(), [&]<class T>() {
    const detail::Ramp<T> ramp(call.attrs<ArangeAttrs>());
    T* const to = out.data<T>();
    parallel_for(out.numel(), parallel_grain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) to[i] = ramp(i);
    });
  });
}

std::vector<Sample> arange_samples() {
  return {{{zeros({9}, {DType::f64})}, ArangeAttrs{-1, 0.25}}, {{zeros({4}, {DType::i64})}, ArangeAttrs{7, -3}}};
}

const Op& arange_op = define_op({
    .name = "arange",
    .infer = [](Call& call) { call.will_write(0); },
    .kernels = {{.name = "ramp", .run = run_on_cpu}},
    .samples = arange_samples,
});

}  // namespace

void detail::fill_ramp(const Tensor& out, Scalar start, Scalar step) {
  arange_op.call({out}, ArangeAttrs{start, step});
}

Tensor arange(Scalar stop, const TensorOptions& options) { return arange(0, stop, 1, options); }

Tensor arange(Scalar start, Scalar stop, Scalar step, const TensorOptions& options) {
  const bool whole = !is_floating(start.dtype()) && !is_floating(stop.dtype()) && !is_floating(step.dtype());
  const DType dtype = options.dtype.value_or(whole ? DType::i64 : DType::f32);
  const auto exact = [&](Scalar value) {
    return whole ? static_cast<long double>(value.as<int64_t>()) : value.as<double>();
  };
  const long double span = exact(stop) - exact(start);
  const long double count = std::ceil(whole ? span / exact(step) : static_cast<double>(span) / step.as<double>());
  require_in("arange", count >= 0 && count < 0x1p60L && span * exact(step) >= 0, "steps of ", exact(step),
             " do not lead from ", exact(start), " to ", exact(stop));
  require_in("arange", dtype != DType::boolean, "cannot count in bool");
  const Shape shape{static_cast<int64_t>(count)};
  const Tensor out = empty(shape, {whole || is_floating(dtype) ? dtype : DType::f64, options.device});
  detail::fill_ramp(out, start, step);
  return out.to(dtype);
}

Tensor linspace(double start, double end, int64_t steps, const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(DType::f32);
  require_in("linspace", steps >= 0, "the number of steps cannot be ", steps);
  require_in("linspace", dtype != DType::boolean, "cannot count in bool");
  const Tensor out = empty({steps}, {is_floating(dtype) ? dtype : DType::f64, options.device});
  detail::fill_ramp(out, start, (end - start) / static_cast<double>(std::max<int64_t>(steps - 1, 1)));
  out.slice(0, 1).slice(0, -1) = end;  // the last, unless it is the first
  return out.to(dtype);
}

}  // namespace kiln
