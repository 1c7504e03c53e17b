// An update reads each gradient anyway, so it can scale it on the way, and write it back only if that changed it.
#include "passes.h"
#include "updates.h"

namespace kiln::detail {
namespace {

/// By step, the updates that are the next to use the clip's gradients, and that take no others. Empty unless they take
/// them all. One that may be skipped will not do, since its gradients are clipped even then.
std::map<int, WeightUpdate> find_updates(const Rewriter& rewriter, int step, const Call& clip) {
  std::map<int, std::unordered_map<const Storage*, Tensor>> by_user;
  for (size_t i = 1; i < clip.inputs().size(); ++i) {
    const Tensor& gradient = clip.input(i);
    if (!by_user[rewriter.next_user(step, gradient)].emplace(&storage_of(gradient), gradient).second) return {};
  }
  std::map<int, WeightUpdate> updates;
  for (auto& [user, gradients] : by_user) {
    std::optional<WeightUpdate> update = update_at(rewriter, user);
    if (!update || update->skip.defined() || update->norm.defined()) return {};
    if (!rewriter.share_ranges(step, user) || !rewriter.is_unchanged(clip.input(0), step, user + 1)) return {};
    if (update->weights.size() != gradients.size()) return {};
    for (const WeightUpdate::Weight& weight : update->weights) {
      if (!is_same_view(weight.gradient, gradients[&storage_of(weight.gradient)])) return {};
    }
    updates.emplace(user, std::move(*update));
  }
  return updates;
}

}  // namespace

void clip_in_update(Rewriter& rewriter) {
  for (int step = 0; step < rewriter.size(); ++step) {
    const Call* const clip = rewriter.call(step);
    const std::optional<double> max_norm = clip != nullptr ? optimizer_hook.max_norm_of(*clip) : std::nullopt;
    if (!max_norm) continue;
    std::map<int, WeightUpdate> updates = find_updates(rewriter, step, *clip);
    for (auto& [user, update] : updates) {
      update.norm = clip->input(0);
      update.max_norm = *max_norm;
      replace_update(rewriter, user, update, clip->op());
    }
    if (!updates.empty()) rewriter.remove(step);
  }
}

}  // namespace kiln::detail
