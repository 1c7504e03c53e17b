#include "conv2d/direct/direct.h"
#include "kiln/kernel/cuda.cuh"

namespace kiln::detail::direct {
namespace {

constexpr int block_threads = 256;

/// The input that output `out` meets at `tap`, or -1 if there is none.
__device__ __forceinline__ int64_t input_at(const Axis<int64_t>& axis, const cuda::Divider& by_spread, int64_t out,
                                            int64_t tap) {
  const int64_t place = out * axis.stride + tap * axis.dilation - axis.pad;
  if (place < 0) return -1;
  const auto [in, between] = by_spread(place);
  return between == 0 && in < axis.in ? in : -1;
}

struct PlainPlan {
  Correlation<int64_t> shape;
  cuda::Divider by_out_columns, by_out_rows, by_out_channels, by_groups, by_row_spread, by_column_spread;
};

PlainPlan plan_for(const Call& call, Direction direction) {
  const auto shape = correlation_of<int64_t>(geometry_of(call), direction);
  return {shape,
          cuda::Divider(shape.columns.out),
          cuda::Divider(shape.rows.out),
          cuda::Divider(shape.out_channels),
          cuda::Divider(shape.groups),
          cuda::Divider(shape.rows.spread),
          cuda::Divider(shape.columns.spread)};
}

/// The definition, with a thread for each output element. Neighbouring threads read neighbouring pixels and the same
/// weight, and all reuse is left to the caches.
template <class T>
__global__ void __launch_bounds__(block_threads)
    plain_correlate_kernel(const T* __restrict__ in, const T* __restrict__ weight, const T* __restrict__ bias,
                           T* __restrict__ out, int64_t count, PlainPlan plan) {
  const Correlation<int64_t>& shape = plan.shape;
  for (int64_t index = cuda::thread_index(); index < count; index += cuda::thread_count()) {
    const auto [line, column] = plan.by_out_columns(index);
    const auto [plane, row] = plan.by_out_rows(line);
    const auto [slice, k] = plan.by_out_channels(plane);
    const int64_t group = plan.by_groups(slice).remainder;
    Compute<T> sum = bias != nullptr ? convert<Compute<T>>(bias[group * shape.out_channels + k]) : 0;
    for (int64_t r = 0; r < shape.rows.taps; ++r) {
      const int64_t in_row = input_at(shape.rows, plan.by_row_spread, row, r);
      if (in_row < 0) continue;
      for (int64_t s = 0; s < shape.columns.taps; ++s) {
        const int64_t in_column = input_at(shape.columns, plan.by_column_spread, column, s);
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

/// A block sums one part (blockIdx.y) of the pixels of dy for one weight at a time.
template <class T>
__global__ void __launch_bounds__(block_threads)
    plain_weight_grad_kernel(const T* __restrict__ x, const T* __restrict__ dy, Compute<T>* __restrict__ parts,
                             int64_t weights, int64_t pixels, PlainPlan plan) {
  const Correlation<int64_t>& shape = plan.shape;
  for (int64_t index = blockIdx.x; index < weights; index += gridDim.x) {
    const int64_t s = index % shape.columns.taps, r = index / shape.columns.taps % shape.rows.taps;
    const int64_t c = index / shape.in_channel_step % shape.in_channels;
    const auto [group, k] = plan.by_out_channels(index / shape.out_channel_step);
    Compute<T> sum = 0;
    for (int64_t pixel = blockIdx.y * block_threads + threadIdx.x; pixel < pixels; pixel += gridDim.y * block_threads) {
      const auto [line, column] = plan.by_out_columns(pixel);
      const auto [image, row] = plan.by_out_rows(line);
      const int64_t in_row = input_at(shape.rows, plan.by_row_spread, row, r);
      const int64_t in_column = input_at(shape.columns, plan.by_column_spread, column, s);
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

void correlate_plain(const Call& call, Direction direction) {
  const int64_t count = call.output().numel();
  with_floating(call.output().dtype(), [&]<class T>() {
    cuda::launch(call, plain_correlate_kernel<T>, {cuda::blocks_for(count, block_threads), block_threads},
                 call.in<T>(0), call.in<T>(1), call.in<T>(2), call.out<T>(), count, plan_for(call, direction));
  });
}

int plain_weight_grad_parts(const Call& call) {
  constexpr int blocks_per_multiprocessor = 8, least_pixels = 8 * block_threads;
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
    cuda::launch(call, plain_weight_grad_kernel<T>, {blocks, block_threads}, call.in<T>(0), call.in<T>(1),
                 call.scratch<Compute<T>>(), weights, g.batch * g.out_pixels(), plan_for(call, Direction::forward));
  });
}

}  // namespace kiln::detail::direct
