#include "formula.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "../passes/views.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

using Array = Formula::Array;
using Node = Formula::Node;

bool has_same_value(const Node& a, const Node& b) {
  const auto key = [](const Node& node) {
    return std::tie(node.kind, node.dtype, node.op, node.operands, node.compute, node.must_round, node.reducer,
                    node.reduced, node.divisor, node.limit, node.dropout.p, node.dropout.state.seed,
                    node.dropout.state.draw);
  };
  return key(a) == key(b) && a.array == b.array && std::ranges::equal(a.numbers, b.numbers, is_same_number);
}

/// Makes axis i of the formula out of its axis `sources[i]`, and leaves out the others.
void rearrange(Formula& formula, const Shape& sources) {
  const auto picked = [&](const Shape& entries) {
    Shape result = sources;
    for (int64_t& entry : result) entry = entries[entry];
    return result;
  };
  formula.sizes = picked(formula.sizes);
  Formula::for_each_array(formula, [&](Array& array) { array.strides = picked(array.strides); });
  for (Node& node : formula.nodes) {
    Axes reduced = 0;
    for (int axis = 0; axis < sources.rank(); ++axis) reduced |= (node.reduced >> sources[axis] & 1U) << axis;
    node.reduced = reduced;
  }
}

Shape axes_in_order(int rank) {
  Shape axes = Shape::filled(rank, 0);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

void drop_unused_nodes(Formula& formula) {
  std::vector<int> places(formula.nodes.size(), -1);
  for (const Formula::Store& store : formula.stores) places[store.node] = 0;
  for (size_t i = places.size(); i-- > 0;) {
    for (const int operand : formula.nodes[i].operands) {
      if (places[i] == 0 && operand != Node::number) places[operand] = 0;
    }
  }
  int kept = 0;
  for (int i = 0; i < std::ssize(places); ++i) {
    if (places[i] < 0) continue;
    for (int& operand : formula.nodes[i].operands) operand = operand == Node::number ? operand : places[operand];
    if (kept != i) formula.nodes[kept] = std::move(formula.nodes[i]);
    places[i] = kept++;
  }
  formula.nodes.erase(formula.nodes.begin() + kept, formula.nodes.end());
  for (Formula::Store& store : formula.stores) store.node = places[store.node];
}

/// The axis along which the array's elements lie closest; -1 if it has none.
int closest_axis(const Array& array) {
  int closest = -1;
  for (int axis = 0; axis < array.strides.rank(); ++axis) {
    if (array.strides[axis] != 0 && (closest < 0 || array.strides[axis] < array.strides[closest])) closest = axis;
  }
  return closest;
}

/// The strides that the axes are to follow: those of the heaviest array among the ones that lie closest along the axis
/// with the most traffic. It is worse to scatter stores than loads, and worst to scatter dropout's indices.
Strides leading_strides(const Formula& formula) {
  int64_t traffic[max_rank] = {}, heaviest[max_rank] = {};
  const Array* leaders[max_rank] = {};
  const auto weigh = [&](const Array& array, size_t bytes) {
    const int axis = closest_axis(array);
    if (axis < 0) return;
    const int64_t weight = formula.count(array.axes()) * static_cast<int64_t>(bytes);
    traffic[axis] += weight;
    if (weight > heaviest[axis]) std::tie(heaviest[axis], leaders[axis]) = std::pair(weight, &array);
  };
  for (const Formula::Store& store : formula.stores) weigh(store.array, 2 * size_of(store.array.tensor.dtype()));
  for (const Node& node : formula.nodes) {
    if (node.has_input()) weigh(node.array, node.kind == Node::Kind::dropout ? 16 : size_of(node.dtype));
  }
  const Array* const leader = leaders[std::ranges::max_element(traffic) - traffic];
  return leader != nullptr ? leader->strides : Strides::filled(formula.sizes.rank(), 0);
}

/// Whether one longer axis can stand for this one and the next.
bool continues(const Formula& formula, int axis) {
  bool can = std::ranges::all_of(
      formula.nodes, [&](const Node& node) { return has_dim(node.reduced, axis) == has_dim(node.reduced, axis + 1); });
  Formula::for_each_array(formula, [&](const Array& array) {
    can = can && array.strides[axis] == array.strides[axis + 1] * formula.sizes[axis + 1];
  });
  return can;
}

/// Where a large array lies closest along another axis than the innermost, that axis comes next.
void pair_transposed_axes(Formula& formula) {
  int closest = -1;
  Formula::for_each_array(formula, [&](const Array& array) {
    if (array.axes() == formula.all_axes() && array.strides[-1] > 1) closest = closest_axis(array);
  });
  const int rank = formula.sizes.rank();
  if (closest < 0 || closest >= rank - 2) return;
  Shape order = axes_in_order(rank);
  order.erase(closest);
  order.insert(rank - 2, closest);
  rearrange(formula, order);
}

}  // namespace

