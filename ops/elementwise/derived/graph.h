#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "elementwise/derived/primitives.h"

/// Derived gradients. reader.cpp turns a functor's text into a graph of primitives, differentiate.cpp makes the graph
/// of a derivative, and program.cpp makes that a functor again. derivatives.cpp gives it an op, whose own rule is
/// derived in the same way.
namespace kiln::detail::derived {

/// Arithmetic on single numbers, with no branches or loops. A node is known by its place, which is after those of its
/// operands. Equal nodes are one, and what is constant is computed at once. A condition is 1 or 0.
class Graph {
 public:
  struct Node {
    const Primitive* primitive = nullptr;  // null for an operand of the functor, or a constant
    std::vector<int> operands = {};
    std::optional<double> constant = {};
  };

  /// The first nodes are the functor's operands, and then these.
  static constexpr int zero = 4, one = 5;

  Graph();

  const Node& operator[](int node) const { return nodes_[node]; }
  int size() const { return static_cast<int>(nodes_.size()); }

  int constant(double value);
  int apply(std::string_view primitive, std::vector<int> operands);
  int where(int condition, int a, int b) { return apply("where", {condition, a, b}); }
  int both(int a, int b) { return where(a, b, zero); }
  int either(int a, int b) { return where(a, one, b); }
  int opposite(int condition) { return where(condition, zero, one); }

  /// The nodes that `result` is computed from, and itself, in order.
  std::vector<int> needed_for(int result) const;

 private:
  std::optional<int> simplified(std::string_view primitive, const std::vector<int>& operands);
  std::optional<int> simplified_where(int condition, int a, int b);
  int add(Node node);

  std::vector<Node> nodes_;
  std::map<std::tuple<const Primitive*, std::vector<int>, uint64_t>, int> places_;
};

/// A functor as a graph.
struct Expression {
  Graph graph;
  std::vector<std::string> operands;  // their names
  int result = Graph::zero;
};

/// An error, which says what stood in the way, if the text has more of C++ than a graph can say.
Expression read_functor(std::string_view source);

/// The node of one of the expressions in primitives.cpp. `values` are the nodes of a, b, c, y and d.
int read_formula(Graph& graph, const char* text, const std::array<int, 5>& values);

/// The derivative by one operand. With `takes_gradient`, it is multiplied by a further operand.
Expression differentiate(Expression function, int operand, bool takes_gradient);

}  // namespace kiln::detail::derived
