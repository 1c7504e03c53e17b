// The chain rule, from the operand to the result (forward mode).
//
// A graph computes both sides of each branch, and the side that is not taken may be infinite or NaN, as the square root
// in `x > 0 ? sqrt(x) : 0` is. Multiplying that by 0 would not get rid of it. So each derivative comes with the
// condition under which the node depends on the operand at all, and elsewhere its value is never used.
#include "elementwise/derived/graph.h"

namespace kiln::detail::derived {
namespace {

/// A node's derivative: `value` where `condition` holds, and 0 elsewhere.
struct Tangent {
  int condition = Graph::zero;
  int value = Graph::zero;

  bool is_zero() const { return condition == Graph::zero; }
  int everywhere(Graph& graph) const { return graph.where(condition, value, Graph::zero); }
};

Tangent sum_of(Graph& graph, const Tangent& a, const Tangent& b) {
  if (a.is_zero() || b.is_zero()) return a.is_zero() ? b : a;
  if (a.condition == b.condition) return {a.condition, graph.apply("add", {a.value, b.value})};
  const int condition = graph.either(a.condition, b.condition);
  return {condition, graph.apply("add", {a.everywhere(graph), b.everywhere(graph)})};
}

Tangent branch_of(Graph& graph, int condition, const Tangent& a, const Tangent& b) {
  const int value = a.is_zero() ? b.value : b.is_zero() ? a.value : graph.where(condition, a.value, b.value);
  return {graph.where(condition, a.condition, b.condition), value};
}

Tangent tangent_of(Graph& graph, int place, const std::vector<Tangent>& tangents) {
  const Graph::Node node = graph[place];  // a copy, since the graph grows
  const std::vector<int>& in = node.operands;
  if (node.primitive->name == "where") return branch_of(graph, in[0], tangents[in[1]], tangents[in[2]]);
  Tangent total;
  for (size_t i = 0; i < in.size(); ++i) {
    const Slope& slope = node.primitive->slopes[i];
    const Tangent& given = tangents[in[i]];
    if (given.is_zero() || slope.change == nullptr) continue;
    const std::array values{in.front(), in.back(), Graph::zero, place, given.value};
    const int condition = slope.condition != nullptr ? read_formula(graph, slope.condition, values) : Graph::one;
    total = sum_of(graph, total, {graph.both(given.condition, condition), read_formula(graph, slope.change, values)});
  }
  return total;
}

}  // namespace

Expression differentiate(Expression function, int operand, bool takes_gradient) {
  Graph& graph = function.graph;
  std::vector<Tangent> tangents(graph.size());
  tangents[operand] = {Graph::one, Graph::one};
  for (const int node : graph.needed_for(function.result)) {
    if (graph[node].primitive != nullptr) tangents[node] = tangent_of(graph, node, tangents);
  }
  Tangent result = tangents[function.result];
  if (takes_gradient) {
    result.value = graph.apply("mul", {static_cast<int>(function.operands.size()), result.value});
    function.operands.push_back("grad" + std::to_string(function.operands.size()));
  }
  function.result = result.everywhere(graph);
  return function;
}

}  // namespace kiln::detail::derived
