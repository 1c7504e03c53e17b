// The forward pass and input gradient of f32 images that are about a warp wide or more. In tiled.cu a block
// either copies or computes; here each warp does both at once.
//
// A warp works alone, on a tile of the output that is 32 columns wide, for a few output channels. Each lane sums one
// column of the tile in registers, as in tiled.cu.
//
// The warp owns a ring of stages in shared memory. A stage holds one input channel under the tile, and its filters.
// As soon as the warp has used a stage, it asks for a later channel to be copied there, which goes on while it works
// on the other stages. With no barrier between them, warps drift apart, so memory and arithmetic are busy at once.

#include "conv2d/direct/tile.cuh"
#include "copy/async_copy.cuh"

namespace kiln::detail::conv::direct {
namespace {

using cuda::warp_size;

constexpr int block_warps = 4;  // one for each scheduler; they share nothing
/// A stage has room for this many columns beyond a warp's own. A multiple of 4 keeps its rows aligned to 16 bytes, and
/// 8 is the least that holds the 6 more columns under a 7 by 7 filter.
constexpr int halo_columns = 8;
constexpr int max_streamed_columns = halo_columns + 1;
/// Each height of filter is a kernel of its own, and lower ones are too rare to earn that.
constexpr int min_streamed_rows = 3;

/// How the work is cut into warps. The host fills it in, and every thread reads it.
struct WarpWork {
  Tensors<float> tensors;
  Correlation<int> shape;
  bool is_wide;      // whether the input's rows can be copied 16 bytes at a time
  int skipped;       // columns copied to the left of the tile, to start on such a boundary
  int tile_columns;  // of the input, with those
  int stage_floats, ring_floats;
  int tiles, early_tiles;  // all, and the first few, which may start while the kernel before this one ends
  OutputTiles places;
  SmallDivider by_filter_columns;
};

/// A warp's tile, and a stage: the input [row][pitch], the bias [channel], and the filters [column][row][channel].
template <int Channels, int Rows, int Taps, int Stride>
struct Stage {
  static constexpr int channels = Channels, rows = Rows, taps = Taps, stride = Stride, sums = Channels * Rows;
  static constexpr int stages = stride == 1 ? 3 : 2;  // chosen; a stride of 2 makes a stage about three times as large
  static constexpr int input_rows = inputs_under(rows, taps, stride);
  static constexpr int pitch = warp_size * stride + halo_columns;
  /// Even for several channels, so that all taps of one output channel come to lie in the same bank of registers: see
  /// `add_stage`.
  static constexpr int filter_row = channels == 3 ? 4 : channels;
  static constexpr int filter_pitch = ceil_div(taps * filter_row, 4) * 4;
  static constexpr int bias_at = input_rows * pitch;
  static constexpr int filters_at = bias_at + ceil_div(channels, 4) * 4;
  /// The inner loop holds the sums, a column of input and a column of each filter in registers. For up to 36 sums that
  /// is at most 36 + 18 + 28 = 82, which fits the 96 of five blocks; but with a stride of 2, shared memory may have no
  /// room for a fifth. For 8 channels and 5 taps it is 64 + 12 + 40 = 116, too near the 128 of four blocks to leave
  /// room for addresses.
  static constexpr int resident_blocks = channels == 8 && taps > 4 ? 3 : sums <= 36 && stride == 1 ? 5 : 4;
};

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x); }

/// A lane's share of the copies that fill a stage. What is the same for all input channels is worked out once.
template <class S>
class Loader {
 public:
  __device__ __forceinline__ Loader(const WarpWork& work, const Corner& at) : work_(work) {
    const Correlation<int>& shape = work.shape;
    top_ = at.row * S::stride - shape.rows.pad;
    left_ = at.column * S::stride - shape.columns.pad - work.skipped;
    is_inside_ = top_ >= 0 && top_ + S::input_rows <= shape.rows.in;
    corner_ =
        work.tensors.in + (int64_t{at.slice} * shape.in_channels * shape.rows.in + top_) * shape.columns.in + left_;
    const int group = work.places.group_of(at.slice);
    filters_ = shape.out_channels - at.channel;
    bias_ = work.tensors.bias != nullptr && lane() < filters_
                ? work.tensors.bias + (group * shape.out_channels + at.channel + lane())
                : nullptr;
    filter_ = work.tensors.weight + (group * shape.group_weights() + at.channel * shape.out_channel_step + lane());
  }

