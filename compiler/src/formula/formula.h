#pragma once

#include <optional>
#include <vector>

#include "kiln/detail/functor_source.h"

namespace kiln::detail {

/// What one or more elementwise calls do for each of `count` positions. Every array has a walk of its own from a
/// position to an element, so calls on differently shaped views of the same elements have formulas that join.
struct Formula {
  struct Axis {
    int64_t size, stride;
    friend bool operator==(const Axis&, const Axis&) = default;
  };

  struct Array {
    Tensor tensor;
    std::vector<Axis> walk;  // from the innermost; there is at least one, and no two could be merged

    bool is_flat() const { return walk.size() == 1 && walk[0].stride == 1; }
  };

  /// A value at each position, rounded to `dtype` as the tensor that it stands for would be.
  struct Node {
    enum class Kind { load, functor, dropout };
    static constexpr int number = -1;

    Kind kind;
    DType dtype;
    Array array = {};  // what a load reads; for dropout, the tensor is its `Draw::base`

    const Op* op = nullptr;  // whose functor it applies; null for the identity of casts and fills
    DType compute = DType::f32;
    std::vector<int> operands = {};  // earlier nodes, or `number`
    Scalar numbers[max_operands] = {};

    DropoutAttrs dropout = {};
  };

  /// Stores follow all loads, so an array may be both.
  struct Store {
    Array array;
    int node;
  };

  /// Adds up a node: position i goes to element i % numel of `parts`, which is contiguous and of the compute dtype.
  /// Where its rows are as long as those of the node's tensor, its columns have the same sums, in far fewer bytes.
  struct Fold {
    static constexpr int64_t most_terms = 32;  // in one element
    static constexpr int64_t multiple = 8;     // of the count and of the parts' size

    Tensor parts;
    int node;
  };

  int64_t count = 0;
  std::vector<Node> nodes;
  std::vector<Store> stores;
  std::optional<Fold> fold = {};

  Device device() const { return stores.front().array.tensor.device(); }
};

/// The functor of a node whose `op` this is.
inline DefinedFunctor functor_for(const Op* op) { return op != nullptr ? defined_functor(*op) : identity_functor(); }

/// The formula of a call to a functor's op, a copy, a fill or dropout. None for other ops, nor unless the call's kernel
/// declares `may_fuse`.
std::optional<Formula> formula_of(const Call& call);

/// The node whose values the formula stores in a contiguous tensor, position by position.
std::optional<int> node_stored_in(const Formula& formula, const Tensor& tensor);

/// The formula that does `first` and then `second`, which takes straight from `first` whatever that stores. None if
/// their counts differ, if either has a fold, or if one position could touch an element that another writes.
std::optional<Formula> join(Formula first, const Formula& second);

}  // namespace kiln::detail
