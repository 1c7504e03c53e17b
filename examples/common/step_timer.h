#pragma once

#include <chrono>
#include <cstdint>
#include <utility>

namespace example {

/// The mean time of a step, from laps of several steps. Laps with one-off work, such as tracing, count only if there
/// are no others.
class StepTimer {
 public:
  /// Ends a lap of `steps`, whose work must be done, and starts the next.
  void lap(int64_t steps, bool is_steady) {
    const Clock::time_point start = std::exchange(lap_start_, Clock::now());
    const double milliseconds = std::chrono::duration<double, std::milli>(lap_start_ - start).count();
    all_ = {all_.milliseconds + milliseconds, all_.steps + steps};
    if (is_steady) steady_ = {steady_.milliseconds + milliseconds, steady_.steps + steps};
  }

  double mean_milliseconds() const {
    const Total& total = steady_.steps > 0 ? steady_ : all_;
    return total.milliseconds / static_cast<double>(total.steps);
  }

 private:
  using Clock = std::chrono::steady_clock;
  struct Total {
    double milliseconds = 0;
    int64_t steps = 0;
  };

  Total steady_, all_;
  Clock::time_point lap_start_ = Clock::now();
};

}  // namespace example
