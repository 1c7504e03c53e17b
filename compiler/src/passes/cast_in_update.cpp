// Mixed precision begins each step by casting the weights that the step before has just written. The update has those
// in registers, so it writes the copies too, and the plan keeps them for its next replay: see `KeptCopy`.
#include "passes.h"
#include "updates.h"

namespace kiln::detail {
namespace {

/// Whether the call turns a whole storage into another of 16-bit floats, with each element at the same place.
bool is_flat_cast(const Call& copy) {
  const Tensor &from = copy.input(0), &to = copy.output();
  return (to.dtype() == DType::bf16 || to.dtype() == DType::f16) && covers_storage(from) && covers_storage(to) &&
         is_same_layout(from,
                        make_tensor({to.shape(), to.strides(), 0, DType::f32, to.device()}, impl_of(from).storage));
}

/// A step that casts the weight as the replay finds it, into a temporary that is only read, and only before `update`.
/// That must be the weight's one writer, so that both stay equal if it is skipped.
std::optional<int> find_cast(const Rewriter& rewriter, int update, const Tensor& weight) {
  if (weight.numel() == 0 || !storage_of(weight).has_memory() || !covers_storage(weight)) return {};
  if (rewriter.last_writer(update, weight) >= 0 || rewriter.next_writer(update, weight) < rewriter.size()) return {};
  for (int step = rewriter.next_user(-1, weight); step < update; step = rewriter.next_user(step, weight)) {
    const Call* const cast = rewriter.call(step, "copy");
    if (cast == nullptr || !is_flat_cast(*cast)) continue;
    const Tensor& copy = cast->output();
    const bool is_only_read =
        rewriter.next_user(-1, copy) == step && rewriter.next_writer(step, copy) == rewriter.size();
    if (is_only_read && !rewriter.is_visible(copy) && rewriter.next_user(update - 1, copy) == rewriter.size())
      return step;
  }
  return {};
}

}  // namespace

void cast_in_update(Rewriter& rewriter) {
  for (int step = 0; step < rewriter.size(); ++step) {
    std::optional<WeightUpdate> update = update_at(rewriter, step);
    if (!update) continue;
    std::optional<DType> dtype;
    for (WeightUpdate::Weight& weight : update->weights) {
      const std::optional<int> cast = find_cast(rewriter, step, weight.value);
      if (!cast) continue;
      const Tensor copy = rewriter.call(*cast)->output();
      if (dtype && dtype != copy.dtype()) continue;
      dtype = copy.dtype();
      weight.copy =
          make_tensor({weight.value.shape(), weight.value.strides(), 0, *dtype, copy.device()}, impl_of(copy).storage);
      rewriter.remove(*cast);
      rewriter.keep({weight.value, weight.copy});
    }
    if (dtype) replace_update(rewriter, step, *update, find_op("copy"));
  }
}

}  // namespace kiln::detail
