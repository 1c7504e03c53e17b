#include "elementwise/derived/graph.h"

#include <algorithm>
#include <bit>

#include "kiln/detail/elementwise_loop.h"

namespace kiln::detail::derived {

Graph::Graph() : nodes_(max_operands) {
  static_assert(zero == max_operands);
  constant(0);
  constant(1);
}

int Graph::add(Node node) {
  const auto bits = std::bit_cast<uint64_t>(node.constant.value_or(0));
  const auto [place, is_new] = places_.try_emplace({node.primitive, node.operands, bits}, size());
  if (is_new) nodes_.push_back(std::move(node));
  return place->second;
}

int Graph::constant(double value) { return add({.constant = value}); }

int Graph::apply(std::string_view primitive, std::vector<int> operands) {
  if (const std::optional<int> simpler = simplified(primitive, operands)) return *simpler;
  if (primitive == "add" || primitive == "mul") std::ranges::sort(operands);
  const Primitive* const function = find_primitive(primitive);
  std::vector<double> values;
  for (const int operand : operands) {
    if (nodes_[operand].constant) values.push_back(*nodes_[operand].constant);
  }
  if (values.size() == operands.size()) return constant(function->apply(values.data()));
  return add({function, std::move(operands)});
}

std::optional<int> Graph::simplified(std::string_view primitive, const std::vector<int>& operands) {
  const int a = operands.front(), b = operands.back();
  if (primitive == "where") return simplified_where(a, operands[1], b);
  if ((primitive == "add" && a == zero) || (primitive == "mul" && a == one)) return b;
  if ((primitive == "add" || primitive == "sub") && b == zero) return a;
  if ((primitive == "mul" || primitive == "div" || primitive == "pow") && b == one) return a;
  if (primitive == "pow" && b == zero) return one;
  if (primitive == "pow" && nodes_[b].constant == 2) return apply("mul", {a, a});
  if (primitive == "pow" && nodes_[b].constant == 3) return apply("mul", {a, apply("mul", {a, a})});
  return {};
}

std::optional<int> Graph::simplified_where(int condition, int a, int b) {
  if (condition == one || a == b) return a;
  if (condition == zero) return b;
  if (a == one && b == zero) return condition;
  if (a == condition) return where(condition, one, b);
  if (b == condition) return where(condition, a, zero);
  const std::vector<int>& inner = nodes_[condition].operands;
  const bool is_opposite = inner.size() == 3 && inner[1] == zero && inner[2] == one;
  if (is_opposite) return where(inner[0], b, a);
  return {};
}

std::vector<int> Graph::needed_for(int result) const {
  std::vector<bool> is_needed(result + 1);
  is_needed[result] = true;
  std::vector<int> needed;
  for (int node = result; node >= 0; --node) {
    if (!is_needed[node]) continue;
    needed.push_back(node);
    for (const int operand : nodes_[node].operands) is_needed[operand] = true;
  }
  std::ranges::reverse(needed);
  return needed;
}

}  // namespace kiln::detail::derived
