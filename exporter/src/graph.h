#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kiln/detail/onnx_file.h"

namespace kiln::exporter {

using Attributes = detail::OnnxAttributes;

/// A value of a traced model, which is never written again.
struct Node {
  enum class Kind : uint8_t {
    input,
    weight,
    numbers,  ///< A few numbers from the host code, any of which it may have computed from a size.
    shape,    ///< The same for a Reshape, which can work one of them out.
    axes,     ///< Numbers of dimensions.
    op,       ///< The first result of an ONNX op.
    result,   ///< A later result of the op that is its input.
  };

  Kind kind;
  DType dtype;
  Shape shape;
  std::string name = {};         ///< An op's type, or a weight's name if it has one.
  std::vector<int> inputs = {};  ///< Earlier nodes; -1 leaves one out.
  Attributes attributes = {};
  int last_result = 0;  ///< Of an op, the number of its last result; of a result, its own.
  std::vector<Scalar> numbers = {};
  Tensor weight = {};
  std::string call = {}, module = {};  ///< The op of kiln's for which it was made, and where that was called.

  bool has_numbers() const { return kind == Kind::numbers || kind == Kind::shape || kind == Kind::axes; }
  /// As errors name it: "linear (in head)".
  std::string origin() const { return module.empty() ? call : call + " (in " + module + ')'; }
};

/// A model at one set of sizes. Its first nodes are its inputs.
struct Graph {
  std::vector<Node> nodes;
  std::vector<int> outputs;
};

/// The dtype in which the file holds and computes a tensor. Few programs have all ops in 16 bits.
constexpr DType file_dtype(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16 ? DType::f32 : dtype; }

/// For each node of one graph, the node of another that stands for the same value; -1 where that is not known.
using Twins = std::vector<int>;

/// None unless the graphs differ only in their sizes and numbers.
std::optional<Twins> match_exactly(const Graph& graph, const Graph& other);
/// The same, but they may also arrange their tensors differently, as code does where a size is 1.
std::optional<Twins> match_but_for_views(const Graph& graph, const Graph& other);

/// How many dimensions of the graph's tensors have several entries, less those that have none. The more, the fewer are
/// the special cases.
int64_t long_dimensions(const Graph& graph);

/// In words, the first thing that `other` does unlike `graph`.
std::string first_difference(const Graph& graph, const Graph& other);

/// Whether two nodes are plainly computed in the same way from the same values.
bool is_same_value(const Graph& graph, int a, int b, int depth = 8);

}  // namespace kiln::exporter
