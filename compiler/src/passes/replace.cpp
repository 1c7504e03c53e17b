// How a Rewriter replaces calls: where the new ones may stand, and how they are recorded.
#include <algorithm>

#include "kiln/autocast.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"
#include "rewriter.h"

namespace kiln::detail {
namespace {

/// Lists the ops that a pass calls.
class Replacement final : public Tracer {
 public:
  void adopt(const std::shared_ptr<Storage>& storage) override { made.push_back(storage); }
  void add(const Call& call) override { calls.push_back(call); }
  Draw next_draw(Device /*device*/) override { fail("a pass must reuse the draw of the call that it replaces"); }

  /// Makes `old` hold the value of `fresh` after the calls.
  void deliver(const Tensor& fresh, const Tensor& old) {
    if (is_same_view(fresh, old)) return;
    if (!can_write_directly(fresh, old)) {
      old.copy_(fresh);
      return;
    }
    // Every handle of the new storage moves, those that the pass has kept among them.
    const Storage* const from = &storage_of(fresh);
    const auto move = [&](const Tensor& tensor, bool /*is_written*/) {
      if (&storage_of(tensor) == from) impl_of(tensor).storage = impl_of(old).storage;
    };
    for (const Call& call : calls) for_each_use(call, move);
    move(fresh, true);
  }

  std::vector<Call> calls;
  std::vector<std::shared_ptr<Storage>> made;

 private:
  bool can_write_directly(const Tensor& fresh, const Tensor& old) const {
    return is_same_layout(fresh, old) && covers_storage(fresh) && covers_storage(old) &&
           std::ranges::count(made, impl_of(fresh).storage) > 0 &&
           std::ranges::none_of(calls, [&](const Call& call) { return uses_storage(call, old); });
  }
};

}  // namespace

// What a step reads keeps it between the other steps that write that; what it writes, between those that use that.
std::optional<int> Rewriter::meeting_place(const std::vector<int>& steps) const {
  int after = -1, before = size();
  const auto narrow = [&](int step, const auto& others, const auto& step_of) {
    const auto is_other = [&](const auto& entry) { return !std::ranges::binary_search(steps, step_of(entry)); };
    const auto here = others.lower_bound(step);
    const auto next = std::find_if(here, others.end(), is_other);
    const auto previous = std::find_if(std::make_reverse_iterator(here), others.rend(), is_other);
    if (next != others.end()) before = std::min(before, step_of(*next));
    if (previous != others.rend()) after = std::max(after, step_of(*previous));
  };
  for (const int step : steps) {
    if (!share_ranges(step, steps.front())) return {};
    for (const Call& call : steps_[step].calls) {
      for_each_use(call, [&](const Tensor& tensor, bool is_written) {
        if (is_written) return narrow(step, uses_of(tensor).steps, [](const auto& use) { return use.first; });
        narrow(step, uses_of(tensor).writers, std::identity());
      });
    }
  }
  const auto end = std::ranges::lower_bound(steps, before);
  if (end == steps.begin() || *std::prev(end) <= after) return {};
  return *std::prev(end);
}

bool Rewriter::loses_a_value(const std::vector<int>& steps, const std::vector<Call>& calls) const {
  std::unordered_set<const Storage*> written;
  for (const Call& call : calls) {
    for_each_use(call, [&](const Tensor& tensor, bool is_written) {
      if (is_written) written.insert(&storage_of(tensor));
    });
  }
  return std::ranges::any_of(steps, [&](int step) {
    const auto is_lost = [&](const Tensor& tensor, bool is_written) {
      if (!is_written || written.contains(&storage_of(tensor))) return false;
      int last = step;  // of the run of these steps that use it
      while (std::ranges::binary_search(steps, next_user(last, tensor))) last = next_user(last, tensor);
      return is_needed(last, tensor);
    };
    return std::ranges::any_of(steps_[step].calls, [&](const Call& call) { return any_use(call, is_lost); });
  });
}

Origin Rewriter::merged_origin(const std::vector<int>& steps) const {
  Origin origin = steps_[steps.front()].origin;
  origin.fused.clear();
  for (const int step : steps) {
    const std::vector<const Op*>& earlier = steps_[step].origin.fused;
    origin.fused.insert(origin.fused.end(), earlier.begin(), earlier.end());
    if (!earlier.empty()) continue;
    for (const Call& call : steps_[step].calls) origin.fused.push_back(&call.op());
  }
  return origin;
}

void Rewriter::credit(int step, int earlier) { steps_[step].origin.fused = merged_origin({earlier, step}).fused; }

// `old` is a copy, since the pass may have taken it from a call that ends here.
// NOLINTNEXTLINE(performance-unnecessary-value-param)
bool Rewriter::replace(std::vector<int> steps, TensorList old, const std::function<TensorList()>& body) {
  std::ranges::sort(steps);
  steps.erase(std::unique(steps.begin(), steps.end()), steps.end());
  const std::optional<int> place = meeting_place(steps);
  if (!place) return false;

  Replacement replacement;
  {
    const TracerScope scope(&replacement);
    const NoGrad no_grad;
    const Autocast no_autocast(std::nullopt);
    const TensorList fresh = body();
    require(fresh.size() == old.size(), "a pass gave ", fresh.size(), " tensors in place of ", old.size());
    for (size_t i = 0; i < old.size(); ++i) {
      if (old[i].defined()) replacement.deliver(fresh[i], old[i]);
    }
  }
  if (loses_a_value(steps, replacement.calls)) return false;

  Origin origin = merged_origin(steps);
  for (const int step : steps) remove(step);
  steps_[*place] = {std::move(replacement.calls), std::move(origin)};
  index(*place);
  for (std::shared_ptr<Storage>& storage : replacement.made) {
    hidden_.insert(storage.get());
    program_.temporaries.push_back(std::move(storage));
  }
  return true;
}

bool Rewriter::replace(std::vector<int> steps, const std::function<void()>& body) {
  return replace(std::move(steps), {}, [&] {
    body();
    return TensorList();
  });
}

}  // namespace kiln::detail
