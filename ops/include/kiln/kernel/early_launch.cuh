#pragma once

#include <map>

#include "kiln/kernel/cuda.cuh"

namespace kiln::detail {

/// Remembered, since asking costs a good part of a launch.
inline const cudaFuncAttributes& attributes_of(const void* kernel, Device device) {
  thread_local std::map<std::pair<const void*, int>, cudaFuncAttributes> known;
  const std::pair<const void*, int> key{kernel, device.index()};
  if (const auto found = known.find(key); found != known.end()) return found->second;
  cudaFuncAttributes attributes{};
  cuda::check(cudaFuncGetAttributes(&attributes, kernel), "reading a kernel's attributes");
  return known[key] = attributes;
}

}  // namespace kiln::detail

// From compute capability 9.0, a kernel's blocks can start while the kernel before it is still running, and wait
// there. That hides most of a launch's latency, which is most of the time of a short kernel.
namespace kiln::cuda {

/// Waits until the stream's earlier work is done and visible, and lets the next kernel's blocks take their places.
/// Every thread of a kernel given to `launch_early` must call it before it reads or writes global memory.
/// The compiler may move a load through a `const __restrict__` pointer above it, so such a kernel has none.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// As `launch`, for a kernel that calls `wait_for_earlier_kernels`.
template <class... Params, class... Args>
void launch_early(const Call& call, void (*kernel)(Params...), const LaunchShape& shape, const Args&... args) {
  const cudaFuncAttributes& attributes = detail::attributes_of(reinterpret_cast<const void*>(kernel), call.device());
  // Code that was compiled for an older GPU does not wait, whatever it runs on.
  if (attributes.ptxVersion < 90) return launch(call, kernel, shape, args...);
  if (shape.shared_bytes + attributes.sharedSizeBytes > 48 * 1024) {
    check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shape.shared_bytes)),
        "asking for shared memory");
  }
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{shape.blocks, shape.threads, shape.shared_bytes, stream_of(call), &early, 1};
  check(cudaLaunchKernelEx(&config, kernel, args...), "launching a kernel");
}

}  // namespace kiln::cuda
