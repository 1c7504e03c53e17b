#include "kiln/detail/lending.h"
#include "runtime_cuda.h"

namespace kiln::detail {

void wait_quietly(Device gpu) noexcept {
  if (!gpu::is_in_use(gpu.index())) return;
  try {
    const gpu::DeviceScope scope(gpu);
    gpu::ignore(gpu::wait_for_device());
    gpu::count_synchronization();
  } catch (const std::exception&) {
    return;  // the driver has shut down, or this thread is capturing: neither can wait
  }
}

}  // namespace kiln::detail
