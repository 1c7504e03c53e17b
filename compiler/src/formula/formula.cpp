#include "formula.h"

#include <algorithm>

#include "../passes/slots.h"
#include "kiln/detail/dispatch.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/layout.h"

namespace kiln::detail {
namespace {

using Array = Formula::Array;
using Node = Formula::Node;

/// `tensor`, broadcast, as it is met by going through `out` in the order of its memory.
Array array_along(const Tensor& tensor, const Tensor& out) {
  std::vector<Formula::Axis> walk;
  const Shape order = memory_order(out);
  for (int place = order.rank() - 1; place >= 0; --place) {
    const int64_t dim = order[place] - order.rank(), size = out.shape()[dim];
    if (size == 1) continue;
    const int64_t stride = -dim > tensor.rank() || tensor.shape()[dim] == 1 ? 0 : tensor.strides()[dim];
    if (!walk.empty() && stride == walk.back().size * walk.back().stride) {
      walk.back().size *= size;
    } else {
      walk.push_back({size, stride});
    }
  }
  if (walk.empty()) walk.push_back({1, 1});
  return {tensor, walk};
}

/// The formula that applies `node` to `operands`, of which the undefined are its numbers, and stores it in `out`.
Formula applying(Node node, const TensorList& operands, const Tensor& out) {
  Formula formula;
  formula.count = out.numel();
  for (const Tensor& operand : operands) {
    node.operands.push_back(operand.defined() ? static_cast<int>(formula.nodes.size()) : Node::number);
    if (operand.defined()) formula.nodes.push_back({Node::Kind::load, operand.dtype(), array_along(operand, out)});
  }
  formula.stores.push_back({array_along(out, out), static_cast<int>(formula.nodes.size())});
  formula.nodes.push_back(std::move(node));
  return formula;
}

Formula functor_formula(const Call& call, Domain domain) {
  Node node{.kind = Node::Kind::functor,
            .dtype = call.output().dtype(),
            .op = &call.op(),
            .compute = compute_dtype(operand_dtype(call, domain))};
  std::ranges::copy(numbers_of(call, domain).values, node.numbers);
  return applying(node, call.inputs(), call.output());
}

std::optional<Formula> copy_formula(const Tensor& from, const Tensor& to) {
  if (from.dtype() == to.dtype() && array_along(from, to).walk[0].stride > 1) return {};  // tiles transpose faster
  return applying({.kind = Node::Kind::functor, .dtype = to.dtype(), .compute = compute_dtype(from.dtype())}, {from},
                  to);
}

Formula fill_formula(const Tensor& out, Scalar value) {
  return applying({.kind = Node::Kind::functor,
                   .dtype = out.dtype(),
                   .compute = compute_dtype(out.dtype()),
                   .numbers = {out.dtype() == DType::boolean ? Scalar(value.as<bool>()) : value}},
                  {Tensor()}, out);
}

// Its output is contiguous, so a position is the index that decides the element's fate.
Formula dropout_formula(const Call& call) {
  return applying(
      {.kind = Node::Kind::dropout,
       .dtype = call.output().dtype(),
       .array = {call.has_input(slot::Dropout::draw_base) ? call.input(slot::Dropout::draw_base) : Tensor(), {}},
       .compute = compute_dtype(call.output().dtype()),
       .dropout = call.attrs<DropoutAttrs>()},
      {call.input(slot::Dropout::x)}, call.output());
}

bool shares_storage(const Array& a, const Array& b) { return &storage_of(a.tensor) == &storage_of(b.tensor); }

bool is_same(const Array& a, const Array& b) {
  return shares_storage(a, b) && a.walk == b.walk && a.tensor.dtype() == b.tensor.dtype() &&
         impl_of(a.tensor).offset == impl_of(b.tensor).offset;
}

/// Whether `user` reaches a storage that `writer` stores to in any other way than that store does.
bool clashes(const Formula& writer, const Formula& user) {
  return std::ranges::any_of(writer.stores, [&](const Formula::Store& store) {
    const auto differs = [&](const auto& use) {
      return use.array.tensor.defined() && shares_storage(use.array, store.array) && !is_same(use.array, store.array);
    };
    return std::ranges::any_of(user.nodes, differs) || std::ranges::any_of(user.stores, differs);
  });
}

/// The node that has the array's value once the formula has run.
std::optional<int> node_holding(const Formula& formula, const Array& array) {
  for (const Formula::Store& store : formula.stores) {
    if (is_same(store.array, array)) return store.node;
  }
  for (size_t i = 0; i < formula.nodes.size(); ++i) {
    const Node& node = formula.nodes[i];
    if (node.kind == Node::Kind::load && is_same(node.array, array)) return static_cast<int>(i);
  }
  return {};
}

}  // namespace

std::optional<Formula> formula_of(const Call& call) {
  if (!CallAccess::kernel(call).may_fuse) return {};
  const std::string& op = call.op().name();
  if (op == "copy") return copy_formula(call.input(0), call.output());
  if (op == "fill") return fill_formula(call.input(0), call.attrs<FillAttrs>().value);
  if (op == "dropout") return dropout_formula(call);
  const FunctorText* const functor = functor_of(call.op());
  if (functor == nullptr) return {};
  return functor_formula(call, functor->domain);
}

std::optional<int> node_stored_in(const Formula& formula, const Tensor& tensor) {
  const Array array = array_along(tensor, tensor);
  for (const Formula::Store& store : formula.stores) {
    if (tensor.is_contiguous() && is_same(store.array, array)) return store.node;
  }
  return {};
}

std::optional<Formula> join(Formula first, const Formula& second) {
  if (first.count != second.count || first.device() != second.device() || first.fold || second.fold) return {};
  if (clashes(first, second) || clashes(second, first)) return {};
  std::vector<int> places;  // of the second's nodes
  for (Node node : second.nodes) {
    const std::optional<int> known = node.kind == Node::Kind::load ? node_holding(first, node.array) : std::nullopt;
    for (int& operand : node.operands) operand = operand == Node::number ? operand : places[operand];
    places.push_back(known.value_or(static_cast<int>(first.nodes.size())));
    if (!known) first.nodes.push_back(std::move(node));
  }
  for (const Formula::Store& store : second.stores) {
    std::erase_if(first.stores, [&](const Formula::Store& earlier) { return is_same(earlier.array, store.array); });
    first.stores.push_back({store.array, places[store.node]});
  }
  return first;
}

}  // namespace kiln::detail
