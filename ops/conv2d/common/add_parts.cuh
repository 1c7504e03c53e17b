#pragma once

#include "conv2d/common/cells.cuh"
#include "kiln/detail/early_launch.cuh"

// The kernel of add_parts.h.
namespace kiln::detail::conv {

inline constexpr int adding_threads = 256;

struct Parts {
  const void* first;
  void* dbias;  // may be null
  int count;
  int strands, sums_together;  // the threads that share a sum, and the sums of a block
  unsigned sums, weights;      // in a part
  bool lie_as_output;
  cuda::Divider by_filters;
  Grid taps;
  unsigned filter_step, channel_step, row_step, column_step;  // in the weight's gradient
};

/// The parts are few and still in the L2 cache, so latency counts most: each thread has several loads in flight.
template <class T, class Sum, class Bias, class Store>
__device__ __forceinline__ void add_up_parts(const Parts& p, const Store& store) {
  constexpr int in_flight = 9;
  __shared__ Sum totals[adding_threads];
  const int strand = threadIdx.x / p.sums_together, own = threadIdx.x % p.sums_together;
  const unsigned sum = blockIdx.x * p.sums_together + own;
  const Sum* const terms = static_cast<const Sum*>(p.first) + sum;
  cuda::wait_for_earlier_kernels();

  Sum total = 0;
#pragma unroll 1
  for (int first = strand; first < p.count && sum < p.sums; first += in_flight * p.strands) {
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const int part = first + i * p.strands;
      total += part < p.count ? terms[int64_t{part} * p.sums] : 0;
    }
  }
  totals[threadIdx.x] = total;
  __syncthreads();
  if (strand != 0 || sum >= p.sums) return;
#pragma unroll 8
  for (int other = 1; other < p.strands; ++other) total += totals[other * p.sums_together + own];
  const auto [tap, filter] = p.by_filters(sum);
  if (sum >= p.weights) {
    if (p.dbias != nullptr) static_cast<Bias*>(p.dbias)[filter] = convert<Bias>(total);
    return;
  }
  const auto [channel, row, column] = p.taps(tap);
  const unsigned place =
      p.lie_as_output ? sum
                      : filter * p.filter_step + channel * p.channel_step + row * p.row_step + column * p.column_step;
  store.finish(place, 1, cuda::Pack<T, 1>{{convert<T>(total)}}, store.template fetch<1>(place, 1));
}

}  // namespace kiln::detail::conv
