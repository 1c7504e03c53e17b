#pragma once

#include "kiln/detail/early_launch.cuh"
#include "kiln/detail/kernel_tools.h"

#include <bit>

#include "reduce/engine.h"

namespace kiln::detail {

/// Axes for a kernel to walk, where a step along the fastest one covers `pack` elements.
class DeviceAxes {
 public:
  DeviceAxes() = default;
  DeviceAxes(const Axes& axes, int pack) : rank_(axes.rank) {
    for (int i = 0; i < rank_; ++i) {
      const int scale = i == 0 ? pack : 1;
      size_[i] = cuda::Divider(axes.axis[i].size / scale);
      stride_[i] = axes.axis[i].stride * scale;
      out_stride_[i] = axes.axis[i].out_stride * scale;
    }
  }

  struct Offsets {
    int64_t in = 0, out = 0;
  };

  /// Where `N` steps lie, from `first` on and `spacing` apart. Finding them together leaves no branch between the
  /// loads that follow.
  template <class Index, int N>
  __device__ __forceinline__ void locate(Index first, Index spacing, Offsets (&offsets)[N]) const {
    Index rest[N];
#pragma unroll
    for (int i = 0; i < N; ++i) rest[i] = first + i * spacing;
#pragma unroll 1
    for (int axis = 0; axis + 1 < rank_; ++axis) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const auto split = size_[axis](rest[i]);
        advance(offsets[i], axis, split.remainder);
        rest[i] = split.quotient;
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) advance(offsets[i], rank_ - 1, rest[i]);
  }

 private:
  __device__ __forceinline__ void advance(Offsets& offsets, int axis, int64_t steps) const {
    offsets.in += steps * stride_[axis];
    offsets.out += steps * out_stride_[axis];
  }

  cuda::Divider size_[max_rank];
  int64_t stride_[max_rank] = {};
  int64_t out_stride_[max_rank] = {};
  int rank_ = 1;
};

/// How a grid shares a reduction. A team of `lanes` threads makes one group of outputs: a single one along rows, or a
/// pack of neighbouring columns. A block holds a tile of `teams` groups. Where tiles are too few to fill the GPU,
/// gridDim.y blocks share each, and the last to finish joins their partial results.
struct ReduceGrid {
  static constexpr int block_size = 256;
  /// On each multiprocessor. A split reduction launches no more, so that it runs as one wave.
  static constexpr int resident_blocks = 4;
  /// Loads that a thread has in flight.
  static constexpr int unroll = 4;
  /// With packs, steps are counted in 31 bits, and a thread looks a little past the last.
  static constexpr int64_t most_packed_steps = 1 << 30;

  DeviceAxes kept, reduced;
  int64_t groups, tiles;
  int64_t steps;   ///< Loads for each group.
  int64_t length;  ///< Elements for each output. Along rows, those after the last whole pack are read singly.
  int64_t column_out_stride;
  int lanes, teams;
};

/// One thread's part in a reduction that loads `Pack` elements at a time. Whichever of lane and team moves through
/// neighbouring memory changes fastest from thread to thread.
template <class Reducer, int Pack, bool ByColumns>
class ReduceThread {
  using In = typename Reducer::In;
  using Acc = typename Reducer::Acc;
  /// Beside wide loads, 64-bit counters would not fit in the registers.
  using Step = std::conditional_t<(Pack > 1), uint32_t, int64_t>;
  static constexpr int outputs = ByColumns ? Pack : 1;

 public:
  __device__ ReduceThread(const ReduceGrid& grid, const Reducer& reducer, int64_t tile)
      : grid_(grid),
        reducer_(reducer),
        lane_(ByColumns ? threadIdx.x / grid.teams : threadIdx.x % grid.lanes),
        group_(tile * grid.teams + (ByColumns ? threadIdx.x % grid.teams : threadIdx.x / grid.lanes)) {
    grid.kept.locate(group_, int64_t{0}, place_);
    clear();
  }

  __device__ __forceinline__ void read_input(const In* x) {
    if (!active()) return;
    constexpr int unroll = ReduceGrid::unroll;
    x += place_[0].in;
    const Step start = blockIdx.y * grid_.lanes + lane_, spacing = gridDim.y * grid_.lanes;
    const auto steps = static_cast<Step>(grid_.steps);
#pragma unroll 1
    for (Step step = start; step < steps; step += unroll * spacing) {
      DeviceAxes::Offsets offsets[unroll];
      grid_.reduced.locate(step, spacing, offsets);
      cuda::Pack<In, Pack> packs[unroll] = {};  // or their registers would stay live round the loop
#pragma unroll
      for (int i = 0; i < unroll; ++i) {
        if (step + i * spacing < steps) packs[i] = cuda::load<Pack>(x + offsets[i].in);
      }
#pragma unroll
      for (int i = 0; i < unroll; ++i) {
        if (step + i * spacing < steps) add_pack(packs[i], step + i * spacing);
      }
    }
    if constexpr (!ByColumns) {
#pragma unroll
      for (int i = 1; i < Pack; ++i) add(0, totals_[i]);
      if constexpr (Pack > 1) {
#pragma unroll 1
        for (int64_t i = grid_.steps * Pack + start; i < grid_.length; i += spacing) add(0, reducer_.load(x[i], i));
      }
    }
  }

