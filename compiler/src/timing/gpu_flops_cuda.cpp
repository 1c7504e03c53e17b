#include "kiln/detail/gpu.h"
#include "kiln/detail/stopwatch.h"
#include "kiln/kernel/cuda_error.h"

namespace kiln::timing {

double gpu_flops(Device device) {
  const detail::gpu::Properties& gpu = detail::gpu::properties(device);
  int kilohertz = 0;
  cuda::check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, device.index()), "asking for the GPU's clock");
  const double lanes = gpu.compute_capability <= 80 ? 64 : 128;
  return gpu.multiprocessors * lanes * 2 * kilohertz * 1e3;
}

}  // namespace kiln::timing
