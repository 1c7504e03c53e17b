// The forward pass and input gradient of f32 images that are about a warp wide or more.
//
// A warp works alone, on a tile of the output that is 32 columns wide, for a few output channels. Each lane sums one
// column of the tile in registers, as in direct_correlate.cu.
//
// The warp owns a ring of stages in shared memory. A stage holds one input channel under the tile, and its filters.
// As soon as the warp has used a stage, it asks for a later channel to be copied there, which goes on while it works
// on the other stages. With no barrier between them, warps drift apart, so memory and arithmetic are busy at once.

#include "conv2d/direct/tile.cuh"
#include "copy/async_copy.cuh"
#include "kiln/detail/early_launch.cuh"

namespace kiln::detail::direct {
namespace {

using cuda::warp_size;

constexpr int block_warps = 4;
/// A stage has room for this many columns beyond a warp's own.
constexpr int halo_columns = 8;
constexpr int max_streamed_columns = halo_columns + 1;
/// Each height of filter is a kernel of its own, and lower ones are too rare to earn that.
constexpr int min_streamed_rows = 3;

struct Plan {
  const float* in;
  const float* weight;
  const float* bias;
  float* out;
  Correlation<int> shape;
  bool is_wide;      // whether the input's rows can be copied 16 bytes at a time
  int skipped;       // columns copied to the left of the tile, to start on such a boundary
  int tile_columns;  // of the input, with those
  int stage_floats, ring_floats;
  int tiles, early_tiles;  // all, and the first few, which may start while the kernel before this one ends
  cuda::Divider by_channel_blocks, by_tiles_across, by_tiles_down, by_groups;
  SmallDivider by_filter_columns;
};

/// A warp's tile, and a stage: the input [row][pitch], the bias [channel], and the filters [column][row][channel].
template <int Channels, int Rows, int Taps, int Stride>
struct Layout {
  static constexpr int channels = Channels, rows = Rows, taps = Taps, stride = Stride;
  static constexpr int stages = stride == 1 ? 3 : 2;
  static constexpr int input_rows = inputs_under(rows, taps, stride);
  static constexpr int pitch = warp_size * stride + halo_columns;
  static constexpr int filter_row = channels == 3 ? 4 : channels;  // even: a channel's taps share a bank
  static constexpr int filter_pitch = ceil_div(taps * filter_row, 4) * 4;
  static constexpr int bias_at = input_rows * pitch;
  static constexpr int filters_at = bias_at + ceil_div(channels, 4) * 4;
  /// The blocks that must fit in a multiprocessor, which bounds a thread's registers.
  static constexpr int resident_blocks = channels == 8 && taps > 4 ? 3 : channels* rows <= 36 && stride == 1 ? 5 : 4;
};

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x); }

