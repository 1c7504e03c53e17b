#pragma once

#include <cstdint>

#include "kiln/random.h"
#include "kiln/scalar.h"

/// The attributes of the plain ops that the passes of `compile` look into.
namespace kiln::detail {

/// Of "fill".
struct FillAttrs {
  Scalar value;
};

/// Of "dropout".
struct DropoutAttrs {
  RandomState state;
  double p;
};

/// Of "sum" and the other reductions: sets of the input's dimensions, a bit for each.
struct ReduceAttrs {
  uint32_t reduced = 0;
  uint32_t dropped = 0;   ///< Those of `reduced` that the output lacks; the others stay, with size 1.
  double correction = 0;  ///< Of "var" and "std".
};

constexpr bool has_dim(uint32_t set, int dim) { return (set >> dim & 1U) != 0; }

}  // namespace kiln::detail
