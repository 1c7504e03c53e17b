// That the thread sanitizer would report a race in the other tests of this folder.
#include <kiln/kernel/parallel.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "core/src/sanitizers.h"
#include "threads/together.h"

namespace kiln::test {
namespace {

class RaceDetector : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!detail::has_thread_sanitizer) GTEST_SKIP() << "the build has no thread sanitizer";
    GTEST_FLAG_SET(death_test_style, "threadsafe");
  }

  /// Ends the process as the sanitizer sees fit.
  [[noreturn]] static void run_and_exit(const std::function<void()>& action) {
    action();
    std::exit(0);  // NOLINT(concurrency-mt-unsafe): the action's threads have ended
  }
};

/// Threads take turns, by a flag that orders no other memory.
void in_turns(const std::function<void()>& action) {
  std::atomic<int> turn = 0;
  run_together(Device::cpu(), Streams::the_default, [&](int index) {
    const Tensor first_use = ones({1}) + 1;  // a static's initialisation does order threads
    turn.fetch_add(1, std::memory_order_relaxed);
    while (turn.load(std::memory_order_relaxed) != thread_count + index) std::this_thread::yield();
    action();
    turn.fetch_add(1, std::memory_order_relaxed);
    return TensorList();
  });
}

TEST_F(RaceDetector, ReportsWritesToOneTensorWithOpsBetweenThem) {
  if (is_cache_enabled()) GTEST_SKIP() << "with the cache on, the allocator's lock orders the threads";
  const Tensor shared = zeros({4});
  const auto write = [values = shared.data<float>()] {
    const Tensor before = ones({4}) + 1;
    values[0] += 1;
    const Tensor after = ones({4}) + 1;
  };
  EXPECT_DEATH(run_and_exit([&] { in_turns(write); }), "ThreadSanitizer: data race");
}

TEST_F(RaceDetector, ReportsARaceWithinAKernelsTeam) {
  const TeamsOfTwo teams;
  int64_t total = 0;
  const auto add_up = [&] { parallel_for(2, 1, [&](int64_t begin, int64_t end) { total += end - begin; }); };
  EXPECT_DEATH(run_and_exit(add_up), "ThreadSanitizer: data race");
}

}  // namespace
}  // namespace kiln::test
