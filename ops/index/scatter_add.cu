// A team of up to 32 threads takes a line, an entry for each thread at a time. Of the threads that name one place, the
// first adds up the values of all, in their order, and no other team writes there. So no atomics are needed. Lines that
// are long and few are sorted instead: see `add_by_index` in gather.cpp.
#include <bit>

#include "index/gather.h"

namespace kiln::detail {
namespace {

constexpr int line_threads = 256;
constexpr int entries_in_flight = 4;

/// Adds each lane's value to `out[place]`, which lies in this `row`, unless that is negative. The whole warp must call
/// it. A match takes longer the more values differ, so it compares the rows and not the places.
template <class T>
__device__ __forceinline__ void add_in_lane_order(T* out, int64_t place, int64_t row, Compute<T> value, int lanes) {
  const unsigned lane = threadIdx.x % cuda::warp_size, team = (~0U >> (cuda::warp_size - lanes)) << (lane & -lanes);
  const unsigned alike = lanes > 1 ? __match_any_sync(~0U, row) & team : team;
  const bool leads = row >= 0 && (alike & ((1U << lane) - 1)) == 0;
  const Compute<T> before = leads ? convert<Compute<T>>(out[place]) : 0;
  Compute<T> total = value;
  for (unsigned rest = leads ? alike & (alike - 1) : 0; __any_sync(~0U, rest != 0); rest &= rest - 1) {
    const Compute<T> other = __shfl_sync(~0U, value, (__ffs(rest) - 1) & (cuda::warp_size - 1));
    if (rest != 0) total += other;
  }
  if (leads) out[place] = convert<T>(before + total);
  __syncwarp();  // another lane may lead at this place next
}

/// The index and the source are [outer, count, inner].
template <class T>
__global__ void __launch_bounds__(line_threads)
    add_lines_kernel(const T* __restrict__ source, T* out, Selection index, int lanes, cuda::Divider by_inner) {
  const auto [outer, inner] = by_inner(cuda::thread_index() >> (__ffs(lanes) - 1));
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  for (int64_t first = 0; first < index.count; first += entries_in_flight * lanes) {
    int64_t rows[entries_in_flight];
    T values[entries_in_flight];
    const auto exists = [&, outer = outer](int i) {
      return outer < index.outer && first + i * lanes + lane < index.count;
    };
    const int64_t start = (outer * index.count + first + lane) * index.inner + inner, step = lanes * index.inner;
#pragma unroll
    for (int i = 0; i < entries_in_flight; ++i) {
      rows[i] = exists(i) ? index[start + i * step] : -1;
      values[i] = exists(i) ? source[start + i * step] : T{};
    }
#pragma unroll
    for (int i = 0; i < entries_in_flight; ++i) {
      if (first + i * lanes >= index.count) break;
      const bool fits = rows[i] >= 0 && rows[i] < index.size;
      if (!fits && exists(i)) index.checked(start + i * step);
      const int64_t row = fits ? rows[i] : -1, place = (outer * index.size + row) * index.inner + inner;
      add_in_lane_order(out, place, row, convert<Compute<T>>(values[i]), lanes);
    }
  }
}

void add_lines(const Call& call) {
  const Selection index = scatter_selection(call);
  const auto lanes = static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(index.count, cuda::warp_size)));
  start_from_input(call);
  with_dtype(call.output().dtype(), [&]<class T>() {
    cuda::launch(call, add_lines_kernel<T>,
                 {cuda::blocks_for(index.outer * index.inner * lanes, line_threads), line_threads}, call.in<T>(0),
                 call.out<T>(), index, lanes, cuda::Divider(index.inner));
  });
}

const Kernel& lines_cuda =
    add_kernel("scatter_add",
               {.name = "teams", .device = DeviceType::cuda, .run = add_lines, .may_overlap = true, .may_fuse = true});

}  // namespace
}  // namespace kiln::detail
