#include "kiln/detail/formula.h"
#include "passes.h"

namespace kiln::detail {
namespace {

bool fills_with_zero(const Call& call) {
  const std::optional<Formula> formula = formula_of(call);
  return formula && formula->nodes.front().numbers[0].as<double>() == 0 && covers_storage(call.input(0));
}

/// The other operand of a sum of `zeros` and a tensor that is like the result; undefined for any other sum.
Tensor added_to(const Tensor& zeros, const Call& add) {
  for (size_t i = 0; i < 2; ++i) {
    const Tensor& other = add.inputs()[1 - i];
    if (!is_same_view(add.inputs()[i], zeros) || !other.defined() || shares_storage(other, zeros)) continue;
    if (other.shape() == add.output().shape() && other.dtype() == add.output().dtype()) return other;
  }
  return {};
}

}  // namespace

// The copy that is left keeps the sign of a -0, which the sum would lose.
void drop_zeroing(Rewriter& rewriter) {
  for (int step = 0; step < rewriter.size(); ++step) {
    const Call* const fill = rewriter.call(step, "fill");
    if (fill == nullptr || !fills_with_zero(*fill)) continue;
    const Tensor zeros = fill->input(0);
    const int next = rewriter.next_user(step, zeros);
    const Call* const add = rewriter.call(next, "add");
    const Tensor addend = add != nullptr ? added_to(zeros, *add) : Tensor();
    if (!addend.defined()) continue;
    const Tensor total = add->output();
    const auto copy = [&] {
      total.copy_(addend);
      return TensorList();
    };
    if (rewriter.replace({next}, {}, copy) && !rewriter.is_needed(step, zeros)) rewriter.remove(step);
  }
}

}  // namespace kiln::detail
