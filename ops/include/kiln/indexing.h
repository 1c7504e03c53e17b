#pragma once

#include <variant>
#include <vector>

#include "kiln/ops/operand.h"

/// Python's `x[1:, ..., None]` is `index(x, {Slice{1}, Ellipsis, None})`, with `using namespace kiln::indexing`.
namespace kiln {
namespace indexing {

/// As Python's `start:stop:step`, with a positive step. `Slice{}` takes a whole dimension.
struct Slice {
  int64_t start = 0;
  int64_t stop = INT64_MAX;
  int64_t step = 1;
};

/// What stands in a key for no dimension, or for several.
enum class Gap : uint8_t { new_dimension, other_dimensions };
/// Inserts a dimension of size 1.
inline constexpr Gap None = Gap::new_dimension;
/// Stands for all the dimensions that the rest of the key leaves.
inline constexpr Gap Ellipsis = Gap::other_dimensions;

/// One part of a key. A tensor holds i64 or i32 indices, or is a bool mask.
using TensorIndex = std::variant<int64_t, Slice, Gap, Tensor>;

}  // namespace indexing

/// A key, or the number of a dimension, does not fit the tensor.
class IndexingError : public Error {
 public:
  using Error::Error;
};

/// PyTorch's `x[key]`, through which gradients flow. Integers, slices, `None` and `Ellipsis` give a view. Index
/// tensors, which broadcast together, and masks give a copy. A mask is read on the host.
Tensor index(const Tensor& x, const std::vector<indexing::TensorIndex>& key);

/// Writes `value`, broadcast, into the elements that `index` reads. Of repeated indices the last counts, and gets
/// the gradient. A mask is read on the host, except a lone one of x's shape with a number.
void index_put_(const Tensor& x, const std::vector<indexing::TensorIndex>& key, const Operand& value);

}  // namespace kiln
