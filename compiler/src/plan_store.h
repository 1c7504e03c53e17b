#pragma once

#include <list>
#include <unordered_set>

#include "fixed_step.h"
#include "plan.h"

namespace kiln::detail {

/// The plans of one compiled function. It decides which one serves a call, and when to make another.
class PlanStore {
 public:
  struct Entry {
    std::unique_ptr<Plan> plan;
    std::unique_ptr<FixedStep> fixed = {};  // null unless the step is fixed

    std::vector<int64_t> words = {};
    uint64_t hash = 0, hash_of_ops = 0;
    Variables variables = {};
    std::vector<Scalar> numbers = {};

    size_t host_bytes = 0;
    int64_t last_use = 0;
    bool was_reused = false;
    std::optional<int64_t> last_move = {};  // when a plan for these words was last made for new addresses

    bool fits(const Binding& binding) const;
  };

  explicit PlanStore(const CompileOptions& options) : options_(options) {}

  const CompileOptions& options() const { return options_; }
  Arena& arena() { return arena_; }

  /// False for most calls of a step that has long found no plan, which then run as plain eager code.
  bool is_worth_recording();
  /// A plan that serves the recording, made now if need be. Null if the step had better run without one.
  Plan* plan_for(const Recording& recording);

  /// For a fixed step: the entry that `fits`, if there is one.
  Entry* find(const std::function<bool(const Entry&)>& fits);
  /// Whether a step that no plan serves is to get one. `hash` tells it from other steps.
  bool admits(uint64_t hash);
  /// Makes a plan that has built in all the inputs but those that are likely to move.
  Entry& add(const Recording& recording);
  void erase_if(const std::function<bool(const Entry&)>& is_useless);

  /// The entry that was used last, or null.
  const Entry* last() const { return entries_.empty() ? nullptr : &entries_.front(); }
  CompileStats stats() const;

 private:
  using Place = std::list<Entry>::iterator;

  void note_miss();
  Entry& use(Place entry);
  Entry& add(const Recording& recording, Variables variables);
  Entry& widen(Place nearest, const Recording& recording);

  CompileOptions options_;
  Arena arena_;
  KeptCopies copies_;
  std::list<Entry> entries_;  // the last one used comes first
  size_t host_bytes_ = 0;
  int64_t calls_ = 0;
  int traces_ = 0, unplanned_calls_ = 0;
  int unused_plans_ = 0;  // made for one call, and never used again
  int64_t misses_ = 0;    // calls since a plan last ran
  std::unordered_set<uint64_t> refused_;
};

/// Mixes one more word into a hash.
inline uint64_t mixed(uint64_t hash, int64_t word) {
  hash = (hash ^ static_cast<uint64_t>(word)) * 0x9E3779B97F4A7C15;
  return hash ^ (hash >> 32);
}

}  // namespace kiln::detail
