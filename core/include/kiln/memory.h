#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "kiln/device.h"

namespace kiln {

/// What one caching allocator holds and has done.
struct MemoryStats {
  size_t allocated_bytes = 0;       ///< In use by tensors and plans.
  size_t reserved_bytes = 0;        ///< Taken from the system: in use or cached. About twice the peak at most.
  size_t peak_allocated_bytes = 0;  ///< Since the start, or since `reset_peak_memory`.
  size_t peak_reserved_bytes = 0;
  int64_t raw_allocations = 0;  ///< Successful calls of cudaMalloc or its kin.
  int64_t raw_frees = 0;
};

/// Statistics for the tensors on `device`.
MemoryStats memory_stats(Device device);
/// Statistics for the page-locked host memory that copies to a GPU pass through.
MemoryStats pinned_memory_stats();
/// Starts both peaks again from the present values.
void reset_peak_memory(Device device);
/// Caps the reserved bytes on `device`; a request past the cap throws OutOfMemory. `std::nullopt` lifts it.
void set_memory_limit(Device device, std::optional<size_t> bytes);
/// Gives all cached, unused memory back to the system: host, pinned and every GPU's.
void empty_cache();

}  // namespace kiln
