// Exercise 8: two more rules. Check them with `./dev lesson 8 --exercise`.
#include "tape.h"

namespace mini {

Tensor operator/(Tensor a, Tensor b) {
  const Array y = a.value() / b.value();
  return record(y, {a, b}, [=](const Array& dy) {
    return std::vector{dy, dy};  // Your code goes here: the gradients for a and for b.
  });
}

/// exp(x) / sum(exp(x)), along the last dimension.
Tensor softmax(Tensor x) {
  Shape one_a_row = x.value().shape;
  one_a_row.back() = 1;
  const Array powers = map(x.value(), [](double value) { return std::exp(value); });
  const Array y = powers / sum_to(powers, one_a_row);
  return record(y, {x}, [=](const Array& dy) {
    return std::vector{dy};  // And here: the gradient for x, from y and dy alone.
  });
}

}  // namespace mini