  /// Gives lane 0 its team's result. Every thread of the block must call it.
  __device__ __forceinline__ void join_lanes() {
    // A team's threads are those whose numbers differ only in the bits from `low` up to `high`.
    const int low = ByColumns ? grid_.teams : 1, high = low * grid_.lanes;
    int mask = low;
    for (; mask < high && mask < cuda::warp_size; mask *= 2) {
#pragma unroll
      for (int i = 0; i < outputs; ++i) add(i, cuda::shuffle_xor(totals_[i], mask));
    }
    if (mask >= high) return;

    __shared__ Acc of_thread[outputs][ReduceGrid::block_size];
    __syncthreads();  // an earlier call may still be reading
#pragma unroll
    for (int i = 0; i < outputs; ++i) of_thread[i][threadIdx.x] = totals_[i];
    __syncthreads();
    if (lane_ != 0) return;
#pragma unroll 1
    for (int other = mask; other < high; other += mask) {
#pragma unroll
      for (int i = 0; i < outputs; ++i) add(i, of_thread[i][threadIdx.x + other]);
    }
  }

  __device__ __forceinline__ void write_partials(Acc* partials) const {
    if (!active() || lane_ != 0) return;
#pragma unroll
    for (int i = 0; i < outputs; ++i) partials[partial_at(blockIdx.y) + i] = totals_[i];
  }

  __device__ __forceinline__ void read_partials(const Acc* partials) {
    clear();
    if (!active()) return;
#pragma unroll 4
    for (unsigned part = lane_; part < gridDim.y; part += grid_.lanes) {
#pragma unroll
      for (int i = 0; i < outputs; ++i) add(i, partials[partial_at(part) + i]);
    }
  }

  __device__ __forceinline__ void write_output(typename Reducer::Out* out) const {
    if (!active() || lane_ != 0) return;
#pragma unroll
    for (int i = 0; i < outputs; ++i) out[place_[0].out + i * grid_.column_out_stride] = reducer_.finish(totals_[i]);
  }

 private:
  __device__ __forceinline__ bool active() const { return group_ < grid_.groups; }
  __device__ __forceinline__ int64_t partial_at(unsigned part) const {
    return (part * grid_.groups + group_) * outputs;
  }
  __device__ __forceinline__ void add(int i, Acc value) { totals_[i] = reducer_.combine(totals_[i], value); }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < Pack; ++i) totals_[i] = reducer_.identity();
  }

  __device__ __forceinline__ void add_pack(const cuda::Pack<In, Pack>& pack, int64_t step) {
#pragma unroll
    for (int i = 0; i < Pack; ++i) add(i, reducer_.load(pack[i], ByColumns ? step : step * Pack + i));
  }

  const ReduceGrid& grid_;
  const Reducer& reducer_;
  unsigned lane_;
  int64_t group_;
  DeviceAxes::Offsets place_[1];
  Acc totals_[Pack];
};

template <class Reducer, int Pack, bool ByColumns>
__global__ void __launch_bounds__(ReduceGrid::block_size, ReduceGrid::resident_blocks)
    reduce_kernel(const __grid_constant__ ReduceGrid grid, const __grid_constant__ Reducer reducer,
                  const typename Reducer::In* x, typename Reducer::Out* out, typename Reducer::Acc* partials,
                  unsigned* tickets) {
  cuda::wait_for_earlier_kernels();
  for (int64_t tile = blockIdx.x; tile < grid.tiles; tile += gridDim.x) {
    ReduceThread<Reducer, Pack, ByColumns> thread(grid, reducer, tile);
    thread.read_input(x);
    thread.join_lanes();
    if (gridDim.y > 1) {
      thread.write_partials(partials);
      if (!cuda::is_last_block(tickets + tile, gridDim.y)) continue;
      thread.read_partials(partials);
      thread.join_lanes();
    }
    thread.write_output(out);
  }
}

