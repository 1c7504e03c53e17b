#include "kiln/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <string_view>
#include <utility>

#include "kiln/kernel/require.h"
#include "printable.h"

namespace kiln {
namespace {

bool can_redraw_lines() {
  const char* const terminal = std::getenv("TERM");  // NOLINT(concurrency-mt-unsafe): only read
  return isatty(STDOUT_FILENO) != 0 && (terminal == nullptr || std::string_view(terminal) != "dumb");
}

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

ProgressBar::ProgressBar(const std::string& title, int64_t steps, int64_t first)
    : ProgressBar(title, steps, std::cout, can_redraw_lines(), first) {}

ProgressBar::ProgressBar(const std::string& title, int64_t steps, std::ostream& out, bool as_bar, int64_t first)
    : title_(detail::printable(title)),
      steps_(std::max<int64_t>(steps, 1)),
      out_(out),
      as_bar_(as_bar),
      first_(first),
      shown_(first),
      start_seconds_(steady_seconds()) {
  require(steps >= 0 && first >= 0, "ProgressBar: steps and first must not be negative, but are ", steps, " and ",
          first);
}

ProgressBar::~ProgressBar() {
  if (has_open_line_) out_ << '\n' << std::flush;
}

void ProgressBar::show(int64_t done, std::optional<double> loss) {
  constexpr int bar_width = 24;
  const auto parts_done = [&](int64_t steps, int parts) {
    return static_cast<size_t>(static_cast<double>(std::min(steps, steps_)) * parts / static_cast<double>(steps_));
  };
  if (done <= first_ || (!as_bar_ && parts_done(done, 10) == parts_done(shown_, 10))) return;
  shown_ = done;
  has_open_line_ = as_bar_;

  std::ostringstream line;
  line << title_;
  if (as_bar_) {
    const size_t filled = parts_done(done, bar_width);
    line << " [" << std::string(filled, '#') << std::string(bar_width - filled, '.') << ']';
  }
  line << "  step " << done << '/' << steps_ << std::fixed;
  if (loss) line << "  loss " << std::setprecision(4) << *loss;
  const double seconds = steady_seconds() - start_seconds_;
  if (done < steps_) {
    const double to_go = seconds * static_cast<double>(steps_ - done) / static_cast<double>(done - first_);
    line << "  " << std::setprecision(0) << std::ceil(to_go) << " s left";
  } else {
    line << "  took " << std::setprecision(1) << seconds << " s";
  }
  out_ << (as_bar_ ? '\r' + line.str() + "\x1b[K" : line.str() + '\n') << std::flush;  // ESC [K clears the rest
}

std::ostream& ProgressBar::interject() { return std::exchange(has_open_line_, false) ? out_ << "\r\x1b[K" : out_; }

}  // namespace kiln
