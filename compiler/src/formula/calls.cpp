// The formulas of the ops that can be fused.
#include <algorithm>
#include <limits>
#include <string_view>

#include "../passes/slots.h"
#include "kiln/detail/cat_pieces.h"
#include "kiln/detail/dispatch.h"
#include "kiln/kernel/builtin_attrs.h"
#include "kiln/kernel/layout.h"
#include "picking.h"

namespace kiln::detail {
namespace {

using namespace sketching;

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

/// A reduction's output, over the positions of its input.
Formula::Array reduced_output(const Formula& formula, const Call& call) {
  const auto& attrs = call.attrs<ReduceAttrs>();
  Layout kept = impl_of(call.output());
  for (int dim = 0; dim < call.input(0).rank(); ++dim) {
    if (!has_dim(attrs.dropped, dim)) continue;
    kept.shape.insert(dim, 1);
    kept.strides.insert(dim, 0);
  }
  return formula.array_of(make_tensor(kept, impl_of(call.output()).storage));
}

/// What a reduction gives: its total, that over its length, or the root of the total of its terms' squares.
enum class Outcome { total, mean, norm };

/// A reduction of a few terms, as in a small pooling or a repeat's gradient, is written out. It then joins anything.
template <Reducer reducer, Outcome outcome = Outcome::total>
FormulaList reduction_formula(const Call& call) {
  constexpr bool is_norm = outcome == Outcome::norm;
  constexpr int64_t most_written_out = 4;
  const auto& attrs = call.attrs<ReduceAttrs>();
  Sketch sketch(call.input(0));
  Formula& formula = sketch.formula;
  const Formula::Array x = formula.array_of(call.input(0));
  const Formula::Array out = reduced_output(formula, call);
  const int64_t length = formula.count(attrs.reduced), divisor = outcome == Outcome::mean ? length : 1;
  const auto term_at = [&](const Formula::Array& entry) {
    const Term value = sketch.read(entry);
    return is_norm ? value * value : value;
  };
  const auto finished = [](const Term& total) { return is_norm ? apply("sqrt", {total}) : total; };
  if (length > most_written_out) {
    const std::optional<DType> dtype = is_norm ? std::nullopt : std::optional(call.output().dtype());
    sketch.write(out, finished(reduced(term_at(x), attrs.reduced, reducer, divisor, dtype)));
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
    total = term == 0 ? term_at(entry) : apply(op, {total, term_at(entry)});
  }
  if (divisor > 1) total = divisor == 3 ? total / 3.0 : total * (1 / static_cast<double>(divisor));
  sketch.write(out, finished(total));
  return {std::move(formula)};
}

/// A large mean is rounded by as much as the values may differ, so what it leaves over is taken off too.
Term centered(const Term& x, Axes row) {
  const Term shifted = x - averaged(x, row);
  return shifted - averaged(shifted, row);
}

Term variance(const Term& deviations, const ReduceAttrs& attrs) {
  const auto length = static_cast<double>(deviations.formula->count(attrs.reduced));
  return reduced(deviations * deviations, attrs.reduced) / std::max(length - attrs.correction, 0.0);
}

Term var_of(const Term& x, const ReduceAttrs& attrs) { return variance(centered(x, attrs.reduced), attrs); }

/// Measured in the largest deviation, the squares can neither overflow nor all vanish.
Term std_of(const Term& x, const ReduceAttrs& attrs) {
  const Term deviations = centered(x, attrs.reduced),
             largest = reduced(apply("abs", {deviations}), attrs.reduced, Reducer::max);
  const Term unit = apply("maximum", {largest, x.dtype() == DType::f64 ? 1e-300 : 1e-37});
  return apply("sqrt", {variance(deviations * (1.0 / unit), attrs)}) * unit;
}

/// The shift is finite, since an infinity minus itself is NaN.
Term logsumexp_of(const Term& x, const ReduceAttrs& attrs) {
  const double most = x.dtype() == DType::f64 ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
  const Term shift = apply("clamp", {reduced(x, attrs.reduced, Reducer::max), -most, most});
  return apply("log", {reduced(apply("exp", {x - shift}), attrs.reduced)}) + shift;
}

template <Term (*statistic)(const Term&, const ReduceAttrs&)>
FormulaList statistic_formula(const Call& call) {
  Sketch sketch(call.input(0));
  sketch.write(reduced_output(sketch.formula, call), statistic(sketch.read(call.input(0)), call.attrs<ReduceAttrs>()));
  return {std::move(sketch.formula)};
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
  const Term input = sketch.read(call.input(Slot::x)), x = attrs.is_centered ? centered(input, row) : input;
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
  const Term leveled = attrs.is_centered ? grad - averaged(grad, row) : grad;
  sketch.write(call.output(Slot::dx), rstd * (leveled - normal * averaged(grad * normal, row)));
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
    {"mean", reduction_formula<Reducer::sum, Outcome::mean>},
    {"amax", reduction_formula<Reducer::max>},
    {"amin", reduction_formula<Reducer::min>},
    {"var", statistic_formula<var_of>},
    {"std", statistic_formula<std_of>},
    {"norm", reduction_formula<Reducer::sum, Outcome::norm>},
    {"logsumexp", statistic_formula<logsumexp_of>},
    {"softmax", softmax_formula<false>},
    {"log_softmax", softmax_formula<true>},
    {"softmax_grad", softmax_grad_formula<false>},
    {"log_softmax_grad", softmax_grad_formula<true>},
    {"layer_norm", row_norm_formula<false>},
    {"rms_norm", row_norm_formula<false>},
    {"layer_norm_grad", row_norm_formula<true>},
    {"rms_norm_grad", row_norm_formula<true>},
    {"argmax", argmax_formula},
    {"argmin", argmin_formula},
    {"one_hot", one_hot_formula},
    {"gather", gather_formula},
    {"scatter", scatter_formula},
    {"scatter_add", scatter_add_formula},
    {"nll_loss_grad", nll_loss_grad_formula},
    {"cross_entropy_grad", cross_entropy_grad_formula},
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
