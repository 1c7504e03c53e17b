#include "pool/pixel_kernels.h"

namespace kiln::detail {
namespace {

struct CpuWalk {
  static constexpr DeviceType device = DeviceType::cpu;
  static constexpr int pack(size_t /*element_bytes*/) { return 8; }

  /// Runs a functor over the pixels of a shape, in the order of the output's memory.
  template <int Pack, class Functor>
  static void for_each(const Call& call, const Shape& shape, const Functor& functor) {
    const auto& attrs = call.attrs<PoolAttrs>();
    const int64_t height = shape[-2], width = shape[-1];
    const int64_t together = attrs.channels_last ? shape[-3] : 1, planes = shape[-3] / together;
    const int64_t line = width * together;
    parallel_for(shape.numel() / line, grain_for(line * attrs.rows.size), [&](int64_t begin, int64_t end) {
      const Functor local = functor;  // which the stores cannot alias
      for (int64_t i = begin; i < end; ++i) {
        const int64_t plane = i / height, channel = plane % planes;
        Pixel pixel{plane / planes, static_cast<int>(i % height), 0};
        for (; pixel.column < width; ++pixel.column) local(pixel, channel, together);
      }
    });
  }
};

const bool registered = PixelKernels<CpuWalk>::add_all();

}  // namespace
}  // namespace kiln::detail
