#include "progress.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <string_view>
#include <utility>

namespace example {
namespace {

using Clock = std::chrono::steady_clock;

bool can_redraw_lines() {
  const char* const terminal = std::getenv("TERM");  // NOLINT(concurrency-mt-unsafe): only read
  return isatty(STDOUT_FILENO) != 0 && (terminal == nullptr || std::string_view(terminal) != "dumb");
}

}  // namespace

Progress::Progress(std::string title, int64_t steps, int64_t first)
    : Progress(std::move(title), steps, std::cout, can_redraw_lines(), first) {}

Progress::Progress(std::string title, int64_t steps, std::ostream& out, bool as_bar, int64_t first)
    : title_(std::move(title)),
      steps_(std::max<int64_t>(steps, 1)),
      out_(out),
      as_bar_(as_bar),
      first_(first),
      shown_(first) {}

Progress::~Progress() {
  if (has_open_line_) out_ << '\n' << std::flush;
}

void Progress::show(int64_t done, double loss) {
  constexpr int64_t bar_width = 24;
  if (done <= first_ || (!as_bar_ && done * 10 / steps_ == shown_ * 10 / steps_)) return;
  shown_ = done;
  has_open_line_ = as_bar_;

  std::ostringstream line;
  line << title_;
  if (as_bar_) {
    const auto filled = static_cast<size_t>(std::min(bar_width, bar_width * done / steps_));
    line << " [" << std::string(filled, '#') << std::string(bar_width - filled, '.') << ']';
  }
  line << "  step " << done << '/' << steps_ << "  loss " << std::fixed << std::setprecision(4) << loss;
  const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
  const double left = seconds * static_cast<double>(steps_ - done) / static_cast<double>(done - first_);
  if (done < steps_) {
    line << "  " << std::lround(std::ceil(left)) << " s left";
  } else {
    line << "  took " << std::setprecision(1) << seconds << " s";
  }
  out_ << (as_bar_ ? '\r' + line.str() + "\x1b[K" : line.str() + '\n') << std::flush;  // ESC [K clears the rest
}

std::ostream& Progress::interject() { return std::exchange(has_open_line_, false) ? out_ << "\r\x1b[K" : out_; }

void StepTimer::lap(int64_t steps, bool is_steady) {
  const Clock::time_point start = std::exchange(lap_start_, Clock::now());
  const double milliseconds = std::chrono::duration<double, std::milli>(lap_start_ - start).count();
  all_ = {all_.milliseconds + milliseconds, all_.steps + steps};
  if (is_steady) steady_ = {steady_.milliseconds + milliseconds, steady_.steps + steps};
}

double StepTimer::mean_milliseconds() const {
  const Total& total = steady_.steps > 0 ? steady_ : all_;
  return total.milliseconds / static_cast<double>(total.steps);
}

}  // namespace example
