// Work that an optimizer's call does on its way through the weights.
#include <algorithm>

#include "kiln/detail/gradient_ops.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// Puts `update`, which also does the work of `op`, in place of the call that it was taken from.
void replace_update(Rewriter& rewriter, int step, const WeightUpdate& update, const Op& op) {
  const bool is_replaced = rewriter.replace({step}, [&] { update.call(update); });
  require(is_replaced, "an update must write all that it wrote before");
  rewriter.credit(step, op);
}

/// By step, the updates that are the next to use the clip's gradients, and that take no others. Empty unless they take
/// them all. One that may be skipped will not do, since its gradients are clipped even then.
std::map<int, WeightUpdate> find_updates(const Rewriter& rewriter, int step, const Call& clip) {
  std::map<int, std::unordered_map<const Storage*, Tensor>> by_user;
  for (size_t i = slot::ClipNorm::first_gradient; i < clip.inputs().size(); ++i) {
    const Tensor& gradient = clip.input(i);
    if (!by_user[rewriter.next_user(step, gradient)].emplace(&storage_of(gradient), gradient).second) return {};
  }
  std::map<int, WeightUpdate> updates;
  for (auto& [user, gradients] : by_user) {
    std::optional<WeightUpdate> update = update_at(rewriter, user);
    if (!update || update->skip.defined() || update->norm.defined()) return {};
    if (!rewriter.share_ranges(step, user) || !rewriter.is_unchanged(clip.input(slot::ClipNorm::norm), step, user + 1))
      return {};
    if (update->weights.size() != gradients.size()) return {};
    for (const WeightUpdate::Weight& weight : update->weights) {
      if (!is_same_view(weight.gradient, gradients[&storage_of(weight.gradient)])) return {};
    }
    updates.emplace(user, std::move(*update));
  }
  return updates;
}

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
  if (rewriter.last_writer(update, weight) >= 0 || !rewriter.is_left_alone(update, weight)) return {};
  for (int step = rewriter.next_user(-1, weight); step < update; step = rewriter.next_user(step, weight)) {
    const Link cast = link_at(rewriter, step, "copy");
    if (!cast || !is_flat_cast(*cast.call)) continue;
    const Tensor& copy = cast->output();
    const bool is_only_read = rewriter.is_new_at(step, copy) && rewriter.is_left_alone(step, copy);
    if (is_only_read && !rewriter.is_visible(copy) && rewriter.next_user(update - 1, copy) == rewriter.size())
      return step;
  }
  return {};
}

}  // namespace

std::optional<WeightUpdate> update_at(const Rewriter& rewriter, int step) {
  if (rewriter.call(step) == nullptr) return {};
  std::optional<WeightUpdate> update = weight_update_of(*rewriter.call(step));
  std::unordered_set<const Storage*> seen;
  const auto is_apart = [&](const WeightUpdate::Weight& weight) {
    return seen.insert(&storage_of(weight.value)).second && seen.insert(&storage_of(weight.gradient)).second;
  };
  return update && std::ranges::all_of(update->weights, is_apart) ? update : std::nullopt;
}

// An update reads each gradient anyway, so it can scale it on the way, and write it back only if that changed it.
void clip_in_update(Rewriter& rewriter, const Link& clip) {
  std::map<int, WeightUpdate> updates = find_updates(rewriter, clip.step, *clip.call);
  for (auto& [user, update] : updates) {
    update.norm = clip->input(slot::ClipNorm::norm);
    update.max_norm = clip->attrs<optim::gradients::ClipNorm>().max_norm;
    replace_update(rewriter, user, update, clip->op());
  }
  if (!updates.empty()) rewriter.remove(clip.step);
}

// Mixed precision begins each step by casting the weights that the step before has just written. The update has those
// in registers, so it writes the copies too, and the plan keeps them for its next replay: see `KeptCopy`.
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
