#pragma once

#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <utility>

#include "kiln/detail/gpu.h"
#include "kiln/kernel/cuda_error.h"

// The host's side of a launch. Each program and shared library has a CUDA runtime of its own, which knows only that
// file's kernels. So whatever hands a kernel to the runtime is defined here, and is hidden or static.
// `noinline` keeps the hundreds of instances of `launch` small.
namespace kiln::detail {

/// Asking costs a good part of a launch. `remembered` cannot keep the answers, since libraries would share its code.
[[gnu::visibility("hidden"), gnu::noinline]] inline const cudaFuncAttributes& attributes_of(const void* kernel,
                                                                                            Device device) {
  static constinit std::mutex mutex;
  static auto* const known = new std::map<std::pair<const void*, int>, cudaFuncAttributes>;
  const std::pair key(kernel, device.index());
  std::unique_lock lock(mutex);
  if (const auto found = known->find(key); found != known->end()) return found->second;
  lock.unlock();
  const gpu::DeviceScope scope(device);
  cudaFuncAttributes attributes{};
  gpu::with_room([&] { cuda::check(cudaFuncGetAttributes(&attributes, kernel), "reading a kernel's attributes"); });
  lock.lock();
  return known->emplace(key, attributes).first->second;
}

/// The compute capability that the kernel's code was written for, 90 for 9.0. A GPU also runs code for older ones.
template <class... Params>
static int compiled_for(void (*kernel)(Params...), Device device) {
  return attributes_of(reinterpret_cast<const void*>(kernel), device).ptxVersion;
}

/// A block gets more than 48 KiB only by asking. The limit belongs to the kernel and not to a launch, so it is always
/// set to the most: no thread then lowers it under another's launch.
[[gnu::visibility("hidden"), gnu::noinline]] inline void allow_shared_bytes(const void* kernel, Device device,
                                                                            size_t bytes) {
  const size_t declared = attributes_of(kernel, device).sharedSizeBytes;
  if (declared + bytes <= 48 * 1024) return;
  const size_t most = gpu::properties(device).max_shared_bytes;
  require(bytes <= most - declared, "a block of this kernel needs ", declared + bytes, " bytes of shared memory, but ",
          device, " gives it at most ", most);
  cuda::check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(most - declared)),
      "asking for shared memory");
}

/// Code for a GPU before 9.0 does not wait for earlier kernels, and a driver before CUDA 12.3 has no graph edge that
/// would let it.
[[gnu::noinline]] inline bool can_start_early(int compute_capability) {
  static const int driver = [] {
    int version = 0;
    cuda::check(cudaDriverGetVersion(&version), "asking for the driver's version");
    return version;
  }();
  return compute_capability >= 90 && driver >= 12030;
}

[[gnu::noinline]] inline cudaLaunchConfig_t launch_config(const Call& call, dim3 blocks, dim3 threads,
                                                          size_t shared_bytes, bool early) {
  static cudaLaunchAttribute start_early = [] {
    cudaLaunchAttribute attribute{};
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    return attribute;
  }();
  return {blocks, threads, shared_bytes, cuda::stream_of(call), early ? &start_early : nullptr, early ? 1U : 0U};
}

/// False after a first attempt that had no room to load the kernel, and then the cache has been freed. The runtime
/// calls a grid or a block that is past its limits only "invalid", so an error adds the sizes.
[[gnu::visibility("hidden"), gnu::noinline]] inline bool has_launched(cudaError_t status,
                                                                      const cudaLaunchConfig_t& config, int attempt) {
  if (status == cudaSuccess) return true;
  cudaGetLastError();
  if (status == cudaErrorMemoryAllocation && attempt == 0) {
    gpu::release_cached_memory();
    return false;
  }
  const auto text = [](dim3 size) { return concat('[', size.x, ", ", size.y, ", ", size.z, ']'); };
  const std::string doing =
      concat("launching a kernel on ", text(config.gridDim), " blocks of ", text(config.blockDim), " threads");
  cuda::check(status, doing.c_str());
  return false;
}

template <class... Params, class... Args>
static void launch_kernel(const Call& call, void (*kernel)(Params...), const cudaLaunchConfig_t& config,
                          const Args&... args) {
  if (config.dynamicSmemBytes > 0)
    allow_shared_bytes(reinterpret_cast<const void*>(kernel), call.device(), config.dynamicSmemBytes);
  int attempt = 0;
  while (!has_launched(cudaLaunchKernelEx(&config, kernel, args...), config, attempt)) ++attempt;
}

}  // namespace kiln::detail
