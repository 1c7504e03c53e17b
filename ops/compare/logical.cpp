// The logical functions and the comparisons of whole tensors, which are made of other ops.
#include <algorithm>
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
  const Shape shape = broadcast_shapes(x.shape(), other.shape());
  const auto values = [&](const Tensor& tensor) { return tensor.detach().expand(shape).to_vector<double>(); };
  return std::ranges::equal(values(x), values(other), [&](double a, double b) {
    if (std::isfinite(a) && std::isfinite(b) && std::abs(a - b) <= options.atol + options.rtol * std::abs(b))
      return true;
    return a == b || (options.equal_nan && std::isnan(a) && std::isnan(b));
  });
}

}  // namespace kiln
