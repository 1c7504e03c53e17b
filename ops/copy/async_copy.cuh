#pragma once

#include "kiln/kernel/access.cuh"

// Copies from global to shared memory that take no registers, and that a warp need not wait for. They are made in
// groups, which end in order. Before compute capability 8.0 they are plain copies.
namespace kiln::detail {

/// Starts to copy 1 or 4 floats, or to write zeros if they do not exist.
template <int Width>
__device__ __forceinline__ void copy_async(float* to, const float* from, bool exists) {
#if __CUDA_ARCH__ >= 800
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(to));
  if constexpr (Width == 4) {
    asm volatile("{ .reg .pred p; setp.eq.s32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(address),
                 "l"(from), "r"(int{exists}));
  } else {
    asm volatile("{ .reg .pred p; setp.eq.s32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p; }" ::"r"(address),
                 "l"(from), "r"(int{exists}));
  }
#else
  cuda::store(to, exists ? cuda::load<Width>(from) : cuda::Pack<float, Width>{});
#endif
}

/// Closes a group of copies, which may be empty.
__device__ __forceinline__ void end_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits for all of the warp's groups but the last `Pending`.
template <int Pending>
__device__ __forceinline__ void wait_for_copy_groups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
  __syncwarp();
}

}  // namespace kiln::detail
