#include "kiln/detail/lending.h"
#include "runtime_cuda.h"

namespace kiln::detail {

void wait_quietly(Device gpu) noexcept {
  if (!gpu::is_in_use(gpu.index())) return;
  try {
    const gpu::DeviceScope scope(gpu);
    const std::lock_guard lock(gpu::capture_mutex);
    gpu::ignore(cudaDeviceSynchronize());
    gpu::count_synchronization();
  } catch (const std::exception&) {
    return;  // the driver has shut down, so nothing runs
  }
}

}  // namespace kiln::detail
