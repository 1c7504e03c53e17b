// The formulas of the ops that can be fused.
#include <algorithm>
#include <string_view>

#include "../passes/slots.h"
#include "formula.h"
#include "kiln/detail/cat_pieces.h"
#include "kiln/detail/dispatch.h"
#include "kiln/kernel/builtin_attrs.h"
#include "kiln/kernel/layout.h"

namespace kiln::detail {
namespace {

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
Node functor_node(const Op* op, DType compute, DType dtype, bool ends_op) {
  const std::string_view text = op != nullptr ? functor_of(*op)->source : "";
  const bool is_costly = text.find('/') != std::string_view::npos || text.find("::") != std::string_view::npos;
  return {.kind = Node::Kind::functor,
          .dtype = dtype,
          .op = op,
          .compute = compute,
          .is_costly = is_costly,
          .must_round = ends_op && (is_costly || text.find('*') != std::string_view::npos)};
}

Term apply(std::string_view op, std::initializer_list<Term> operands) {
  const Term& typed = operands.begin()->formula != nullptr ? *operands.begin() : *std::prev(operands.end());
  Node node = functor_node(&find_op(op), typed.dtype(), typed.dtype(), false);
  for (const Term& operand : operands) {
    node.numbers[node.operands.size()] = operand.number;
    node.operands.push_back(operand.node);
  }
  return {typed.formula, typed.formula->add(std::move(node))};
}

Term operator+(const Term& a, const Term& b) { return apply("add", {a, b}); }
Term operator-(const Term& a, const Term& b) { return apply("sub", {a, b}); }
Term operator*(const Term& a, const Term& b) { return apply("mul", {a, b}); }
Term operator/(const Term& a, const Term& b) { return apply("div", {a, b}); }

Term converted(const Term& x, DType dtype) {
  Node node = functor_node(nullptr, compute_dtype(x.dtype()), dtype, false);
  node.operands = {x.node};
  return {x.formula, x.formula->add(std::move(node))};
}

Term reduced(const Term& x, Axes axes, Reducer reducer = Reducer::sum, int64_t divisor = 1,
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

Term averaged(const Term& x, Axes axes) { return reduced(x, axes, Reducer::sum, x.formula->count(axes)); }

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

FormulaList functor_formula(const Call& call, Domain domain) {
  Node node = functor_node(&call.op(), compute_dtype(operand_dtype(call, domain)), call.output().dtype(), true);
  std::ranges::copy(numbers_of(call, domain).values, node.numbers);
  return Sketch(call.output()).applying(node, call.inputs(), call.output());
}

FormulaList copying(const Tensor& from, const Tensor& to) {
  return Sketch(to).applying(functor_node(nullptr, compute_dtype(from.dtype()), to.dtype(), false), {from}, to);
}

FormulaList filling(const Tensor& out, Scalar value) {
  Node node = functor_node(nullptr, compute_dtype(out.dtype()), out.dtype(), false);
  node.numbers[0] = out.dtype() == DType::boolean ? Scalar(value.as<bool>()) : value;
  return Sketch(out).applying(node, {Tensor()}, out);
}

// Its output is contiguous, so an element's offset there is the index that decides its fate.
FormulaList dropout_formula(const Call& call) {
  Sketch sketch(call.output());
  const Tensor base = call.has_input(slot::Dropout::draw_base) ? call.input(slot::Dropout::draw_base) : Tensor();
  return sketch.applying({.kind = Node::Kind::dropout,
                          .dtype = call.output().dtype(),
                          .array = {base, 0, sketch.formula.array_of(call.output()).strides},
                          .compute = compute_dtype(call.output().dtype()),
                          .must_round = true,
                          .dropout = call.attrs<DropoutAttrs>()},
                         {call.input(slot::Dropout::x)}, call.output());
}

/// A formula for each piece. Pieces of one shape, such as the halves of a rotation, share theirs.
FormulaList cat_formulas(const Call& call) {
  constexpr size_t most_pieces = 8;
  if (call.inputs().size() > most_pieces) return {};
  FormulaList formulas;
  for_each_piece(call, [&](const Tensor& part, const Tensor& piece) {
    Formula copy = std::move(copying(piece, part).front());
    const auto alike = std::ranges::find(formulas, copy.sizes, &Formula::sizes);
    if (alike == formulas.end()) return formulas.push_back(std::move(copy));
    alike->stores.push_back({copy.stores.front().array, alike->add(copy.nodes.front())});
  });
  return formulas;
}

/// Copies x into the middle of `out`, and fills the rest, a border at a time.
FormulaList surrounding(Tensor x, Tensor out, const int64_t* before, Scalar value) {
  FormulaList formulas;
  for (int dim = 0; dim < x.rank(); ++dim) {
    const int64_t size = out.size(dim), begin = std::max<int64_t>(before[dim], 0);
    const int64_t end = std::min(before[dim] + x.size(dim), size);
    if (begin >= end) return {};
    const auto part = [dim](const Tensor& whole, int64_t from, int64_t to) {
      Layout layout = impl_of(whole);
      layout.shape[dim] = to - from;
      layout.offset += from * layout.strides[dim];
      return make_tensor(layout, impl_of(whole).storage);
    };
    if (begin > 0) formulas.push_back(filling(part(out, 0, begin), value).front());
    if (end < size) formulas.push_back(filling(part(out, end, size), value).front());
    x = part(x, begin - before[dim], end - before[dim]);
    out = part(out, begin, end);
  }
  formulas.push_back(copying(x, out).front());
  return formulas;
}

FormulaList pad_formulas(const Call& call) {
  const auto& attrs = call.attrs<PadAttrs>();
  if (attrs.options.mode != PadMode::constant) return {};
  return surrounding(call.input(0), call.output(), attrs.before, attrs.options.value);
}

FormulaList slice_grad_formulas(const Call& call) {
  const auto& slice = call.attrs<SliceAttrs>();
  int64_t before[max_rank] = {};
  before[slice.dim] = slice.start;
  return slice.step == 1 ? surrounding(call.input(0), call.output(), before, 0) : FormulaList();
}

/// A reduction of a few terms, as in a small pooling or a repeat's gradient, is written out. It then joins anything.
template <Reducer reducer, bool is_mean = false>
FormulaList reduction_formula(const Call& call) {
  constexpr int64_t most_written_out = 4;
  const auto& attrs = call.attrs<ReduceAttrs>();
  Sketch sketch(call.input(0));
  Formula& formula = sketch.formula;
  Layout kept = impl_of(call.output());
  for (int dim = 0; dim < call.input(0).rank(); ++dim) {
    if (!has_dim(attrs.dropped, dim)) continue;
    kept.shape.insert(dim, 1);
    kept.strides.insert(dim, 0);
  }
  const Formula::Array x = formula.array_of(call.input(0));
  const Formula::Array out = formula.array_of(make_tensor(kept, impl_of(call.output()).storage));
  const int64_t length = formula.count(attrs.reduced);
  if (length > most_written_out) {
    sketch.write(out, reduced(sketch.read(x), attrs.reduced, reducer, is_mean ? length : 1, call.output().dtype()));
    return {std::move(formula)};
  }
  const Shape sizes = formula.sizes;
  const char* const op = reducer == Reducer::sum ? "add" : reducer == Reducer::max ? "maximum" : "minimum";
  Term total = 0.0;
  for (int64_t term = 0; term < length; ++term) {
    Formula::Array entry = x;
    int64_t rest = term;
    for (int axis = sizes.rank() - 1; axis >= 0; --axis) {
      if (!has_dim(attrs.reduced, axis)) continue;
      entry.offset += rest % sizes[axis] * std::exchange(entry.strides[axis], 0);
      rest /= sizes[axis];
      formula.sizes[axis] = 1;
    }
    total = term == 0 ? sketch.read(entry) : apply(op, {total, sketch.read(entry)});
  }
  const auto divisor = static_cast<double>(is_mean ? length : 1);
  sketch.write(out, length == 3 && is_mean ? total / divisor : divisor > 1 ? total * (1 / divisor) : total);
  return {std::move(formula)};
}

template <bool is_log>
FormulaList softmax_formula(const Call& call) {
  const Axes row = 1U << call.attrs<SoftmaxAttrs>().dim;
  Sketch sketch(call.output());
  const Term x = sketch.read(call.input(0)), shifted = x - reduced(x, row, Reducer::max);
  const Term power = apply("exp", {shifted}), total = reduced(power, row);
  sketch.write(call.output(), is_log ? shifted - apply("log", {total}) : power * (1.0 / total));
  return {std::move(sketch.formula)};
}

template <bool is_log>
FormulaList softmax_grad_formula(const Call& call) {
  const Axes row = 1U << call.attrs<SoftmaxAttrs>().dim;
  Sketch sketch(call.output());
  const Term y = sketch.read(call.input(slot::SoftmaxGrad::y)), dy = sketch.read(call.input(slot::SoftmaxGrad::dy));
  sketch.write(call.output(), is_log ? dy - apply("exp", {y}) * reduced(dy, row) : y * (dy - reduced(y * dy, row)));
  return {std::move(sketch.formula)};
}

/// `layer_norm`, `rms_norm` and their gradients.
template <bool is_gradient>
FormulaList row_norm_formula(const Call& call) {
  using Slot = slot::RowNorm;
  const auto& attrs = call.attrs<RowNormAttrs>();
  Sketch sketch(call.input(Slot::x));
  const Axes rows = sketch.formula.all_axes() >> attrs.rank, row = sketch.formula.all_axes() & ~rows;
  Term x = sketch.read(call.input(Slot::x));
  // A large mean is rounded by as much as the values may differ, so what it leaves over is taken off too.
  for (int pass = 0; attrs.is_centered && pass < 2; ++pass) x = x - averaged(x, row);
  const Term rstd = apply("rsqrt", {averaged(x * x, row) + attrs.eps}), normal = x * rstd;
  const auto scaled = [&](const Term& value) {
    return call.has_input(Slot::weight) ? value * sketch.read(call.input(Slot::weight)) : value;
  };
  if (!is_gradient) {
    const Term y = scaled(normal);
    sketch.write(call.output(), call.has_input(Slot::bias) ? y + sketch.read(call.input(Slot::bias)) : y);
    return {std::move(sketch.formula)};
  }
  const Term dy = sketch.read(call.input(Slot::dy)), grad = scaled(dy);
  const Term centered = attrs.is_centered ? grad - averaged(grad, row) : grad;
  sketch.write(call.output(Slot::dx), rstd * (centered - normal * averaged(grad * normal, row)));
  if (attrs.wants_parameters) {
    sketch.write(call.output(Slot::dweight), reduced(dy * normal, rows));
    sketch.write(call.output(Slot::dbias), reduced(dy, rows));
  }
  return {std::move(sketch.formula)};
}

constexpr std::pair<std::string_view, FormulaList (*)(const Call&)> formulas_by_op[] = {
    {"copy", [](const Call& call) { return copying(call.input(0), call.output()); }},
    {"fill", [](const Call& call) { return filling(call.input(0), call.attrs<FillAttrs>().value); }},
    {"dropout", dropout_formula},
    {"cat", cat_formulas},
    {"pad", pad_formulas},
    {"slice_grad", slice_grad_formulas},
    {"sum", reduction_formula<Reducer::sum>},
    {"mean", reduction_formula<Reducer::sum, true>},
    {"amax", reduction_formula<Reducer::max>},
    {"amin", reduction_formula<Reducer::min>},
    {"softmax", softmax_formula<false>},
    {"log_softmax", softmax_formula<true>},
    {"softmax_grad", softmax_grad_formula<false>},
    {"log_softmax_grad", softmax_grad_formula<true>},
    {"layer_norm", row_norm_formula<false>},
    {"rms_norm", row_norm_formula<false>},
    {"layer_norm_grad", row_norm_formula<true>},
    {"rms_norm_grad", row_norm_formula<true>},
};

}  // namespace

FormulaList formulas_of(const Call& call) {
  const auto is_empty = [](const Tensor& input) { return input.defined() && input.numel() == 0; };
  if (!CallAccess::kernel(call).may_fuse || std::ranges::any_of(call.inputs(), is_empty)) return {};
  FormulaList formulas;
  if (const FunctorText* const functor = functor_of(call.op())) formulas = functor_formula(call, functor->domain);
  for (const auto& [op, write] : formulas_by_op) {
    if (op == call.op().name()) formulas = write(call);
  }
  for (Formula& formula : formulas) formula.simplify();
  return formulas;
}

}  // namespace kiln::detail
