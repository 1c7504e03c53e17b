// What a lesson's .cu files include. They build with nvcc for a GPU, and with a plain C++ compiler for the simulator.
#pragma once

#include <cuda_runtime.h>  // without nvcc, the simulator's

#include <algorithm>
#include <cstdint>

#include "harness/step.h"

#ifdef __CUDACC__
#include "kiln/kernel/cuda_error.h"
#else
#include "simulator/launch.h"
#endif

namespace lesson {

/// What goes between `<<<` and `>>>`, less the stream.
struct LaunchShape {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
};

/// How many blocks cover `items`, at `per_block` each; at least one.
inline unsigned blocks_for(int64_t items, int64_t per_block) {
  return static_cast<unsigned>(std::clamp<int64_t>((items + per_block - 1) / per_block, 1, INT32_MAX));
}

#ifdef __CUDACC__

/// `kernel<<<blocks, threads, shared_bytes, stream>>>(args...)`, on the call's stream.
template <class... Params, class... Args>
void launch(const Call& call, void (*kernel)(Params...), const LaunchShape& shape, const Args&... args) {
  kernel<<<shape.blocks, shape.threads, shape.shared_bytes, kiln::cuda::stream_of(call)>>>(args...);
  kiln::cuda::check(cudaGetLastError(), "launching a kernel");
}

/// Sets global memory to zero before the launches that follow.
inline void zero(const Call& call, void* memory, size_t bytes) {
  kiln::cuda::check(cudaMemsetAsync(memory, 0, bytes, kiln::cuda::stream_of(call)), "clearing memory");
}

/// How many multiprocessors the GPU has.
inline int multiprocessors(const Call& call) {
  int count = 0;
  kiln::cuda::check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, call.device().index()),
                    "counting multiprocessors");
  return count;
}

/// The `shared_bytes` of the launch: what `extern __shared__ T name[]` declares.
template <class T>
__device__ T* dynamic_shared() {
  extern __shared__ float4 dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

#else

template <class... Params, class... Args>
void launch(const Call&, void (*kernel)(Params...), const LaunchShape& shape, const Args&... args) {
  simulator::launch(kernel, {shape.blocks, shape.threads, shape.shared_bytes}, args...);
}

inline void zero(const Call&, void* memory, size_t bytes) { std::fill_n(static_cast<char*>(memory), bytes, 0); }

/// Few, so that a grid-stride loop goes round more than once at small sizes too.
inline int multiprocessors(const Call&) { return 2; }

using simulator::dynamic_shared;

#endif

}  // namespace lesson
