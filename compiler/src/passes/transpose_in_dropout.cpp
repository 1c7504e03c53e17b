// Dropout takes contiguous tensors, since an element's place decides its fate. So channels-last images are copied
// before it, and their gradient is copied back after it.
#include <algorithm>

#include "kiln/detail/transposing_dropout.h"
#include "links.h"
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
    return mask && !shares_storage(mask->input(1), out) && rewriter.is_unchanged(in, relu.step, reader + 1);
  });
  if (!are_masks || shares_storage(in, out)) return false;
  for (const int reader : others) rewriter.redirect(reader, out, in);
  return true;
}

void absorb_copy_before(Rewriter& rewriter, const Link& dropout) {
  const Link copy = private_source_of(rewriter, dropout, 0, "copy");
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

void absorb_copy_after(Rewriter& rewriter, const Link& copy) {
  const Link dropout = private_source_of(rewriter, copy, 0, "dropout");
  if (!dropout) return;
  const Tensor& out = copy->output();
  if (!suits_transposing_dropout(out) || !covers_storage(out) || out.dtype() != dropout->output().dtype()) return;
  const auto replace = [&](const std::vector<int>& steps, const Tensor& old, const Tensor& y) {
    return rewriter.replace(steps, {old}, [&] { return TensorList{dropout_to_channels_last(*dropout.call, y)}; });
  };
  const Link mask = link_at(rewriter, rewriter.next_user(copy.step, out), "relu_grad");
  if (private_source_of(rewriter, mask, 1, "copy").step == copy.step && is_same_layout(mask->input(0), out) &&
      !shares_storage(mask->input(0), out) && is_same_layout(mask->output(), out) &&
      replace({dropout.step, copy.step, mask.step}, mask->output(), mask->input(0)))
    return;
  replace({dropout.step, copy.step}, out, {});
}

}  // namespace

void transpose_in_dropout(Rewriter& rewriter) {
  for (int step = 0; step < rewriter.size(); ++step) {
    absorb_copy_before(rewriter, link_at(rewriter, step, "dropout"));
    absorb_copy_after(rewriter, link_at(rewriter, step, "copy"));
  }
}

}  // namespace kiln::detail
