#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "kiln/detail/functor_source.h"
#include "kiln/kernel/index_error.h"

namespace kiln::detail {

/// A set of a formula's axes, a bit for each.
using Axes = uint32_t;

/// What one or more calls do at each position of a box of `sizes`. Every array has a stride of its own for each axis,
/// so a permutation, a slice or a repeat is only a way to load or to store.
struct Formula {
  /// The element `offset + Σ position[axis] * strides[axis]` of a storage.
  struct Array {
    Tensor tensor;  // any view of that storage, in the array's dtype
    int64_t offset = 0;
    Strides strides = {};

    /// Those along which it does not repeat one element.
    Axes axes() const;
  };

  enum class Reducer { sum, max, min };

  /// A value at each position, rounded to `dtype` as the tensor that it stands for would be.
  struct Node {
    enum class Kind {
      load,
      functor,
      dropout,
      reduction,
      position,  // the offset of an array that has no tensor, as an f32
      check,     // its operand, an i64, as an f32, once that has been reported unless it is from 0 to below `limit`
    };
    static constexpr int number = -1;

    Kind kind;
    DType dtype;
    /// What a load reads. For dropout, the offset is the index that decides an element's fate, and the tensor is the
    /// `Draw::base`. For a check, the offset is the index's place, which a report names.
    Array array = {};

    const Op* op = nullptr;  // whose functor it applies; null for the identity of casts and fills
    DType compute = DType::f32;
    std::vector<int> operands = {};  // earlier nodes, or `number`
    Scalar numbers[max_operands] = {};
    bool is_costly = false;   // it divides, or calls a function such as exp
    bool must_round = false;  // it ends an op, perhaps with a product, which must not merge with a later sum

    DropoutAttrs dropout = {};

    /// A reduction has one value all along the axes that it reduces. Its operand is of the compute dtype.
    Reducer reducer = Reducer::sum;
    Axes reduced = 0;
    int64_t divisor = 1;

    int64_t limit = 0;
    std::optional<IndexError> error = {};
    std::string_view checker = {};  // the op that a report names

    /// What a check does on the CPU.
    void check(int64_t index, int64_t place) const;
    bool has_array() const { return kind != Kind::functor && kind != Kind::reduction; }
    /// Whether the call that runs it has an input for its array's tensor.
    bool has_input() const { return kind == Kind::load || kind == Kind::dropout; }
  };

  /// Stores follow all loads, so an array may be both.
  struct Store {
    Array array;
    int node;
    int64_t part_stride = 0;  // unless 0, each of the `parts` stores its share of a reduction, this far apart
  };

  Device device;
  Shape sizes;  // from the outermost; there is at least one, and none is 0
  std::vector<Node> nodes = {};
  std::vector<Store> stores = {};
  int64_t parts = 1;                 // see `split_totals`
  bool runs_backwards = true;        // on a GPU, from the end, which is what the kernel before has left in the cache
  bool stands_for_a_lookup = false;  // the call that it describes reads only one element of each line

  Axes all_axes() const { return (1U << sizes.rank()) - 1; }
  /// The number of positions along these axes.
  int64_t count(Axes axes = ~0U) const;
  /// For each node, the axes along which its value may change.
  std::vector<Axes> axes_of_nodes() const;
  /// An array as a tensor, with size 1 where it repeats.
  Tensor view_of(const Array& array) const;
  /// A tensor that broadcasts to `sizes`, as an array.
  Array array_of(const Tensor& tensor) const;

  /// Appends a node, unless one has its value already, and gives its place.
  int add(Node node);
  /// Makes two axes of one, of which the inner has this size.
  void split_axis(int axis, int64_t inner);
  /// Whether some node reduces along an axis.
  bool reduces() const;
  /// Puts the axes in the order of these strides, from the longest.
  void follow(Strides strides);
  /// Adds an outermost axis, along which nothing changes.
  void add_axis(int64_t size);
  /// The same work for these entries of one axis.
  Formula part(int axis, int64_t begin, int64_t end) const;
  /// Drops the nodes that no store needs, puts the axes in the order of the memory that matters most, and merges those
  /// that can be.
  void simplify();

  /// Calls `visit` with the array of each node that has one, and then with that of each store.
  template <class Self, class Visit>
  static void for_each_array(Self& formula, const Visit& visit) {
    for (auto& node : formula.nodes) {
      if (node.has_array()) visit(node.array);
    }
    for (auto& store : formula.stores) visit(store.array);
  }
};

/// Formulas that run in one launch. None may touch what another writes.
using FormulaList = std::vector<Formula>;

/// Whether both are the same elements at each position.
bool operator==(const Formula::Array& a, const Formula::Array& b);

/// The functor of a node whose `op` this is.
inline DefinedFunctor functor_for(const Op* op) { return op != nullptr ? defined_functor(*op) : identity_functor(); }

/// What a call does, or nothing if that cannot be said as formulas or its kernel does not declare `may_fuse`.
FormulaList formulas_of(const Call& call);

}  // namespace kiln::detail
