#pragma once

#include <string_view>

#include "formula.h"

/// Writes the nodes of a formula as ordinary arithmetic.
namespace kiln::detail::sketching {

using Node = Formula::Node;
using Reducer = Formula::Reducer;

/// A node of the formula that is being written, or a number.
struct Term {
  Term(Formula* owner, int place) : formula(owner), node(place) {}
  Term(double value) : number(value) {}

  Formula* formula = nullptr;
  int node = Node::number;
  Scalar number;

  DType dtype() const { return formula->nodes[node].dtype; }
};

// A functor's text is all that is known of it. To take it for a product, or for costly, is never wrong, only slower.
inline Node functor_node(const Op* op, DType compute, DType dtype, bool ends_op) {
  const std::string_view text = op != nullptr ? functor_of(*op)->source : "";
  const bool is_costly = text.find('/') != std::string_view::npos || text.find("::") != std::string_view::npos;
  return {.kind = Node::Kind::functor,
          .dtype = dtype,
          .op = op,
          .compute = compute,
          .is_costly = is_costly,
          .must_round = ends_op && (is_costly || text.find('*') != std::string_view::npos)};
}

inline Term apply(std::string_view op, std::initializer_list<Term> operands) {
  const Term& typed = operands.begin()->formula != nullptr ? *operands.begin() : *std::prev(operands.end());
  Node node = functor_node(&find_op(op), typed.dtype(), typed.dtype(), false);
  for (const Term& operand : operands) {
    node.numbers[node.operands.size()] = operand.number;
    node.operands.push_back(operand.node);
  }
  return {typed.formula, typed.formula->add(std::move(node))};
}

inline Term operator+(const Term& a, const Term& b) { return apply("add", {a, b}); }
inline Term operator-(const Term& a, const Term& b) { return apply("sub", {a, b}); }
inline Term operator*(const Term& a, const Term& b) { return apply("mul", {a, b}); }
inline Term operator/(const Term& a, const Term& b) { return apply("div", {a, b}); }

inline Term converted(const Term& x, DType dtype) {
  Node node = functor_node(nullptr, compute_dtype(x.dtype()), dtype, false);
  node.operands = {x.node};
  return {x.formula, x.formula->add(std::move(node))};
}

inline Term reduced(const Term& x, Axes axes, Reducer reducer = Reducer::sum, int64_t divisor = 1,
                    std::optional<DType> dtype = {}) {
  if (x.formula->count(axes) == 1) return x;
  return {x.formula, x.formula->add({.kind = Node::Kind::reduction,
                                     .dtype = dtype.value_or(x.dtype()),
                                     .compute = x.dtype(),
                                     .operands = {x.node},
                                     .reducer = reducer,
                                     .reduced = axes,
                                     .divisor = divisor})};
}

inline Term averaged(const Term& x, Axes axes) { return reduced(x, axes, Reducer::sum, x.formula->count(axes)); }

/// Writes a formula over the positions of a tensor.
struct Sketch {
  explicit Sketch(const Tensor& like) : formula{like.device(), like.rank() > 0 ? like.shape() : Shape{1}} {}

  int load(const Formula::Array& array) { return formula.add({Node::Kind::load, array.tensor.dtype(), array}); }
  /// In its compute dtype.
  Term read(const Formula::Array& array) {
    return converted({&formula, load(array)}, compute_dtype(array.tensor.dtype()));
  }
  Term read(const Tensor& tensor) { return read(formula.array_of(tensor)); }

  void write(const Formula::Array& array, const Term& value) {
    Node& node = formula.nodes[value.node];
    node.must_round = node.must_round || node.op != nullptr;
    formula.stores.push_back({array, converted(value, array.tensor.dtype()).node});
  }
  void write(const Tensor& tensor, const Term& value) { write(formula.array_of(tensor), value); }

  /// Stores a node on `operands`, of which the undefined are its numbers.
  FormulaList applying(Node node, const TensorList& operands, const Tensor& out) {
    for (const Tensor& operand : operands)
      node.operands.push_back(operand.defined() ? load(formula.array_of(operand)) : Node::number);
    formula.stores.push_back({formula.array_of(out), formula.add(std::move(node))});
    return {std::move(formula)};
  }

  Formula formula;
};

}  // namespace kiln::detail::sketching
