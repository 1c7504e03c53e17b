// A thread for each element, for the calls that the `mma` kernel does not take. No pass makes such a call.
#include "conv2d/geometry.h"
#include "conv2d/images.h"
#include "kiln/detail/kernel_tools.h"

namespace kiln::detail {
namespace {

/// The output that a filter's tap joins to an input, along one dimension; negative if there is none.
__device__ int64_t output_at(int64_t distance, int64_t stride, int64_t outputs) {
  return distance % stride == 0 && distance / stride < outputs ? distance / stride : -1;
}

template <class T>
__global__ void gather_gated(T* dx, Images<const T> dy, Images<const T> weight, const T* gates, ConvGeometry g) {
  const int64_t count = g.batch * g.in_channels * g.in_pixels();
  for (int64_t i = cuda::thread_index(); i < count; i += cuda::thread_count()) {
    const int64_t column = i % g.in_width, row = i / g.in_width % g.in_height;
    const int64_t channel = i / g.in_pixels() % g.in_channels, image = i / g.in_pixels() / g.in_channels;
    const int64_t first = channel / g.in_per_group() * g.out_per_group(), own = channel % g.in_per_group();
    double sum = 0;
    for (int64_t tap = 0; tap < g.filter_taps(); ++tap) {
      const int64_t r = tap / g.filter_width, s = tap % g.filter_width;
      const int64_t y = output_at(row + g.pad_top - r * g.dilation_height, g.stride_height, g.out_height);
      const int64_t x = output_at(column + g.pad_left - s * g.dilation_width, g.stride_width, g.out_width);
      if (y < 0 || x < 0) continue;
      for (int64_t k = first; k < first + g.out_per_group(); ++k)
        sum += convert<double>(*dy.at(image, k, y, x)) * convert<double>(*weight.at(k, own, r, s));
    }
    dx[i] = convert<T>(convert<double>(gates[i]) <= 0 ? 0.0 : sum);
  }
}

void run(const Call& call) {
  constexpr int threads = 256;
  with_floating(call.output().dtype(), [&]<class T>() {
    cuda::launch(call, gather_gated<T>, {cuda::blocks_for(call.output().numel(), threads), threads}, call.out<T>(),
                 Images<const T>(call.input(0)), Images<const T>(call.input(1)), call.in<T>(2), geometry_of(call));
  });
}

const Kernel& plain = add_kernel("conv2d_input_relu_grad",
                                 {.name = "plain", .device = DeviceType::cuda, .run = run, .may_overlap = true});

}  // namespace
}  // namespace kiln::detail
