#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "driver_cuda.h"
#include "runtime_cuda.h"

namespace kiln::detail::gpu {
namespace {

constinit std::array<std::atomic<CUcontext>, max_devices> contexts{};  // null until a GPU is used
constinit std::atomic<bool> is_forked = false;

/// The child of a fork has none of its parent's contexts, and cannot make its own once the parent has started CUDA.
void forget_gpus() {
  is_forked = true;
  for (std::atomic<CUcontext>& context : contexts) context = nullptr;
}

void refuse_after_fork() {
  require(!is_forked,
          "a GPU cannot be used in the child of a fork once the parent has started CUDA. Fork before any "
          "use of a GPU, Device::best() included, or spawn the process");
}

struct Census {
  int count = 0;
  cudaError_t status = cudaSuccess;
};

const Census& census() {
  static const Census found = [] {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    ignore(status);
    pthread_atfork(nullptr, nullptr, forget_gpus);
    return Census{status == cudaSuccess ? std::min(count, max_devices) : 0, status};
  }();
  return found;
}

Properties read_properties(int index) {
  refuse_after_fork();
  cudaDeviceProp read{};
  check(cudaGetDeviceProperties(&read, index), "reading the GPU's properties");
  return {read.name, read.major * 10 + read.minor, read.multiProcessorCount, read.sharedMemPerBlockOptin,
          static_cast<size_t>(read.l2CacheSize)};
}

CUcontext current_context() {
  CUcontext context = nullptr;
  driver().get_context(&context);
  return context;
}

}  // namespace

int device_count() { return census().count; }

std::string why_unavailable() {
  const cudaError_t status = census().status;
  if (status == cudaSuccess || status == cudaErrorNoDevice) return "no GPU is visible to this process";
  int version = 0;
  ignore(cudaDriverGetVersion(&version));
  if (version == 0) return "no NVIDIA driver is installed";
  return concat(cudaGetErrorString(status), " (the driver supports CUDA ", version / 1000, '.', version % 1000 / 10,
                ", and kiln was built with ", CUDART_VERSION / 1000, '.', CUDART_VERSION % 1000 / 10, ")");
}

const Properties& properties(Device device) {
  static constinit std::array<std::once_flag, max_devices> once;
  static constinit std::array<const Properties*, max_devices> known{};
  const int index = device.index();
  std::call_once(once[index], [&] { known[index] = new Properties(read_properties(index)); });
  return *known[index];
}

bool is_in_use(int index) { return contexts[index].load(std::memory_order_relaxed) != nullptr; }

void DeviceScope::enter(int index) {
  refuse_after_fork();
  previous_ = current_context();
  if (previous_ != nullptr && previous_ == contexts[index].load(std::memory_order_relaxed)) return;
  check(cudaSetDevice(index), "choosing a GPU");
  contexts[index].store(current_context(), std::memory_order_relaxed);
  must_restore_ = true;
}

void DeviceScope::remember() noexcept {
  if (is_forked || device_count() < 2) return;
  previous_ = current_context();
  must_restore_ = previous_ == nullptr;
}

void DeviceScope::restore() const noexcept {
  // To a thread that has no context, GPU 0 is current. So that GPU's context may stay, which spares the next call.
  if (previous_ == nullptr && current_context() == contexts[0].load(std::memory_order_relaxed)) return;
  driver().set_context(static_cast<CUcontext>(previous_));
}

void fail_in_library(const std::string& message, bool says_out_of_memory) {
  constexpr size_t largest_code = size_t{256} << 20;
  size_t free = 0, total = 0;
  const cudaError_t status = cudaMemGetInfo(&free, &total);
  cudaGetLastError();
  if (says_out_of_memory || (status == cudaSuccess && free < largest_code))
    throw OutOfMemory(concat(message, " (out of memory: the GPU has ", free >> 20, " of ", total >> 20, " MiB free)"));
  throw Error(message);
}

}  // namespace kiln::detail::gpu