  /// Brings the first stages' rows into the L2 cache. That is safe while an earlier kernel may still write them, since
  /// writes go through that cache, and it uses memory that the earlier kernel's last blocks leave idle.
  __device__ __forceinline__ void prefetch() const {
    const Axis<int>&rows = work_.shape.rows, &columns = work_.shape.columns;
    if (lane() >= S::input_rows || !is_below(top_ + lane(), rows.in)) return;
    const float* row = corner_ + lane() * columns.in - left_;
    const auto inside = [&](int column) { return max(0, min(left_ + column, columns.in - 1)); };
    for (int i = 0; i < min(S::stages, work_.shape.in_channels); ++i, row += rows.in * columns.in) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(row + inside(0)));
      asm volatile("prefetch.global.L2 [%0];" ::"l"(row + inside(warp_size * S::stride - 1)));
    }
  }

  __device__ __forceinline__ void request_bias(float* stage) const {
    if (lane() < S::channels)
      copy_async<1>(stage + S::bias_at + lane(), bias_ ? bias_ : work_.tensors.in, bias_ != nullptr);
  }

  __device__ __forceinline__ void request_next_channel(float* stage) {
    if (work_.is_wide) {
      request_columns<4, S::pitch / 4>(stage, 0);
    } else {
#pragma unroll
      for (int i = 0; i < S::stride; ++i) request_columns<1, warp_size>(stage, i * warp_size);
      request_columns<1, halo_columns>(stage, S::stride * warp_size);
    }
    request_filters(stage);
    corner_ = advance(corner_, work_.shape.rows.in * work_.shape.columns.in);
    filter_ = advance(filter_, work_.shape.in_channel_step);
  }

 private:
  /// `Lanes * Width` columns from `first_column` on, with as many rows at once as fill the warp.
  template <int Width, int Lanes>
  __device__ __forceinline__ void request_columns(float* stage, int first_column) const {
    constexpr int rows_at_once = warp_size / Lanes;
    const int row = lane() / Lanes, column = first_column + lane() % Lanes * Width, width = work_.shape.columns.in;
    if (row >= rows_at_once || column >= work_.tile_columns) return;
    const bool has_column = is_below(left_ + column, width);
    const float* from = advance(corner_, row * width + column);
    float* to = stage + row * S::pitch + column;
    if (is_inside_) {
#pragma unroll
      for (int down = 0; down < S::input_rows; down += rows_at_once, from = advance(from, rows_at_once * width)) {
        if (down + rows_at_once > S::input_rows && down + row >= S::input_rows) break;
        copy_async<Width>(to + down * S::pitch, from, has_column);
      }
      return;
    }
    const unsigned height = has_column ? work_.shape.rows.in : 0;  // unsigned, so that one comparison checks both edges
#pragma unroll 1
    for (int y = top_ + row; y < top_ + S::input_rows; y += rows_at_once) {
      copy_async<Width>(to, from, static_cast<unsigned>(y) < height);
      from = advance(from, rows_at_once * width), to += rows_at_once * S::pitch;
    }
  }

  /// A lane takes the same tap of each filter, and maybe a second.
  __device__ __forceinline__ void request_filters(float* stage) const {
    const Correlation<int>& shape = work_.shape;
#pragma unroll
    for (int first = 0; first < S::taps * max_streamed_columns; first += warp_size) {
      if (first + lane() >= S::taps * shape.columns.taps) break;
      const auto [r, s] = work_.by_filter_columns(shape.first_tap + (first + lane()) * shape.tap_step);
      float* to = stage + S::filters_at + s * S::filter_pitch + r * S::filter_row;
      const float* from = filter_ + first;
#pragma unroll
      for (int k = 0; k < S::channels; ++k, from = advance(from, shape.out_channel_step)) {
        copy_async<1>(to + k, from, k == 0 || k < filters_);
      }
    }
  }

  const WarpWork& work_;
  const float *corner_, *filter_, *bias_;
  int top_, left_, filters_;
  bool is_inside_;
};

