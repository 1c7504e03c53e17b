#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::functors {

KILN_FUNCTOR(Exp, floating, (T x), { return math::exp(x); });
KILN_FUNCTOR(Log, floating, (T x), { return math::log(x); });
KILN_FUNCTOR(Expm1, floating, (T x), { return math::expm1(x); });
KILN_FUNCTOR(Log2, floating, (T x), { return math::log2(x); });
KILN_FUNCTOR(Pow, numeric, (T base, T exponent), { return math::pow(base, exponent); });

// For a whole exponent from -4 to 4, but 0.
KILN_FUNCTOR(SmallPow, floating, (T base, T exponent), {
  const T count = math::abs(exponent);
  const T power = base * (count > 1 ? base : T(1)) * (count > 2 ? base : T(1)) * (count > 3 ? base : T(1));
  const T inverse = 1 / power;
  return exponent < 0 ? inverse : power;
});

}  // namespace kiln::functors
