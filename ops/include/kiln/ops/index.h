#pragma once

#include <optional>

#include "kiln/ops/operand.h"

namespace kiln {

/// The entries of `x` along `dim` that the i64 or i32 tensor `index`, of rank 0 or 1, names.
/// An index out of range is an error: at once on the CPU, by the next synchronisation on a GPU.
Tensor index_select(const Tensor& x, int64_t dim, const Tensor& index);

/// In the shape of `index`, the elements of `x` whose place along `dim` it gives. Errors are as in `index_select`.
Tensor gather(const Tensor& x, int64_t dim, const Tensor& index);

/// `x`, with each element of `src` added at the place along `dim` that `index` gives, in a fixed order.
Tensor scatter_add(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& src);

/// `x`, with each element of `src`, a tensor or a number, put at the place along `dim` that `index` gives. Of repeated
/// indices the last counts, and only that one gets a gradient.
Tensor scatter(const Tensor& x, int64_t dim, const Tensor& index, const Operand& src);

/// Options of `index_add`.
struct IndexAddOptions {
  Scalar alpha = 1;  ///< Multiplies the source.
};

/// `x`, with entry i of `source` along `dim` added to entry `index[i]`, in a fixed order.
/// Python takes the options from `alpha` on by keyword only.
Tensor index_add(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source,
                 const IndexAddOptions& options = {});

/// `x`, with `values` in place of the elements that `indices` pick from its first dimensions, or added to those.
/// Indices and masks work as in `index`, and the values broadcast. Repeated indices are as in `scatter` or `index_add`.
Tensor index_put(const Tensor& x, const TensorList& indices, const Tensor& values, bool accumulate = false);

/// For each index, an i64 row of `num_classes` zeros with a 1 at that place.
Tensor one_hot(const Tensor& input, int64_t num_classes);

/// Options of `embedding`.
struct EmbeddingOptions {
  std::optional<int64_t> padding_idx = {};  ///< A row that gets no gradient.
};

/// For each index, that row of weight [rows, width].
Tensor embedding(const Tensor& input, const Tensor& weight, const EmbeddingOptions& options = {});

}  // namespace kiln
