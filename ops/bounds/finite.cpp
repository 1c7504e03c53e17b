// Finding and replacing the values that are not finite.
#include <cmath>
#include <limits>

#include "bounds/functors.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

const Op& nan_to_num_op = define_elementwise<functors::NanToNum>({
    .name = "nan_to_num",
    .keeps = {keep_input(0)},
    .backward = [](const Backward& b) -> TensorList { return {where(isfinite(b.input(0)), b.grad(), 0)}; },
    .constant_inputs = {1, 2, 3},
    .samples = []() -> std::vector<Sample> {
      return {{{randn({3, 7}, {DType::f64}), {}, {}, {}}, Numbers{{0, 0.5, 9, -9}}}};
    },
});

double largest_finite(DType dtype) {
  switch (dtype) {
    case DType::f16: return 65504;
    case DType::bf16: return 0x1.FEp127;
    case DType::f32: return std::numeric_limits<float>::max();
    default: return std::numeric_limits<double>::max();
  }
}

}  // namespace

Tensor isnan(const Tensor& x) { return x != x; }
Tensor isinf(const Tensor& x) { return abs(x.detach()) == HUGE_VAL; }
Tensor isfinite(const Tensor& x) { return abs(x.detach()) < HUGE_VAL; }

Tensor nan_to_num(const Tensor& x, const NanToNumOptions& options) {
  if (!is_floating(x.dtype())) return x.clone();
  const double largest = largest_finite(x.dtype());
  return apply_elementwise(
      nan_to_num_op, {x, options.nan.value_or(0), options.posinf.value_or(largest), options.neginf.value_or(-largest)});
}

}  // namespace kiln
