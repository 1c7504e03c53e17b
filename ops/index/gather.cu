#include "index/gather.h"

namespace kiln::detail {
namespace {

constexpr int threads = 256;

/// A thread moves `Width` elements that share an entry of the index.
template <class Bits, int Width>
__global__ void __launch_bounds__(threads)
    gather_kernel(const __grid_constant__ DeviceLoop<int64_t, 2> loop, Selection selection, int64_t stride) {
  const int64_t i = cuda::thread_index();
  if (i >= loop.steps) return;
  int64_t offsets[3];
  loop.locate(i, offsets);
  const int64_t entry = selection.checked(i * Width, offsets[0]);
  const Bits* line = static_cast<const Bits*>(loop.arrays[1].data) + offsets[1];
  cuda::store(static_cast<Bits*>(loop.arrays[2].data) + i * Width,
              entry < selection.size ? cuda::load<Width>(line + entry * stride) : cuda::Pack<Bits, Width>{});
}

void gather_elements(const Call& call) {
  const ElementwiseLoop loop = gather_loop(call);
  const int64_t stride = call.input(0).stride(call.attrs<SelectAttrs>().dim);
  with_bits(call.output().dtype(), [&]<class Bits>() {
    constexpr int wide = cuda::pack_size<Bits>;
    const auto is_whole = [](int64_t elements) { return elements % wide == 0; };
    const bool is_packed = loop.in[0].strides[0] == 0 && loop.in[1].strides[0] == 1 && is_whole(loop.sizes[0]) &&
                           is_whole(stride) &&
                           std::all_of(loop.in[1].strides + 1, loop.in[1].strides + loop.rank, is_whole) &&
                           is_aligned(call.input(0), 16) && is_aligned(call.output(), 16);
    const auto steps = device_loop<int64_t, 2>(loop, is_packed ? wide : 1);
    cuda::launch(call, is_packed ? gather_kernel<Bits, wide> : gather_kernel<Bits, 1>,
                 {cuda::blocks_for(steps.steps, threads), threads}, steps, Selection(call), stride);
  });
}

const Kernel& gather_cuda = add_kernel("gather", {.name = "elements",
                                                  .device = DeviceType::cuda,
                                                  .strided = true,
                                                  .run = gather_elements,
                                                  .may_overlap = true,
                                                  .may_fuse = true});

}  // namespace
}  // namespace kiln::detail
