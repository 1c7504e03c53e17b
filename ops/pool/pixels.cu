#include "pool/pixel_kernels.h"

namespace kiln::detail {
namespace {

constexpr int block_size = 256;

/// Numbers a shape's packs in the order of the output's memory: [images, planes, rows, columns, packs], where the
/// channels make up either the planes or, in channels-last, the packs.
struct PackOrder {
  int64_t count;
  cuda::Divider packs, columns, rows, planes;
};

template <int Pack, class Functor>
__global__ void __launch_bounds__(block_size) pixels_kernel(const Functor functor, const PackOrder order) {
  for (int64_t i = cuda::thread_index(); i < order.count; i += cuda::thread_count()) {
    const auto [pixel, pack] = order.packs(static_cast<PixelIndex<Pack>>(i));
    const auto [line, column] = order.columns(pixel);
    const auto [plane, row] = order.rows(line);
    const auto [image, channel] = order.planes(plane);
    functor({image, static_cast<int>(row), static_cast<int>(column)}, int64_t{(channel + pack) * Pack}, Pack);
  }
}

struct CudaWalk {
  static constexpr DeviceType device = DeviceType::cuda;
  static constexpr int pack(size_t element_bytes) { return static_cast<int>(16 / element_bytes); }

  template <int Pack, class Functor>
  static void for_each(const Call& call, const Shape& shape, const Functor& functor) {
    const bool channels_last = call.attrs<PoolAttrs>().channels_last;
    const PackOrder order{shape.numel() / Pack, cuda::Divider(channels_last ? shape[-3] / Pack : 1),
                          cuda::Divider(shape[-1]), cuda::Divider(shape[-2]),
                          cuda::Divider(channels_last ? 1 : shape[-3] / Pack)};
    cuda::launch(call, pixels_kernel<Pack, Functor>, {cuda::blocks_for(order.count, block_size), block_size}, functor,
                 order);
  }
};

const bool registered = PixelKernels<CudaWalk>::add_all();

}  // namespace
}  // namespace kiln::detail
