#include "compare/nonzero.h"
#include "elementwise/each_index.h"

namespace kiln {
namespace {

void write_places_on_cuda(const Call& call) {
  constexpr int block = 256;
  const detail::NonzeroPlaces places(call);
  cuda::launch(call, detail::each_index_kernel<detail::NonzeroPlaces>, {cuda::blocks_for(places.count, block), block},
               places);
}

const Kernel& nonzero_cuda =
    add_kernel("nonzero", {.name = "places", .device = DeviceType::cuda, .run = write_places_on_cuda});

}  // namespace
}  // namespace kiln
