#include "watchdog.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <iostream>
#include <mutex>

#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

[[noreturn]] void end_process(const std::string& message) {
  std::cerr << "kiln: " + message + '\n' << std::flush;
  std::_Exit(1);  // the usual way out would wait for the GPU
}

void watch(const std::stop_token& stop, const std::string& subject, Seconds timeout,
           const std::function<WorkCounts()>& counts, const std::function<std::string()>& failure) {
  const Seconds pause = std::min(timeout / 10, Seconds(1));
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any stopping;
  uint64_t ended = 0;
  Clock::time_point last_move = Clock::now();
  while (!stopping.wait_for(lock, stop, pause, [&] { return stop.stop_requested(); })) {
    if (const std::string why = failure(); !why.empty()) end_process(concat(subject, " failed: ", why));
    const WorkCounts now = counts();
    if (now.begun <= now.ended || now.ended != ended) last_move = Clock::now();
    ended = now.ended;
    if (Clock::now() - last_move > timeout) {
      end_process(
          concat(subject, " has waited ", timeout.count(),
                 " s for another rank, which is stuck or out of step. If it is only slow, raise timeout_seconds"));
    }
  }
}

}  // namespace

Watchdog::Watchdog(std::string subject, double timeout_seconds, std::function<WorkCounts()> counts,
                   std::function<std::string()> failure)
    : thread_(watch, std::move(subject), Seconds(timeout_seconds), std::move(counts), std::move(failure)) {}

}  // namespace kiln::detail
