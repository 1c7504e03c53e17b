// The caching allocator under random histories, against a model that knows only who holds which bytes, and whose
// queued work may still touch them.
#include <array>
#include <optional>
#include <random>
#include <set>
#include <vector>

#include "fake_memory.h"
#include "support/support.h"

namespace kiln::test {
namespace {

constexpr size_t mib = size_t{1} << 20, alignment = 256, most_live = 24;
std::array<char, 3> stream_names;
const std::array<void*, 4> streams = {nullptr, &stream_names[0], &stream_names[1], &stream_names[2]};

/// How often the histories reached the paths that are hard to reach.
struct Coverage {
  int refused = 0, recovered = 0, waited = 0, reused_while_busy = 0, released = 0;
};

class History {
 public:
  History(int seed, Coverage& coverage) : random_(seed), is_caching_(seed % 8 != 7), coverage_(coverage) {
    if (seed % 3 == 0) device_.capacity = 128 * mib;
  }

  void act() {
    const uint64_t choice = below(1000);
    if (live_.empty() || (choice < 380 && live_.size() < most_live)) {
      allocate();
    } else if (choice < 700) {
      free(below(live_.size()));
    } else if (choice < 850) {
      use(live_[below(live_.size())], any_stream());
    } else if (choice < 980) {
      void* const stream = any_stream();
      device_.run_to({stream, device_.streams[stream].done + static_cast<int64_t>(below(60))});
    } else if (choice < 990) {
      device_.refusals = 1 + static_cast<int>(below(3));
    } else if (choice < 994) {
      allocator_.empty_cache();
      check_nothing_is_cached();
      budget_ = {};
    } else if (choice < 998) {
      change_limit();
    } else {
      allocator_.reset_peaks();
      most_allocated_ = allocated_;
      device_.most_held = device_.held;
    }
    check_statistics();
  }

  void finish() {
    while (!live_.empty()) free(0);
    allocator_.empty_cache();
    check_statistics();
    EXPECT_TRUE(device_.segments.empty());
    EXPECT_TRUE(device_.events.empty());
  }

 private:
  struct Range {
    uintptr_t begin, end;

    bool overlaps(const Range& other) const { return begin < other.end && other.begin < end; }
  };
  struct Live : Range {
    detail::Block* block;
    void* owner;
    std::vector<FakeDevice::Work> uses;
  };
  /// Freed bytes that some queued work touches.
  struct Busy : Range {
    FakeDevice::Work work;
  };

  /// Since the cache was last emptied.
  struct Budget {
    size_t peak = 0;
    std::set<size_t> sizes_over;
    bool may_have_risen = false;
  };

  uint64_t below(uint64_t limit) { return random_() % limit; }
  void* any_stream() { return streams[below(2) == 0 ? 0 : below(streams.size())]; }

  /// Of every magnitude, and often at the edge between two of the allocator's ways.
  size_t any_size() {
    constexpr std::array edges = {alignment, mib, 2 * mib, 10 * mib, 20 * mib};
    return below(4) == 0 ? edges[below(edges.size())] + below(3) - 1 : 1 + below(size_t{2} << below(26));
  }

  void allocate() {
    const size_t bytes = any_size(), size = is_caching_ ? (bytes + alignment - 1) / alignment * alignment : bytes;
    void* const stream = any_stream();
    const int refusals = device_.refusals, waits = device_.waits;
    const int64_t allocations = device_.allocations, frees = device_.frees;
    const size_t held = device_.held, bound = std::max(2 * std::max(budget_.peak, allocated_ + size), 64 * mib);
    detail::Block* block = nullptr;
    try {
      block = allocator_.allocate(bytes, stream);
    } catch (const OutOfMemory&) {
      ++coverage_.refused;
      if (held + size + 20 * mib > bound) note_request_over_budget(size);
      check_nothing_is_cached();
      check_no_gap_fits(size, stream);
      const size_t room = std::min(device_.capacity, limit_.value_or(SIZE_MAX));
      EXPECT_TRUE(device_.held + size > room || device_.refusals < refusals) << "refused " << bytes << " bytes";
      return;
    }
    coverage_.recovered += device_.refusals < refusals ? 1 : 0;
    coverage_.waited += device_.waits > waits ? 1 : 0;
    EXPECT_TRUE(device_.allocations == allocations || device_.held <= limit_.value_or(SIZE_MAX)) << "past the limit";

    const auto begin = reinterpret_cast<uintptr_t>(detail::CachingAllocator::address(block));
    check_is_free_for({begin, begin + size}, stream);
    use(live_.emplace_back(Live{{begin, begin + size}, block, stream, {}}), stream);
    allocated_ += size;
    most_allocated_ = std::max(most_allocated_, allocated_);
    budget_.peak = std::max(budget_.peak, allocated_);

    if (device_.allocations == allocations && device_.frees == frees && device_.waits == waits &&
        device_.refusals == refusals)
      return;
    if (held + size + 20 * mib > bound) note_request_over_budget(size);
    if (device_.allocations == allocations || budget_.may_have_risen) return;
    coverage_.released += is_caching_ && device_.frees > frees ? 1 : 0;
    // Only segments that cannot be freed may take it past twice the peak.
    if (device_.held > bound && device_.events.empty() && device_.waits == waits) check_nothing_is_cached();
  }

