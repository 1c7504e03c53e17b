#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kiln/detail/gpu.h"
#include "kiln/detail/launch.cuh"
#include "kiln/kernel/access.cuh"
#include "kiln/kernel/cuda_error.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/math.h"
#include "kiln/kernel/op.h"

/// What CUDA kernels are built from: launching, and reductions in a fixed order.
namespace kiln::cuda {

/// The threads in a warp.
inline constexpr int warp_size = 32;

/// How many multiprocessors the call's GPU has.
inline int multiprocessors(const Call& call) { return detail::gpu::properties(call.device()).multiprocessors; }

/// Blocks for `items` at `per_block` each, within the grid's limit: loop with a grid stride for the rest.
inline unsigned blocks_for(int64_t items, int64_t per_block) {
  return static_cast<unsigned>(std::clamp<int64_t>(ceil_div(items, per_block), 1, INT32_MAX));
}

/// What goes between `<<<` and `>>>`, less the stream. A grid is at most 65,535 blocks along y and z.
struct LaunchShape {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
};

/// Queues `kernel` on the call's stream and checks the launch. A block may take all the shared memory that the GPU has.
template <class... Params, class... Args>
static void launch(const Call& call, void (*kernel)(Params...), const LaunchShape& shape, const Args&... args) {
  detail::launch_kernel(call, kernel,
                        detail::launch_config(call, shape.blocks, shape.threads, shape.shared_bytes, false), args...);
}

/// The reductions' default way to combine.
struct Plus {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a + b;
  }
};

/// The value of the lane whose number differs from this one's by `mask`, for any plain struct of whole words.
template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int mask) {
  struct Words {
    uint32_t word[sizeof(T) / 4];
  };
  auto words = detail::bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.word) word = __shfl_xor_sync(0xFFFFFFFFU, word, mask);
  return detail::bit_cast<T>(words);
}

/// Combines each group of `lanes` neighbours, a power of two, and gives all of them the result. The whole warp must
/// call it, and `combine` must be commutative.
template <class T, class Combine = Plus>
__device__ __forceinline__ T warp_reduce(T value, Combine combine = {}, int lanes = warp_size) {
#pragma unroll
  for (int mask = warp_size / 2; mask > 0; mask /= 2) {
    if (mask < lanes) value = combine(value, shuffle_xor(value, mask));
  }
  return value;
}

/// Combines the values of a one-dimensional block of whole warps, and gives every thread the result. All must call it.
template <class T, class Combine = Plus>
__device__ __forceinline__ T block_reduce(T value, T identity = T{}, Combine combine = {}) {
  __shared__ T of_warp[warp_size];
  const unsigned lane = threadIdx.x % warp_size;
  value = warp_reduce(value, combine);
  __syncthreads();  // an earlier call may still be reading
  if (lane == 0) of_warp[threadIdx.x / warp_size] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / warp_size ? of_warp[lane] : identity, combine);
}

/// True in the last of `blocks` blocks to arrive at `ticket`, one of `Call::tickets()`. That block sees what the others
/// wrote before, and can add up their partial results in a fixed order in the same launch; it must not read them
/// through a `const __restrict__` pointer, whose loads may use a stale cache. All threads of a block must call it.
__device__ __forceinline__ bool is_last_block(unsigned* ticket, unsigned blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0 && threadIdx.y == 0 && threadIdx.z == 0) {
    __threadfence();
    last = atomicInc(ticket, blocks - 1) == blocks - 1;  // wraps to 0 for the next launch
    __threadfence();
  }
  return __syncthreads_or(last) != 0;
}

}  // namespace kiln::cuda
