#include "conv2d/common/add_parts.h"

#include "conv2d/common/images.h"
#include "conv2d/common/tiles.cuh"

namespace kiln::detail::conv {
namespace {

constexpr int adding_threads = 256;

/// The threads that share a sum: as many as there are parts, or as a GPU holds for all the sums at once.
int strands_for(int64_t sums, int parts) {
  int strands = 64;
  while (strands > 1 && (strands >= 2 * parts || sums * strands > 1 << 18)) strands /= 2;
  return strands;
}

struct PartLayout {
  PartOrder order;
  int strands, sums_together;  // in a block
  int64_t sums, weights;       // in a part
  cuda::Divider by_filters;
  Grid taps;
};

/// The parts are few and still in the L2 cache, so latency counts most: each thread has several loads in flight.
template <class T>
__global__ void __launch_bounds__(adding_threads)
    add_parts_kernel(const Compute<T>* parts, int count, Images<T> dweight, T* dbias, PartLayout layout) {
  constexpr int in_flight = 9;
  __shared__ Compute<T> totals[adding_threads];
  const int strands = layout.strands, sums_together = layout.sums_together;
  const int strand = threadIdx.x / sums_together, place = threadIdx.x % sums_together;
  cuda::wait_for_earlier_kernels();

  for (int64_t block = blockIdx.x; block * sums_together < layout.sums; block += gridDim.x) {
    const int64_t sum = block * sums_together + place;
    Compute<T> total = 0;
#pragma unroll 1
    for (int first = strand; first < count && sum < layout.sums; first += in_flight * strands) {
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const int part = first + i * strands;
        total += part < count ? parts[part * layout.sums + sum] : 0;
      }
    }
    totals[threadIdx.x] = total;
    __syncthreads();
    if (strand == 0 && sum < layout.sums) {
#pragma unroll 8
      for (int other = 1; other < strands; ++other) total += totals[other * sums_together + place];
      const auto [tap, filter] = layout.by_filters(sum);
      const auto [channel, row, column] = layout.taps(tap);
      if (layout.order == PartOrder::as_output) {
        dweight.data[sum] = convert<T>(total);
      } else if (sum < layout.weights) {
        *dweight.at(filter, channel, row, column) = convert<T>(total);
      } else if (dbias != nullptr) {
        dbias[filter] = convert<T>(total);
      }
    }
    __syncthreads();
  }
}

}  // namespace

void add_parts(const Call& call, int parts, PartOrder order) {
  const Tensor& dweight = call.output();
  const int64_t biases = order == PartOrder::by_tap_then_bias ? dweight.size(0) : 0;
  const int strands = strands_for(dweight.numel() + biases, parts);
  const PartLayout layout{order,
                          strands,
                          adding_threads / strands,
                          dweight.numel() + biases,
                          dweight.numel(),
                          cuda::Divider(dweight.size(0)),
                          Grid(dweight.size(2), dweight.size(3))};
  with_floating(dweight.dtype(), [&]<class T>() {
    T* const dbias = call.outputs().size() > 1 ? call.out<T>(1) : nullptr;
    cuda::launch_early(call, add_parts_kernel<T>, {cuda::blocks_for(layout.sums, layout.sums_together), adding_threads},
                       call.scratch<Compute<T>>(), parts, Images<T>(dweight), dbias, layout);
  });
}

}  // namespace kiln::detail::conv
