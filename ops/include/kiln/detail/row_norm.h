#pragma once

#include "kiln/dtype.h"

/// The ops that normalise rows, as the compiler's passes see them. What is in brackets may be absent.
///
///   op                               inputs                          outputs
///   layer_norm, rms_norm             x, [weight], [bias]             y
///   layer_norm_grad, rms_norm_grad   x, [weight], dy                 dx, [dweight, dbias]
///   fused_row_norm                   x, [weight], [bias], [addend]   [y], [x + addend], [cast of y]
///   fused_row_norm_grad              x, [weight], dy, [addend]       dx', [dweight, dbias], [sums], [cast of dx']
///
/// `fused_row_norm` normalises the sum. Its addend, and the fused gradient's dy, may be of any floating dtype, and are
/// converted to x's. dx' is dx + addend, and `sums` its sum over all rows. Both ops round wherever separate ops would,
/// except that the sums' terms are not cast. They, dweight and dbias are in the compute dtype.
namespace kiln::detail {

struct RowNormAttrs {
  int rank;  ///< How many last dimensions make a row.
  double eps;
  bool is_centered;
  bool wants_parameters = false;  ///< Whether a gradient op gives dweight and dbias.
  bool casts = false;             ///< Whether a fused op's last output is a cast, to `cast_dtype`.
  DType cast_dtype = DType::f32;
  bool wants_y = true;        ///< Whether `fused_row_norm` gives y beside its cast.
  bool sums_columns = false;  ///< Whether `fused_row_norm_grad` gives the sums; only with dweight and dbias.

  /// How many of a gradient op's outputs are sums over the rows.
  int summed_outputs() const { return !wants_parameters ? 0 : sums_columns ? 3 : 2; }
};

}  // namespace kiln::detail
