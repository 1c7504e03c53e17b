// The logical functions and the comparisons of whole tensors, which are made of other ops.
#include <cmath>

#include "kiln/kernel.h"

namespace kiln {
namespace {

Tensor truth_of(const Tensor& x) { return x.dtype() == DType::boolean ? x : x != 0; }

Operand truth_of(const Operand& x) {
  return x.is_tensor() ? Operand(truth_of(x.tensor())) : Operand(x.number().as<bool>());
}

}  // namespace

Tensor logical_and(const Tensor& x, const Operand& other) { return truth_of(x) & truth_of(other); }

Tensor logical_or(const Tensor& x, const Operand& other) { return truth_of(x) | truth_of(other); }

Tensor logical_xor(const Tensor& x, const Operand& other) { return truth_of(x) ^ truth_of(other); }

Tensor logical_not(const Tensor& x) { return x.dtype() == DType::boolean ? ~x : x == 0; }

bool equal(const Tensor& x, const Tensor& other) { return x.shape() == other.shape() && all(x == other).item<bool>(); }

bool allclose(const Tensor& x, const Tensor& other, const AllcloseOptions& options) {
  const DType common = promote_types(x.dtype(), other.dtype());
  const DType dtype = is_floating(common) ? compute_dtype(common) : DType::f64;
  const Tensor a = x.detach().to(dtype), b = other.detach().to(x.device()).to(dtype), gap = abs(a - b);
  Tensor is_close = (a == b) | ((gap <= abs(b) * options.rtol + options.atol) & (gap < HUGE_VAL));
  if (options.equal_nan) is_close = is_close | (isnan(a) & isnan(b));
  return all(is_close).item<bool>();
}

}  // namespace kiln
