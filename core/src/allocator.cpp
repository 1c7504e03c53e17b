// Asking the system for memory is slow, and on a GPU freeing it waits for the device. So the allocator asks for large
// segments, cuts them into blocks, and keeps a freed block for a later request. block_pool.h cuts and merges; this file
// decides when to get or give back a segment. Start at `find_or_reserve`.
//
// A GPU runs its work later than the host queues it, in order within each stream. A freed block can therefore serve
// its own stream again at once. If other streams used it, it waits for an event, a mark in the queue, on each of them.
#include "allocator.h"

#include <algorithm>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "block_pool.h"
#include "cache_budget.h"
#include "kiln/detail/readable_bytes.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

constexpr size_t mebibyte = size_t{1} << 20;
constexpr size_t largest_small_block = mebibyte;
constexpr size_t segment_step = 2 * mebibyte;  // a huge page, on the host and on a GPU
constexpr size_t shared_segment = 20 * mebibyte;
constexpr size_t largest_request = SIZE_MAX / 4;

size_t round_up(size_t size, size_t power_of_two) { return (size + power_of_two - 1) & ~(power_of_two - 1); }

}  // namespace

struct CachingAllocator::State {
  /// A freed block that waits for another stream to reach an event.
  struct Pending {
    void* event;
    Block* block;
  };

  std::string name;
  std::unique_ptr<RawAllocator> raw;
  size_t alignment = 1;
  bool caching = true;

  std::mutex mutex;
  std::optional<size_t> limit;
  MemoryStats stats;
  CacheBudget budget;
  std::list<BlockPool> pools;
  std::map<void*, std::deque<Pending>> pending;  // by stream, so that each queue completes in order
  size_t pending_count = 0;
  // Freed blocks of the smallest size on the default stream, chained through `next_scalar`. Scalars come and go so
  // often that these are not merged until a block of another size is needed.
  Block* scalars = nullptr;

  BlockPool& pool_for(void* stream, size_t size) {
    const bool small = size <= largest_small_block;
    for (BlockPool& pool : pools) {
      if (pool.stream == stream && pool.is_small == small) return pool;
    }
    return pools.emplace_back(stream, small);
  }

  // A segment cannot be given back while any block of it is in use. So a block of this size is cut only from a new
  // segment that is at most this much larger.
  size_t slack_for(size_t size) const {
    if (!caching) return 0;
    return limit ? *limit / 16 : std::max(size, 256 * mebibyte);
  }

  size_t segment_size_for(size_t size) const {
    const bool shares = size > largest_small_block && size < shared_segment / 2;
    const size_t usual = shares ? shared_segment : round_up(size, segment_step);
    return std::min(usual, size + (slack_for(size) & ~(alignment - 1)));
  }

  Block* find_cached(BlockPool& pool, size_t size) const { return pool.best_fit(size, size + slack_for(size)); }

  Block* add_segment(BlockPool& pool, size_t size) {
    if (limit && stats.reserved_bytes + size > *limit) return nullptr;
    pool.keep_spare_record();  // first, or a full heap would lose the segment
    void* data = raw->allocate(size);
    if (data == nullptr) return nullptr;
    ++stats.raw_allocations;
    stats.reserved_bytes += size;
    stats.peak_reserved_bytes = std::max(stats.peak_reserved_bytes, stats.reserved_bytes);
    return pool.add_segment(data, size);
  }

  // If a new segment would take the cache over its budget, finds a block in a segment that `find_cached` passed over
  // as too large; failing that, gives free segments back to make room, and returns null.
  Block* keep_to_budget(BlockPool& pool, size_t size, size_t segment_size) {
    const auto is_over = [&] {
      return stats.reserved_bytes + segment_size > budget.bytes(stats.allocated_bytes + size);
    };
    if (!caching || !is_over()) return nullptr;
    if (Block* block = limit ? nullptr : pool.best_fit(size, SIZE_MAX)) return block;
    if (std::ranges::none_of(pools, &BlockPool::has_free_segment) || !budget.should_release_for(size)) return nullptr;
    release_free_segments(pool);  // first, since the new segment can do the work of these
    if (is_over()) release_free_segments();
    return nullptr;
  }

  // From the cheapest way to the most desperate.
  Block* find_or_reserve(void* stream, size_t size) {
    BlockPool& pool = pool_for(stream, size);
    if (Block* block = find_cached(pool, size)) return block;
    const size_t segment_size = segment_size_for(size);
    if (Block* block = keep_to_budget(pool, size, segment_size)) return block;
    if (Block* block = add_segment(pool, segment_size)) return block;
    collect_pending(true);
    if (Block* block = find_cached(pool, size)) return block;
    release_free_segments();
    if (Block* block = add_segment(pool, segment_size)) return block;
    if (Block* block = segment_size > size ? add_segment(pool, size) : nullptr) return block;
    for (BlockPool& other : pools) {
      if (Block* block = other.stream == stream ? other.best_fit(size, SIZE_MAX) : nullptr) return block;
    }
    return nullptr;
  }

  bool is_scalar(size_t size, void* stream) const {
    return size == alignment && stream == nullptr && caching && !limit;
  }

