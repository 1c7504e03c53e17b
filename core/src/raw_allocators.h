#pragma once

#include <memory>

#include "allocator.h"

namespace kiln::detail {

inline constexpr size_t host_alignment = 64;
inline constexpr size_t gpu_alignment = 256;

/// False where KILN_NO_CACHE is set, for a memory checker, and in a build with a sanitizer unless it is set to 0.
bool is_caching_enabled();

/// With `map_pages`, whole huge pages come straight from the kernel. Otherwise all comes from the C heap, where
/// sanitizers watch it.
std::unique_ptr<RawAllocator> make_host_memory(bool map_pages);
std::unique_ptr<RawAllocator> make_gpu_memory(Device device);
/// Its events are recorded on the calling thread's active GPU.
std::unique_ptr<RawAllocator> make_pinned_memory();

}  // namespace kiln::detail