bool operator==(const Array& a, const Array& b) {
  if (a.offset != b.offset || a.strides != b.strides || a.tensor.defined() != b.tensor.defined()) return false;
  return !a.tensor.defined() || (shares_storage(a.tensor, b.tensor) && a.tensor.dtype() == b.tensor.dtype());
}

Axes Array::axes() const {
  Axes axes = 0;
  for (int axis = 0; axis < strides.rank(); ++axis) axes |= strides[axis] != 0 ? 1U << axis : 0;
  return axes;
}

void Node::check(int64_t index, int64_t place) const {
  try {
    if (error && (index < 0 || index >= limit)) error->report(index, place, limit);
  } catch (const Error& report) {
    fail_in(checker, report.what());
  }
}

int64_t Formula::count(Axes axes) const {
  int64_t product = 1;
  for (int axis = 0; axis < sizes.rank(); ++axis) product *= has_dim(axes, axis) ? sizes[axis] : 1;
  return product;
}

std::vector<Axes> Formula::axes_of_nodes() const {
  std::vector<Axes> all;
  all.reserve(nodes.size());
  for (const Node& node : nodes) {
    Axes axes = node.array.axes();
    for (const int operand : node.operands) axes |= operand == Node::number ? 0 : all[operand];
    all.push_back(axes & ~node.reduced);
  }
  return all;
}

Tensor Formula::view_of(const Array& array) const {
  Layout layout{sizes, array.strides, array.offset, array.tensor.dtype(), device};
  for (int axis = 0; axis < sizes.rank(); ++axis) {
    if (array.strides[axis] == 0) layout.shape[axis] = layout.strides[axis] = 1;
  }
  return make_tensor(layout, impl_of(array.tensor).storage);
}

Array Formula::array_of(const Tensor& tensor) const {
  Array array{tensor, impl_of(tensor).offset, Strides::filled(sizes.rank(), 0)};
  for (int dim = -tensor.rank(); dim < 0; ++dim) {
    if (tensor.shape()[dim] != 1) array.strides[dim] = tensor.strides()[dim];
  }
  return array;
}

int Formula::add(Node node) {
  if (node.kind == Node::Kind::functor && node.op == nullptr && node.operands[0] != Node::number &&
      nodes[node.operands[0]].dtype == node.dtype) {
    return node.operands[0];
  }
  const auto same = std::ranges::find_if(nodes, [&](const Node& other) { return has_same_value(node, other); });
  const auto place = static_cast<int>(same - nodes.begin());
  if (same == nodes.end()) nodes.push_back(std::move(node));
  return place;
}

void Formula::split_axis(int axis, int64_t inner) {
  Shape sources = axes_in_order(sizes.rank());
  sources.insert(axis, axis);
  rearrange(*this, sources);
  sizes[axis] /= inner;
  sizes[axis + 1] = inner;
  for_each_array(*this, [&](Array& array) { array.strides[axis] *= inner; });
}

bool Formula::reduces() const { return std::ranges::any_of(nodes, &Node::reduced); }

void Formula::follow(Strides strides) {
  Shape order = axes_in_order(sizes.rank());
  std::ranges::stable_sort(order, std::greater(), [&](int64_t axis) { return strides[axis]; });
  rearrange(*this, order);
}

void Formula::add_axis(int64_t size) {
  sizes.insert(0, size);
  for_each_array(*this, [](Array& array) { array.strides.insert(0, 0); });
  for (Node& node : nodes) node.reduced <<= 1;
}

Formula Formula::part(int axis, int64_t begin, int64_t end) const {
  Formula result = *this;
  result.sizes[axis] = end - begin;
  for_each_array(result, [&](Array& array) {
    array.offset += begin * array.strides[axis];
    if (end - begin == 1) array.strides[axis] = 0;
  });
  return result;
}

void Formula::simplify() {
  drop_unused_nodes(*this);
  const Strides leading = leading_strides(*this);
  Axes used = 0;
  for (const Node& node : nodes) used |= node.reduced;
  const bool reduces = used != 0;
  for_each_array(*this, [&](const Array& array) { used |= array.axes(); });
  Shape order;
  for (int axis = 0; axis < sizes.rank(); ++axis) {
    if (sizes[axis] > 1 && has_dim(used, axis)) order.push_back(axis);
  }
  if (order.empty()) {
    order.push_back(0);
    sizes[0] = 1;
  }
  // As an unsigned number, one less than a stride of 0 is the largest: those axes go outermost.
  std::ranges::sort(order, [&](int64_t a, int64_t b) {
    return std::pair(static_cast<uint64_t>(leading[a] - 1), b) > std::pair(static_cast<uint64_t>(leading[b] - 1), a);
  });
  rearrange(*this, order);
  for (int axis = sizes.rank() - 2; axis >= 0; --axis) {
    if (!continues(*this, axis)) continue;
    sizes[axis + 1] *= sizes[axis];
    Shape others = axes_in_order(sizes.rank());
    others.erase(axis);
    rearrange(*this, others);
  }
  if (!reduces) pair_transposed_axes(*this);
}

}  // namespace kiln::detail