/// A lane's share of the copies that fill a stage. What is the same for all input channels is worked out once.
template <class L>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Plan& plan, const Corner& at) : plan_(plan) {
    const Correlation<int>& shape = plan.shape;
    top_ = at.row * L::stride - shape.rows.pad;
    left_ = at.column * L::stride - shape.columns.pad - plan.skipped;
    is_inside_ = top_ >= 0 && top_ + L::input_rows <= shape.rows.in;
    corner_ = plan.in + (int64_t{at.slice} * shape.in_channels * shape.rows.in + top_) * shape.columns.in + left_;
    const int group = split(at.slice, plan.by_groups).remainder;
    filters_ = shape.out_channels - at.channel;
    bias_ = plan.bias != nullptr && lane() < filters_ ? plan.bias + (group * shape.out_channels + at.channel + lane())
                                                      : nullptr;
    filter_ = plan.weight + (group * shape.group_weights() + at.channel * shape.out_channel_step + lane());
  }

  /// Brings the first stages' rows into the L2 cache. That is safe while an earlier kernel may still write them, since
  /// writes go through that cache, and it uses memory that the earlier kernel's last blocks leave idle.
  __device__ __forceinline__ void prefetch() const {
    const Axis<int>&rows = plan_.shape.rows, &columns = plan_.shape.columns;
    if (lane() >= L::input_rows || static_cast<unsigned>(top_ + lane()) >= static_cast<unsigned>(rows.in)) return;
    const float* row = corner_ + lane() * columns.in - left_;
    const auto inside = [&](int column) { return max(0, min(left_ + column, columns.in - 1)); };
    for (int i = 0; i < min(L::stages, plan_.shape.in_channels); ++i, row += rows.in * columns.in) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(row + inside(0)));
      asm volatile("prefetch.global.L2 [%0];" ::"l"(row + inside(warp_size * L::stride - 1)));
    }
  }

  __device__ __forceinline__ void request_bias(float* stage) const {
    if (lane() < L::channels) copy_async<1>(stage + L::bias_at + lane(), bias_ ? bias_ : plan_.in, bias_ != nullptr);
  }

  __device__ __forceinline__ void request_next_channel(float* stage) {
    if (plan_.is_wide) {
      request_columns<4, L::pitch / 4>(stage, 0);
    } else {
#pragma unroll
      for (int i = 0; i < L::stride; ++i) request_columns<1, warp_size>(stage, i * warp_size);
      request_columns<1, halo_columns>(stage, L::stride * warp_size);
    }
    request_filters(stage);
    corner_ = advance(corner_, plan_.shape.rows.in * plan_.shape.columns.in);
    filter_ = advance(filter_, plan_.shape.in_channel_step);
  }

 private:
  /// `Lanes * Width` columns from `first_column` on, with as many rows at once as fill the warp.
  template <int Width, int Lanes>
  __device__ __forceinline__ void request_columns(float* stage, int first_column) const {
    constexpr int rows_at_once = warp_size / Lanes;
    const int row = lane() / Lanes, column = first_column + lane() % Lanes * Width, width = plan_.shape.columns.in;
    if (row >= rows_at_once || column >= plan_.tile_columns) return;
    const bool has_column = static_cast<unsigned>(left_ + column) < static_cast<unsigned>(width);
    const float* from = advance(corner_, row * width + column);
    float* to = stage + row * L::pitch + column;
    if (is_inside_) {
#pragma unroll
      for (int down = 0; down < L::input_rows; down += rows_at_once, from = advance(from, rows_at_once * width)) {
        if (down + rows_at_once > L::input_rows && down + row >= L::input_rows) break;
        copy_async<Width>(to + down * L::pitch, from, has_column);
      }
      return;
    }
    const unsigned height = has_column ? plan_.shape.rows.in : 0;  // unsigned, so that one comparison checks both edges
#pragma unroll 1
    for (int y = top_ + row; y < top_ + L::input_rows; y += rows_at_once) {
      copy_async<Width>(to, from, static_cast<unsigned>(y) < height);
      from = advance(from, rows_at_once * width), to += rows_at_once * L::pitch;
    }
  }

  /// A lane takes the same tap of each filter, and maybe a second.
  __device__ __forceinline__ void request_filters(float* stage) const {
    const Correlation<int>& shape = plan_.shape;
#pragma unroll
    for (int first = 0; first < L::taps * max_streamed_columns; first += warp_size) {
      if (first + lane() >= L::taps * shape.columns.taps) break;
      const auto [r, s] = plan_.by_filter_columns(shape.first_tap + (first + lane()) * shape.tap_step);
      float* to = stage + L::filters_at + s * L::filter_pitch + r * L::filter_row;
      const float* from = filter_ + first;
#pragma unroll
      for (int k = 0; k < L::channels; ++k, from = advance(from, shape.out_channel_step)) {
        copy_async<1>(to + k, from, k == 0 || k < filters_);
      }
    }
  }

  const Plan& plan_;
  const float *corner_, *filter_, *bias_;
  int top_, left_, filters_;
  bool is_inside_;
};

