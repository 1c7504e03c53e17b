#pragma once

#ifndef __CUDACC_RTC__  // NVRTC reads only the device's side
#include "kiln/kernel/cuda.cuh"
#endif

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

#ifndef __CUDACC_RTC__
/// As `launch`, for a kernel that calls `wait_for_earlier_kernels`.
template <class... Params, class... Args>
static void launch_early(const Call& call, void (*kernel)(Params...), const LaunchShape& shape, const Args&... args) {
  const bool early = detail::can_start_early(detail::compiled_for(kernel, call.device()));
  detail::launch_kernel(call, kernel,
                        detail::launch_config(call, shape.blocks, shape.threads, shape.shared_bytes, early), args...);
}
#endif

}  // namespace kiln::cuda
