#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "runtime_cuda.h"

namespace kiln::detail::gpu {
namespace {

constinit std::array<std::atomic<bool>, max_devices> in_use{};
constinit std::atomic<bool> is_forked = false;

/// The child of a fork has none of its parent's contexts, and cannot make its own once the parent has started CUDA.
void forget_gpus() {
  is_forked = true;
  for (std::atomic<bool>& used : in_use) used = false;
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

int active_index() {
  refuse_after_fork();
  int index = 0;
  check(cudaGetDevice(&index), "asking for the active GPU");
  return index;
}

}  // namespace

int device_count() { return census().count; }

std::string why_unavailable() {
  const cudaError_t status = census().status;
  if (status == cudaSuccess || status == cudaErrorNoDevice) return "no GPU is visible to this process";
  int driver = 0;
  ignore(cudaDriverGetVersion(&driver));
  if (driver == 0) return "no NVIDIA driver is installed";
  return concat(cudaGetErrorString(status), " (the driver supports CUDA ", driver / 1000, '.', driver % 1000 / 10,
                ", and kiln was built with ", CUDART_VERSION / 1000, '.', CUDART_VERSION % 1000 / 10, ")");
}

const Properties& properties(Device device) {
  static constinit std::array<std::once_flag, max_devices> once;
  static constinit std::array<const Properties*, max_devices> known{};
  const int index = device.index();
  std::call_once(once[index], [&] { known[index] = new Properties(read_properties(index)); });
  return *known[index];
}

bool is_in_use(int index) { return in_use[index].load(std::memory_order_relaxed); }

void activate(Device device) {
  // A new thread reports GPU 0 as active before it has a context. After that the runtime is asked each time, since
  // other code may call cudaSetDevice; with one GPU there is nothing else that it could have chosen.
  constinit thread_local bool has_context = false;
  const int index = device.index();
  if (has_context && is_in_use(index) && (device_count() == 1 || active_index() == index)) return;
  refuse_after_fork();
  check(cudaSetDevice(index), "choosing a GPU");
  has_context = true;
  in_use[index].store(true, std::memory_order_relaxed);
}

DeviceScope::DeviceScope(Device device) : previous_(active_index()) { activate(device); }

DeviceScope::~DeviceScope() {
  // Choosing a GPU makes a context on it, which one that was only the default should not get.
  if (device_count() > 1 && previous_ < max_devices && is_in_use(previous_)) ignore(cudaSetDevice(previous_));
}

}  // namespace kiln::detail::gpu
