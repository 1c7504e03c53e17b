#pragma once

#include <cuda_runtime_api.h>

#include "kiln/detail/nvcc_check.h"
#include "kiln/kernel/call.h"
#include "kiln/kernel/require.h"

namespace kiln::cuda {

/// Turns a failed CUDA runtime call into an Error, or an OutOfMemory, that says what was being done.
inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed
  const std::string message = detail::concat("CUDA failed while ", doing, ": ", cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw Error(message);
}

/// The stream that the call's work must go on.
inline cudaStream_t stream_of(const Call& call) { return static_cast<cudaStream_t>(call.stream().handle()); }

}  // namespace kiln::cuda
