#include "kiln/memory.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <string_view>

#include "kiln/detail/gpu.h"
#include "raw_allocators.h"
#include "sanitizers.h"
#include "spares.h"
#include "thread_state.h"

namespace kiln {
namespace detail {
namespace {

// A host that queues copies faster than the GPU takes them waits at this point, and locks no more pages.
constexpr size_t pinned_limit = size_t{256} << 20;

// Filled on first use, so that asking for statistics or emptying the cache wakes no driver.
constinit std::array<std::atomic<CachingAllocator*>, gpu::max_devices> gpu_allocators{};

[[gnu::noinline]] CachingAllocator& make_host_allocator() {
  return *new CachingAllocator("cpu", make_host_memory(is_caching_enabled()), host_alignment, is_caching_enabled());
}

[[gnu::noinline]] CachingAllocator& gpu_allocator(Device device) {
  std::atomic<CachingAllocator*>& slot = gpu_allocators[device.index()];
  CachingAllocator* existing = slot.load();
  if (existing != nullptr) return *existing;
  auto made = std::make_unique<CachingAllocator>(to_string(device), make_gpu_memory(device), gpu_alignment,
                                                 is_caching_enabled());
  return slot.compare_exchange_strong(existing, made.get()) ? *made.release() : *existing;
}

}  // namespace

bool is_caching_enabled() {
  const char* setting = std::getenv("KILN_NO_CACHE");  // NOLINT(concurrency-mt-unsafe): kiln sets no variable
  if (setting == nullptr || *setting == '\0') return !has_address_sanitizer && !has_thread_sanitizer;
  return std::string_view(setting) == "0";
}

CachingAllocator& allocator_for(Device device) {
  if (device.is_cuda()) return gpu_allocator(device);
  static CachingAllocator& host = make_host_allocator();
  return host;
}

CachingAllocator& pinned_allocator() {
  static auto* const pinned = [] {
    auto* allocator = new CachingAllocator("pinned memory", make_pinned_memory(), host_alignment, is_caching_enabled());
    allocator->set_limit(pinned_limit);
    return allocator;
  }();
  return *pinned;
}

void gpu::release_cached_memory() {
  for (const auto& slot : gpu_allocators) {
    if (CachingAllocator* allocator = slot.load()) allocator->empty_cache();
  }
}

}  // namespace detail

MemoryStats memory_stats(Device device) { return detail::allocator_for(device).stats(); }

MemoryStats pinned_memory_stats() { return detail::pinned_allocator().stats(); }

void reset_peak_memory(Device device) { detail::allocator_for(device).reset_peaks(); }

void set_memory_limit(Device device, std::optional<size_t> bytes) { detail::allocator_for(device).set_limit(bytes); }

void empty_cache() {
  if (detail::Spares* spares = detail::this_thread().spares) spares->free_records();
  detail::allocator_for(Device::cpu()).empty_cache();
  detail::pinned_allocator().empty_cache();
  detail::gpu::release_cached_memory();
}

}  // namespace kiln
