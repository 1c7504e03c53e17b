#pragma once

#include <algorithm>
#include <cmath>

#include "kiln/dtype.h"

namespace kiln::detail::gradients {

/// What a floating dtype can resolve, and the steps and tolerances that follow from it.
struct Precision {
  int digits;        // of the significand
  int min_exponent;  // of the smallest normal number
  double rtol;
  double atol;  // as a share of a typical derivative
  // Powers of two: the first step as a share of the value, then the ladder of steps as multiples of the first.
  int first_step, lowest_rung, highest_rung, rung_spacing;

  /// The largest relative error of one rounding.
  double roundoff() const { return std::ldexp(1.0, -digits); }
  /// By what share of the largest result two runs may differ if they add the same terms in another order.
  double reordering() const { return roundoff() * (digits < 24 ? 16 : 256); }
  /// The distance between the numbers around `value`.
  double spacing(double value) const {
    return std::ldexp(1.0, std::max(value == 0 ? min_exponent : std::ilogb(value), min_exponent) + 1 - digits);
  }
  double round(double value) const {
    return std::isfinite(value) ? std::nearbyint(value / spacing(value)) * spacing(value) : value;
  }
};

inline Precision precision_of(DType dtype) {
  switch (dtype) {
    case DType::bf16: return {8, -126, 4e-2, 2e-2, -4, -2, 3, 1};
    case DType::f16: return {11, -14, 1e-2, 4e-3, -5, -3, 3, 1};
    case DType::f32: return {24, -126, 1e-3, 1e-4, -7, -8, 4, 2};
    default: return {53, -1022, 1e-5, 1e-7, -17, -16, 12, 4};
  }
}

/// The one with fewer digits.
inline DType coarser(DType a, DType b) { return precision_of(b).digits < precision_of(a).digits ? b : a; }

}  // namespace kiln::detail::gradients
