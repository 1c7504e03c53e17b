#include <kiln/detail/storage.h>

#include <cstdlib>

#include "support/support.h"

namespace kiln::test {
namespace {

constexpr int64_t mib = int64_t{1} << 20;

KILN_DEVICE_SUITE(Memory);

TEST_P(Memory, StatisticsFollowATensorAndItsViews) {
  empty_cache();
  reset_peak_memory(device());
  const MemoryStats before = memory_stats(device());
  Tensor view = empty({300 * mib}, on_device(DType::u8)).slice(0, 5);
  EXPECT_EQ(memory_stats(device()).allocated_bytes, before.allocated_bytes + 300 * mib);
  view = {};
  empty_cache();
  const MemoryStats after = memory_stats(device());
  EXPECT_EQ(after.allocated_bytes, before.allocated_bytes);
  EXPECT_EQ(after.reserved_bytes, before.reserved_bytes);
  EXPECT_EQ(after.peak_allocated_bytes, before.allocated_bytes + 300 * mib);
  EXPECT_EQ(after.raw_frees, before.raw_frees + 1);
}

TEST_P(Memory, TensorsAreAlignedAndEmptyOnesTakeNothing) {
  TensorList held;
  for (const int64_t bytes : {int64_t{1}, int64_t{65}, mib + 1, mib + 3, 11 * mib + 1}) {
    held.push_back(empty({bytes}, on_device(DType::u8)));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(held.back().raw_data()) % (device().is_cuda() ? 256 : 64), 0U);
  }
  EXPECT_EQ(empty({3, 0}, on_device()).raw_data(), nullptr);
}

TEST_P(Memory, ALimitOf100MiBAllows60Then2And60) {
  empty_cache();
  set_memory_limit(device(), memory_stats(device()).reserved_bytes + 100 * mib);
  const auto take = [](int64_t size) { return empty({size * mib}, on_device(DType::u8)); };
  EXPECT_NO_THROW({
    take(60);
    const Tensor small = take(2);
    const Tensor large = take(60);
    EXPECT_THROW(take(60), OutOfMemory);
  });
  set_memory_limit(device(), std::nullopt);
}

TEST_P(Memory, AnImpossibleRequestIsCaughtAndTheNextOpWorks) {
  const auto take_too_much = [] { empty({64 * mib * mib}, on_device(DType::u8)); };
  EXPECT_THROW(take_too_much(), OutOfMemory);
  EXPECT_TRUE(fails_with(take_too_much, {"out of memory", to_string(device()), "64.00 TiB", "in use", "reserved"}));
  EXPECT_TRUE(has_values(floats({1, 2}) + 1, {2, 3}));
}

TEST_P(Memory, ASteadyLoopMakesNoRawAllocation) {
  if (!is_cache_enabled()) GTEST_SKIP() << "the cache is off";
  const Tensor host = ones({1000});
  const auto step = [&] { ones({500, 1000}, on_device()) * host.to(device()) + 1; };
  step();
  synchronize();
  const auto raw_calls = [] { return memory_stats(device()).raw_allocations + pinned_memory_stats().raw_allocations; };
  const int64_t before = raw_calls();
  for (int i = 0; i < 20; ++i) step();
  EXPECT_EQ(raw_calls(), before);
}

TEST_P(Memory, GrowingSizesReserveTwiceThePeakAtMostAndThenComeToRest) {
  if (!is_cache_enabled()) GTEST_SKIP() << "the cache is off";
  const auto step = [](const Tensor& x) { return sum(softmax(x.expand({1 << 18, x.size(0)}).contiguous(), 0), 0); };
  for (const bool is_compiled : {false, true}) {
    auto compiled = compile(step);
    const auto epoch = [&] {
      for (int64_t length = 12; length < 60; length += 4) {
        const Tensor x = ones({length}, on_device());
        EXPECT_TRUE(is_close(is_compiled ? compiled(x) : step(x), x, 1e-3));
      }
    };
    empty_cache();
    reset_peak_memory(device());
    const size_t pinned_down = memory_stats(device()).reserved_bytes;  // by the tensors of other tests
    for (int i = 0; i < 2; ++i) epoch();
    const MemoryStats warm = memory_stats(device());
    EXPECT_GT(warm.peak_allocated_bytes, 50 * mib);
    EXPECT_LE(warm.peak_reserved_bytes, pinned_down + 2 * warm.peak_allocated_bytes) << "compiled: " << is_compiled;
    epoch();
    EXPECT_EQ(memory_stats(device()).raw_allocations, warm.raw_allocations) << "compiled: " << is_compiled;
  }
}

TEST_P(Memory, BorrowedStorageKeepsItsOwnerAlive) {
  const size_t before = memory_stats(device()).allocated_bytes;
  {
    auto owner = std::make_shared<detail::Storage>(device(), 1024);
    owner->allocate();
    std::byte* start = owner->data();
    detail::Storage part(device(), 512);
    EXPECT_THROW(part.borrow(owner, 768), Error);
    part.borrow(std::move(owner), 256);
    detail::Storage other(device(), 512);
    other.swap_memory(part);
    EXPECT_FALSE(part.has_memory());
    EXPECT_EQ(other.data(), start + 256);
    EXPECT_EQ(memory_stats(device()).allocated_bytes, before + 1024);
  }
  EXPECT_EQ(memory_stats(device()).allocated_bytes, before);
}

// Made before main, and so destroyed after the CUDA runtime has shut down.
Tensor static_tensor;

TEST_P(Memory, AStaticTensorLetsTheProgramExitCleanly) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto use_and_exit = [] {
    static_tensor = floats({1, 2, 3});
    const StreamScope scope(Stream::create(device()));
    static const Tensor made_later = static_tensor + 1;
    std::exit(0);  // NOLINT(concurrency-mt-unsafe): leaving is what is tested
  };
  EXPECT_EXIT(use_and_exit(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace kiln::test
