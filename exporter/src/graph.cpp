// Comparing the graphs that a model gives at different sizes.
#include "graph.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/require.h"

namespace kiln::exporter {
namespace {

using Kind = Node::Kind;

bool has_same_bits(double a, double b) { return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b); }

bool has_same_numbers(const Node& a, const Node& b) {
  const auto real = [](Scalar number) { return number.as<double>(); };
  return std::ranges::equal(a.numbers, b.numbers, has_same_bits, real, real);
}

/// The host code may make a constant anew at each call.
bool is_same_weight(const Tensor& a, const Tensor& b) {
  const detail::TensorImpl &first = detail::impl_of(a), &second = detail::impl_of(b);
  if (first.storage == second.storage && static_cast<const detail::Layout&>(first) == second) return true;
  return a.shape() == b.shape() && std::ranges::equal(a.to_vector<double>(), b.to_vector<double>(), has_same_bits);
}

bool is_same_kind(const Node& a, const Node& b) {
  return a.kind == b.kind && a.name == b.name && a.dtype == b.dtype && a.last_result == b.last_result &&
         a.inputs.size() == b.inputs.size() && (a.kind != Kind::weight || is_same_weight(a.weight, b.weight));
}

bool is_same_node(const Node& a, const Node& b) {
  return is_same_kind(a, b) && a.inputs == b.inputs && a.attributes == b.attributes &&
         (a.has_numbers() ? a.shape == b.shape : a.shape.rank() == b.shape.rank()) &&
         (a.kind != Kind::axes || has_same_numbers(a, b));
}

bool only_arranges(const Node& node) {
  return node.kind == Kind::op && (node.name == "Reshape" || node.name == "Transpose" || node.name == "Expand");
}

/// Another arrangement gives a dimension another number.
Attributes without_axis(Attributes attributes) {
  attributes.erase("axis");
  return attributes;
}

bool is_leaf(const Node& node) { return node.kind == Kind::weight || node.has_numbers(); }

/// The inputs, and the ops that do more than arrange a tensor.
std::vector<int> working_nodes(const Graph& graph) {
  std::vector<int> found;
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    if (!is_leaf(graph.nodes[i]) && !only_arranges(graph.nodes[i])) found.push_back(i);
  }
  return found;
}

int before_arranging(const Graph& graph, int node) {
  while (node >= 0 && only_arranges(graph.nodes[node])) node = graph.nodes[node].inputs[0];
  return node;
}

}  // namespace

std::optional<Twins> match_exactly(const Graph& graph, const Graph& other) {
  if (graph.outputs != other.outputs || !std::ranges::equal(graph.nodes, other.nodes, is_same_node)) return {};
  Twins twins(graph.nodes.size());
  std::iota(twins.begin(), twins.end(), 0);
  return twins;
}

std::optional<Twins> match_but_for_views(const Graph& graph, const Graph& other) {
  Twins twins(graph.nodes.size(), -1);
  const auto has_same_source = [&](int own, int others) {
    own = before_arranging(graph, own);
    others = before_arranging(other, others);
    if (own < 0 || others < 0) return own == others;
    const Node &a = graph.nodes[own], &b = other.nodes[others];
    if (!is_leaf(a)) return twins[own] == others;
    if (a.kind == Kind::numbers && a.shape == b.shape) twins[own] = others;
    return is_same_kind(a, b);
  };
  const auto does_same_work = [&](int own, int others) {
    const Node &a = graph.nodes[own], &b = other.nodes[others];
    twins[own] = others;
    return is_same_kind(a, b) && without_axis(a.attributes) == without_axis(b.attributes) &&
           std::ranges::equal(a.inputs, b.inputs, has_same_source);
  };
  if (!std::ranges::equal(working_nodes(graph), working_nodes(other), does_same_work)) return {};
  if (!std::ranges::equal(graph.outputs, other.outputs, has_same_source)) return {};
  return twins;
}

int64_t long_dimensions(const Graph& graph) {
  int64_t count = 0;
  for (const int node : working_nodes(graph)) {
    for (const int64_t size : graph.nodes[node].shape) count += std::min<int64_t>(size, 2) - 1;
  }
  return count;
}

std::string first_difference(const Graph& graph, const Graph& other) {
  const auto [own, others] = std::ranges::mismatch(graph.nodes, other.nodes, is_same_node);
  if (own == graph.nodes.end() && others == other.nodes.end()) return "it returns other tensors";
  if (own == graph.nodes.end()) return "it goes on with " + others->origin();
  if (others == other.nodes.end()) return "it ends before " + own->origin();
  if (own->origin() != others->origin()) return "it calls " + others->origin() + " in place of " + own->origin();
  if (is_leaf(*own) && is_leaf(*others) && own->shape != others->shape)
    return detail::concat(own->origin(), " reads a constant of ", others->shape, " in place of one of ", own->shape);
  return own->origin() + " has other operands, results or options";
}

bool is_same_value(const Graph& graph, int a, int b, int depth) {
  if (a == b || a < 0 || b < 0 || depth == 0) return a == b;
  const Node &first = graph.nodes[a], &second = graph.nodes[b];
  if (first.kind == Kind::input || first.kind == Kind::weight || first.name.starts_with("Random")) return false;
  const auto is_same = [&](int x, int y) { return is_same_value(graph, x, y, depth - 1); };
  return is_same_kind(first, second) && first.shape == second.shape && first.attributes == second.attributes &&
         has_same_numbers(first, second) && std::ranges::equal(first.inputs, second.inputs, is_same);
}

}  // namespace kiln::exporter
