#pragma once

#include <cstdint>

#include "kiln/ops/arrange.h"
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

/// Of "pad": the entries that it adds to each dimension, or cuts.
struct PadAttrs {
  int64_t before[max_rank] = {}, after[max_rank] = {};
  PadOptions options = {};
};

/// Of "slice" and its gradient: `length` entries from `start` on, of the `size` that dimension `dim` has.
struct SliceAttrs {
  int dim;
  int64_t size, start, length, step;
};

/// Of "layer_norm", "rms_norm" and their gradients.
struct RowNormAttrs {
  int rank;  ///< How many last dimensions make a row.
  double eps;
  bool is_centered;
  bool wants_parameters = false;  ///< Whether a gradient op gives dweight and dbias, in the compute dtype.
};

constexpr bool has_dim(uint32_t set, int dim) { return (set >> dim & 1U) != 0; }

}  // namespace kiln::detail
