// The schedule and the memory plan together, on lists of tasks that no op stands behind.
#include "compiler/src/memory_plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bitset>
#include <random>

namespace kiln::detail {
namespace {

constexpr size_t most_tasks = 80;

struct Problem {
  std::vector<Buffer> buffers;
  std::vector<Task> tasks;

  int add_buffer(size_t bytes) {
    buffers.push_back({bytes});
    return static_cast<int>(buffers.size()) - 1;
  }

  /// Returns the buffer that the task makes.
  int add_task(std::vector<int> reads, size_t bytes, double seconds = 1) {
    const int made = add_buffer(bytes);
    size_t held = bytes;
    for (const int buffer : reads) held += buffers[buffer].bytes;
    tasks.push_back({.reads = std::move(reads), .writes = {made}, .seconds = seconds, .held_bytes = held});
    return made;
  }

  size_t planned_bytes(const ScheduleLimits& limits) const {
    return plan_memory(buffers, tasks, make_schedule(tasks, limits)).bytes;
  }
};

Problem random_problem(std::mt19937& random) {
  Problem problem;
  for (int i = 0; i < 4; ++i) problem.buffers[problem.add_buffer(random() % 2 * 700)].is_needed_at_start = true;
  const auto recent = [&] {
    const size_t count = problem.buffers.size();
    return static_cast<int>(count - 1 - random() % (random() % 4 == 0 ? count : 4));
  };
  while (problem.tasks.size() < most_tasks) {
    std::vector<int> reads(random() % 4);
    std::ranges::generate(reads, recent);
    const int made = problem.add_task(reads, 1 + random() % 5000, static_cast<double>(random() % 5));
    problem.buffers[made].is_needed_at_end = random() % 16 == 0;
    if (random() % 4 == 0) problem.tasks.back().writes.push_back(recent());
    problem.tasks.back().is_in_order = random() % 8 == 0;
  }
  return problem;
}

/// For each task, all that must have ended before it starts, found from the lanes and the waits alone.
std::vector<std::bitset<most_tasks>> find_ancestors(const Schedule& schedule) {
  std::vector<std::bitset<most_tasks>> ancestors(schedule.slots.size());
  for (int i = 0; i < std::ssize(schedule.slots); ++i) {
    const Slot& slot = schedule.slots[i];
    for (int j = 0; j < i; ++j) {
      if (schedule.slots[j].lane == slot.lane || std::ranges::count(slot.waits, j) > 0)
        (ancestors[i] |= ancestors[j]).set(j);
    }
  }
  return ancestors;
}

bool share_bytes(const Problem& problem, const MemoryPlan& plan, int a, int b) {
  const size_t a_end = plan.offsets[a] + problem.buffers[a].bytes, b_end = plan.offsets[b] + problem.buffers[b].bytes;
  return a == b || std::max(plan.offsets[a], plan.offsets[b]) < std::min(a_end, b_end);
}

void expect_clashes_are_ordered(const Problem& problem, const Schedule& schedule, const MemoryPlan& plan) {
  const auto ancestors = find_ancestors(schedule);
  const auto meet = [&](const std::vector<int>& some, const std::vector<int>& others) {
    return std::ranges::any_of(some, [&](int a) {
      return std::ranges::any_of(others, [&](int b) { return share_bytes(problem, plan, a, b); });
    });
  };
  for (size_t i = 0; i < problem.tasks.size(); ++i) {
    const Task& later = problem.tasks[i];
    ASSERT_TRUE(!later.is_in_order || schedule.slots[i].lane == 0) << "task " << i;
    for (size_t j = 0; j < i; ++j) {
      const Task& earlier = problem.tasks[j];
      if (ancestors[i][j]) continue;
      ASSERT_FALSE(meet(earlier.writes, later.writes) || meet(earlier.writes, later.reads) ||
                   meet(earlier.reads, later.writes))
          << "tasks " << j << " and " << i << " may run at once";
    }
  }
}

/// In the order of the list, each buffer must be unharmed whenever it is read.
void expect_contents_survive(const Problem& problem, const MemoryPlan& plan) {
  const auto count = static_cast<int>(problem.buffers.size());
  std::vector<bool> is_intact(count);
  const auto write = [&](int buffer) {
    for (int other = 0; other < count; ++other) {
      if (share_bytes(problem, plan, buffer, other)) is_intact[other] = other == buffer;
    }
  };
  for (int buffer = 0; buffer < count; ++buffer) {
    ASSERT_EQ(plan.offsets[buffer] % plan_alignment, 0);
    ASSERT_LE(plan.offsets[buffer] + problem.buffers[buffer].bytes, plan.bytes);
    if (problem.buffers[buffer].is_needed_at_start) write(buffer);
  }
  for (const Task& task : problem.tasks) {
    std::ranges::for_each(task.writes, write);
    for (const int buffer : task.reads) ASSERT_TRUE(is_intact[buffer]) << "buffer " << buffer;
  }
  for (int buffer = 0; buffer < count; ++buffer)
    ASSERT_TRUE(!problem.buffers[buffer].is_needed_at_end || is_intact[buffer]) << "buffer " << buffer;
}

TEST(MemoryPlan, TasksThatTouchTheSameBytesAreOrdered) {
  for (unsigned seed = 0; seed < 48; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Problem problem = random_problem(random);
    const ScheduleLimits limits{.lanes = 1 + static_cast<int>(seed) % max_lanes,
                                .held_bytes = size_t{10000} << seed % 3 * 2};
    const Schedule schedule = make_schedule(problem.tasks, limits);
    ASSERT_LE(schedule.lanes, limits.lanes);
    ASSERT_EQ(schedule.lanes > 1, limits.lanes > 1);
    for (const size_t most_fitted : {0, 20, 100}) {
      SCOPED_TRACE(most_fitted);
      const MemoryPlan plan = plan_memory(problem.buffers, problem.tasks, schedule, most_fitted);
      expect_clashes_are_ordered(problem, schedule, plan);
      expect_contents_survive(problem, plan);
    }
  }
}

TEST(MemoryPlan, AVeryLongChainOfGrowingBuffersStillReusesMemory) {
  constexpr size_t length = 20000, unit = 256;
  Problem chain;
  int last = chain.add_buffer(0);
  for (size_t i = 1; i <= length; ++i) last = chain.add_task({last}, i * unit);
  EXPECT_LT(chain.planned_bytes({}), 20 * length * unit);  // with no reuse, 10000 times the largest
}

TEST(MemoryPlan, AChainNeedsOneLaneAndTwoBuffers) {
  Problem chain;
  for (int i = 0, last = chain.add_buffer(0); i < 100; ++i) last = chain.add_task({last}, 1024);
  EXPECT_EQ(make_schedule(chain.tasks, {}).lanes, 1);
  EXPECT_EQ(chain.planned_bytes({}), 2048);
}

/// A backward pass: at each layer a weight's gradient branches off the chain, and one update reads them all.
Problem backward_pass(int layers, size_t bytes) {
  Problem problem;
  std::vector<int> gradients;
  int upstream = problem.add_task({}, bytes);
  for (int i = 0; i < layers; ++i) {
    gradients.push_back(problem.add_task({upstream}, 0));
    upstream = problem.add_task({upstream}, bytes);
  }
  gradients.push_back(upstream);
  problem.add_task(gradients, 0);
  return problem;
}

TEST(MemoryPlan, TheCriticalPathDoesNotWaitForSmallBranches) {
  Problem problem = backward_pass(10, 1024);
  for (size_t i = 1; i + 1 < problem.tasks.size(); i += 2) problem.tasks[i].seconds = 0.5;
  const Schedule schedule = make_schedule(problem.tasks, {});
  for (size_t i = 0; i + 1 < problem.tasks.size(); ++i) {
    EXPECT_EQ(schedule.slots[i].lane, i % 2) << "task " << i;
    EXPECT_EQ(schedule.slots[i].waits.size(), i % 2) << "task " << i;
  }
  EXPECT_EQ(schedule.slots.back().lane, 0);
  EXPECT_EQ(schedule.slots.back().waits, std::vector<int>{19});
}

TEST(MemoryPlan, BranchesHoldLittleMemoryHoweverManyTheyAre) {
  constexpr size_t bytes = 1 << 20, limit = 8 * bytes;
  const Problem lagging = backward_pass(200, bytes);
  Problem leading;  // each link of a chain reads the result of a task that could have run at the start
  for (int i = 0, last = leading.add_buffer(0); i < 200; ++i)
    last = leading.add_task({last, leading.add_task({}, bytes, 0.5)}, bytes);
  for (const Problem& problem : {lagging, leading}) {
    EXPECT_GT(problem.planned_bytes({.held_bytes = 1000 * bytes}), 190 * bytes);
    EXPECT_LE(problem.planned_bytes({.held_bytes = limit}), problem.planned_bytes({.lanes = 1}) + limit);
  }
}

}  // namespace
}  // namespace kiln::detail
