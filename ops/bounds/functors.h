#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::functors {

KILN_FUNCTOR(Abs, numeric, (T x), { return math::abs(x); });
KILN_FUNCTOR(AbsGrad, floating, (T x, T dy), { return dy * (x > 0 ? T(1) : x < 0 ? T(-1) : T(0)); });

KILN_FUNCTOR(Minimum, numeric, (T a, T b), { return math::min(a, b); });
KILN_FUNCTOR(Maximum, numeric, (T a, T b), { return math::max(a, b); });

// As math::min of math::max, whose branches would keep the loop from vectorising.
KILN_FUNCTOR(Clamp, numeric, (T x, T low, T high), {
  const T raised = x < low ? low : x;
  const T held = raised > high ? high : raised;
  return ((low != low) | (high != high)) ? low + high : held;
});
KILN_FUNCTOR(ClampGrad, floating, (T x, T low, T high, T dy), { return ((x >= low) & (x <= high)) ? dy : T(0); });

KILN_FUNCTOR(NanToNum, floating, (T x, T for_nan, T highest, T lowest), {
  const T held = x == math::infinity<T>() ? highest : x == -math::infinity<T>() ? lowest : x;
  return x != x ? for_nan : held;
});

}  // namespace kiln::functors
