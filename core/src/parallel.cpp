#include "kiln/kernel/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>

#include "cpu_quota.h"
#include "kiln/detail/worker_thread.h"
#include "kiln/device.h"
#include "kiln/kernel/require.h"
#include "team_size.h"

namespace kiln {
namespace {

using detail::TeamSize;
using Time = TeamSize::Time;

constexpr int max_threads = 1024;

// OpenMP keeps a team for each thread that starts loops.
constinit thread_local TeamSize team_size;
constinit thread_local bool is_in_loop = false;

// A fork copies one thread, and libgomp would wait for the rest of its team for ever.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { team_size.stay_alone(); });

Time now() { return std::chrono::steady_clock::now().time_since_epoch(); }

// Not omp_get_max_threads(), which knows no quota, and which PyTorch in the same process changes.
std::atomic<int>& thread_count() {
  static std::atomic<int> count = [] {
    const char* setting = std::getenv("OMP_NUM_THREADS");  // NOLINT(concurrency-mt-unsafe): kiln sets no variable
    return std::min(max_threads, detail::default_thread_count(setting, omp_get_num_procs(), detail::cpu_quota()));
  }();
  return count;
}

}  // namespace

int num_threads() { return thread_count().load(std::memory_order_relaxed); }

void set_num_threads(int count) {
  require(count >= 1 && count <= max_threads, "set_num_threads: the count must be from 1 to ", max_threads, " but is ",
          count);
  thread_count().store(count, std::memory_order_relaxed);
}

void detail::run_kernels_alone() { team_size.stay_alone(); }

void detail::run_parallel(int64_t count, int64_t grain, void (*run)(const void* body, int64_t, int64_t),
                          const void* body) {
  const int threads = num_threads();
  const int64_t ranges = std::min<int64_t>(threads, count / std::max<int64_t>(grain, 1));
  if (ranges <= 1 || is_in_loop || omp_in_parallel() != 0) return run(body, 0, count);

  std::exception_ptr error;
  int64_t failed_range = ranges;
  Time busiest{};
  const auto start_of = [&](int64_t range) { return range * (count / ranges) + std::min(range, count % ranges); };
  const auto run_share = [&](int member, int members) {
    const Time start = now();
    for (int64_t range = member; range < ranges; range += members) {
      try {
        run(body, start_of(range), start_of(range + 1));
      } catch (...) {
#pragma omp critical(kiln_parallel_error)
        if (range < failed_range) {
          failed_range = range;
          error = std::current_exception();
        }
      }
    }
    const Time took = now() - start;
    if (took < std::chrono::microseconds(250)) return;  // so that short loops write nothing shared
#pragma omp critical(kiln_parallel_time)
    busiest = std::max(busiest, took);
  };

  const int team = team_size.of(threads);
  const Time start = now();
  is_in_loop = true;
  if (team == 1) {
    run_share(0, 1);
  } else {
    // The team keeps its size even for fewer ranges: libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(team)
    run_share(omp_get_thread_num(), omp_get_num_threads());
  }
  is_in_loop = false;
  const Time end = now();
  team_size.note_loop(threads, end - start - busiest, end);
  if (error) std::rethrow_exception(error);
}

}  // namespace kiln
