#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::functors {

// Where the bend is not wanted it is multiplied by 0, since a call in a branch would keep the loop from vectorising.
KILN_FUNCTOR(Softplus, floating, (T x, T beta, T threshold), {
  const T scaled = x * beta;
  const T bend = math::log1p(math::exp(-math::abs(scaled))) / beta;
  return (((scaled > 0) | (scaled > threshold)) ? x : T(0)) + bend * T(scaled <= threshold);
});
KILN_FUNCTOR(SoftplusGrad, floating, (T x, T beta, T threshold, T dy), {
  const T smooth = dy * math::sigmoid(x * beta);
  return x * beta > threshold ? dy : smooth;
});

KILN_FUNCTOR(Elu, floating, (T x, T alpha),
             { return (x > 0 ? x : T(0)) + math::expm1(-math::abs(x)) * alpha * T(x <= 0); });
KILN_FUNCTOR(EluGrad, floating, (T x, T alpha, T dy), {
  const T below = dy * alpha * math::exp(x);
  return x <= 0 ? below : dy;
});

}  // namespace kiln::functors
