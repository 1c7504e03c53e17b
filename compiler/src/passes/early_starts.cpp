// A lane runs its calls in the order of the list. So a call that could run beside much of the step must also stand
// early.
#include <algorithm>

#include "kiln/detail/weight_update.h"
#include "passes.h"

namespace kiln::detail {
namespace {

bool is_sort(const Call& call) { return call.op().name() == "sort_index"; }

/// Moves a call up to the last that it must follow.
void move_up(Program& program, ptrdiff_t own) {
  std::vector<Call>& calls = program.calls;
  std::unordered_map<const Storage*, bool> writes;
  for_each_use(calls[own], [&](const Tensor& tensor, bool is_written) { writes[&storage_of(tensor)] |= is_written; });
  const auto conflicts = [&](const Tensor& tensor, bool is_written) {
    const auto found = writes.find(&storage_of(tensor));
    return found != writes.end() && (is_written || found->second);
  };
  const auto must_follow = [&](ptrdiff_t other) {
    return any_use(calls[other], conflicts) || program.origins[other].ranges != program.origins[own].ranges;
  };
  ptrdiff_t place = own;
  while (place > 0 && !must_follow(place - 1)) --place;
  while (place < own && is_sort(calls[place])) ++place;  // those are needed sooner
  std::rotate(calls.begin() + place, calls.begin() + own, calls.begin() + own + 1);
  std::rotate(program.origins.begin() + place, program.origins.begin() + own, program.origins.begin() + own + 1);
}

/// Makes an update of each group of weights that the backward pass has done with.
void split_update(Rewriter& rewriter, int step, const WeightUpdate& update) {
  constexpr int64_t worth_a_launch = 1 << 20;  // elements
  constexpr int calls_to_run_beside = 12;
  std::multimap<int, WeightUpdate::Weight> by_last_use;
  for (const WeightUpdate::Weight& weight : update.weights) {
    int last = -1;
    for (const Tensor& part : {weight.value, weight.gradient, weight.copy}) {
      while (part.defined() && rewriter.next_user(last, part) < step) last = rewriter.next_user(last, part);
    }
    by_last_use.emplace(last, weight);
  }
  std::vector<std::vector<WeightUpdate::Weight>> groups(1);
  int64_t elements = 0;
  for (const auto& [last, weight] : by_last_use) {
    groups.back().push_back(weight);
    elements += weight.value.numel();
    if (elements < worth_a_launch || last + calls_to_run_beside > by_last_use.rbegin()->first) continue;
    groups.emplace_back();
    elements = 0;
  }
  if (groups.size() == 1) return;
  rewriter.replace({step}, [&] {
    WeightUpdate part = update;
    for (auto& group : groups) {
      part.weights = std::move(group);
      part.call(part);
    }
  });
}

}  // namespace

// Clipping and a loss scaler need all gradients before any weight changes.
void start_calls_early(Program& program) {
  Rewriter rewriter(program);
  for (int step = 0; step < rewriter.size(); ++step) {
    const std::optional<WeightUpdate> update = update_at(rewriter, step);
    if (update && update->lr.device().is_cuda() && !update->skip.defined() && !update->norm.defined())
      split_update(rewriter, step, *update);
  }
  std::move(rewriter).finish();
  for (ptrdiff_t own = 0; own < std::ssize(program.calls); ++own) {
    const Call& call = program.calls[own];
    if (call.device().is_cuda() && (is_sort(call) || weight_update_of(call))) move_up(program, own);
  }
}

}  // namespace kiln::detail
