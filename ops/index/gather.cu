#include "index/gather.h"

namespace kiln::detail {
namespace {

constexpr int threads = 256;

template <class Bits>
__global__ void __launch_bounds__(threads)
    gather_kernel(const __grid_constant__ DeviceLoop<int64_t, 2> loop, Selection selection, int64_t stride) {
  const int64_t i = cuda::thread_index();
  if (i >= loop.steps) return;
  int64_t offsets[3];
  loop.locate(i, offsets);
  const int64_t entry = selection.checked(i, offsets[0]);
  const Bits* line = static_cast<const Bits*>(loop.arrays[1].data) + offsets[1];
  static_cast<Bits*>(loop.arrays[2].data)[i] = entry < selection.size ? line[entry * stride] : Bits{};
}

void gather_elements(const Call& call) {
  const auto loop = device_loop<int64_t, 2>(gather_loop(call), 1);
  with_bits(call.output().dtype(), [&]<class Bits>() {
    cuda::launch(call, gather_kernel<Bits>, {cuda::blocks_for(loop.steps, threads), threads}, loop, Selection(call),
                 call.input(0).stride(call.attrs<SelectAttrs>().dim));
  });
}

const Kernel& gather_cuda = add_kernel(
    "gather",
    {.name = "elements", .device = DeviceType::cuda, .strided = true, .run = gather_elements, .may_overlap = true});

}  // namespace
}  // namespace kiln::detail
