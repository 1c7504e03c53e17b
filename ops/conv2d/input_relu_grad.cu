// A thread for each element, for the calls that the `mma` kernel does not take. No pass makes such a call.
#include "conv2d/definition.h"

namespace kiln::detail {
namespace {

template <class T>
__global__ void gather_gated(T* dx, Images<const T> dy, Images<const T> weight, const T* gates, ConvGeometry g) {
  const int64_t count = g.batch * g.in_channels * g.in_pixels();
  for (int64_t i = cuda::thread_index(); i < count; i += cuda::thread_count()) {
    const int64_t column = i % g.in_width, row = i / g.in_width % g.in_height;
    const int64_t channel = i / g.in_pixels() % g.in_channels, image = i / g.in_pixels() / g.in_channels;
    const double sum = plain_input_grad(g, dy, weight, image, channel, row, column);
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