/// The inner loop: for each filter column, slides it down the lane's column of the input.
///
/// Registers lie in two banks, each of which gives one operand a cycle, so a multiply-add must reuse an operand of
/// the one before it. Each run of them shares a pixel, and goes through the taps in the reverse order of the last;
/// written as volatile assembly, they keep that order. docs/performance.md tells what the remaining clashes cost.
template <class S>
__device__ __forceinline__ void add_stage(float (&sums)[S::channels][S::rows], const float* stage,
                                          const WarpWork& work) {
  const float* pixels = stage + work.skipped + lane() * S::stride;
  const float* filters = stage + S::filters_at;
  const float* const end = pixels + work.shape.columns.taps;
#pragma unroll 1
  do {
    float column[S::input_rows];
#pragma unroll
    for (int row = 0; row < S::input_rows; ++row) column[row] = pixels[row * S::pitch];
    const auto filter = cuda::load<S::filter_pitch>(filters);
#pragma unroll
    for (int row = 0; row < S::input_rows; ++row) {
#pragma unroll
      for (int n = 0; n < S::taps * S::channels; ++n) {
        const int entry = row % 2 == 0 ? n : S::taps * S::channels - 1 - n;
        const int r = entry / S::channels, k = entry % S::channels, i = (row - r) / S::stride;
        if (row < r || (row - r) % S::stride != 0 || i >= S::rows) continue;
        asm volatile("fma.rn.f32 %0, %1, %2, %0;"
                     : "+f"(sums[k][i])
                     : "f"(column[row]), "f"(filter[r * S::filter_row + k]));
      }
    }
    filters += S::filter_pitch;
  } while (++pixels != end);
}

/// Fills the ring, and then for each input channel: sums over its stage, asks for a later channel there, and waits for
/// the next stage. A stage's copies are one group, so all but the newest `stages - 1` groups must have arrived.
template <class S>
__global__ void __launch_bounds__(block_warps* warp_size, S::resident_blocks)
    stream_kernel(const __grid_constant__ WarpWork work) {
  extern __shared__ Quad shared[];
  // Through a shuffle, so that the compiler knows that the whole warp has one value.
  const int warp = __shfl_sync(0xFFFFFFFFU, static_cast<int>(threadIdx.y), 0);
  const int tile = static_cast<int>(blockIdx.x) * block_warps + warp, channels = work.shape.in_channels;
  float* const ring = shared->values + warp * work.ring_floats;
  const Corner place = work.places[tile];
  Corner at{place.slice, place.channel * S::channels, place.row * S::rows, place.column * warp_size};
  Loader<S> loader(work, at);
  if (tile < work.early_tiles) loader.prefetch();
  cuda::wait_for_earlier_kernels();
  if (tile >= work.tiles) return;

  __builtin_assume(channels > 0);
  loader.request_bias(ring);
#pragma unroll 1
  for (int slot = 0; slot < S::stages; ++slot) {
    if (slot < channels) loader.request_next_channel(ring + slot * work.stage_floats);
    end_copy_group();
  }
  wait_for_copy_groups<S::stages - 1>();
  float sums[S::channels][S::rows];
#pragma unroll
  for (int k = 0; k < S::channels; ++k) {
#pragma unroll
    for (float& sum : sums[k]) sum = ring[S::bias_at + k];
  }
#pragma unroll 1
  for (int channel = 0, slot = 0; channel < channels; ++channel, slot = slot + 1 < S::stages ? slot + 1 : 0) {
    float* stage = ring + slot * work.stage_floats;
    add_stage<S>(sums, stage, work);
    __syncwarp();
    if (channel + S::stages < channels) loader.request_next_channel(stage);
    end_copy_group();
    wait_for_copy_groups<S::stages - 1>();
  }
  at.column += lane();
  if (at.column < work.shape.columns.out) store_strips(sums, work.tensors.out, work.shape, at);
}

/// A multiprocessor has four, each of which takes turns among its own warps.
int schedulers(const Call& call) { return 4 * cuda::multiprocessors(call); }

