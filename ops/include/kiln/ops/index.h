#pragma once

#include <optional>

#include "kiln/tensor.h"

namespace kiln {

/// The entries of `x` along `dim` that the i64 or i32 tensor `index`, of rank 0 or 1, names.
/// An index out of range is an error: at once on the CPU, by the next synchronisation on a GPU.
Tensor index_select(const Tensor& x, int64_t dim, const Tensor& index);

/// In the shape of `index`, the elements of `x` whose place along `dim` it gives. Errors are as in `index_select`.
Tensor gather(const Tensor& x, int64_t dim, const Tensor& index);

/// `x`, with each element of `src` added at the place along `dim` that `index` gives, in a fixed order.
Tensor scatter_add(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& src);

/// For each index, an i64 row of `num_classes` zeros with a 1 at that place.
Tensor one_hot(const Tensor& input, int64_t num_classes);

/// Options of `embedding`.
struct EmbeddingOptions {
  std::optional<int64_t> padding_idx = {};  ///< A row that gets no gradient.
};

/// For each index, that row of weight [rows, width].
Tensor embedding(const Tensor& input, const Tensor& weight, const EmbeddingOptions& options = {});

}  // namespace kiln
