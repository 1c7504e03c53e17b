// Every choice here depends on counts and sizes, and never on a timing, so that a run repeats bit for bit.
#include "plan_store.h"

#include <algorithm>
#include <numeric>

#include "passes/passes.h"

namespace kiln::detail {
namespace {

/// The plans' own records and graphs may take this much of the host's memory. Their tensors share one arena.
constexpr size_t most_host_bytes = size_t{256} << 20;
constexpr size_t host_bytes_of_plan = size_t{64} << 10, host_bytes_of_call = size_t{4} << 10;

/// Once this many plans have served one call only, a step must come twice before it gets one.
constexpr int most_unused_plans = 64;
constexpr size_t most_refusals = 1 << 16;  // that are remembered
/// Recording costs about as much as eager dispatch. So after this many calls in a row with no plan, few are recorded.
constexpr int64_t patience = 64, calls_for_each_recording = 7;

/// Inputs that have moved are copied in at each call from then on, unless that is costly and they move seldom, as a
/// model's weights do. Each tensor counts as some bytes more, for its place in a launch.
constexpr size_t costly_bytes = size_t{1} << 20, bytes_for_tensor = size_t{64} << 10;
constexpr int64_t seldom = 256;  // calls

uint64_t hash_of(const Recording& recording) {
  return std::accumulate(recording.words.begin(), recording.words.end(), uint64_t{0}, mixed);
}

}  // namespace

bool PlanStore::Entry::fits(const Binding& binding) const {
  for (size_t i = 0; i < binding.inputs.size(); ++i) {
    if (!plan->takes(i, binding.inputs[i])) return false;
  }
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (!variables.numbers[i] && !is_same_number(numbers[i], binding.numbers[i])) return false;
  }
  return true;
}

PlanStore::Entry& PlanStore::use(Place entry) {
  if (!std::exchange(entry->was_reused, true)) --unused_plans_;
  entry->last_use = calls_;
  misses_ = 0;
  entries_.splice(entries_.begin(), entries_, entry);
  return *entry;
}

PlanStore::Entry* PlanStore::find(const std::function<bool(const Entry&)>& fits) {
  ++calls_;
  const auto found = std::ranges::find_if(entries_, fits);
  return found != entries_.end() ? &use(found) : nullptr;
}

bool PlanStore::is_worth_recording() {
  if (misses_ < patience || misses_ % calls_for_each_recording == 0) return true;
  ++calls_;
  note_miss();
  return false;
}

void PlanStore::note_miss() {
  ++misses_;
  ++unplanned_calls_;
}

Plan* PlanStore::plan_for(const Recording& recording) {
  ++calls_;
  if (recording.has_hidden_overlap) {
    note_miss();
    return nullptr;
  }
  const bool is_as_last = !entries_.empty() && entries_.front().words == recording.words;
  const uint64_t hash = is_as_last ? entries_.front().hash : hash_of(recording);
  const auto is_alike = [&](const Entry& entry) {
    return (is_as_last && &entry == &entries_.front()) || (entry.hash == hash && entry.words == recording.words);
  };
  const auto nearest = std::ranges::find_if(entries_, is_alike);
  const auto found = std::find_if(nearest, entries_.end(),
                                  [&](const Entry& entry) { return is_alike(entry) && entry.fits(recording.binding); });
  if (found != entries_.end()) return use(found).plan.get();
  if (nearest != entries_.end()) return widen(nearest, recording).plan.get();
  return admits(hash) ? add(recording).plan.get() : nullptr;
}

bool PlanStore::admits(uint64_t hash) {
  if (refused_.size() == most_refusals) refused_.clear();
  const bool is_wanted = unused_plans_ < most_unused_plans || !refused_.insert(hash).second;
  // A plan makes way only if it has long been idle. Else a rotation through too many would remake each in turn.
  const bool has_room = host_bytes_ < most_host_bytes || calls_ - entries_.back().last_use > 8 * std::ssize(entries_);
  if (!is_wanted || !has_room) note_miss();
  return is_wanted && has_room;
}

// What varied for other shapes will vary for these too.
PlanStore::Entry& PlanStore::add(const Recording& recording) {
  Variables variables = Variables::none(recording.binding);
  const auto relative = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.hash_of_ops == recording.hash_of_ops && entry.variables.inputs.size() == variables.inputs.size() &&
           entry.variables.numbers.size() == variables.numbers.size();
  });
  if (relative != entries_.end() && !options_.fixed) variables = relative->variables;
  for (size_t i = 0; i < variables.inputs.size(); ++i) {
    if (recording.uses[i].is_likely_to_move) variables.inputs[i] = true;
  }
  return add(recording, std::move(variables));
}

PlanStore::Entry& PlanStore::widen(Place nearest, const Recording& recording) {
  const Binding& binding = recording.binding;
  Variables variables = nearest->variables;
  for (size_t i = 0; i < binding.numbers.size(); ++i) {
    if (!is_same_number(nearest->numbers[i], binding.numbers[i])) variables.numbers[i] = true;
  }
  std::vector<bool> loaded = variables.inputs;
  size_t cost = 0;
  for (size_t i = 0; i < binding.inputs.size(); ++i) {
    if (nearest->plan->takes(i, binding.inputs[i])) continue;
    loaded[i] = true;
    cost += binding.inputs[i].bytes + bytes_for_tensor;
  }
  const bool follows = cost >= costly_bytes && (!nearest->last_move || calls_ - *nearest->last_move > seldom);
  if (follows) {
    nearest->last_move = calls_;
  } else {
    variables.inputs = std::move(loaded);
  }
  const std::optional<int64_t> last_move = nearest->last_move;
  use(nearest);
  Entry& entry = add(recording, std::move(variables));
  entry.last_move = last_move;
  // The plan for the addresses before these stays, since two models may take turns.
  const auto is_alike = [&](const Entry& other) { return other.hash == entry.hash && &other != &entry; };
  erase_if([&, kept = follows ? 1 : 0](const Entry& other) mutable { return is_alike(other) && kept-- <= 0; });
  return entry;
}

PlanStore::Entry& PlanStore::add(const Recording& recording, Variables variables) {
  Program program =
      options_.rewrite ? rewritten_program(recording, variables, options_.regions) : make_program(recording, variables);
  for (; host_bytes_ >= most_host_bytes && entries_.size() > 1; entries_.pop_back())
    host_bytes_ -= entries_.back().host_bytes;
  const size_t bytes =
      host_bytes_of_plan + host_bytes_of_call * program.calls.size() + sizeof(int64_t) * recording.words.size();
  entries_.push_front({.plan = std::make_unique<Plan>(std::move(program), options_, arena_, copies_),
                       .words = recording.words,
                       .hash = hash_of(recording),
                       .hash_of_ops = recording.hash_of_ops,
                       .variables = std::move(variables),
                       .numbers = recording.binding.numbers,
                       .host_bytes = bytes,
                       .last_use = calls_});
  ++traces_;
  misses_ = 0;
  ++unused_plans_;
  host_bytes_ += bytes;
  return entries_.front();
}

void PlanStore::erase_if(const std::function<bool(const Entry&)>& is_useless) {
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    const bool goes = is_useless(*entry);
    if (goes) host_bytes_ -= entry->host_bytes;
    entry = goes ? entries_.erase(entry) : std::next(entry);
  }
}

CompileStats PlanStore::stats() const {
  CompileStats stats = entries_.empty() ? CompileStats{} : entries_.front().plan->stats();
  stats.plans = static_cast<int>(entries_.size());
  stats.traces = traces_;
  stats.unplanned_calls = unplanned_calls_;
  return stats;
}

}  // namespace kiln::detail
