#include "row_call.h"

#include <algorithm>

#include "../formula/picking.h"
#include "kiln/detail/dispatch.h"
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

/// The loss of each row, given by `loss(is_target)`, and their total. A mean's divisor is found before the region,
/// since the gradient needs it in every row. So only a region can do all this as a formula.
std::optional<RowCall> loss_call(const Call& call, int64_t rows, ClassPicker& picker,
                                 const std::function<Term(const Term&)>& loss) {
  const Tensor &target = call.input(slot::CrossEntropy::target), &total = picker.divisor;
  const Term is_target =
      picker.is_at(where(picker.counts, picker.target), picker.beside_scores(target), call, "target");
  const Term share = picker.share_of(loss(is_target));
  picker.write(picker.beside_scores(call.output(0)),
               picker.attrs.reduction == Reduction::none ? share : reduced(share, 1));
  std::optional<RowFormula> formula = with_rows_first(std::move(picker.formula), rows);
  if (!formula || formula->columns() != picker.line) return {};
  const auto find_divisor = [target, total, options = picker.attrs] {
    options.reduction == Reduction::mean ? total.copy_(sum(target != options.ignore_index)) : total.fill_(1);
  };
  return RowCall{.formulas = {std::move(*formula)}, .preparations = {find_divisor}, .prepared_from = target};
}

std::optional<RowCall> row_nll_loss(const Call& call, int64_t rows) {
  const Tensor& scores = call.input(0);
  if (scores.rank() != 2 || call.has_input(2)) return {};
  ClassPicker picker(scores, call.input(1), call.attrs<NllLossAttrs>(), call.output(1));
  return loss_call(call, rows, picker, [&](const Term& is_target) {
    return reduced(where(is_target, picker.read(scores)), picker.line) * -1.0;
  });
}

std::optional<RowCall> row_cross_entropy(const Call& call, int64_t rows) {
  const auto& attrs = call.attrs<CrossEntropyAttrs>();
  const Tensor &logits = call.input(0), &totals = call.output(1);
  if (logits.rank() != 2 || call.has_input(2) || attrs.smoothing == 1) return {};
  const double smoothing = attrs.smoothing, classes = static_cast<double>(logits.size(1));
  ClassPicker picker(logits, call.input(1), attrs.loss, totals.select(0, 0));
  const Term x = picker.read(logits), max = reduced(x, picker.line, Reducer::max);
  const Term log_sum = apply("log", {reduced(apply("exp", {x - max}), picker.line)}), logs = x - max - log_sum;
  const Tensor normalisers = call.output(2).select(1, 0);
  picker.write(normalisers.select(2, 0), where(picker.counts, max));
  picker.write(normalisers.select(2, 1), where(picker.counts, log_sum));
  std::optional<RowCall> result = loss_call(call, rows, picker, [&](const Term& is_target) {
    const Term loss = reduced(where(is_target, logs), picker.line) * (smoothing - 1);
    return smoothing > 0 ? loss - reduced(logs, picker.line) * (smoothing / classes) : loss;
  });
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
  if (op == "nll_loss") return row_nll_loss(*call, rows);
  if (op == "cross_entropy") return row_cross_entropy(*call, rows);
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
