#include "row_call.h"

#include <algorithm>

#include "../formula/sketch.h"
#include "kiln/detail/dispatch.h"
#include "kiln/detail/index_ops.h"
#include "kiln/detail/nll_loss_grad.h"
#include "kiln/ops.h"

namespace kiln::detail {
namespace {

using namespace sketching;

std::optional<RowFormula> with_rows_first(Formula formula, int64_t rows) {
  if (formula.count() % rows != 0 || formula.count() / rows > most_region_columns) return {};
  int axis = 0;
  for (int64_t left = rows; left > 1; left /= formula.sizes[axis++]) {
    const int64_t size = formula.sizes[axis];
    if (std::max(size, left) % std::min(size, left) != 0 || formula.sizes.rank() == max_rank) return {};
    if (size > left) formula.split_axis(axis, size / left);
  }
  return RowFormula{std::move(formula), (1U << axis) - 1};
}

std::optional<RowCall> row_product(Product product, int64_t rows) {
  const Tensor &left = product.left, &right = product.right;
  const bool is_gpu = right.device().is_cuda();
  if (right.dtype() == DType::f32 ? is_gpu && !allow_tf32() : !is_gpu || right.dtype() == DType::f64) return {};
  const bool is_outer = left.size(1) == rows && (left.size(0) != rows || is_transposed(left));
  if (is_outer ? product.bias.defined() : left.size(0) != rows) return {};
  if (std::max(left.size(is_outer ? 0 : 1), right.size(1)) > most_region_columns) return {};
  const auto is_dense_along = [&](int dim) { return right.size(dim) == 1 || right.stride(dim) == 1; };
  if (!is_outer && !is_dense_along(0) && !is_dense_along(1)) return {};
  return RowCall{std::move(product), is_outer};
}

// The ops that pick one column of each row are written with a mask. That is wasteful, and so only for a region.

Term comparing(std::string_view op, const Term& a, const Term& b) {
  Node node = functor_node(&find_op(op), DType::i64, DType::boolean, false);
  node.operands = {a.node, b.node};
  node.numbers[1] = b.number;
  return {a.formula, a.formula->add(std::move(node))};
}

/// `value` where the condition holds, and 0 elsewhere.
Term masked(const Term& condition, const Term& value) {
  return apply("where", {converted(condition, value.dtype()), value, 0.0});
}

struct Picker : Sketch {
  /// The index has one column.
  Picker(const Tensor& rows, const Tensor& picked) : Sketch(rows), index(read(picked)), row(1U << (rows.rank() - 1)) {
    Strides strides = Strides::filled(rows.rank(), 0);
    strides[-1] = 1;
    is_picked = comparing("eq", index, {&formula, formula.add({Node::Kind::load, DType::i64, {{}, 0, strides}})});
  }

  Term index, is_picked = 0.0;
  Axes row;
};

/// The index is checked if it has a name.
std::optional<RowCall> picking_call(const Call& call, Picker& picker, int64_t rows, const char* index_name = nullptr) {
  std::optional<RowFormula> formula = with_rows_first(std::move(picker.formula), rows);
  if (!formula || formula->columns() != picker.row) return {};
  RowCall result{.formulas = {std::move(*formula)}};
  if (index_name != nullptr) result.check.emplace(RowCall::Check{picker.index.node, IndexError(call, index_name)});
  return result;
}

std::optional<RowCall> row_gather(const Call& call, int64_t rows, bool scatters) {
  const Tensor &index = call.input(1), &wide = scatters ? call.output() : call.input(0);
  if (call.attrs<SelectAttrs>().dim != wide.rank() - 1 || index.size(-1) != 1 || !is_floating(wide.dtype())) return {};
  Picker picker(wide, index);
  const Term kept = masked(picker.is_picked, picker.read(call.input(0)));
  picker.write(call.output(), !scatters           ? reduced(kept, picker.row)
                              : call.has_input(2) ? picker.read(call.input(2)) + kept
                                                  : kept);
  return picking_call(call, picker, rows, "index");
}

/// A loss of classes with no weights, or its gradient. The headers of those ops have the maths.
struct ClassPicker : Picker {
  ClassPicker(const Tensor& scores, Tensor labels, const NllLossAttrs& options, Tensor total)
      : Picker(scores, labels.unsqueeze(1)), target(std::move(labels)), divisor(std::move(total)), attrs(options) {
    Term ignored = 0.0;
    ignored.number = attrs.ignore_index;
    counts = comparing("ne", index, ignored);
  }

  static Tensor as_column(const Tensor& loss) { return loss.rank() == 0 ? loss : loss.unsqueeze(1); }
  Term share_of(const Term& value) { return attrs.reduction == Reduction::mean ? value / read(divisor) : value; }

  std::optional<RowCall> gradient_call(const Call& call, int64_t rows, const Term& slope) {
    write(call.output(), masked(counts, share_of(read(as_column(call.input(0)))) * slope));
    return picking_call(call, *this, rows);
  }

