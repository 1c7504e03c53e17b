// Dropout takes contiguous tensors, since an element's place decides its fate. So channels-last images are copied
// before it, and their gradient is copied back after it.
#include <algorithm>

#include "kiln/detail/transposing_dropout.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// Has the gradients of a relu read its input, which gives the same mask. Returns whether `copy` alone then reads it.
bool free_output(Rewriter& rewriter, const Link& relu, const Link& copy) {
  const Tensor &in = relu->input(0), &out = relu->output();
  if (!is_same_layout(in, out) || !covers_storage(in) || rewriter.is_visible(out) ||
      rewriter.next_writer(relu.step, out) != rewriter.size())
    return false;
  std::vector<int> others = rewriter.readers(relu.step, out);
  std::erase(others, copy.step);
  const bool are_masks = std::ranges::all_of(others, [&](int reader) {
    const Link mask = link_at(rewriter, reader, "relu_grad");
    return mask && !shares_storage(mask->input(slot::ReluGrad::dy), out) &&
           rewriter.is_unchanged(in, relu.step, reader + 1);
  });
  if (!are_masks || shares_storage(in, out)) return false;
  for (const int reader : others) rewriter.redirect(reader, out, in);
  return true;
}

}  // namespace

void fold_copy_before_dropout(Rewriter& rewriter, const Link& dropout) {
  const Link copy = private_source_of(rewriter, dropout, slot::Dropout::x, "copy");
  if (!copy || !suits_transposing_dropout(copy->input(0)) || copy->input(0).dtype() != copy->output().dtype()) return;
  const auto replace = [&](const std::vector<int>& steps, const Tensor& x, bool applies_relu) {
    return rewriter.replace(steps, dropout->outputs(),
                            [&] { return TensorList{dropout_from_channels_last(*dropout.call, x, applies_relu)}; });
  };
  const Link relu = source_of(rewriter, copy, 0, "relu");
  if (relu && free_output(rewriter, relu, copy) && replace({relu.step, copy.step, dropout.step}, relu->input(0), true))
    return;
  replace({copy.step, dropout.step}, copy->input(0), false);
}

void fold_copy_after_dropout(Rewriter& rewriter, const Link& copy) {
  const Link dropout = private_source_of(rewriter, copy, 0, "dropout");
  if (!dropout) return;
  const Tensor& out = copy->output();
  if (!suits_transposing_dropout(out) || !covers_storage(out) || out.dtype() != dropout->output().dtype()) return;
  const auto replace = [&](const std::vector<int>& steps, const Tensor& old, const Tensor& y) {
    return rewriter.replace(steps, {old}, [&] { return TensorList{dropout_to_channels_last(*dropout.call, y)}; });
  };
  const Link mask = link_at(rewriter, rewriter.next_user(copy.step, out), "relu_grad");
  if (private_source_of(rewriter, mask, slot::ReluGrad::dy, "copy").step == copy.step) {
    const Tensor& y = mask->input(slot::ReluGrad::y);
    const bool lie_alike = is_same_layout(y, out) && !shares_storage(y, out) && is_same_layout(mask->output(), out);
    if (lie_alike && replace({dropout.step, copy.step, mask.step}, mask->output(), y)) return;
  }
  replace({dropout.step, copy.step}, out, {});
}

}  // namespace kiln::detail
