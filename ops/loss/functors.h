#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::functors {

// -log(sigmoid(x)) is max(-x, 0) + log(1 + exp(-|x|)). No term is negative, so a small loss keeps its digits.
// A part that the target gives no weight is left out, since it may be infinite.
KILN_FUNCTOR(BinaryCrossEntropy, floating, (T x, T target, T pos_weight), {
  const T tail = math::log1p(math::exp(-math::abs(x)));
  const T if_one = (x < 0 ? -x : T(0)) + tail;
  const T if_zero = (x < 0 ? T(0) : x) + tail;
  const T of_one = pos_weight * target, of_zero = 1 - target;
  const T finite_if_one = of_one == 0 ? tail : if_one, finite_if_zero = of_zero == 0 ? tail : if_zero;
  return of_one * finite_if_one + of_zero * finite_if_zero;
});

KILN_FUNCTOR(WeightedLoss, floating, (T weight, T loss),
             { return weight * (((weight == 0) & (math::abs(loss) == math::infinity<T>())) ? T(0) : loss); });

KILN_FUNCTOR(Huber, floating, (T x, T target, T delta, T divisor), {
  const T size = math::abs(x - target), slope = size > delta ? delta : size;
  return slope * (size - T(0.5) * slope) / divisor;
});

// The bound keeps the loss of a probability of 0 or 1 finite.
KILN_FUNCTOR(ProbabilityCrossEntropy, floating, (T x, T target), {
  return (target - 1) * math::max(math::log1p(-x), T(-100)) - target * math::max(math::log(x), T(-100));
});

}  // namespace kiln::functors