int count_tiles(const Correlation<int>& shape, int channels, int rows) {
  return shape.slices * ceil_div(shape.out_channels, channels) * ceil_div(shape.rows.out, rows) *
         ceil_div(shape.columns.out, warp_size);
}

template <class S>
void launch_stream(const Call& call, const Correlation<int>& shape) {
  WarpWork work{};
  work.tensors = tensors_of<float>(call);
  work.shape = shape;
  const int columns = inputs_under(warp_size, shape.columns.taps, S::stride), to_boundary = -shape.columns.pad & 3;
  work.is_wide = shape.columns.in % 4 == 0 && is_aligned(call.input(0), 16) && columns + to_boundary <= S::pitch;
  work.skipped = work.is_wide ? to_boundary : 0;
  work.tile_columns = columns + work.skipped;
  work.stage_floats = S::filters_at + shape.columns.taps * S::filter_pitch;
  work.ring_floats = std::min(S::stages, shape.in_channels) * work.stage_floats;

  const int channel_blocks = ceil_div(shape.out_channels, S::channels);
  const int across = ceil_div(shape.columns.out, warp_size), down = ceil_div(shape.rows.out, S::rows);
  work.tiles = count_tiles(shape, S::channels, S::rows);
  work.early_tiles = std::min(work.tiles, 2 * schedulers(call));  // two warps for each is chosen
  work.places = OutputTiles(channel_blocks, down, across, shape.groups);
  work.by_filter_columns = SmallDivider(shape.columns.taps);
  const cuda::LaunchShape launch{cuda::blocks_for(work.tiles, block_warps), dim3(warp_size, block_warps),
                                 sizeof(float) * block_warps * work.ring_floats};
  cuda::launch_early(call, stream_kernel<S>, launch, work);
}

template <int Channels, int Stride, int Taps = max_filter_rows>
void launch_for_taps(const Call& call, const Correlation<int>& shape) {
  if constexpr (Taps > min_streamed_rows) {
    if (shape.rows.taps < Taps) return launch_for_taps<Channels, Stride, Taps - 1>(call, shape);
  }
  // Taller tiles save instructions and reread less, but there are fewer of them to share out evenly. The heights
  // are chosen, and keep a thread to 64 sums.
  constexpr int rows = Stride == 1 && Channels == 1 ? 16 : Stride == 1 && Channels <= 4 && Taps > 3 ? 12 : 8;
  if constexpr (rows == 12 && Channels == 3) {
    // These are bound by arithmetic, so they take as long as the scheduler that has the most rows. Sixteen rows
    // cost a resident block, so they must save a tenth, a share that is chosen.
    const auto most_rows = [&](int tall) {
      return ceil_div(count_tiles(shape, Channels, tall), schedulers(call)) * tall;
    };
    if (most_rows(16) < 0.9 * most_rows(rows)) return launch_stream<Stage<Channels, 16, Taps, Stride>>(call, shape);
  }
  launch_stream<Stage<Channels, rows, Taps, Stride>>(call, shape);
}

}  // namespace

bool can_stream(const Call& call) {
  const auto shape = correlation_of<int>(call);
  const Axis<int>&rows = shape.rows, &columns = shape.columns;
  // Three quarters of the lanes must have a column. That share is chosen, and so is the 8 below.
  const bool fills_its_warps = columns.out / 3 >= ceil_div(columns.out, warp_size) * (warp_size / 4);
  const bool is_one_long_sum = shape.out_channels == 1 && shape.in_channels > 8;  // too little work for a stage
  return call.output().dtype() == DType::f32 && gpu::properties(call.device()).compute_capability >= 80 &&
         rows.spread == 1 && columns.spread == 1 && rows.stride == columns.stride && rows.taps >= min_streamed_rows &&
         columns.taps <= max_streamed_columns && fills_its_warps && !is_one_long_sum;
}

void correlate_streamed(const Call& call) {
  const auto shape = correlation_of<int>(call);
  // Eight channels a thread save instructions, if they leave each scheduler the 3 warps that it then holds at least.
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

}  // namespace kiln::detail::conv::direct
