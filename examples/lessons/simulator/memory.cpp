#include "simulator/memory.h"

#include <algorithm>
#include <cstring>

#include "simulator/launch.h"
#include "simulator/symbols.h"

namespace simulator {

Memory::Memory(const std::vector<Buffer>& buffers, size_t dynamic_shared_bytes, int threads)
    : dynamic_shared_(dynamic_shared_bytes / sizeof(Row) + 1), warp_synced_(threads) {
  for (const Buffer& buffer : buffers)
    regions_.push_back({buffer.name, reinterpret_cast<uintptr_t>(buffer.start), buffer.bytes, false});
  regions_.push_back(
      {"the dynamic shared memory", reinterpret_cast<uintptr_t>(dynamic_shared()), dynamic_shared_bytes, true});
  for (const Symbol& variable : shared_variables())
    regions_.push_back({"shared `" + variable.name + '`', variable.start, variable.bytes, true});
  for (Region& region : regions_) recent_.push_back(&region);
}

Memory::Region* Memory::find(const Access& access) {
  for (size_t i = 0; i < recent_.size(); ++i) {
    Region* const region = recent_[i];
    const size_t offset = access.address - region->start;
    if (offset >= region->bytes || offset + access.bytes > region->bytes) continue;
    if (i > 0) std::swap(recent_[i], recent_[i - 1]);
    return region;
  }
  return nullptr;
}

std::string Memory::describe_stray(const Access& access) const {
  const auto offset_in = [&](const Region& region) { return static_cast<int64_t>(access.address - region.start); };
  const auto distance = [&](const Region& region) {
    return std::max(-offset_in(region), offset_in(region) - static_cast<int64_t>(region.bytes));
  };
  const Region& nearest = *std::ranges::min_element(regions_, {}, distance);
  if (distance(nearest) > 1 << 24) return "far from any memory that the kernel was given";
  return "at byte " + std::to_string(offset_in(nearest)) + " of " + nearest.name + ", which has " +
         std::to_string(nearest.bytes) + " bytes";
}

void Memory::sync_lanes(int first_thread, unsigned mask) {
  ++now_;
  for (int lane = 0; lane < warp_size; ++lane) {
    if ((mask >> lane & 1) != 0) warp_synced_[first_thread + lane] = now_;
  }
}

bool Memory::is_before(const Touch& earlier, int thread) const {
  if (earlier.time < block_synced_ || earlier.thread == thread) return true;
  return earlier.thread / warp_size == thread / warp_size &&
         earlier.time < std::min(warp_synced_[thread], warp_synced_[earlier.thread]);
}

std::optional<Memory::Touch> Memory::touch(Region& region, const Access& access, int thread) {
  if (region.block_start != block_start_) {
    // A block finds rubbish in its shared memory. Here that is NaN, which shows in the result.
    std::memset(reinterpret_cast<void*>(region.start), 0xFF, region.bytes);
    region.history.resize(region.bytes);
    region.block_start = block_start_;
  }
  if (access.bytes < region.grain) {
    for (size_t i = 0; i < region.bytes; ++i) region.history[i] = region.history[i - i % region.grain];
    region.grain = access.bytes;
  }
  const Touch own = {now_, static_cast<int16_t>(thread), access.action};
  for (size_t done = 0; done < access.bytes; done += region.grain) {
    History& history = region.history[access.address - region.start + done];
    const bool both_atomic = own.action == Action::atomic && history.write.action == Action::atomic;
    if (!both_atomic && !is_before(history.write, thread)) return history.write;
    if (own.action == Action::load) {
      (is_before(history.first_read, thread) ? history.first_read : history.other_read) = own;
      continue;
    }
    if (!is_before(history.first_read, thread)) return history.first_read;
    if (!is_before(history.other_read, thread)) return history.other_read;
    if (is_before(history.write, thread)) history.write = own;  // of several atomics, the first is kept
  }
  return {};
}

}  // namespace simulator
