#include "simulator/memory.h"

#include <algorithm>
#include <cstring>

#include "simulator/launch.h"
#include "simulator/symbols.h"

namespace simulator {

Memory::Memory(const std::vector<Buffer>& buffers, size_t dynamic_shared_bytes, int threads) : warp_synced_(threads) {
  for (const Buffer& buffer : buffers) {
    regions_.push_back({buffer.name, reinterpret_cast<uintptr_t>(buffer.start), buffer.bytes, false, buffer.finds_races,
                        buffer.is_counted});
  }
  regions_.push_back(
      {"the dynamic shared memory", reinterpret_cast<uintptr_t>(dynamic_shared_memory), dynamic_shared_bytes, true});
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

size_t Memory::turn_of(const Touch& earlier) const {
  return std::ranges::upper_bound(block_starts_, earlier.time) - block_starts_.begin() - 1;
}

bool Memory::is_before(const Touch& earlier, int thread, bool is_shared) const {
  if (!is_shared && earlier.time < fenced_) return true;
  if (earlier.time < block_starts_.back()) return is_shared;  // blocks have only global memory in common
  if (earlier.time < block_synced_ || earlier.thread == thread) return true;
  return earlier.thread / warp_size == thread / warp_size &&
         earlier.time < std::min(warp_synced_[thread], warp_synced_[earlier.thread]);
}

// Accesses are aligned, so none straddles two pages.
std::span<Memory::History> Memory::histories(Region& region, const Access& access) {
  if (region.pages.empty()) region.pages.resize(region.bytes / page_bytes + 2);
  std::vector<History>& page = region.pages[access.address / page_bytes - region.start / page_bytes];
  if (page.size() * access.bytes < page_bytes) {
    std::vector<History> finer(page_bytes / access.bytes);
    for (size_t i = 0; !page.empty() && i < finer.size(); ++i) finer[i] = page[i * page.size() / finer.size()];
    page = std::move(finer);
  }
  return {&page[access.address % page_bytes * page.size() / page_bytes], access.bytes * page.size() / page_bytes};
}

std::optional<Memory::Touch> Memory::touch(Region& region, const Access& access, int thread) {
  if (region.is_shared && region.block_start != block_starts_.back()) {
    // A block finds rubbish in its shared memory. Here that is NaN, which shows in the result.
    std::memset(reinterpret_cast<void*>(region.start), 0xFF, region.bytes);
    region.block_start = block_starts_.back();
  }
  const Touch own = {now_, static_cast<int16_t>(thread), access.action};
  const auto is_ordered = [&](const Touch& earlier) { return is_before(earlier, thread, region.is_shared); };
  const auto races = [&](const Touch& earlier) {
    return !is_ordered(earlier) && (own.action != Action::atomic || earlier.action != Action::atomic);
  };
  // A loop round atomicCAS starts with a plain load, so in global memory an atomic races only as a load does.
  const bool is_read = own.action == Action::load || (own.action == Action::atomic && !region.is_shared);
  for (History& history : histories(region, access)) {
    if (races(history.write)) return history.write;
    if (is_read) {
      (is_ordered(history.first_read) ? history.first_read : history.other_read) = own;
      continue;
    }
    if (races(history.first_read)) return history.first_read;
    if (races(history.other_read)) return history.other_read;
    // An atomic leaves the first write since the barrier in place, so that a store before it is still seen.
    if (own.action == Action::store || history.write.time < block_synced_) history.write = own;
  }
  return {};
}

}  // namespace simulator
