// dy = a 16-bit gradient in f32;  dx = the normalisation's gradient;  sum = dx + addend;  cast = sum in 16 bits;
// and the sums down its columns, which are the gradient of the bias in the layer before.
#include <algorithm>

#include "column_sum.h"
#include "kiln/detail/row_norm.h"
#include "passes.h"
#include "row_norm_parts.h"

namespace kiln::detail {
namespace {

/// The call that stands for the steps taken in so far.
struct JoinedCall {
  std::vector<int> steps;
  TensorList inputs, outputs;

  /// Takes in a step that reads `operand`, which becomes input `index`.
  bool join(const Rewriter& rewriter, int step, size_t index, const Tensor& operand) {
    TensorList wider = inputs;
    wider[index] = reshaped(operand, inputs[0].shape());
    if (!can_join(rewriter, steps, step, wider)) return false;
    inputs = std::move(wider);
    steps.push_back(step);
    return true;
  }
};

void join_widening(const Rewriter& rewriter, int step, JoinedCall& joined) {
  const Tensor dy = joined.inputs[2];
  const int before = rewriter.last_writer(step, dy);
  const Link cast = plain_link_at(rewriter, before, "copy");
  if (cast && is_same_whole(cast->output(), dy) && is_narrowing(dy.dtype(), cast->input(0).dtype()) &&
      rewriter.only_reader(before, dy) == step) {
    joined.join(rewriter, before, 2, cast->input(0));
  }
}

void join_add(const Rewriter& rewriter, int step, JoinedCall& joined) {
  const Tensor dx = joined.outputs[0];
  const int after = rewriter.only_reader(step, dx).value_or(-1);
  const Link add = plain_link_at(rewriter, after, "add");
  if (!add) return;
  const size_t own = is_same_whole(add->input(0), dx) ? 0 : 1;
  const Tensor& addend = add->input(1 - own);
  if (!is_same_whole(add->input(own), dx) || addend.dtype() != dx.dtype() || add->output().dtype() != dx.dtype())
    return;
  if (joined.join(rewriter, after, 3, addend)) joined.outputs[0] = add->output();
}

/// Takes in the sum down the columns of `summed`, if it has the norm's rows.
bool join_column_sum(const Rewriter& rewriter, JoinedCall& joined, const Tensor& summed) {
  const std::optional<SumDownColumns> sum = find_column_sum(rewriter, std::ranges::max(joined.steps), summed);
  if (!sum || sum->result.numel() != joined.outputs[1].numel()) return false;
  std::vector<int> steps = joined.steps;
  for (const int step : sum->steps) {
    if (!can_join(rewriter, steps, step, joined.inputs)) return false;
    steps.push_back(step);
  }
  joined.steps = std::move(steps);
  joined.outputs.insert(joined.outputs.begin() + 3, sum->result);
  return true;
}

void fuse(Rewriter& rewriter, int step, const Call& gradient) {
  if (!is_whole(gradient.output())) return;
  RowNormAttrs attrs = gradient.attrs<RowNormAttrs>();
  JoinedCall joined{{step}, gradient.inputs(), gradient.outputs()};
  joined.inputs.resize(4);
  join_widening(rewriter, step, joined);
  join_add(rewriter, step, joined);
  if (const std::optional<int> after = find_narrowing(rewriter, joined.steps, joined.outputs[0], joined.inputs)) {
    joined.steps.push_back(*after);
    joined.outputs.push_back(rewriter.call(*after)->output());
    attrs.casts = true;
    attrs.cast_dtype = joined.outputs.back().dtype();
  }
  attrs.sums_columns =
      attrs.wants_parameters && join_column_sum(rewriter, joined, Tensor(joined.outputs[attrs.casts ? 3 : 0]));
  if (joined.steps.size() > 1)
    replace_by_call(rewriter, joined.steps, joined.outputs, "fused_row_norm_grad", joined.inputs, attrs);
}

}  // namespace

void fuse_row_norm_grads(Rewriter& rewriter) {
  for (int step = 0; step < rewriter.size(); ++step) {
    for (const char* const op : {"layer_norm_grad", "rms_norm_grad"}) {
      if (const Call* const gradient = rewriter.call(step, op)) fuse(rewriter, step, *gradient);
    }
  }
}

}  // namespace kiln::detail
