// A team of threads within a warp takes a line, one element for each thread at a time. A step maps y to a * y + b, and
// two such maps make a third. So each thread joins its own with those of the threads before it, and applies the result
// to what the team carries.
#include <bit>

#include "cumsum/segments.h"

namespace kiln::scan {
namespace {

constexpr int recurrence_threads = 128;

template <class T>
__global__ void __launch_bounds__(recurrence_threads)
    recurrence_kernel(AroundDim extent, bool reverse, int lanes, const T* __restrict__ a, const T* __restrict__ b,
                      T* __restrict__ y) {
  using C = Compute<T>;
  const int lane = static_cast<int>(threadIdx.x) % lanes;
  const int64_t line = cuda::thread_index() / lanes;
  const int64_t start = line / extent.inner * extent.size * extent.inner + line % extent.inner;
  C carry = b != nullptr ? 0 : 1;
#pragma unroll 4
  for (int64_t first = 0; first < extent.size; first += lanes) {
    const int64_t i = first + lane, at = start + (reverse ? extent.size - 1 - i : i) * extent.inner;
    const bool exists = line < extent.outer * extent.inner && i < extent.size;
    C factor = exists ? convert<C>(a[at]) : 1, term = exists && b != nullptr ? convert<C>(b[at]) : 0;
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      const C earlier_factor = __shfl_up_sync(0xFFFFFFFFU, factor, distance, lanes);
      const C earlier_term = __shfl_up_sync(0xFFFFFFFFU, term, distance, lanes);
      if (lane < distance) continue;
      term += factor * earlier_term;
      factor *= earlier_factor;
    }
    const C value = b != nullptr ? factor * carry + term : factor * carry;
    if (exists) y[at] = convert<T>(value);
    carry = __shfl_sync(0xFFFFFFFFU, value, lanes - 1, lanes);
  }
}

void recur_on_cuda(const Call& call) {
  const AroundDim extent = extent_of(call);
  const int64_t lines = extent.outer * extent.inner;
  // Where lines lie side by side and fill the GPU, a thread for each reads neighbouring memory.
  const bool is_alone = extent.inner > 1 && lines >= cuda::multiprocessors(call) * recurrence_threads;
  const auto lanes =
      static_cast<int>(is_alone ? 1 : std::bit_ceil<uint64_t>(std::min<int64_t>(extent.size, cuda::warp_size)));
  with_element(call, [&]<class T>() {
    cuda::launch(call, recurrence_kernel<T>, {cuda::blocks_for(lines * lanes, recurrence_threads), recurrence_threads},
                 extent, call.attrs<Attributes>().reverse, lanes, call.in<T>(0), call.in<T>(1), call.out<T>());
  });
}

const Kernel& recurrence_cuda =
    add_kernel("recurrence", {.name = "teams", .device = DeviceType::cuda, .run = recur_on_cuda, .may_overlap = true});

}  // namespace
}  // namespace kiln::scan
