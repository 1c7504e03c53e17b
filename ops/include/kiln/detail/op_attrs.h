#pragma once

#include <cstdint>

#include "kiln/ops/arrange.h"
#include "kiln/random.h"
#include "kiln/scalar.h"

/// The attributes of the plain ops that the passes of `compile`, or the exporter, look into.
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

/// Of "arange".
struct ArangeAttrs {
  Scalar start, step;
};

/// Of "diagonal".
struct DiagonalAttrs {
  int64_t offset;
  int rows, columns;  ///< The two dimensions.
};

/// Of "flip".
struct FlipAttrs {
  bool reverses[max_rank] = {};
};

/// Of "cumsum" and "recurrence".
struct ScanAttrs {
  int dim;       ///< Never negative.
  bool reverse;  ///< Whether it runs from the end, as the gradient's does.
};

/// Of "topk_indices".
struct TopkAttrs {
  int64_t k;
  bool largest;
};

/// Of "index" and "index_put_".
struct KeyAttrs {
  int first_dim;  ///< The first that is indexed.
};

/// Of "randint".
struct RandintAttrs {
  RandomState state;
  int64_t low;
  uint64_t range;
};

/// Of "multinomial_scores" and "multinomial_search".
struct MultinomialAttrs {
  RandomState state;
  int64_t samples;
  bool distinct;  ///< Scores rather than shares.
};

constexpr bool has_dim(uint32_t set, int dim) { return (set >> dim & 1U) != 0; }

}  // namespace kiln::detail