/// Reduces on a GPU, in one launch and in an order that the shape, the strides and the device fix.
template <class Reducer>
class CudaReduction {
  using In = typename Reducer::In;
  using Acc = typename Reducer::Acc;
  /// 16 bytes, unless their accumulators would take more than 16 registers. Only the dtypes that models train in are
  /// worth the time that packed kernels take to compile.
  static constexpr int wide =
      std::is_same_v<Compute<In>, float> ? std::min<int>(cuda::pack_size<In>, std::bit_floor(64 / sizeof(Acc))) : 1;

 public:
  CudaReduction(const Call& call, typename Reducer::Mode mode) : mode_(mode) {
    const ReducePlan plan = plan_reduction(call, Reducer::uses_position);
    by_columns_ = plan.by_columns;
    packed_ = can_pack(plan) && is_aligned(call.input(0), wide * sizeof(In));
    const int pack = packed_ ? wide : 1;
    outputs_ = plan.kept.count;
    grid_.kept = DeviceAxes(plan.kept, by_columns_ ? pack : 1);
    grid_.reduced = DeviceAxes(plan.reduced, by_columns_ ? 1 : pack);
    grid_.groups = outputs_ / (by_columns_ ? pack : 1);
    grid_.length = plan.reduced.count;
    grid_.steps = grid_.length / (by_columns_ ? 1 : pack);
    grid_.column_out_stride = plan.kept.axis[0].out_stride;
    share_work(pack, cuda::multiprocessors(call));
  }

  size_t scratch_bytes() const { return parts_ > 1 ? static_cast<size_t>(parts_ * outputs_) * sizeof(Acc) : 0; }

  void run(const Call& call) const {
    const auto kernel = by_columns_
                            ? (packed_ ? reduce_kernel<Reducer, wide, true> : reduce_kernel<Reducer, 1, true>)
                            : (packed_ ? reduce_kernel<Reducer, wide, false> : reduce_kernel<Reducer, 1, false>);
    const dim3 blocks(cuda::blocks_for(grid_.tiles, 1), static_cast<unsigned>(parts_));
    cuda::launch_early(call, kernel, {blocks, ReduceGrid::block_size}, grid_, Reducer(grid_.length, mode_),
                       static_cast<const In*>(call.input(0).raw_data()),
                       static_cast<typename Reducer::Out*>(call.output().raw_data()), call.scratch<Acc>(),
                       parts_ > 1 ? call.tickets() : nullptr);
  }

 private:
  static bool can_pack(const ReducePlan& plan) {
    const Axes& along = plan.by_columns ? plan.kept : plan.reduced;
    const Axes& other = plan.by_columns ? plan.reduced : plan.kept;
    const auto keeps_alignment = [](const Axis& axis) { return axis.stride % wide == 0; };
    const bool may_have_tail = !plan.by_columns && along.rank == 1;
    const int64_t steps = plan.reduced.count / (plan.by_columns ? 1 : wide);
    return steps <= ReduceGrid::most_packed_steps && along.axis[0].stride == 1 &&
           (along.axis[0].size % wide == 0 || may_have_tail) &&
           std::all_of(along.axis.begin() + 1, along.axis.begin() + along.rank, keeps_alignment) &&
           std::all_of(other.axis.begin(), other.axis.begin() + other.rank, keeps_alignment);
  }

  /// The least power of two that reaches `count`, or `most` if that is less.
  static int threads_for(int64_t count, int most) {
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(count, 1, most))));
  }

  void share_work(int pack, int multiprocessors) {
    constexpr int block_size = ReduceGrid::block_size, unroll = ReduceGrid::unroll;
    // Down columns, enough teams stand side by side to read a cache line of each row.
    const int line = std::min<int>(cuda::warp_size, 128 / (pack * sizeof(In)));
    const int least_teams = by_columns_ ? threads_for(grid_.groups, line) : 1;
    grid_.lanes = threads_for(ceil_div(grid_.steps, unroll), block_size / least_teams);
    grid_.teams = block_size / grid_.lanes;
    grid_.tiles = ceil_div(grid_.groups, grid_.teams);

    const int64_t enough_blocks = std::min(multiprocessors * ReduceGrid::resident_blocks, Call::ticket_count);
    const int64_t most_parts = grid_.steps / (2 * unroll * grid_.lanes);
    parts_ = std::max<int64_t>(1, std::min(enough_blocks / std::max<int64_t>(grid_.tiles, 1), most_parts));
  }

  typename Reducer::Mode mode_;
  ReduceGrid grid_{};
  int64_t outputs_ = 0;
  int64_t parts_ = 1;
  bool by_columns_ = false;
  bool packed_ = false;
};

/// The CUDA kernel of an op that reduces input 0 as its ReduceAttrs say.
template <template <class> class Reducer, class Mode>
Kernel cuda_reduction_kernel(Mode mode) {
  return reduction_kernel<CudaReduction, Reducer>("teams", DeviceType::cuda, mode);
}

}  // namespace kiln::detail