  /// A size that comes twice may be that of a steady loop, for which the budget rises.
  void note_request_over_budget(size_t size) {
    if (!budget_.sizes_over.insert(size).second) budget_.may_have_risen = true;
  }

  void use(Live& live, void* stream) {
    allocator_.record_use(live.block, stream);
    live.uses.push_back(device_.queue(stream));
  }

  void free(size_t index) {
    std::swap(live_[index], live_.back());
    const Live& live = live_.back();
    allocator_.free(live.block);
    allocated_ -= live.end - live.begin;
    for (const FakeDevice::Work& work : live.uses) busy_.push_back({live, work});
    live_.pop_back();
    if (busy_.size() % 16 == 0) std::erase_if(busy_, [&](const Busy& busy) { return device_.is_done(busy.work); });
  }

  void change_limit() {
    limit_ = below(2) == 0 ? std::nullopt : std::optional(1 + below(200 * mib));
    if (limit_ && device_.held > *limit_) budget_ = {};  // it empties the cache
    allocator_.set_limit(limit_);
    if (limit_ && device_.held > *limit_) check_nothing_is_cached();
  }

  void check_is_free_for(const Range& range, void* stream) {
    EXPECT_EQ(range.begin % alignment, 0U);
    const auto after = device_.segments.upper_bound(range.begin);
    ASSERT_NE(after, device_.segments.begin()) << "outside every segment";
    EXPECT_LE(range.end, std::prev(after)->first + std::prev(after)->second) << "past its segment";
    for (const Live& other : live_) ASSERT_FALSE(range.overlaps(other)) << "two live blocks overlap";
    for (const Busy& busy : busy_) {
      if (!range.overlaps(busy) || device_.is_done(busy.work)) continue;
      ASSERT_EQ(busy.work.stream, stream) << "handed out while another stream may use it";
      ++coverage_.reused_while_busy;
    }
  }

  void check_nothing_is_cached() const {
    EXPECT_TRUE(device_.events.empty());
    for (const auto& [begin, bytes] : device_.segments) {
      const Range segment{begin, begin + bytes};
      EXPECT_TRUE(std::ranges::any_of(live_, [&](const Live& live) { return live.overlaps(segment); }))
          << "a segment of " << bytes << " bytes was kept with no live block";
    }
  }

  /// A gap starts where a segment does, or where a live block ends.
  void check_no_gap_fits(size_t size, void* stream) const {
    for (const Live& neighbour : live_) {
      if (neighbour.owner != stream) continue;
      const auto after = device_.segments.upper_bound(neighbour.begin);
      ASSERT_NE(after, device_.segments.begin()) << "a live block's segment was freed";
      const auto [first, bytes] = *std::prev(after);
      for (const uintptr_t begin : {first, neighbour.end}) {
        const auto is_in_the_way = [&](const Live& live) { return live.overlaps({begin, begin + size}); };
        EXPECT_TRUE(begin + size > first + bytes || std::ranges::any_of(live_, is_in_the_way))
            << "refused " << size << " bytes, which fit in a gap";
      }
    }
  }

  void check_statistics() const {
    const MemoryStats stats = allocator_.stats();
    ASSERT_EQ(stats.allocated_bytes, allocated_);
    ASSERT_EQ(stats.peak_allocated_bytes, most_allocated_);
    ASSERT_EQ(stats.reserved_bytes, device_.held);
    ASSERT_EQ(stats.peak_reserved_bytes, device_.most_held);
    ASSERT_EQ(stats.raw_allocations, device_.allocations);
    ASSERT_EQ(stats.raw_frees, device_.frees);
  }

  std::mt19937_64 random_;
  bool is_caching_;
  Coverage& coverage_;
  FakeDevice device_;
  detail::CachingAllocator allocator_{"model", std::make_unique<FakeMemory>(device_), alignment, is_caching_};
  std::optional<size_t> limit_;
  std::vector<Live> live_;
  std::vector<Busy> busy_;
  Budget budget_;
  size_t allocated_ = 0, most_allocated_ = 0;
};

TEST(AllocatorModel, AMillionRandomOperationsKeepEveryInvariant) {
  Coverage coverage;
  for (int seed = 0; seed < case_count(50, 1000); ++seed) {
    History history(seed, coverage);
    for (int operation = 0; operation < 20'000; ++operation) {
      history.act();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", operation " << operation;
    }
    history.finish();
  }
  for (const int count :
       {coverage.refused, coverage.recovered, coverage.waited, coverage.reused_while_busy, coverage.released})
    EXPECT_GT(count, 1000);
}

}  // namespace
}  // namespace kiln::test
