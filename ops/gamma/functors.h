#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::functors {

KILN_FUNCTOR(Lgamma, floating, (T x), { return math::lgamma(x); });

// Derivative n + 1 of lgamma is -(-1)^n n! times the sum of 1 / (x + k)^(n + 1) over k = 0, 1, ...; for n = 0, less a
// constant that keeps it finite. `sum_from` adds terms until x + k reaches 10, and has the rest from the series of
// Euler and Maclaurin. For a negative x, the terms below 0 are the difference of two such sums, by symmetry.
KILN_FUNCTOR(Polygamma, floating, (T x, T order), {
  const int n = static_cast<int>(order);
  const auto sum_from = [n](double place) {
    double total = 0, inverse = 0, term = 0;
    double denominator = 1;  // for n = 0, the terms add up as fractions, since a division is slow
    while (n == 0 && place < 10) {
      total = total * place + denominator;
      denominator *= place;
      place += 1;
    }
    total /= denominator;
    for (;; place += 1) {
      term = inverse = 1 / place;
      for (int i = 0; i < n; ++i) term *= inverse;
      if (!(place < 10)) break;
      total += term;
    }
    total += term / 2 + (n == 0 ? -math::log(place) : term == 0 ? 0 : term * place / n);
    // The Bernoulli numbers B(2j) over (2j)!.
    const double weights[] = {1.0 / 12,       -1.0 / 720,          1.0 / 30240,      -1.0 / 1209600,
                              1.0 / 47900160, -691 / 1307674368e3, 1 / 74724249600.0};
    int factor = n + 1;
    term *= inverse * factor;
    for (const double weight : weights) {
      total += weight * term;
      term *= inverse * inverse * ((factor + 1) * (factor + 2));
      factor += 2;
    }
    return total;
  };
  const double at = x, parity = n % 2 == 0 ? -1 : 1;
  double total = sum_from(at < 0 ? at - math::floor(at) : at);
  if (at < 0) total += parity * (sum_from(math::abs(math::ceil(at) - at)) - sum_from(1 - at));
  for (int i = 2; i <= n; ++i) total *= i;
  return static_cast<T>(parity * total);
});

}  // namespace kiln::functors
