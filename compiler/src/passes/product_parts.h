#pragma once

#include "links.h"

/// What the passes that merge matrix products know of them: their operands, what joining those costs, and how the
/// result is parted again.
namespace kiln::detail {

/// A call of `matmul` or `linear`, as result [m, n] = left [m, k] times right [k, n], plus an optional bias [n].
/// A sum down the columns of `right`, such as a bias's gradient, is a product too: its `left` is undefined, for a row
/// of ones.
struct Product {
  std::vector<int> steps;  // the call, and perhaps the cast after it
  Tensor left, right, bias;
  Tensor result;  // new, and all of its storage
};

std::optional<Product> product_at(const Rewriter& rewriter, int step);

/// The product with the cast of its result to f32, if nothing else reads that.
Product with_cast(const Rewriter& rewriter, Product product);

/// Calls the op for a product's operands.
Tensor multiply(const Tensor& left, const Tensor& right, const Tensor& bias = {});

/// All of a tensor's storage in this shape, whatever the order of the tensor's own dimensions.
Tensor storage_as(const Tensor& tensor, const Shape& shape);

/// Whether a matrix lies column by column.
bool is_transposed(const Tensor& matrix);

/// Costs are counted in bytes of memory traffic. This is about what a device could move in the time of one more call.
double bytes_per_launch(Device device);

/// Matrices to be joined along `dim`. They lie all by rows or all by columns, and so will the result.
struct Pieces {
  TensorList matrices;
  int dim;

  /// A view, if they already lie side by side, and else their `cat`.
  Tensor join() const;
};

/// Whether a matrix can be one of the same `Pieces` as `first`, with the result's lines still aligned for the fastest
/// kernels.
bool can_join(const Tensor& first, const Tensor& matrix, int dim);

/// The joins that a program makes so far. Making one again costs nothing, since `merge_repeated_cats` drops it.
class Joins {
 public:
  explicit Joins(const Rewriter& rewriter);

  void add(const TensorList& pieces);
  /// What it would cost to join the pieces as they are at `step`.
  double cost_of(const Pieces& pieces, int step) const;

 private:
  using Key = std::vector<std::pair<const Storage*, int64_t>>;

  static Key key_of(const TensorList& pieces);
  bool is_made_in_place(const Tensor& piece, bool is_run, int step) const;

  const Rewriter& rewriter_;
  std::set<Key> known_;
  std::unordered_set<const Storage*> joined_;
};

/// Whether the readers of `matrix`, which `step` makes, could read it as a `slice` of a larger one, so that nothing
/// copies it out. Both have one shape and lie by rows, and `matrix` is all of its storage.
bool can_read_slice(const Rewriter& rewriter, int step, const Tensor& matrix, const Tensor& slice);

/// Makes them do so, if they can. What wrote `matrix` is left for `drop_dead_calls`.
void read_slice(Rewriter& rewriter, int step, const Tensor& matrix, const Tensor& slice);

}  // namespace kiln::detail
