#include "copy/fill.h"

#include <cmath>

#include "copy/elements.h"
#include "kiln/detail/writes.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

using detail::FillAttrs;

void infer_fill(Call& call) {
  detail::require_fits(call.attrs<FillAttrs>().value, call.input(0).dtype());
  call.will_write(0);
}

std::vector<Sample> fill_samples() {
  return {{{randn({3, 7}, {DType::f64})}, FillAttrs{1.5}},
          {{tensor<int64_t>({1, 2})}, FillAttrs{INT64_MAX}},
          {{tensor<bool>({false})}, FillAttrs{0.5}}};
}

const Op& fill_op = define_op({
    .name = "fill",
    .infer = infer_fill,
    .kernels = detail::copying_kernels(
        [](const Call& call) { detail::copy_elements(call, call.input(0), call.attrs<FillAttrs>().value); }),
    .samples = fill_samples,
});

}  // namespace

bool detail::fits_in(Scalar value, DType dtype) {
  if (is_floating(dtype) || dtype == DType::boolean) return true;
  if (is_floating(value.dtype()) && !(std::abs(value.as<double>()) < 0x1p63)) return false;
  return with_dtype(dtype, [&]<class T>() { return convert<int64_t>(value.as<T>()) == value.as<int64_t>(); });
}

void detail::require_fits(Scalar value, DType dtype) {
  require(fits_in(value, dtype), "the value ", value.as<double>(), " does not fit in ", dtype);
}

const Tensor& Tensor::fill_(Scalar value) const {
  const auto write = [&] { fill_op.call({*this}, FillAttrs{value}); };
  detail::is_recorded_write(*this, {}) ? detail::record_write("fill_", *this, {}, write) : write();
  return *this;
}

}  // namespace kiln
