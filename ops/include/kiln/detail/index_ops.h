#pragma once

#include <cstddef>
#include <cstdint>

#include "kiln/tensor.h"

/// What the ops that take an index share with the passes of `compile`.
///
///   op                inputs                                      output
///   sort_index        index                                       its entries in the order of the rows that they name
///   index_add         source, index, sorted, base                 for each row, base's plus its entries of the source
///   fused_index_add   source, index, sorted, base, factor, from   the same, of source[from] * factor
///   selected_dots     a, from_a, b, from_b                        a[from_a] * b[from_b], summed over the last
///   dimension
///
/// `sorted` is what sort_index gives for that index. The inputs after it are optional, and no base means zeros.
///
/// The index has the shape of some neighbouring dimensions of the source, and the others share it. So a kernel sees
/// the source as [outer, entries, inner], and the output as [outer, rows, inner]. `from` has the index's shape, of rank
/// 1. The factor is [entries, heads], and a head's number scales inner / heads neighbouring elements.
///
/// selected_dots takes two tables [rows, heads, size], each with an optional index, and gives [entries, heads].
namespace kiln::detail {

/// Of "index_select", "embedding", "gather", "scatter", "scatter_add" and "sort_index".
struct SelectAttrs {
  int dim;
  int64_t size;             ///< Of the table along `dim`.
  int64_t frozen_row = -1;  ///< For embedding: a row that gets no gradient.
};

/// Of "index_add" and "fused_index_add".
struct IndexAddAttrs {
  int dim;       ///< The dimension of the source along which the index points.
  int first;     ///< The one at which the index's dimensions start.
  int64_t size;  ///< Of the output along `dim`.
};

/// The places of their inputs.
struct IndexAddInput {
  static constexpr size_t source = 0, index = 1, sorted = 2, base = 3, factor = 4, from = 5;
};

/// Sorts the index and calls "index_add".
Tensor sort_and_add(const Tensor& source, const Tensor& index, const Tensor& base, const IndexAddAttrs& attrs);

}  // namespace kiln::detail
