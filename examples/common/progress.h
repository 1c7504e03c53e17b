#pragma once

#include <chrono>
#include <cstdint>
#include <iosfwd>
#include <string>

namespace example {

/// Shows how far a run of steps has come: on a terminal as a bar; elsewhere, or with TERM=dumb, as a line each tenth.
class Progress {
 public:
  /// Writes to standard output. A resumed run has made `first` steps already.
  Progress(std::string title, int64_t steps, int64_t first = 0);
  Progress(std::string title, int64_t steps, std::ostream& out, bool as_bar, int64_t first = 0);
  /// Ends the bar's line, so that what follows, an error too, starts on its own.
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void show(int64_t done, double loss);
  /// The stream, with the bar taken off it, for whole lines of other text.
  std::ostream& interject();

 private:
  std::string title_;
  int64_t steps_;
  std::ostream& out_;
  bool as_bar_;
  int64_t first_, shown_;
  bool has_open_line_ = false;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// The mean time of a step, from laps of several steps. Laps with one-off work, such as tracing, count only if there
/// are no others.
class StepTimer {
 public:
  /// Ends a lap of `steps`, whose work must be done, and starts the next.
  void lap(int64_t steps, bool is_steady);
  double mean_milliseconds() const;

 private:
  struct Total {
    double milliseconds = 0;
    int64_t steps = 0;
  };

  Total steady_, all_;
  std::chrono::steady_clock::time_point lap_start_ = std::chrono::steady_clock::now();
};

}  // namespace example