/// The inner loop: for each filter column, slides it down the lane's column of the input.
///
/// Registers lie in two banks, each of which gives one operand a cycle, so a multiply-add must reuse an operand of
/// the one before it. Each run of them shares a pixel, and goes through the taps in the reverse order of the last;
/// written as volatile assembly, they keep that order.
template <class L>
__device__ __forceinline__ void accumulate(float (&sums)[L::channels][L::rows], const float* stage, const Plan& plan) {
  const float* pixels = stage + plan.skipped + lane() * L::stride;
  const float* filters = stage + L::filters_at;
  const float* const end = pixels + plan.shape.columns.taps;
#pragma unroll 1
  do {
    float column[L::input_rows];
#pragma unroll
    for (int row = 0; row < L::input_rows; ++row) column[row] = pixels[row * L::pitch];
    const auto filter = cuda::load<L::filter_pitch>(filters);
#pragma unroll
    for (int row = 0; row < L::input_rows; ++row) {
#pragma unroll
      for (int n = 0; n < L::taps * L::channels; ++n) {
        const int entry = row % 2 == 0 ? n : L::taps * L::channels - 1 - n;
        const int r = entry / L::channels, k = entry % L::channels, i = (row - r) / L::stride;
        if (row < r || (row - r) % L::stride != 0 || i >= L::rows) continue;
        asm volatile("fma.rn.f32 %0, %1, %2, %0;"
                     : "+f"(sums[k][i])
                     : "f"(column[row]), "f"(filter[r * L::filter_row + k]));
      }
    }
    filters += L::filter_pitch;
  } while (++pixels != end);
}

template <class L>
__global__ void __launch_bounds__(block_warps* warp_size, L::resident_blocks)
    stream_kernel(const __grid_constant__ Plan plan) {
  extern __shared__ Quad shared[];
  // Through a shuffle, so that the compiler knows that the whole warp has one value.
  const int warp = __shfl_sync(0xFFFFFFFFU, static_cast<int>(threadIdx.y), 0);
  const int tile = static_cast<int>(blockIdx.x) * block_warps + warp, channels = plan.shape.in_channels;
  float* const ring = shared->values + warp * plan.ring_floats;
  // Warps that read the same pixels have neighbouring numbers, so they run together and meet in the L2 cache.
  const auto [place, channel_block] = split(tile, plan.by_channel_blocks);
  const auto [tile_line, tile_x] = split(place, plan.by_tiles_across);
  const auto [slice, tile_y] = split(tile_line, plan.by_tiles_down);
  Corner at{slice, channel_block * L::channels, tile_y * L::rows, tile_x * warp_size};
  Loader<L> loader(plan, at);
  if (tile < plan.early_tiles) loader.prefetch();
  cuda::wait_for_earlier_kernels();
  if (tile >= plan.tiles) return;

  __builtin_assume(channels > 0);
  loader.request_bias(ring);
#pragma unroll 1
  for (int slot = 0; slot < L::stages; ++slot) {
    if (slot < channels) loader.request_next_channel(ring + slot * plan.stage_floats);
    end_copy_group();
  }
  wait_for_copy_groups<L::stages - 1>();
  float sums[L::channels][L::rows];
#pragma unroll
  for (int k = 0; k < L::channels; ++k) {
#pragma unroll
    for (float& sum : sums[k]) sum = ring[L::bias_at + k];
  }
#pragma unroll 1
  for (int channel = 0, slot = 0; channel < channels; ++channel, slot = slot + 1 < L::stages ? slot + 1 : 0) {
    float* stage = ring + slot * plan.stage_floats;
    accumulate<L>(sums, stage, plan);
    __syncwarp();
    if (channel + L::stages < channels) loader.request_next_channel(stage);
    end_copy_group();
    wait_for_copy_groups<L::stages - 1>();
  }
  at.column += lane();
  if (at.column < plan.shape.columns.out) store_strips(sums, plan.out, plan.shape, at);
}

/// A multiprocessor has four, each of which takes turns among its own warps.
int schedulers(const Call& call) { return 4 * cuda::multiprocessors(call); }

int count_tiles(const Correlation<int>& shape, int channels, int rows) {
  return shape.slices * ceil_div(shape.out_channels, channels) * ceil_div(shape.rows.out, rows) *
         ceil_div(shape.columns.out, warp_size);
}

