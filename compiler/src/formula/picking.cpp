#include "picking.h"

#include <bit>
#include <cmath>

#include "../passes/slots.h"
#include "kiln/detail/index_ops.h"
#include "kiln/detail/nll_loss_grad.h"
#include "kiln/detail/op_attrs.h"

namespace kiln::detail::sketching {
namespace {

/// 1 or 0, in the dtype of the operands, which a CPU then need not convert.
Term comparing(std::string_view op, const Term& a, const Term& b) {
  Node node = functor_node(&find_op(op), a.dtype(), a.dtype(), false);
  node.operands = {a.node, b.node};
  node.numbers[1] = b.number;
  return {a.formula, a.formula->add(std::move(node))};
}

bool can_pick(const Tensor& lines, int dim) {
  return lines.rank() > 0 && is_floating(lines.dtype()) && lines.size(dim) <= longest_picked_line;
}

/// The first of equal values wins, and so does the first NaN.
FormulaList position_of_extreme(const Call& call, Reducer reducer) {
  const auto& attrs = call.attrs<ReduceAttrs>();
  const int dim = std::countr_zero(attrs.reduced);
  if (!std::has_single_bit(attrs.reduced) || !can_pick(call.input(0), dim)) return {};
  Picker picker(call.input(0), dim);
  const Term x = picker.read(call.input(0)), &own = picker.position;
  const Term if_nan = where(comparing("ne", x, x), own, static_cast<double>(longest_picked_line));
  const Term if_best = where(comparing("eq", x, reduced(x, picker.line, reducer)), own, if_nan);
  picker.write(attrs.dropped != 0 ? call.output().unsqueeze(dim) : call.output(),
               reduced(if_best, picker.line, Reducer::min));
  return {std::move(picker.formula)};
}

/// `write(picker, is_picked)` for an op whose input 1 is such an index.
template <class Write>
FormulaList picking_one(const Call& call, const Tensor& lines, const Write& write) {
  const int dim = call.attrs<SelectAttrs>().dim;
  const Tensor& index = call.input(1);
  if (!can_pick(lines, dim) || index.size(dim) != 1) return {};
  Picker picker(lines, dim);
  picker.write(call.output(), write(picker, picker.is_at(picker.read(index), index, call, "index")));
  return {std::move(picker.formula)};
}

}  // namespace

Term where(const Term& condition, const Term& value, const Term& other) {
  const DType dtype = (value.formula != nullptr ? value : other).dtype();
  Node node = functor_node(&find_op("where"), dtype, dtype, false);
  node.operands = {condition.node, value.node, other.node};
  node.numbers[1] = value.number;
  node.numbers[2] = other.number;
  return {condition.formula, condition.formula->add(std::move(node))};
}

Picker::Picker(const Tensor& lines, int dim) : Sketch(lines), line(1U << dim), position(0.0) {
  Strides strides = Strides::filled(lines.rank(), 0);
  strides[dim] = lines.size(dim) > 1 ? 1 : 0;
  position = {&formula, formula.add({Node::Kind::position, DType::f32, {{}, 0, strides}})};
}

Term Picker::is_at(const Term& index) { return comparing("eq", converted(index, DType::f32), position); }

Term Picker::is_at(const Term& index, const Tensor& like, const Call& call, const char* name) {
  Strides places = contiguous_strides(like.shape());
  for (int dim = 0; dim < like.rank(); ++dim) places[dim] = like.size(dim) > 1 ? places[dim] : 0;
  return is_at({&formula, formula.add({.kind = Node::Kind::check,
                                       .dtype = DType::f32,
                                       .array = {{}, 0, places},
                                       .operands = {index.node},
                                       .limit = formula.count(line),
                                       .error = IndexError(call, name),
                                       .checker = call.op().name()})});
}

ClassPicker::ClassPicker(const Tensor& scores, const Tensor& labels, const NllLossAttrs& options, Tensor total)
    : Picker(scores, nll::class_dim(scores.shape())),
      class_dim(nll::class_dim(scores.shape())),
      divisor(std::move(total)),
      attrs(options),
      target(read(beside_scores(labels))),
      counts(0.0) {
  Term ignored = 0.0;
  ignored.number = attrs.ignore_index;
  counts = comparing("ne", target, ignored);
}

Tensor ClassPicker::beside_scores(const Tensor& values) const {
  return values.rank() == 0 ? values : values.unsqueeze(class_dim);
}

Term ClassPicker::share_of(const Term& value) {
  return where(counts, attrs.reduction == Reduction::mean ? value / read(divisor) : value);
}

FormulaList argmax_formula(const Call& call) { return position_of_extreme(call, Reducer::max); }
FormulaList argmin_formula(const Call& call) { return position_of_extreme(call, Reducer::min); }

FormulaList one_hot_formula(const Call& call) {
  if (call.output().size(-1) > longest_picked_line) return {};
  Picker picker(call.output(), call.output().rank() - 1);
  const Tensor index = call.input(0).unsqueeze(-1);
  picker.write(call.output(), picker.is_at(picker.read(index), index, call, "index"));
  return {std::move(picker.formula)};
}

// A sum would lose the sign of a zero.
FormulaList gather_formula(const Call& call) {
  return picking_one(call, call.input(0), [&](Picker& picker, const Term& is_picked) {
    picker.formula.stands_for_a_lookup = true;
    return reduced(where(is_picked, picker.read(call.input(0)), -HUGE_VAL), picker.line, Reducer::max);
  });
}

FormulaList scatter_formula(const Call& call) {
  return picking_one(call, call.output(), [&](Picker& picker, const Term& is_picked) {
    return where(is_picked, picker.read(call.input(0)), picker.read(call.input(2)));
  });
}

FormulaList scatter_add_formula(const Call& call) {
  return picking_one(call, call.output(), [&](Picker& picker, const Term& is_picked) {
    const Term source = picker.read(call.input(0)), base = call.has_input(2) ? picker.read(call.input(2)) : 0.0;
    return where(is_picked, source + base, base);
  });
}

// The forward op of a loss has reported any bad target.
FormulaList nll_loss_grad_formula(const Call& call) {
  if (call.has_input(2) || !can_pick(call.output(), nll::class_dim(call.output().shape()))) return {};
  ClassPicker picker(call.output(), call.input(1), call.attrs<nll::GradAttributes>().loss,
                     call.has_input(3) ? call.input(3) : Tensor());
  const Term share = picker.share_of(picker.read(picker.beside_scores(call.input(0))));
  picker.write(call.output(), where(picker.is_at(picker.target), 0.0 - share));
  return {std::move(picker.formula)};
}

// A row whose share is 0 may hold anything.
FormulaList cross_entropy_grad_formula(const Call& call) {
  using Slot = slot::CrossEntropyGrad;
  const auto& attrs = call.attrs<CrossEntropyAttrs>();
  const Tensor &logits = call.input(Slot::logits), &totals = call.input(Slot::totals);
  if (call.has_input(Slot::weight) || !can_pick(logits, nll::class_dim(logits.shape()))) return {};
  ClassPicker picker(logits, call.input(Slot::target), attrs.loss, totals.select(0, 0));
  const Term x = picker.read(logits);
  const auto normaliser = [&](int64_t i) {
    const Tensor values = call.input(Slot::normalisers).select(-1, i).view(call.input(Slot::target).shape());
    return converted(picker.read(picker.beside_scores(values)), x.dtype());
  };
  const double spread = attrs.smoothing / static_cast<double>(picker.formula.count(picker.line));
  const Term p = apply("exp", {x - normaliser(0) - normaliser(1)}), slope = spread > 0 ? p - spread : p;
  const Term share = picker.share_of(picker.read(picker.beside_scores(call.input(Slot::dy))));
  const Term gradient = share * where(picker.is_at(picker.target), slope - (1 - attrs.smoothing), slope);
  picker.write(call.output(), where(comparing("ne", share, 0.0), gradient));
  return {std::move(picker.formula)};
}

}  // namespace kiln::detail::sketching
