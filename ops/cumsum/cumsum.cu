#include <bit>

#include "cumsum/segments.h"
#include "softmax/contiguous_rows.cuh"

/// Each kernel serves both passes. Without `y` it writes each segment's total; with it, it starts from the running sum
/// of those and writes the output. A thread reads an element before it writes it, so `y` may be `x`.
namespace kiln::scan {
namespace {

constexpr int threads = 128;
constexpr int row_packs = 4;     // in flight for each thread along a row
constexpr int column_batch = 8;  // likewise, down a column

/// The sum of `value` over this lane and those before it, in a team of `lanes` neighbours. The whole warp must call it.
template <class C>
__device__ __forceinline__ C sum_up_to_lane(C value, int lane, int lanes) {
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    const C earlier = __shfl_up_sync(0xFFFFFFFFU, value, distance, lanes);
    if (lane >= distance) value += earlier;
  }
  return value;
}

/// Turns a pack's elements into their running sums, and returns their total.
template <class C, int width>
__device__ __forceinline__ C sum_within(cuda::Pack<C, width>& pack, bool reverse) {
  if (reverse) {
#pragma unroll
    for (int i = width - 2; i >= 0; --i) pack[i] += pack[i + 1];
    return pack[0];
  }
#pragma unroll
  for (int i = 1; i < width; ++i) pack[i] += pack[i - 1];
  return pack[width - 1];
}

/// For inner = 1. A team of `lanes` threads of one warp takes a segment in `turns`, of a 16-byte pack for each lane.
/// Every team takes as many turns, some of them empty, since the whole warp must join each shuffle.
template <class T>
__global__ void __launch_bounds__(threads) scan_rows(Segments all, cuda::Divider by_parts, int lanes, int64_t turns,
                                                     bool is_aligned, const T* x, T* y, Compute<T>* totals) {
  using C = Compute<T>;
  using Part = rows::Stretch<T, 1>;
  constexpr int width = Part::width;
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  const int64_t team = cuda::thread_index() >> (__ffs(lanes) - 1);
  const bool exists = team < all.count();
  const auto [sample, part] = by_parts(team);
  const Segment segment = exists ? all.at(sample, part, 0) : Segment{0, 0, 0, -1};
  const int64_t lead = segment.start % width;  // packs are cut at the tensor's 16-byte boundaries
  const int64_t packs = ceil_div(lead + segment.size, width);

  // The team's pack `number`, counted in the direction of the sum. Past the last it is empty.
  const auto pack_at = [&](int64_t number) {
    const int64_t from = (all.reverse ? packs - 1 - number : number) * width;
    const int end = number < packs ? static_cast<int>(min(lead + segment.size - from, int64_t{width})) : 0;
    return Part{segment.start - lead + from, from == 0 ? static_cast<int>(lead) : 0, end, 0, 1, is_aligned};
  };

  C carry = y != nullptr && segment.previous >= 0 ? totals[segment.previous] : C{0};
  for (int64_t first = 0; first < turns; first += row_packs) {
    typename Part::Values loaded[row_packs];
#pragma unroll
    for (int j = 0; j < row_packs; ++j) loaded[j] = pack_at((first + j) * lanes + lane).read(x, C{0});
#pragma unroll
    for (int j = 0; j < row_packs; ++j) {
      if (first + j >= turns) break;
      cuda::Pack<C, width> sums;
#pragma unroll
      for (int i = 0; i < width; ++i) sums[i] = loaded[j].get(0, i);
      const C through = sum_up_to_lane(sum_within(sums, all.reverse), lane, lanes);
      const C earlier = __shfl_up_sync(0xFFFFFFFFU, through, 1, lanes);
      const C before = lane == 0 ? carry : carry + earlier;
      carry += __shfl_sync(0xFFFFFFFFU, through, lanes - 1, lanes);
      if (y == nullptr) continue;
#pragma unroll
      for (int i = 0; i < width; ++i) sums[i] += before;
      pack_at((first + j) * lanes + lane).write_pack(y, 0, sums);
    }
  }
  if (y == nullptr && exists && lane == 0) totals[segment.total] = carry;
}

/// For inner > 1. A thread walks down a segment, and its neighbours down those of the neighbouring columns.
template <class T>
__global__ void __launch_bounds__(threads)
    scan_columns(Segments all, cuda::Divider by_parts, cuda::Divider by_inner, const T* x, T* y, Compute<T>* totals) {
  using C = Compute<T>;
  if (cuda::thread_index() >= all.count()) return;
  const auto [line, column] = by_inner(cuda::thread_index());
  const auto [sample, part] = by_parts(line);
  const Segment segment = all.at(sample, part, column);
  const int64_t step = all.reverse ? -all.extent.inner : all.extent.inner;
  const int64_t start = segment.start + (all.reverse ? (segment.size - 1) * all.extent.inner : 0);

  C sum = y != nullptr && segment.previous >= 0 ? totals[segment.previous] : C{0};
  for (int64_t first = 0; first < segment.size; first += column_batch) {
    T loaded[column_batch];
#pragma unroll
    for (int j = 0; j < column_batch; ++j) loaded[j] = x[start + min(first + j, segment.size - 1) * step];
#pragma unroll
    for (int j = 0; j < column_batch; ++j) {
      if (first + j >= segment.size) break;
      sum += convert<C>(loaded[j]);
      if (y != nullptr) y[start + (first + j) * step] = convert<T>(sum);
    }
  }
  if (y == nullptr) totals[segment.total] = sum;
}

/// Lines are cut only if they are long and too few to fill the GPU, since that costs a second read and more launches.
Segments segments_of(const Call& call, const AroundDim& extent) {
  const bool is_row = extent.inner == 1;
  const int64_t unit = is_row ? 2048 : 32;
  const int64_t enough = int64_t{cuda::multiprocessors(call)} * (is_row ? 32 : 2048);
  const int64_t wanted = enough / std::max<int64_t>(extent.outer * extent.inner, 1);
  return {extent, extent.size > 4 * unit && wanted >= 4 ? wanted : 1, unit, call.attrs<Attributes>().reverse};
}

/// Room for the totals, in elements, such that those of the next level start aligned.
int64_t totals_room(const Segments& all) { return ceil_div(all.count(), 4) * 4; }

template <class T>
void launch_pass(const Call& call, const Segments& all, const T* x, T* y, Compute<T>* totals) {
  const cuda::Divider by_parts(all.parts);
  if (all.extent.inner > 1) {
    return cuda::launch(call, scan_columns<T>, {cuda::blocks_for(all.count(), threads), threads}, all, by_parts,
                        cuda::Divider(all.extent.inner), x, y, totals);
  }
  constexpr int64_t width = cuda::pack_size<T>;
  const int64_t most_lead = all.extent.size % width == 0 ? 0 : width - 1;
  const int64_t packs = ceil_div(std::min(all.length, all.extent.size) + most_lead, width);
  const auto lanes = static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(packs, cuda::warp_size)));
  const bool is_aligned = (reinterpret_cast<uintptr_t>(x) | reinterpret_cast<uintptr_t>(y)) % 16 == 0;
  cuda::launch(call, scan_rows<T>, {cuda::blocks_for(all.count(), threads / lanes), threads}, all, by_parts, lanes,
               ceil_div(packs, lanes), is_aligned, x, y, totals);
}

template <class T>
void launch_scan(const Call& call, const AroundDim& extent, const T* x, T* y, Compute<T>* totals) {
  const Segments all = segments_of(call, extent);
  if (all.parts > 1) {
    launch_pass<T>(call, all, x, nullptr, totals);
    launch_scan<Compute<T>>(call, all.extent_of_totals(), totals, totals, totals + totals_room(all));
  }
  launch_pass<T>(call, all, x, y, totals);
}

size_t scratch(const Call& call) {
  int64_t room = 0;
  for (Segments all = segments_of(call, extent_of(call)); all.parts > 1;
       all = segments_of(call, all.extent_of_totals()))
    room += totals_room(all);
  return room * size_of(compute_dtype(call.output().dtype()));
}

void run(const Call& call) {
  with_element(call, [&]<class T>() {
    launch_scan<T>(call, extent_of(call), call.in<T>(0), call.out<T>(), call.scratch<Compute<T>>());
  });
}

const Kernel& segments_kernel = add_kernel(
    "cumsum", {.name = "segments", .device = DeviceType::cuda, .scratch = scratch, .run = run, .may_overlap = true});

}  // namespace
}  // namespace kiln::scan
