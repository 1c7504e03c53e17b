// sum = x + addend;  y = normalize(sum);  cast = y in 16 bits
#include "kiln/detail/row_norm.h"
#include "passes.h"
#include "row_norm_parts.h"

namespace kiln::detail {
namespace {

/// The inputs with the add's operands in place of their sum, unless the add does more than widen one of them.
std::optional<TensorList> with_operands(TensorList inputs, const Call& add) {
  const Tensor sum = inputs[0];
  if (!is_same_whole(add.output(), sum)) return {};
  const size_t wide = add.input(0).dtype() == sum.dtype() ? 0 : 1;
  const Tensor &x = add.input(wide), &addend = add.input(1 - wide);
  if (x.dtype() != sum.dtype() || (addend.dtype() != x.dtype() && !is_narrowing(x.dtype(), addend.dtype()))) return {};
  inputs[0] = reshaped(x, sum.shape());
  inputs[3] = reshaped(addend, sum.shape());
  return inputs;
}

void fuse(Rewriter& rewriter, int step, const Call& norm) {
  const Tensor& y = norm.output();
  if (!is_whole(y)) return;
  RowNormAttrs attrs = norm.attrs<RowNormAttrs>();
  TensorList inputs = norm.inputs(), old;
  inputs.resize(4);
  std::vector<int> steps = {step};

  const int before = rewriter.last_writer(step, inputs[0]);
  if (const Link add = plain_link_at(rewriter, before, "add")) {
    const std::optional<TensorList> operands = with_operands(inputs, *add.call);
    if (operands && can_join(rewriter, steps, before, *operands)) {
      inputs = *operands;
      steps.push_back(before);
      old.push_back(add->output());
    }
  }
  if (const std::optional<int> after = find_narrowing(rewriter, steps, y, inputs)) {
    steps.push_back(*after);
    old.push_back(rewriter.call(*after)->output());
    attrs.casts = true;
    attrs.cast_dtype = old.back().dtype();
    attrs.wants_y = rewriter.only_reader(step, y) != after;
  }
  if (attrs.wants_y) old.insert(old.begin(), y);
  if (steps.size() > 1) replace_by_call(rewriter, steps, old, "fused_row_norm", inputs, attrs);
}

}  // namespace

void fuse_row_norms(Rewriter& rewriter) {
  for (int step = 0; step < rewriter.size(); ++step) {
    for (const char* const op : {"layer_norm", "rms_norm"}) {
      if (const Call* const norm = rewriter.call(step, op)) fuse(rewriter, step, *norm);
    }
  }
}

}  // namespace kiln::detail