template <class L>
void launch_stream(const Call& call, const Correlation<int>& shape) {
  Plan plan{};
  plan.in = call.in<float>(0);
  plan.weight = call.in<float>(1);
  plan.bias = call.in<float>(2);
  plan.out = call.out<float>();
  plan.shape = shape;
  const int columns = inputs_under(warp_size, shape.columns.taps, L::stride), to_boundary = -shape.columns.pad & 3;
  plan.is_wide = shape.columns.in % 4 == 0 && is_aligned(call.input(0), 16) && columns + to_boundary <= L::pitch;
  plan.skipped = plan.is_wide ? to_boundary : 0;
  plan.tile_columns = columns + plan.skipped;
  plan.stage_floats = L::filters_at + shape.columns.taps * L::filter_pitch;
  plan.ring_floats = std::min(L::stages, shape.in_channels) * plan.stage_floats;

  const int channel_blocks = ceil_div(shape.out_channels, L::channels);
  const int across = ceil_div(shape.columns.out, warp_size), down = ceil_div(shape.rows.out, L::rows);
  plan.tiles = count_tiles(shape, L::channels, L::rows);
  plan.early_tiles = std::min(plan.tiles, 2 * schedulers(call));
  plan.by_channel_blocks = cuda::Divider(channel_blocks);
  plan.by_tiles_across = cuda::Divider(across);
  plan.by_tiles_down = cuda::Divider(down);
  plan.by_filter_columns = SmallDivider(shape.columns.taps);
  plan.by_groups = cuda::Divider(shape.groups);
  const cuda::LaunchShape launch{cuda::blocks_for(plan.tiles, block_warps), dim3(warp_size, block_warps),
                                 sizeof(float) * block_warps * plan.ring_floats};
  cuda::launch_early(call, stream_kernel<L>, launch, plan);
}

template <int Channels, int Stride, int Taps = max_filter_rows>
void launch_for_taps(const Call& call, const Correlation<int>& shape) {
  if constexpr (Taps > min_streamed_rows) {
    if (shape.rows.taps < Taps) return launch_for_taps<Channels, Stride, Taps - 1>(call, shape);
  }
  // Taller tiles save instructions and reread less, but there are fewer of them to share out evenly.
  constexpr int rows = Stride == 1 && Channels == 1 ? 16 : Stride == 1 && Channels <= 4 && Taps > 3 ? 12 : 8;
  if constexpr (rows == 12 && Channels == 3) {
    // These are bound by arithmetic, so they take as long as the scheduler that has the most rows.
    const auto most_rows = [&](int tall) {
      return ceil_div(count_tiles(shape, Channels, tall), schedulers(call)) * tall;
    };
    if (most_rows(16) < 0.9 * most_rows(rows)) return launch_stream<Layout<Channels, 16, Taps, Stride>>(call, shape);
  }
  launch_stream<Layout<Channels, rows, Taps, Stride>>(call, shape);
}

}  // namespace

bool can_stream(const Call& call, Direction direction) {
  const auto shape = correlation_of<int>(geometry_of(call), direction);
  const Axis<int>&rows = shape.rows, &columns = shape.columns;
  const bool fills_its_warps = columns.out / 3 >= ceil_div(columns.out, warp_size) * (warp_size / 4);
  const bool is_one_long_sum = shape.out_channels == 1 && shape.in_channels > 8;  // too little work for a stage
  return call.output().dtype() == DType::f32 && gpu::properties(call.device()).compute_capability >= 80 &&
         rows.spread == 1 && columns.spread == 1 && rows.stride == columns.stride && rows.taps >= min_streamed_rows &&
         columns.taps <= max_streamed_columns && fills_its_warps && !is_one_long_sum;
}

void correlate_streamed(const Call& call, Direction direction) {
  const auto shape = correlation_of<int>(geometry_of(call), direction);
  // Eight channels a thread save instructions, if they leave each scheduler some warps.
  const bool takes_eight = shape.out_channels % 8 == 0 && count_tiles(shape, 8, 8) >= 3 * schedulers(call);
  const int channels = takes_eight ? 8 : channels_per_thread(shape.out_channels);
  if (shape.rows.stride == 2) {
    if (channels == 1) return launch_for_taps<1, 2>(call, shape);
    return channels == 8 ? launch_for_taps<8, 2>(call, shape) : launch_for_taps<4, 2>(call, shape);
  }
  switch (channels) {
    case 1: return launch_for_taps<1, 1>(call, shape);
    case 3: return launch_for_taps<3, 1>(call, shape);
    case 4: return launch_for_taps<4, 1>(call, shape);
    default: return launch_for_taps<8, 1>(call, shape);
  }
}

}  // namespace kiln::detail::direct
