#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>

namespace kiln {

/// Shows how far a run of steps has come: on a terminal as a bar; elsewhere, or with TERM=dumb, as a line each tenth.
class ProgressBar {
 public:
  /// Writes to standard output. A resumed run has made `first` steps already.
  ProgressBar(const std::string& title, int64_t steps, int64_t first = 0);
  /// Writes to `out`, which must outlast it.
  ProgressBar(const std::string& title, int64_t steps, std::ostream& out, bool as_bar, int64_t first = 0);
  /// Ends the bar's line, so that what follows, an error too, starts on its own.
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  /// Says that `done` steps are made, with the time that is left and, if given, the loss.
  void show(int64_t done, std::optional<double> loss = {});
  /// The stream, with the bar taken off it, for whole lines of other text.
  std::ostream& interject();

 private:
  std::string title_;
  int64_t steps_;
  std::ostream& out_;
  bool as_bar_;
  int64_t first_, shown_;
  bool has_open_line_ = false;
  double start_seconds_;
};

}  // namespace kiln
