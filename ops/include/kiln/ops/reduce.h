#pragma once

#include <optional>

#include "kiln/tensor.h"

namespace kiln {

/// Options of the reductions.
struct ReduceOptions {
  bool keepdim = false;  ///< Keep each reduced dimension, with size 1.
};

/// The sum over `dim`, by default all. Integers and bools give i64.
Tensor sum(const Tensor& x, const Dims& dim = {}, const ReduceOptions& options = {});
/// The mean of a floating tensor over `dim`, by default all. Of no elements it is NaN.
Tensor mean(const Tensor& x, const Dims& dim = {}, const ReduceOptions& options = {});
/// The product over `dim`, by default all. Integers and bools give i64.
Tensor prod(const Tensor& x, const Dims& dim = {}, const ReduceOptions& options = {});
/// The i64 index of the first maximum along `dim`, or in the flattened tensor. NaN counts as the largest value.
Tensor argmax(const Tensor& x, std::optional<int64_t> dim = {}, const ReduceOptions& options = {});

/// Undoes broadcasting: sums `x` down to `shape`, which must broadcast to x's shape. Returns `x` if they are equal.
Tensor sum_to_size(const Tensor& x, const Shape& shape);

/// The i64 index of the first minimum along `dim`, or in the flattened tensor. NaN counts as the smallest value.
Tensor argmin(const Tensor& x, std::optional<int64_t> dim = {}, const ReduceOptions& options = {});

/// Elements that were picked along a dimension, and their i64 indices.
struct ValuesAndIndices {
  Tensor values, indices;
};

/// The largest and the smallest over `dim`, by default all; NaN if any is. Ties share the gradient evenly.
Tensor amax(const Tensor& x, const Dims& dim = {}, const ReduceOptions& options = {});
Tensor amin(const Tensor& x, const Dims& dim = {}, const ReduceOptions& options = {});
inline Tensor max(const Tensor& x) { return amax(x); }
inline Tensor min(const Tensor& x) { return amin(x); }

/// The first maximum or minimum along `dim`, which gets all of the gradient, and its index.
ValuesAndIndices max(const Tensor& x, int64_t dim, const ReduceOptions& options = {});
ValuesAndIndices min(const Tensor& x, int64_t dim, const ReduceOptions& options = {});

/// Options of `var` and `std`.
struct VarOptions {
  double correction = 1;  ///< Taken from the count in the divisor.
  bool keepdim = false;
};

/// The variance over `dim`, by default all.
Tensor var(const Tensor& x, const Dims& dim = {}, const VarOptions& options = {});
/// The square root of `var`. Where it is 0, so is its gradient.
Tensor std(const Tensor& x, const Dims& dim = {}, const VarOptions& options = {});

/// Options of `norm`.
struct NormOptions {
  double p = 2;  ///< Positive, and maybe infinite.
  bool keepdim = false;
};

/// The vector norm over `dim`, by default all. Where it is 0, so is its gradient.
Tensor norm(const Tensor& x, const Dims& dim = {}, const NormOptions& options = {});

/// log(sum(exp(x))) over `dim`, by default all, with no overflow.
Tensor logsumexp(const Tensor& x, const Dims& dim = {}, const ReduceOptions& options = {});

/// Whether any element over `dim`, by default all, is not 0.
Tensor any(const Tensor& x, const Dims& dim = {}, const ReduceOptions& options = {});
/// Whether no element over `dim`, by default all, is 0.
Tensor all(const Tensor& x, const Dims& dim = {}, const ReduceOptions& options = {});

/// The running sum along `dim`. Integers and bools give i64.
Tensor cumsum(const Tensor& x, int64_t dim);
/// The running product along `dim`. Integers and bools give i64.
Tensor cumprod(const Tensor& x, int64_t dim);

/// Options of `topk`.
struct TopkOptions {
  int64_t dim = -1;
  bool largest = true;  ///< Else the smallest.
};

/// The `k` largest along a dimension, in order. Of equal ones the first comes first, and NaN counts as the largest.
/// Python also takes `sorted=True`, and ignores it.
ValuesAndIndices topk(const Tensor& x, int64_t k, const TopkOptions& options = {});

/// Options of `sort` and `argsort`.
struct SortOptions {
  int64_t dim = -1;
  bool descending = false;
};

/// The elements along a dimension in order. Equal ones keep their order, and NaN counts as the largest.
/// Python also takes `stable=False`, and ignores it.
ValuesAndIndices sort(const Tensor& x, const SortOptions& options = {});
/// The indices that `sort` gives.
/// Python also takes `stable=False`, and ignores it.
Tensor argsort(const Tensor& x, const SortOptions& options = {});

}  // namespace kiln