  void merge_scalars() {
    while (Block* block = scalars) {
      scalars = block->next_scalar;
      block->pool->give_back(block);
    }
  }

  [[gnu::noinline]] Block* cut_block(size_t bytes, size_t size, void* stream) {
    if (bytes > largest_request) fail_request(bytes);
    if (pending_count != 0) collect_pending(false);
    merge_scalars();
    Block* found = find_or_reserve(stream, size);
    if (found == nullptr) fail_request(bytes);
    return found->pool->take(found, size);
  }

  void release_free_segments(BlockPool& pool) {
    if (!raw->can_free()) return;
    pool.release_free_segments([&](void* data, size_t size) {
      raw->free(data, size);
      ++stats.raw_frees;
      stats.reserved_bytes -= size;
    });
  }

  void release_free_segments() {
    merge_scalars();
    for (BlockPool& pool : pools) release_free_segments(pool);
  }

  [[gnu::noinline]] void recycle(Block* block) {
    block->pool->give_back(block);
    if (!caching) release_free_segments();
  }

  [[gnu::noinline]] void defer(Block* block) {
    block->awaited_events = block->other_streams.size();
    for (void* stream : block->other_streams) {
      pending[stream].push_back({raw->record_event(stream), block});
      ++pending_count;
    }
    block->other_streams.clear();
  }

  void collect_pending(bool wait) {
    for (auto& [stream, queue] : pending) {
      while (!queue.empty()) {
        const Pending oldest = queue.front();
        if (wait) {
          raw->wait_for(oldest.event);
        } else if (!raw->is_complete(oldest.event)) {
          break;
        }
        queue.pop_front();
        --pending_count;
        raw->release_event(oldest.event);
        if (--oldest.block->awaited_events == 0) recycle(oldest.block);
      }
    }
  }

  [[noreturn]] [[gnu::noinline]] void fail_request(size_t bytes) const {
    throw OutOfMemory(concat("out of memory on ", name, ": cannot allocate ", readable_bytes(bytes), " (", bytes,
                             " bytes) with ", readable_bytes(stats.allocated_bytes), " in use and ",
                             readable_bytes(stats.reserved_bytes), " reserved",
                             limit ? ", under a limit of " + readable_bytes(*limit) : ""));
  }
};

CachingAllocator::CachingAllocator(std::string name, std::unique_ptr<RawAllocator> raw, size_t alignment, bool caching)
    : state_(std::make_unique<State>()) {
  state_->name = std::move(name);
  state_->raw = std::move(raw);
  state_->alignment = caching ? alignment : 1;
  state_->caching = caching;
}

CachingAllocator::~CachingAllocator() { empty_cache(); }

Block* CachingAllocator::allocate(size_t bytes, void* stream) {
  State& state = *state_;
  const std::lock_guard lock(state.mutex);
  const size_t size = round_up(bytes, state.alignment);
  Block* block = state.is_scalar(size, stream) && state.scalars != nullptr
                     ? std::exchange(state.scalars, state.scalars->next_scalar)
                     : state.cut_block(bytes, size, stream);
  state.stats.allocated_bytes += size;
  state.stats.peak_allocated_bytes = std::max(state.stats.peak_allocated_bytes, state.stats.allocated_bytes);
  state.budget.note_use(state.stats.allocated_bytes);
  return block;
}

void CachingAllocator::free(Block* block) noexcept {
  const std::lock_guard lock(state_->mutex);
  state_->stats.allocated_bytes -= block->size;
  if (block->other_streams.empty()) {
    if (!state_->is_scalar(block->size, block->pool->stream)) return state_->recycle(block);
    block->next_scalar = std::exchange(state_->scalars, block);
    return;
  }
  try {
    state_->defer(block);
  } catch (const std::exception&) {
    // No event could be recorded, as after the driver has shut down. The block stays reserved, which is safe.
    block->other_streams.clear();
  }
}

void CachingAllocator::record_use(Block* block, void* stream) {
  if (stream == block->pool->stream) return;
  const std::lock_guard lock(state_->mutex);
  std::vector<void*>& streams = block->other_streams;
  if (std::find(streams.begin(), streams.end(), stream) == streams.end()) streams.push_back(stream);
}

void* CachingAllocator::address(const Block* block) { return block->data; }

void CachingAllocator::empty_cache() {
  if (!state_->raw->can_free()) return;
  const std::lock_guard lock(state_->mutex);
  state_->collect_pending(true);
  state_->release_free_segments();
  state_->budget = {};
}

void CachingAllocator::set_limit(std::optional<size_t> bytes) {
  {
    const std::lock_guard lock(state_->mutex);
    state_->limit = bytes;
    state_->merge_scalars();  // under a limit, even a scalar must not pin a large segment
  }
  if (bytes && stats().reserved_bytes > *bytes) empty_cache();
}

MemoryStats CachingAllocator::stats() const {
  const std::lock_guard lock(state_->mutex);
  return state_->stats;
}

void CachingAllocator::reset_peaks() {
  const std::lock_guard lock(state_->mutex);
  state_->stats.peak_allocated_bytes = state_->stats.allocated_bytes;
  state_->stats.peak_reserved_bytes = state_->stats.reserved_bytes;
}

}  // namespace kiln::detail
