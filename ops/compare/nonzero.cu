#include "compare/nonzero.h"

namespace kiln {
namespace {

/// A warp takes a chunk.
__global__ void places_kernel(const __grid_constant__ detail::NonzeroPlaces places) {
  static_assert(detail::NonzeroPlaces::chunk == cuda::warp_size);
  const int64_t i = cuda::thread_index();
  const bool is_true = i < places.chunks * cuda::warp_size && places.mask[i];
  const unsigned bits = __ballot_sync(~0U, is_true);
  if (is_true) places.write(i, __popc(bits >> threadIdx.x % cuda::warp_size));
}

void write_places_on_cuda(const Call& call) {
  constexpr int block = 256;
  const detail::NonzeroPlaces places(call);
  cuda::launch(call, places_kernel, {cuda::blocks_for(places.chunks, block / cuda::warp_size), block}, places);
}

const Kernel& nonzero_cuda =
    add_kernel("nonzero", {.name = "places", .device = DeviceType::cuda, .run = write_places_on_cuda});

}  // namespace
}  // namespace kiln
