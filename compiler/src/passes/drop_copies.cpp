#include "passes.h"

namespace kiln::detail {
namespace {

/// Whether the copy's output is its input's storage again, byte for byte.
bool is_duplicate(const Tensor& from, const Tensor& to) {
  return is_same_layout(from, to) && covers_storage(from) && covers_storage(to) && !shares_storage(from, to);
}

/// Has the call that made `from`, for this copy alone, write `to` instead.
void write_in_place_of_copy(Rewriter& rewriter, int step, const Tensor& from, const Tensor& to) {
  if (storage_of(to).has_memory()) return;  // it is the user's, and a call that fails must not leave it half written
  const std::optional<Producer> made = rewriter.producer(step, from);
  if (!made || rewriter.only_reader(made->step, from) != step) return;
  if (rewriter.next_user(made->step - 1, to) != step) return;
  for (const Tensor& input : rewriter.call(made->step)->inputs()) {
    if (input.defined() && shares_storage(input, from)) return;
  }
  rewriter.remove(step);
  rewriter.redirect(made->step, from, to);
}

}  // namespace

void drop_copies(Rewriter& rewriter) {
  for (int step = 0; step < rewriter.size(); ++step) {
    const Call* const copy = rewriter.call(step, "copy");
    if (copy == nullptr) continue;
    const Tensor from = copy->input(0), to = copy->output();
    if (is_duplicate(from, to) && !rewriter.bypass(step, to, from)) write_in_place_of_copy(rewriter, step, from, to);
  }
}

}  // namespace kiln::detail
