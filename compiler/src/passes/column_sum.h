#pragma once

#include "rewriter.h"

namespace kiln::detail {

/// A sum down the columns of a matrix, as a bias's gradient is.
struct SumDownColumns {
  std::vector<int> steps;  // the sum and, if its bf16 result is only cast to f32, that cast
  Tensor matrix, result;
};

/// The first such sum over all of `tensor`, in any shape, as `step` leaves it.
std::optional<SumDownColumns> find_column_sum(const Rewriter& rewriter, int step, const Tensor& tensor);

}  // namespace kiln::detail
