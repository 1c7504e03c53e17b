// The solution of exercise 8.
#include "tape.h"

namespace mini {

Tensor operator/(Tensor a, Tensor b) {
  const Array y = a.value() / b.value();
  return record(y, {a, b}, [=](const Array& dy) { return std::vector{dy / b.value(), -dy * y / b.value()}; });
}

/// exp(x) / sum(exp(x)), along the last dimension.
Tensor softmax(Tensor x) {
  Shape one_a_row = x.value().shape;
  one_a_row.back() = 1;
  const Array powers = map(x.value(), [](double value) { return std::exp(value); });
  const Array y = powers / sum_to(powers, one_a_row);
  return record(y, {x}, [=](const Array& dy) {
    // dy[i] reaches x[j] with the slope y[i] ([i = j] - y[j]). Summed over i, the second term is one number a row.
    return std::vector{y * (dy - sum_to(dy * y, one_a_row))};
  });
}

}  // namespace mini