  /// The divisor is found first, since the gradient needs it in every row.
  std::optional<RowCall> loss_call(const Call& call, int64_t rows, const Term& loss) {
    const Term share = masked(counts, share_of(loss));
    write(as_column(call.output(0)), attrs.reduction == Reduction::none ? share : reduced(share, 1));
    index = masked(counts, index);
    std::optional<RowCall> result = picking_call(call, *this, rows, "target");
    if (!result) return {};
    result->prepared_from = target;
    result->preparations.emplace_back([labels = target, total = divisor, options = attrs] {
      options.reduction == Reduction::mean ? total.copy_(sum(labels != options.ignore_index)) : total.fill_(1);
    });
    return result;
  }

  Tensor target, divisor;
  NllLossAttrs attrs;
  Term counts = 0.0;
};

std::optional<RowCall> row_nll_loss(const Call& call, int64_t rows, bool is_gradient) {
  const Tensor& scores = is_gradient ? call.output() : call.input(0);
  if (scores.rank() != 2 || call.has_input(2)) return {};
  if (is_gradient) {
    ClassPicker picker(scores, call.input(1), call.attrs<nll::GradAttributes>().loss,
                       call.has_input(3) ? call.input(3) : Tensor());
    return picker.gradient_call(
        call, rows, masked(picker.is_picked, converted(picker.is_picked, compute_dtype(scores.dtype())) * -1.0));
  }
  ClassPicker picker(scores, call.input(1), call.attrs<NllLossAttrs>(), call.output(1));
  return picker.loss_call(call, rows, reduced(masked(picker.is_picked, picker.read(scores)), picker.row) * -1.0);
}

std::optional<RowCall> row_cross_entropy(const Call& call, int64_t rows, bool is_gradient) {
  const auto& attrs = call.attrs<CrossEntropyAttrs>();
  const Tensor& logits = call.input(is_gradient ? 3 : 0);
  if (logits.rank() != 2 || call.has_input(2) || attrs.smoothing == 1) return {};
  const Tensor& totals = is_gradient ? call.input(4) : call.output(1);
  const Tensor normalisers = (is_gradient ? call.input(5) : call.output(2)).select(1, 0);
  const Tensor maxima = normalisers.select(2, 0), log_sums = normalisers.select(2, 1);
  if (totals.dtype() != compute_dtype(logits.dtype()) || normalisers.dtype() != totals.dtype()) return {};

  const double smoothing = attrs.smoothing, classes = static_cast<double>(logits.size(1));
  ClassPicker picker(logits, call.input(1), attrs.loss, totals.select(0, 0));
  const Term x = picker.read(logits);
  const Term max = is_gradient ? picker.read(maxima) : reduced(x, picker.row, Reducer::max);
  const Term log_sum =
      is_gradient ? picker.read(log_sums) : apply("log", {reduced(apply("exp", {x - max}), picker.row)});
  const Term logs = x - max - log_sum;
  if (is_gradient) {
    const Term one_hot = converted(picker.is_picked, x.dtype());
    const Term wanted = smoothing > 0 ? one_hot * (1 - smoothing) + smoothing / classes : one_hot;
    return picker.gradient_call(call, rows, apply("exp", {logs}) - wanted);
  }
  Term loss = reduced(masked(picker.is_picked, logs), picker.row) * (smoothing - 1);
  if (smoothing > 0) loss = loss - reduced(logs, picker.row) * (smoothing / classes);
  picker.write(maxima, masked(picker.counts, max));
  picker.write(log_sums, masked(picker.counts, log_sum));
  std::optional<RowCall> result = picker.loss_call(call, rows, loss);
  if (result) result->preparations.emplace_back([=] { totals.select(0, 1).fill_(smoothing > 0 ? classes : 0); });
  return result;
}

}  // namespace

std::optional<RowCall> row_call_at(const Rewriter& rewriter, int step, int64_t rows) {
  const Call* const call = rewriter.call(step);
  const auto is_awkward = [&](const Tensor& tensor, bool /*is_written*/) {  // the kernel counts elements in 32 bits
    return tensor.numel() == 0 || tensor.device() != call->device() ||
           storage_of(tensor).bytes() / size_of(tensor.dtype()) > INT32_MAX;
  };
  if (call == nullptr || any_use(*call, is_awkward)) return {};

  const std::string& op = call->op().name();
  if (op == "gather" || op == "scatter_add") return row_gather(*call, rows, op != "gather");
  if (op == "nll_loss" || op == "nll_loss_grad") return row_nll_loss(*call, rows, op != "nll_loss");
  if (op == "cross_entropy" || op == "cross_entropy_grad") return row_cross_entropy(*call, rows, op != "cross_entropy");
  if (std::optional<Product> product = product_at(rewriter, step); product && product->left.defined())
    return row_product(std::move(*product), rows);
  RowCall result;
  for (Formula& formula : formulas_of(*call)) {
    std::optional<RowFormula> by_rows = with_rows_first(std::move(formula), rows);
    if (!by_rows) return {};
    result.formulas.push_back(std::move(*by_rows));
  }
  return result.formulas.empty() ? std::nullopt : std::optional(std::move(result));
}

}  // namespace kiln::detail
