// The two sides of the cache's budget: growing sizes do not pile up, and steady loops still come to rest.
#include <array>
#include <functional>
#include <random>
#include <vector>

#include "fake_memory.h"
#include "support/support.h"

namespace kiln::test {
namespace {

using detail::Block;

constexpr size_t mib = size_t{1} << 20;

class AllocatorBudget : public ::testing::Test {
 protected:
  Block* take(size_t bytes, void* stream = nullptr) { return allocator.allocate(bytes, stream); }

  /// Like a training step on `length` tokens: layers keep activations that are linear or quadratic in the length, and
  /// make temporaries; the backward pass then frees them from the last to the first.
  void step(int seed, size_t length) {
    std::mt19937_64 random(seed);
    const auto any_size = [&] {
      return random() % 4 == 0 ? length * length * (16 << random() % 3) : length * (1024 << random() % 7);
    };
    std::vector<Block*> kept(1 + random() % 40);
    for (Block*& block : kept) {
      Block* const temporary = take(any_size());
      block = take(any_size());
      allocator.free(temporary);
    }
    Block* gradient = take(256);
    for (; !kept.empty(); kept.pop_back()) {
      allocator.free(std::exchange(gradient, take(any_size())));
      allocator.free(kept.back());
    }
    allocator.free(gradient);
  }

  /// Twice the peak, and the segments that the smallest blocks share.
  ::testing::AssertionResult stayed_within_budget() const {
    const MemoryStats stats = allocator.stats();
    if (stats.peak_reserved_bytes <= 2 * stats.peak_allocated_bytes + 64 * mib) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << stats.peak_reserved_bytes / mib << " MiB were reserved for "
                                         << stats.peak_allocated_bytes / mib << " in use";
  }

  ::testing::AssertionResult comes_to_rest(int warm_ups, const std::function<void()>& cycle) const {
    for (int i = 0; i < warm_ups; ++i) cycle();
    const int64_t settled = device.allocations + device.frees;
    for (int i = 0; i < 4; ++i) cycle();
    if (device.allocations + device.frees == settled) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << device.allocations + device.frees - settled
                                         << " raw calls after warming up";
  }

  void start_again() {
    allocator.empty_cache();
    allocator.reset_peaks();
  }

  FakeDevice device;
  detail::CachingAllocator allocator{"fake", std::make_unique<FakeMemory>(device), 256};
};

TEST_F(AllocatorBudget, HoldsForOneGrowingBlockInEveryEpoch) {
  for (int epoch = 0; epoch < 4; ++epoch) {
    for (size_t size = 1; size < 2000; size += 3) allocator.free(take(size * mib));
    EXPECT_TRUE(stayed_within_budget()) << "epoch " << epoch;
  }
}

TEST_F(AllocatorBudget, HoldsForSizesThatGrowBelowAnEarlierPeak) {
  std::vector<Block*> data(40);
  for (Block*& block : data) block = take(12 * mib);
  for (Block* block : data) allocator.free(block);
  for (size_t size = 13; size < 400; ++size) allocator.free(take(size * mib));
  EXPECT_TRUE(stayed_within_budget());
}

TEST_F(AllocatorBudget, HoldsForCachesThatGrowByConcatenation) {
  for (const size_t count : {1, 2, 3, 24}) {
    std::vector<Block*> caches(count);
    for (Block*& cache : caches) cache = take(1);
    for (size_t length = 1; length < 600; ++length) {
      for (Block*& cache : caches) allocator.free(std::exchange(cache, take(length * mib / 4)));
      ASSERT_TRUE(stayed_within_budget()) << count << " caches of length " << length;
    }
    for (Block* cache : caches) allocator.free(cache);
    start_again();
  }
}

TEST_F(AllocatorBudget, HoldsWhileEachStepLeavesAResult) {
  for (const size_t result : {size_t{4}, 2 * mib, 12 * mib}) {
    std::vector<Block*> results;
    for (size_t size = 10; size < 600; size += 5) {
      Block* const input = take(size * mib);
      Block* const hidden = take(size * mib * 9 / 10);
      results.push_back(take(result));
      for (Block* block : {input, hidden}) allocator.free(block);
      ASSERT_TRUE(stayed_within_budget()) << "results of " << result << " bytes, at " << size << " MiB";
    }
    for (Block* block : results) allocator.free(block);
    start_again();
  }
}

TEST_F(AllocatorBudget, HoldsForBatchesSortedByLength) {
  for (int seed = 0; seed < case_count(20, 300); ++seed) {
    for (int epoch = 0; epoch < 3; ++epoch) {
      for (size_t length = 16; length <= 1024; length += 8 + seed % 32) step(seed, length);
      EXPECT_TRUE(stayed_within_budget()) << "seed " << seed << ", epoch " << epoch;
    }
    start_again();
  }
}

TEST_F(AllocatorBudget, ACycleOfLengthsComesToRest) {
  for (int seed = 0; seed < case_count(40, 1000); ++seed) {
    std::mt19937_64 random(seed);
    std::vector<size_t> lengths(1 + seed % 17);
    for (size_t& length : lengths) length = 16 + random() % 1000;
    if (seed % 2 == 0) std::ranges::sort(lengths);
    const auto cycle = [&] {
      for (const size_t length : lengths) {
        allocator.reset_peaks();  // as a program does that logs each step's peak
        step(seed, length);
      }
    };
    EXPECT_TRUE(comes_to_rest(4, cycle)) << "seed " << seed;
    start_again();
  }
}

TEST_F(AllocatorBudget, RisesForALoopThatNeedsMore) {
  std::array<char, 6> streams{};
  const auto cycle = [&] {
    for (char& stream : streams) allocator.free(take(100 * mib, &stream));
  };
  EXPECT_TRUE(comes_to_rest(2, cycle));
}

TEST_F(AllocatorBudget, NothingIsFreedDuringACapture) {
  device.is_capturing = true;
  for (size_t size = 30; size < 100; size += 10) allocator.free(take(size * mib));
  allocator.empty_cache();
  EXPECT_EQ(device.frees, 0);
  device.is_capturing = false;
  take(100 * mib);
  EXPECT_EQ(device.held, 100 * mib);
}

}  // namespace
}  // namespace kiln::test
