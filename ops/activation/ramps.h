#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::functors {

KILN_FUNCTOR(Softplus, floating, (T x, T beta, T threshold), {
  const T scaled = x * beta;
  const T smooth = ((scaled < 0 ? T(0) : scaled) + math::log1p(math::exp(-math::abs(scaled)))) / beta;
  return scaled > threshold ? x : smooth;
});
KILN_FUNCTOR(SoftplusGrad, floating, (T x, T beta, T threshold, T dy), {
  const T smooth = dy * math::sigmoid(x * beta);
  return x * beta > threshold ? dy : smooth;
});

KILN_FUNCTOR(Elu, floating, (T x, T alpha), {
  const T below = alpha * math::expm1(x);
  return x > 0 ? x : below;
});
KILN_FUNCTOR(EluGrad, floating, (T x, T alpha, T dy), {
  const T below = dy * alpha * math::exp(x);
  return x <= 0 ? below : dy;
});

}  // namespace kiln::functors
