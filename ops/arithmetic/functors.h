#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::functors {

KILN_FUNCTOR(Add, numeric, (T a, T b), { return a + b; });
KILN_FUNCTOR(Sub, numeric, (T a, T b), { return a - b; });
KILN_FUNCTOR(Mul, numeric, (T a, T b), { return a * b; });
KILN_FUNCTOR(Div, floating, (T a, T b), { return a / b; });
KILN_FUNCTOR(Neg, numeric, (T x), { return -x; });

// From the nearer end, so that both ends are exact.
KILN_FUNCTOR(Lerp, floating, (T start, T end, T weight), {
  const bool is_early = math::abs(weight) < T(0.5);
  return (is_early ? start : end) + (is_early ? weight : weight - 1) * (end - start);
});

}  // namespace kiln::functors
