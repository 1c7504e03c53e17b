// The definition as two GPU kernels, for f64, dilation, and filters or strides that are too large for the tiles.
// Neighbouring threads read neighbouring pixels and the same weight, and all reuse is left to the caches.
#include "conv2d/common/tiles.cuh"
#include "conv2d/direct/direct.h"

namespace kiln::detail::conv::direct {
namespace {

constexpr int plain_threads = 256;  // chosen: any whole number of warps would do

/// The input that output `out` meets at `tap`, or -1 if there is none.
__device__ __forceinline__ int64_t input_at(const Axis<int64_t>& axis, const cuda::Divider& by_spread, int64_t out,
                                            int64_t tap) {
  const int64_t place = out * axis.stride + tap * axis.dilation - axis.pad;
  if (place < 0) return -1;
  const auto [in, between] = by_spread(place);
  return between == 0 && in < axis.in ? in : -1;
}

/// The convolution, and the divisors that turn an output's number into its place.
struct Outputs {
  Correlation<int64_t> shape;
  Grid pixels;
  cuda::Divider by_out_channels, by_groups, by_row_spread, by_column_spread;
};

Outputs outputs_of(const Call& call) {
  using cuda::Divider;
  const auto shape = correlation_of<int64_t>(call);
  return {shape,
          Grid(shape.rows.out, shape.columns.out),
          Divider(shape.out_channels),
          Divider(shape.groups),
          Divider(shape.rows.spread),
          Divider(shape.columns.spread)};
}

/// The forward pass or the input gradient, with a thread for each output element.
template <class T>
__global__ void __launch_bounds__(plain_threads)
    plain_correlate_kernel(const T* __restrict__ in, const T* __restrict__ weight, const T* __restrict__ bias,
                           T* __restrict__ out, int64_t count, Outputs outputs) {
  const Correlation<int64_t>& shape = outputs.shape;
  for (int64_t index = cuda::thread_index(); index < count; index += cuda::thread_count()) {
    const auto [plane, row, column] = outputs.pixels(index);
    const auto [slice, k] = outputs.by_out_channels(plane);
    const int64_t group = outputs.by_groups(slice).remainder;
    Compute<T> sum = bias != nullptr ? convert<Compute<T>>(bias[group * shape.out_channels + k]) : 0;
    for (int64_t r = 0; r < shape.rows.taps; ++r) {
      const int64_t in_row = input_at(shape.rows, outputs.by_row_spread, row, r);
      if (in_row < 0) continue;
      for (int64_t s = 0; s < shape.columns.taps; ++s) {
        const int64_t in_column = input_at(shape.columns, outputs.by_column_spread, column, s);
        if (in_column < 0) continue;
        for (int64_t c = 0; c < shape.in_channels; ++c) {
          const T pixel = in[((slice * shape.in_channels + c) * shape.rows.in + in_row) * shape.columns.in + in_column];
          sum += convert<Compute<T>>(pixel) * convert<Compute<T>>(weight[shape.tap(group, k, c, r, s)]);
        }
      }
    }
    out[index] = convert<T>(sum);
  }
}

/// A weight's gradient is the sum of dy times the pixel of x that the weight met. A block takes one weight at a time,
/// and sums one part (blockIdx.y) of the pixels.
template <class T>
__global__ void __launch_bounds__(plain_threads)
    plain_weight_grad_kernel(const T* __restrict__ x, const T* __restrict__ dy, Compute<T>* __restrict__ parts,
                             int64_t weights, int64_t pixels, Outputs outputs) {
  const Correlation<int64_t>& shape = outputs.shape;
  for (int64_t index = blockIdx.x; index < weights; index += gridDim.x) {
    const int64_t s = index % shape.columns.taps, r = index / shape.columns.taps % shape.rows.taps;
    const int64_t c = index / shape.in_channel_step % shape.in_channels;
    const auto [group, k] = outputs.by_out_channels(index / shape.out_channel_step);
    Compute<T> sum = 0;
    for (int64_t pixel = blockIdx.y * plain_threads + threadIdx.x; pixel < pixels; pixel += gridDim.y * plain_threads) {
      const auto [image, row, column] = outputs.pixels(pixel);
      const int64_t in_row = input_at(shape.rows, outputs.by_row_spread, row, r);
      const int64_t in_column = input_at(shape.columns, outputs.by_column_spread, column, s);
      if (in_row < 0 || in_column < 0) continue;
      const int64_t slice = image * shape.groups + group;
      const T of_x = x[((slice * shape.in_channels + c) * shape.rows.in + in_row) * shape.columns.in + in_column];
      const T of_dy = dy[((slice * shape.out_channels + k) * shape.rows.out + row) * shape.columns.out + column];
      sum += convert<Compute<T>>(of_x) * convert<Compute<T>>(of_dy);
    }
    sum = cuda::block_reduce(sum);
    if (threadIdx.x == 0) parts[blockIdx.y * weights + index] = sum;
  }
}

}  // namespace

void correlate_plain(const Call& call) {
  const int64_t count = call.output().numel();
  with_floating(call.output().dtype(), [&]<class T>() {
    cuda::launch(call, plain_correlate_kernel<T>, {cuda::blocks_for(count, plain_threads), plain_threads},
                 call.in<T>(0), call.in<T>(1), call.in<T>(2), call.out<T>(), count, outputs_of(call));
  });
}

int plain_weight_grad_parts(const Call& call) {
  // Eight blocks are the 2,048 threads that a multiprocessor holds. Eight pixels or more for a thread is chosen.
  constexpr int blocks_per_multiprocessor = 8, least_pixels = 8 * plain_threads;
  const ConvGeometry g = geometry_of(call);
  const int64_t to_fill_gpu =
      ceil_div(blocks_per_multiprocessor * cuda::multiprocessors(call), g.out_channels * g.patch_size());
  return static_cast<int>(std::clamp<int64_t>(g.batch * g.out_pixels() / least_pixels, 1, to_fill_gpu));
}

void weight_grad_plain(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const int64_t weights = call.output().numel();
  const dim3 blocks(cuda::blocks_for(weights, 1), plain_weight_grad_parts(call));
  with_floating(call.output().dtype(), [&]<class T>() {
    cuda::launch(call, plain_weight_grad_kernel<T>, {blocks, plain_threads}, call.in<T>(0), call.in<T>(1),
                 call.scratch<Compute<T>>(), weights, g.batch * g.out_pixels(), outputs_of(call));
  });
}

}  // namespace kiln::detail::conv::direct
