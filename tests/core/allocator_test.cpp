#include <array>
#include <random>
#include <thread>

#include "fake_memory.h"
#include "support/support.h"

namespace kiln::test {
namespace {

using detail::Block;
using detail::CachingAllocator;

constexpr size_t mib = size_t{1} << 20;
std::array<char, 3> stream_names;
void* const main_stream = nullptr;
void* const side_stream = &stream_names[1];
void* const third_stream = &stream_names[2];

uintptr_t address(const Block* block) { return reinterpret_cast<uintptr_t>(CachingAllocator::address(block)); }

class Allocator : public ::testing::Test {
 protected:
  Block* take(size_t bytes, void* stream = main_stream) { return allocator.allocate(bytes, stream); }
  uintptr_t take_and_free(size_t bytes, void* stream = main_stream) {
    Block* block = take(bytes, stream);
    const uintptr_t where = address(block);
    allocator.free(block);
    return where;
  }
  uintptr_t free_after_use_on(std::initializer_list<void*> streams, size_t bytes = 1000) {
    Block* block = take(bytes);
    const uintptr_t where = address(block);
    for (void* stream : streams) allocator.record_use(block, stream);
    allocator.free(block);
    return where;
  }

  FakeDevice device;
  CachingAllocator allocator{"fake", std::make_unique<FakeMemory>(device), 256};
};

TEST_F(Allocator, SplitsASegmentAndMergesItAgain) {
  Block* a = take(1);
  Block* b = take(257);
  Block* c = take(256);
  EXPECT_EQ(address(b), address(a) + 256);
  EXPECT_EQ(address(c), address(b) + 512);
  EXPECT_EQ(allocator.stats().allocated_bytes, 1024U);
  const uintptr_t start = address(a);
  for (Block* block : {a, c, b}) allocator.free(block);
  EXPECT_EQ(address(take(mib)), start);
  EXPECT_EQ(address(take(mib)), start + mib);
  EXPECT_EQ(allocator.stats().raw_allocations, 1);
}

TEST_F(Allocator, TakesTheSmallestHoleThatFits) {
  std::vector<Block*> holes;
  for (const size_t bytes : {8192, 1024, 4096, 2048}) {
    holes.push_back(take(bytes));
    take(1);
  }
  const uintptr_t best = address(holes[2]);
  for (Block* hole : holes) allocator.free(hole);
  EXPECT_EQ(address(take(3000)), best);
}

TEST_F(Allocator, ASmallBlockDoesNotHoldDownALargeSegment) {
  take_and_free(50 * mib);
  take(16);
  allocator.empty_cache();
  EXPECT_EQ(allocator.stats().reserved_bytes, 2 * mib);
}

TEST_F(Allocator, CountsPeaksAndRawCalls) {
  take(30 * mib);
  take_and_free(40 * mib);
  allocator.empty_cache();
  const MemoryStats stats = allocator.stats();
  EXPECT_EQ(stats.allocated_bytes, 30 * mib);
  EXPECT_EQ(stats.reserved_bytes, 30 * mib);
  EXPECT_EQ(stats.peak_allocated_bytes, 70 * mib);
  EXPECT_EQ(stats.peak_reserved_bytes, 70 * mib);
  EXPECT_EQ(stats.raw_allocations, 2);
  EXPECT_EQ(stats.raw_frees, 1);
  allocator.reset_peaks();
  EXPECT_EQ(allocator.stats().peak_allocated_bytes, 30 * mib);
  EXPECT_EQ(allocator.stats().peak_reserved_bytes, 30 * mib);
}

TEST_F(Allocator, UnderALimitAHeldBlockDoesNotSpoilACachedSegment) {
  allocator.set_limit(100 * mib);
  for (size_t held = 1; held <= 38; ++held) {
    take_and_free(60 * mib);
    Block* small = take(held * mib);
    EXPECT_NO_THROW(take_and_free(60 * mib)) << "holding " << held << " MiB";
    allocator.free(small);
    allocator.empty_cache();
  }
  EXPECT_LE(allocator.stats().peak_reserved_bytes, 100 * mib);
}

TEST_F(Allocator, UnderALimitAScalarDoesNotPinTheSegmentOfAnEarlierOne) {
  take_and_free(4);
  allocator.set_limit(4 * mib);
  take(4);
  EXPECT_NO_THROW(take_and_free(3 * mib));
}

TEST_F(Allocator, ReleasesItsCacheAndTriesAgain) {
  device.capacity = 100 * mib;
  take_and_free(40 * mib);
  take_and_free(40 * mib, side_stream);
  take(90 * mib);
  EXPECT_EQ(allocator.stats().raw_frees, 2);
}

TEST_F(Allocator, UsesTheLastBytes) {
  device.capacity = 23 * mib;
  take(2 * mib);   // in a segment of 20
  take(18 * mib);  // its rest
  take(3 * mib);   // a segment of its exact size
  EXPECT_THROW(take(1), OutOfMemory);
}

TEST_F(Allocator, ASmallRequestFallsBackOnALargeSegment) {
  device.capacity = 20 * mib;
  const uintptr_t start = address(take(2 * mib));
  EXPECT_EQ(address(take(1)), start + 2 * mib);
}

TEST_F(Allocator, AFailedRequestGivesTheSizesAndChangesNothing) {
  allocator.set_limit(100 * mib);
  take(30 * mib);
  EXPECT_TRUE(fails_with([&] { take(mib * mib); }, {"fake", "1.00 TiB", "30.00 MiB in use", "limit of 100.00 MiB"}));
  EXPECT_THROW(take(SIZE_MAX), OutOfMemory);
  EXPECT_EQ(allocator.stats().allocated_bytes, 30 * mib);
  allocator.set_limit(std::nullopt);
  EXPECT_NO_THROW(take(200 * mib));
}

TEST_F(Allocator, ALowerLimitReleasesTheCache) {
  take_and_free(60 * mib);
  allocator.set_limit(10 * mib);
  EXPECT_EQ(device.held, 0U);
}

TEST_F(Allocator, OnlyABlocksOwnStreamReusesItAtOnce) {
  const uintptr_t first = free_after_use_on({main_stream});
  EXPECT_TRUE(device.events.empty());
  EXPECT_NE(take_and_free(1000, side_stream), first);
  EXPECT_EQ(take_and_free(1000), first);
}

TEST_F(Allocator, ABlockWaitsForEveryStreamThatUsedIt) {
  const uintptr_t first = free_after_use_on({side_stream, third_stream, side_stream});
  EXPECT_EQ(device.events.size(), 2U);
  EXPECT_NE(take_and_free(1000), first);
  device.finish(third_stream);
  EXPECT_NE(take_and_free(1000), first);
  device.finish(side_stream);
  EXPECT_EQ(take_and_free(1000), first);
  EXPECT_TRUE(device.events.empty());
  EXPECT_EQ(device.waits, 0);
}

TEST_F(Allocator, WaitsForAnotherStreamRatherThanFail) {
  device.capacity = 64 * mib;
  const uintptr_t first = free_after_use_on({side_stream}, 60 * mib);
  EXPECT_EQ(take_and_free(60 * mib), first);
  EXPECT_EQ(device.waits, 1);
}

TEST_F(Allocator, ABlockWithoutItsEventIsNeverReused) {
  device.events_fail = true;
  const uintptr_t first = free_after_use_on({side_stream});
  device.finish(side_stream);
  EXPECT_NE(take_and_free(1000), first);
}

TEST_F(Allocator, WithoutCachingEachBlockIsARawAllocationOfItsExactSize) {
  CachingAllocator direct("direct", std::make_unique<FakeMemory>(device), 256, false);
  Block* a = direct.allocate(3, main_stream);
  Block* b = direct.allocate(3 * mib + 1, main_stream);
  EXPECT_EQ(device.segments.at(address(a)), 3U);
  EXPECT_EQ(device.segments.at(address(b)), 3 * mib + 1);
  direct.free(a);
  direct.free(b);
  EXPECT_EQ(device.held, 0U);
}

size_t random_size(std::mt19937_64& random) { return 1 + random() % (size_t{1} << (1 + random() % 26)); }

TEST_F(Allocator, ARepeatedStepSoonMakesNoRawAllocation) {
  for (int seed = 0; seed < case_count(30, 2000); ++seed) {
    const auto step = [&] {
      std::mt19937_64 random(seed);
      std::array<Block*, 24> slots{};
      for (int i = 0; i < 100; ++i) {
        Block* old = std::exchange(slots[random() % slots.size()], take(random_size(random)));
        if (old != nullptr) allocator.free(old);
      }
      for (Block* block : slots) {
        if (block != nullptr) allocator.free(block);
      }
      return allocator.stats().raw_allocations;
    };
    for (int warm_up = 0; warm_up < 4; ++warm_up) step();
    const int64_t settled = step();
    for (int i = 0; i < 4; ++i) ASSERT_EQ(step(), settled) << "seed " << seed;
    allocator.empty_cache();
  }
}

TEST_F(Allocator, ServesSeveralThreads) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int seed = 0; seed < 4; ++seed) {
    threads.emplace_back([this, seed] {
      std::mt19937_64 random(seed);
      for (int i = 0; i < 5000; ++i) take_and_free(random_size(random));
    });
  }
  threads.clear();
  allocator.empty_cache();
  EXPECT_EQ(allocator.stats().allocated_bytes, 0U);
  EXPECT_EQ(device.held, 0U);
}

}  // namespace
}  // namespace kiln::test
