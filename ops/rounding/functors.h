#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::functors {

KILN_FUNCTOR(Sign, numeric, (T x), { return x > 0 ? T(1) : x < 0 ? T(-1) : T(0); });
KILN_FUNCTOR(Floor, floating, (T x), { return math::floor(x); });
KILN_FUNCTOR(Ceil, floating, (T x), { return math::ceil(x); });
KILN_FUNCTOR(Round, floating, (T x), { return math::round(x); });

KILN_FUNCTOR(Remainder, numeric, (T a, T b), {
  const T rest = math::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
});

}  // namespace kiln::functors
