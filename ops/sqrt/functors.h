#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::functors {

KILN_FUNCTOR(Sqrt, floating, (T x), { return math::sqrt(x); });

// The gradient of y = sqrt(x) is 0.5 dy / y. Where y and dy are both 0 that would be NaN, so a guard makes it 0:
// nothing depends on such an element.
KILN_FUNCTOR(SqrtGrad, floating, (T y, T dy), {
  const T half = T(0.5) * dy;
  const T quotient = half / y;
  return half == 0 ? T(0) : quotient;
});

}  // namespace kiln::functors
