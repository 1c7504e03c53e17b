#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <thread>

namespace kiln::detail {

/// How many pieces of work have begun, and how many have ended.
struct WorkCounts {
  uint64_t begun = 0;
  uint64_t ended = 0;
};

/// Ends the process, with a message, if work that is under way fails or stalls. A GPU that waits for a rank which never
/// comes cannot be told to stop, and nor can the thread that waits for that GPU, so there is nowhere to throw.
class Watchdog {
 public:
  /// `counts` and `failure`, which is empty while there is none, are called on another thread.
  Watchdog(std::string subject, double timeout_seconds, std::function<WorkCounts()> counts,
           std::function<std::string()> failure);

 private:
  std::jthread thread_;
};

}  // namespace kiln::detail
