#pragma once

#include <algorithm>
#include <chrono>

namespace kiln::detail {

/// How many threads share a loop's ranges. An OpenMP team waits for each of its threads, so where other processes keep
/// one off its core, a loop of microseconds takes milliseconds. While such stalls fill more than a fifth of the time
/// the team is halved, and after a calm spell it is doubled again. The ranges stay the same, and so do the results.
class TeamSize {
 public:
  using Time = std::chrono::nanoseconds;

  int of(int threads) const { return is_alone_ ? 1 : std::max(1, threads >> halvings_); }

  /// Notes a loop that ended at `now`, and took `waited` longer than the work of its busiest thread.
  void note_loop(int threads, Time waited, Time now) {
    if (waited >= least_stall && of(threads) > 1) {
      const Time calm = now - waited - last_stall_;
      stalled_ = std::max(stalled_ - calm / 4, Time{}) + std::min(waited, longest_stall);
      last_stall_ = now;
      if (stalled_ <= patience) return;
      // Trying a larger team costs stalls, so each try that fails at once puts the next off for longer.
      const bool has_failed = has_grown_ && now - last_change_ < shortest_spell;
      if (has_grown_) spell_ = has_failed ? std::min(2 * spell_, longest_spell) : shortest_spell;
      resize(halvings_ + 1, now);
    } else if (halvings_ > 0 && now - last_change_ > spell_) {
      resize(halvings_ - 1, now);
    }
  }

  /// For the thread that lives on in the child of a fork, whose team is gone.
  void stay_alone() { is_alone_ = true; }

 private:
  using Milliseconds = std::chrono::milliseconds;

  static constexpr Time least_stall = Milliseconds(3);     // waking a thread may take nearly that long
  static constexpr Time longest_stall = Milliseconds(16);  // so that one pause, as in a debugger, changes nothing
  static constexpr Time patience = Milliseconds(30);
  static constexpr Time shortest_spell = Milliseconds(500), longest_spell = Milliseconds(4000);

  void resize(int halvings, Time now) {
    has_grown_ = halvings < halvings_;
    halvings_ = halvings;
    stalled_ = {};
    last_change_ = now;
  }

  int halvings_ = 0;
  bool has_grown_ = false, is_alone_ = false;
  Time stalled_{}, spell_ = shortest_spell, last_stall_{}, last_change_{};
};

}  // namespace kiln::detail
