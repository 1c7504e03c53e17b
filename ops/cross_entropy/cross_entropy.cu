#include <bit>
#include <numeric>

#include "cross_entropy/cross_entropy.h"
#include "kiln/detail/early_launch.cuh"
#include "nll_loss/grid_sum.cuh"
#include "softmax/contiguous_rows.cuh"

/// The forward kernels read each logit once and take one exp of it: a thread finds the maximum of a batch of loads,
/// rescales its sums once, and adds the batch. Blocks then meet as in nll_loss.
namespace kiln::entropy {
namespace {

using namespace cuda;

constexpr int usual_threads = 256;
constexpr int row_packs = 4;      // in flight for each thread along a contiguous row
constexpr int plane_batch = 8;    // likewise, down the classes of a spatial layout
constexpr int widest_bundle = 4;  // each row of a bundle costs its thread registers

template <class T>
constexpr int bundle_width = std::min(pack_size<T>, widest_bundle);

/// This thread's share of the row of `size` logits at `start`. Packs are cut at the tensor's 16-byte boundaries.
template <bool is_smoothed, class T>
__device__ __forceinline__ RowSums<Compute<T>> scan_row(const Forward<T>& op, int64_t start, int64_t size, int lane,
                                                        int lanes, bool is_aligned) {
  using C = Compute<T>;
  using Part = rows::Stretch<T, row_packs>;
  RowSums<C> sums;
  Part::for_each(start, size, lane, lanes, is_aligned, [&](const Part& part) {
    const auto x = part.read(op.logits, -math::infinity<C>());
    sums.raise_max(Part::own_max(x));
#pragma unroll
    for (int j = 0; j < row_packs; ++j) {
#pragma unroll
      for (int i = 0; i < Part::width; ++i) {
        const int at = part.start_of(j) + i;
        const C weight = is_smoothed && part.holds(at) ? op.weight(part.origin - start + at) : C{0};
        sums.template add<is_smoothed>(x.get(j, i), weight);
      }
    }
  });
  return sums;
}

/// Joins the shares of a row's `lanes` threads: a power of two of a warp's lanes, or the whole block.
template <bool is_smoothed, class C>
__device__ __forceinline__ RowSums<C> join_lanes(RowSums<C> own, int lanes) {
  const auto across = [lanes](auto value, auto identity, auto combine) {
    return lanes <= warp_size ? warp_reduce(value, combine, lanes) : block_reduce(value, identity, combine);
  };
  own.raise_max(across(own.max, RowSums<C>{}.max, rows::Larger{}));
  RowSums<C> all{own.max, across(own.exps, C{0}, Plus{})};
  if constexpr (is_smoothed) {
    const Sums<C> smoothing = across(Sums<C>{own.gaps, own.weights}, Sums<C>{}, Plus{});
    all.gaps = smoothing.loss;
    all.weights = smoothing.weight;
  }
  return all;
}

/// For [rows, classes]. Threads past the last row scan an empty one, as they must join the shuffles.
template <class T, bool is_smoothed>
__global__ void __launch_bounds__(rows::max_row_threads)
    sum_rows(Forward<T> op, int lanes, bool is_aligned, Sums<Compute<T>>* partial, unsigned* ticket) {
  cuda::wait_for_earlier_kernels();
  const int lane = static_cast<int>(threadIdx.x % lanes);
  const int64_t rows_in_block = blockDim.x / lanes;
  Sums<Compute<T>> total{};
  for (int64_t first = blockIdx.x * rows_in_block; first < op.targets.count; first += gridDim.x * rows_in_block) {
    const int64_t row = first + threadIdx.x / lanes;
    const bool exists = row < op.targets.count;
    const bool leads = exists && lane == 0;
    const int64_t start = exists ? row * op.targets.classes : 0;
    const int64_t target = leads ? op.targets.values[row] : op.targets.ignore_index;
    const auto own = scan_row<is_smoothed>(op, start, exists ? op.targets.classes : 0, lane, lanes, is_aligned);
    const auto picked = op.pick(start, target);
    const auto sums = join_lanes<is_smoothed>(own, lanes);
    if (leads) total = total + op.finish_row(row, picked, sums);
  }
  nll::finish_with_grid_sum(op, op.results.reduction, total, partial, ticket);
}

/// Adds the classes `first`, `first + turn`, ... of `width` neighbouring rows, whose class 0 lies at `start`.
template <bool is_smoothed, int width, class T>
__device__ __forceinline__ void scan_bundle(const Forward<T>& op, int64_t start, int64_t first, int turn,
                                            RowSums<Compute<T>> (&sums)[width]) {
  using C = Compute<T>;
  using Bits = Word<sizeof(T) * width>;  // split only once the whole batch is in flight
  const int64_t classes = op.targets.classes;
  for (; first < classes; first += plane_batch * turn) {
    Bits loaded[plane_batch];
    C weight[plane_batch];
#pragma unroll
    for (int j = 0; j < plane_batch; ++j) {
      const int64_t c = min(first + j * turn, classes - 1);  // a repeat does not change the maximum
      loaded[j] = *reinterpret_cast<const Bits*>(op.logits + start + c * op.targets.inner);
      weight[j] = is_smoothed ? op.weight(c) : C{0};
    }
#pragma unroll
    for (int i = 0; i < width; ++i) {
      const auto x = [&](int j) { return convert<C>(detail::bit_cast<Pack<T, width>>(loaded[j])[i]); };
      C top = x(0);
#pragma unroll
      for (int j = 1; j < plane_batch; ++j) top = rows::Larger{}(top, x(j));
      sums[i].raise_max(top);
#pragma unroll
      for (int j = 0; j < plane_batch; ++j) {
        if (first + j * turn < classes) sums[i].template add<is_smoothed>(x(j), weight[j]);
      }
    }
  }
}

/// Leaves the first `across` threads with the sums of all that share their bundle. Each level has slots of its own.
template <int width, class C>
__device__ __forceinline__ void join_turns(RowSums<C> (&sums)[width], unsigned across) {
  __shared__ Pack<C, 4> slots[width][usual_threads];
  __syncthreads();  // an earlier call may still be reading
  for (unsigned half = usual_threads / 2; half >= across; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) {
#pragma unroll
      for (int i = 0; i < width; ++i)
        slots[i][threadIdx.x] = {sums[i].max, sums[i].exps, sums[i].gaps, sums[i].weights};
    }
    __syncthreads();
    if (threadIdx.x >= half) continue;
#pragma unroll
    for (int i = 0; i < width; ++i) {
      const Pack<C, 4> slot = slots[i][threadIdx.x + half];
      RowSums<C> other{slot[0], slot[1], slot[2], slot[3]};
      sums[i].raise_max(other.max);
      other.raise_max(sums[i].max);
      sums[i] = sums[i] + other;
    }
  }
}

/// For [outer, classes, inner]. A block is `across` bundles of `width` neighbouring rows wide, a power of two, and the
/// threads that share a bundle take its classes in turns.
template <class T, int width, bool is_smoothed>
__global__ void __launch_bounds__(usual_threads, 2)
    sum_planes(Forward<T> op, unsigned across, Divider by_inner, Sums<Compute<T>>* partial, unsigned* ticket) {
  using C = Compute<T>;
  const int64_t rows_in_block = across * width;
  Sums<C> total{};
  for (int64_t first = blockIdx.x * rows_in_block; first < op.targets.count; first += gridDim.x * rows_in_block) {
    const int64_t position = first + threadIdx.x % across * width;
    const bool exists = position < op.targets.count;
    const bool leads = exists && threadIdx.x < across;
    const auto [sample, place] = by_inner(position);
    const int64_t start = sample * op.targets.classes * op.targets.inner + place;
    int64_t target[width];
#pragma unroll
    for (int i = 0; i < width; ++i)
      target[i] = leads ? __ldg(op.targets.values + position + i) : op.targets.ignore_index;
    RowSums<C> sums[width];
    if (exists)
      scan_bundle<is_smoothed>(op, start, threadIdx.x / across, static_cast<int>(usual_threads / across), sums);
    typename Forward<T>::Pick picked[width];
#pragma unroll
    for (int i = 0; i < width; ++i) picked[i] = op.pick(start + i, target[i]);
    if (across < usual_threads) join_turns(sums, across);
    if (!leads) continue;
#pragma unroll
    for (int i = 0; i < width; ++i) total = total + op.finish_row(position + i, picked[i], sums[i]);
  }
  nll::finish_with_grid_sum(op, op.results.reduction, total, partial, ticket);
}

/// Enough blocks to even out the multiprocessors' loads, and few enough for the last to add up quickly.
int64_t most_blocks(const Call& call) { return int64_t{64} * multiprocessors(call); }

unsigned blocks_of(const Call& call, int64_t rows_in_block) {
  return std::min<unsigned>(blocks_for(call.input(1).numel(), rows_in_block), most_blocks(call));
}

/// A warp's lanes need no barrier, so a block shares a row only if that is long or warps would not fill the GPU.
template <class T, bool is_smoothed>
void launch_rows(const Call& call, const Forward<T>& op) {
  constexpr int64_t width = pack_size<T>;
  const int64_t classes = op.targets.classes;
  const int64_t rows_each = op.targets.count / multiprocessors(call);
  const int64_t needed = ceil_div(classes + width - std::gcd(classes, width), width * row_packs);
  const bool fits_warp = needed <= (rows_each >= 32 ? usual_threads : warp_size);
  const int64_t most_lanes = rows_each >= 4 ? usual_threads : rows::max_row_threads;
  const int lanes = static_cast<int>(fits_warp ? std::min<uint64_t>(std::bit_ceil<uint64_t>(needed), warp_size)
                                               : std::min(ceil_div(needed, warp_size) * warp_size, most_lanes));
  const unsigned threads = fits_warp ? usual_threads : lanes;
  cuda::launch_early(call, sum_rows<T, is_smoothed>, {blocks_of(call, threads / lanes), threads}, op, lanes,
                     is_aligned(call.input(0), 16), call.scratch<Sums<Compute<T>>>(), call.tickets());
}

/// More threads share a bundle while the GPU is not full and each keeps a whole batch, down to a sector's width.
template <class T, int width, bool is_smoothed>
void launch_planes(const Call& call, const Forward<T>& op) {
  const int64_t narrowest = std::min<int64_t>(32 / (width * sizeof(T)), op.targets.inner / width);
  unsigned across = usual_threads;
  while (across / 2 >= narrowest && op.targets.classes > plane_batch * (usual_threads / across) &&
         op.targets.count < int64_t{3} * multiprocessors(call) * across * width)
    across /= 2;
  launch(call, sum_planes<T, width, is_smoothed>, {blocks_of(call, across * width), usual_threads}, op, across,
         Divider(op.targets.inner), call.scratch<Sums<Compute<T>>>(), call.tickets());
}

template <bool is_smoothed, class T>
void launch_for_layout(const Call& call, const Forward<T>& op) {
  if (op.targets.inner <= 1) {
    launch_rows<T, is_smoothed>(call, op);
  } else if (op.targets.inner % bundle_width<T> == 0 && is_aligned(call.input(0), bundle_width<T> * sizeof(T))) {
    launch_planes<T, bundle_width<T>, is_smoothed>(call, op);
  } else {
    launch_planes<T, 1, is_smoothed>(call, op);
  }
}

size_t scratch(const Call& call) { return blocks_of(call, 1) * sizeof(Sums<double>); }

void run(const Call& call) {
  with_floating(call.input(0).dtype(), [&]<class T>() {
    const Forward<T> op(call);
    op.is_smoothed() ? launch_for_layout<true>(call, op) : launch_for_layout<false>(call, op);
  });
}

const Kernel& fused_kernel = add_kernel(
    "cross_entropy", {.name = "rows", .device = DeviceType::cuda, .scratch = scratch, .run = run, .may_overlap = true});

}  // namespace
}  // namespace kiln::entropy
