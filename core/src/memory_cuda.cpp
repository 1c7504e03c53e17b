#include <cstring>

#include "raw_allocators.h"
#include "runtime_cuda.h"

namespace kiln::detail {
namespace gpu {
namespace {

// Above this, the driver's own pipelined staging beats one more pass over the bytes.
constexpr size_t largest_staged_copy = size_t{8} << 20;

void* or_null_if_full(cudaError_t status, void* data) {
  if (status == cudaErrorMemoryAllocation) {
    ignore(status);
    return nullptr;
  }
  check(status, "allocating memory");
  return data;
}

// A failed context completes no event but runs no work either, and the next synchronisation reports it.
class CudaMemory : public RawAllocator {
 public:
  // A free waits for the whole GPU, so it is refused in this thread's capture, and waits for the end of another's.
  bool can_free() const final { return !is_capturing(); }
  bool is_complete(void* event) final {
    const DeviceScope scope;
    const cudaError_t status = cudaEventQuery(static_cast<cudaEvent_t>(event));
    ignore(status);
    return status != cudaErrorNotReady;
  }
  void wait_for(void* event) final {
    const DeviceScope scope;
    ignore(cudaEventSynchronize(static_cast<cudaEvent_t>(event)));
  }
  void release_event(void* event) final { Destroyer<cudaEventDestroy>()(static_cast<cudaEvent_t>(event)); }
};

class DeviceMemory final : public CudaMemory {
 public:
  explicit DeviceMemory(Device device) : device_(device) {}

  void* allocate(size_t bytes) override {
    const DeviceScope scope(device_);
    void* data = nullptr;
    const cudaError_t status = cudaMalloc(&data, bytes);
    return or_null_if_full(status, data);
  }
  // The address tells the runtime which GPU it is on.
  void free(void* data, size_t /*bytes*/) override {
    const std::lock_guard lock(capture_mutex);
    Destroyer<cudaFree>()(data);
  }
  void* record_event(void* stream) override {
    const DeviceScope scope(device_);
    return mark(static_cast<cudaStream_t>(stream)).release();
  }

 private:
  Device device_;
};

class PinnedMemory final : public CudaMemory {
 public:
  void* allocate(size_t bytes) override {
    const DeviceScope scope;
    void* data = nullptr;
    const cudaError_t status = cudaHostAlloc(&data, bytes, cudaHostAllocPortable);
    return or_null_if_full(status, data);
  }
  void free(void* data, size_t /*bytes*/) override {
    const std::lock_guard lock(capture_mutex);
    Destroyer<cudaFreeHost>()(data);
  }
  void* record_event(void* stream) override { return mark(static_cast<cudaStream_t>(stream)).release(); }
};

void queue_copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, const Stream& stream) {
  if (bytes == 0) return;
  const DeviceScope scope(stream.device());
  check(cudaMemcpyAsync(to, from, bytes, kind, handle_of(stream)), "copying");
}

/// Whether cudaMemcpyAsync has read this source when it returns. It has not if a wrapped buffer is pinned, and need not
/// where the GPU reads pageable memory itself, as on Grace Hopper.
bool is_staged_by_driver(const void* source, Device device) {
  cudaPointerAttributes attributes{};
  ignore(cudaPointerGetAttributes(&attributes, source));
  int reads_pageable = 0;
  ignore(cudaDeviceGetAttribute(&reads_pageable, cudaDevAttrPageableMemoryAccessUsesHostPageTables, device.index()));
  return attributes.type == cudaMemoryTypeUnregistered && reads_pageable == 0;
}

}  // namespace

void copy_to_device(void* to, const void* from, size_t bytes, const Stream& stream) {
  if (bytes == 0) return;
  const DeviceScope scope(stream.device());
  if (bytes > largest_staged_copy) {
    queue_copy(to, from, bytes, cudaMemcpyHostToDevice, stream);
    if (!is_staged_by_driver(from, stream.device())) synchronize(stream);
    return;
  }
  CachingAllocator& pinned = pinned_allocator();
  // The host writes a pinned block outside any stream's order, so its owner is an address that is no stream.
  const auto free_block = [&](Block* block) { pinned.free(block); };
  const std::unique_ptr<Block, decltype(free_block)> staging(pinned.allocate(bytes, &pinned), free_block);
  pinned.record_use(staging.get(), stream.handle());
  void* staged = CachingAllocator::address(staging.get());
  std::memcpy(staged, from, bytes);
  queue_copy(to, staged, bytes, cudaMemcpyHostToDevice, stream);
}

void copy_to_host(void* to, const void* from, size_t bytes, const Stream& stream) {
  queue_copy(to, from, bytes, cudaMemcpyDeviceToHost, stream);
  synchronize(stream);
}

void copy_on_device(void* to, const void* from, size_t bytes, const Stream& stream) {
  queue_copy(to, from, bytes, cudaMemcpyDefault, stream);
}

}  // namespace gpu

std::unique_ptr<RawAllocator> make_gpu_memory(Device device) { return std::make_unique<gpu::DeviceMemory>(device); }

std::unique_ptr<RawAllocator> make_pinned_memory() { return std::make_unique<gpu::PinnedMemory>(); }

}  // namespace kiln::detail
