// The forward pass and the input gradient, with each thread's sums in registers. A multiprocessor can multiply and add
// far more numbers than it can read, so the aim is to use each number that a thread reads many times.
//
// A block computes a tile of the output, `columns` wide and `strips` strips tall; where images are small, it does so
// for several slices. It copies the input under the tile, and the filters, to shared memory. Then each thread sums its
// strip for a few output channels at once: for each input channel and filter column it reads one column of the input
// and one of each filter, and slides the one down the other in registers. With 16 rows, 3 channels and a filter of 6
// rows that is 288 multiply-adds for 12 reads.
//
// Input channels that do not fit in shared memory come in chunks. If they all fit, the block can instead make several
// passes over its tile, each for the next few output channels. Blocks are small, so that while some of a
// multiprocessor's wait for memory, the others compute.

#include "conv2d/direct/tile.cuh"

namespace kiln::detail::conv::direct {
namespace {

/// One warp for each of a multiprocessor's four schedulers.
constexpr int block_threads = 128;
/// Chosen. It leaves threads for at least two strips, which share the rows of input between them.
constexpr int max_tile_columns = 64;
/// The rows of a strip: multiples of 8, so that a strip of an input with a spread of 2 starts on a quad.
constexpr int short_strip = 8, tall_strip = 16;
/// A thread holds its sums, at most 48, and the 40 values that `stage_tile` has in flight. These counts leave it 32
/// registers or more for the rest: 8 + 40 of 80, 24 + 40 of 96, and 48 + 40 of 128.
constexpr int resident_blocks(int sums) { return sums <= 8 ? 6 : sums <= 24 ? 5 : 4; }
/// Tall strips and more passes save instructions but make fewer blocks, so each multiprocessor must keep this many.
/// Chosen: it is one more than the largest count above.
constexpr int wanted_blocks = 7;

/// One column of one filter. The place after the taps carries the output channel's bias.
struct FilterColumn {
  Quad quads[2];
};
static_assert(max_filter_rows < 2 * quad_rows);

/// How the work is cut into blocks. The host fills it in, and every thread reads it.
struct BlockWork {
  Tensors<void> tensors;
  DType dtype;
  Correlation<int> shape;
  TileShape input;
  int columns, strips, slices;  // a block's threads
  int chunk, passes;            // input channels staged at a time; `slices` and `passes` are 1 unless that is all
  int filter_sets;              // the slices of a block share one set if there is one group
  int first_row;                // -1 where that makes each strip of a spread input start on a real row
  int blocks;
  OutputTiles tiles;
  SmallGrid threads, filters;  // [slice][strip][column], and [pass of a set][input channel][column]
  SmallDivider by_passes;

  KILN_HOST_DEVICE int tile_quads() const { return slices * chunk * input.plane_quads(); }
  KILN_HOST_DEVICE int filter_columns(int channels) const {
    return filter_sets * passes * chunk * shape.columns.taps * channels;
  }
};

/// The first input at or after an output's first tap, and the tap that meets it. The spread is 1 or 2.
struct Meeting {
  int in, tap;
};
__device__ __forceinline__ Meeting first_meeting(const Axis<int>& axis, int out) {
  const int place = out * axis.stride - axis.pad, odd = place & (axis.spread - 1);
  return {(place + odd) >> (axis.spread - 1), odd};
}

/// Requests entry `index` of the block's filters, whose order is [set][pass][input channel][column][output channel].
template <int Channels, class T>
__device__ __forceinline__ void load_filter_column(T (&values)[2 * quad_rows], const BlockWork& work,
                                                   const Corner& block, int first_channel, int index) {
  const Correlation<int>& shape = work.shape;
  const auto [pass_of_set, channel, column] = work.filters(index / Channels);
  const auto [set, pass] = work.by_passes(pass_of_set);
  const int group = work.tiles.group_of(block.slice + set);
  const int k = block.channel + pass * Channels + index % Channels, c = first_channel + channel;
  const bool exists = k < shape.out_channels && c < shape.in_channels;
#pragma unroll
  for (int r = 0; r < max_filter_rows; ++r) {
    values[r] = exists && r < shape.rows.taps
                    ? static_cast<const T*>(work.tensors.weight)[shape.tap(group, k, c, r, column)]
                    : T{};
  }
  values[max_filter_rows] = exists && work.tensors.bias != nullptr
                                ? static_cast<const T*>(work.tensors.bias)[group * shape.out_channels + k]
                                : T{};
}

/// Copies one chunk of input channels, and their filters, to shared memory.
template <int Channels, class T>
__device__ __forceinline__ void stage_chunk(Quad* tile, FilterColumn* filters, const BlockWork& work,
                                            const Corner& block, int first_channel, int channels) {
  const Correlation<int>& shape = work.shape;
  const int count = work.filter_columns(Channels);
  int index = static_cast<int>(threadIdx.x);
  T taps[2 * quad_rows] = {};
  // Requested before the tile and stored after it, so that the block waits for both at once.
  if (index < count) load_filter_column<Channels>(taps, work, block, first_channel, index);
  stage_tile(tile, static_cast<const T*>(work.tensors.in), work.input,
             {.first_plane = int64_t{block.slice} * shape.in_channels + first_channel,
              .planes = min(work.slices, shape.slices - block.slice) * channels,
              .top = first_meeting(shape.rows, block.row).in,
              .left = first_meeting(shape.columns, block.column).in});
#pragma unroll 1
  while (index < count) {
    filters[index] = {{widen(taps), widen(taps + quad_rows)}};
    index += static_cast<int>(blockDim.x);
    if (index < count) load_filter_column<Channels>(taps, work, block, first_channel, index);
  }
}

template <int Channels, int Rows>
__device__ __forceinline__ void start_from_bias(float (&sums)[Channels][Rows], const FilterColumn* filters) {
#pragma unroll
  for (int k = 0; k < Channels; ++k) {
#pragma unroll
    for (float& sum : sums[k]) sum = filters[k].quads[max_filter_rows / quad_rows][max_filter_rows % quad_rows];
  }
}

/// The inner loop. A spread input has no row under every second tap: those products are left out at compile time, and
/// a thread skips the columns likewise.
template <int Taps, int Stride, int Spread, int Channels, int Rows>
__device__ __forceinline__ void accumulate(float (&sums)[Channels][Rows], const BlockWork& work, const Quad* pixels,
                                           const FilterColumn* filters, int first_tap, int channels) {
  const Axis<int>& columns = work.shape.columns;
#pragma unroll 1
  for (int c = 0; c < channels; ++c, pixels += work.input.plane_quads(), filters += columns.taps * Channels) {
    const Quad* top = pixels;
#pragma unroll 1
    for (int s = first_tap; s < columns.taps; s += columns.spread, ++top) {
      const Strip<inputs_under(Rows, Taps, Stride, Spread)> in(top, work.input.columns);
#pragma unroll
      for (int k = 0; k < Channels; ++k) {
        const Strip<Taps> filter(filters[s * Channels + k].quads, 1);
#pragma unroll
        for (int r = 0; r < Taps; ++r) {
#pragma unroll
          for (int i = 0; i < Rows; ++i) {
            if ((i * Stride + r) % Spread == 0) sums[k][i] += in[(i * Stride + r) / Spread] * filter[r];
          }
        }
      }
    }
  }
}

/// Picks the inner loop for the filter's height and the vertical stride. All threads take the same one.
template <int Channels, int Rows, class... Args>
__device__ __forceinline__ void accumulate_any(float (&sums)[Channels][Rows], const BlockWork& work, Args... args) {
  const Axis<int>& rows = work.shape.rows;
  with_constant<max_filter_rows>(rows.taps, [&](auto taps) {
    if constexpr (Rows == short_strip) {
      if (rows.stride == 2) return accumulate<taps.value, 2, 1>(sums, work, args...);
    }
    if (rows.spread == 2) return accumulate<taps.value, 1, 2>(sums, work, args...);
    accumulate<taps.value, 1, 1>(sums, work, args...);
  });
}

/// A thread sums `Rows` outputs of one column for each of `Channels` channels. `#pragma unroll 1` keeps a loop a loop.
template <int Channels, int Rows>
__global__ void __launch_bounds__(block_threads, resident_blocks(Channels* Rows))
    correlate_kernel(const __grid_constant__ BlockWork work) {
  extern __shared__ Quad shared[];
  Quad* tile = shared;
  auto* filters = reinterpret_cast<FilterColumn*>(shared + work.tile_quads());
  const Correlation<int>& shape = work.shape;

  // Which outputs are this block's and this thread's, and where their pixels and filters lie in shared memory.
  const Corner place = work.tiles[blockIdx.x];
  const Corner block{place.slice * work.slices, place.channel * work.passes * Channels,
                     work.first_row + place.row * work.strips * Rows, place.column * work.columns};
  const auto [slice, strip, column] = work.threads(threadIdx.x);
  Corner own{block.slice + slice, block.channel, block.row + strip * Rows, block.column + column};
  const bool has_output =
      slice < work.slices && own.slice < shape.slices && own.row < shape.rows.out && own.column < shape.columns.out;

  const Meeting meeting = first_meeting(shape.columns, own.column);
  const int quad = (first_meeting(shape.rows, own.row).in - first_meeting(shape.rows, block.row).in) / quad_rows;
  const Quad* own_pixels = tile + (slice * work.chunk * work.input.quads + quad) * work.input.columns +
                           (meeting.in - first_meeting(shape.columns, block.column).in);
  const int filters_per_pass = work.chunk * shape.columns.taps * Channels;
  const FilterColumn* own_filters = filters + (work.filter_sets > 1 ? slice : 0) * work.passes * filters_per_pass;

  cuda::wait_for_earlier_kernels();
#pragma unroll 1
  for (int pass = 0; pass < work.passes && own.channel < shape.out_channels; ++pass) {
    float sums[Channels][Rows];
#pragma unroll 1
    for (int first_channel = 0; first_channel < shape.in_channels; first_channel += work.chunk) {
      const int channels = min(work.chunk, shape.in_channels - first_channel);
      if (pass == 0) {
        if (first_channel > 0) __syncthreads();
        with_element(work.dtype, [&](auto element) {
          stage_chunk<Channels, decltype(element)>(tile, filters, work, block, first_channel, channels);
        });
        __syncthreads();
      }
      if (!has_output) continue;
      if (first_channel == 0) start_from_bias(sums, own_filters);
      accumulate_any(sums, work, own_pixels, own_filters, meeting.tap, channels);
    }
    if (has_output) {
      with_element(work.dtype, [&](auto element) {
        store_strips(sums, static_cast<decltype(element)*>(work.tensors.out), shape, own);
      });
    }
    own.channel += Channels;
    own_filters += filters_per_pass;
  }
}

/// Chooses the tile's columns and strips: as many as there are threads, in even pieces of the image.
void choose_tile(BlockWork& work, int rows_per_strip) {
  const Axis<int>& rows = work.shape.rows;
  const Axis<int>& columns = work.shape.columns;
  work.first_row = -(rows.pad & (rows.spread - 1));
  work.columns = even_piece(columns.out, max_tile_columns);
  for (int most = block_threads / work.columns;; most /= 2) {
    work.strips = even_piece(ceil_div(rows.out - work.first_row, rows_per_strip), most);
    work.input =
        TileShape(inputs_under(work.strips * rows_per_strip, rows.taps, rows.stride, rows.spread),
                  inputs_under(work.columns, columns.taps, columns.stride, columns.spread), rows.in, columns.in);
    if (work.input.plane_bytes() <= shared_budget * 3 / 4) return;  // a channel's filters take at most 2 KB of the rest
  }
}

/// Spends shared memory on input channels first, then on slices for idle threads, then on passes.
BlockWork block_work(const Call& call, const Correlation<int>& shape, int channels, int rows_per_strip) {
  BlockWork work{};
  work.tensors = tensors_of<void>(call);
  work.dtype = call.output().dtype();
  work.shape = shape;
  choose_tile(work, rows_per_strip);
  const int plane_bytes = work.input.plane_bytes();
  const int filter_bytes = shape.columns.taps * channels * static_cast<int>(sizeof(FilterColumn));
  work.chunk = even_piece(shape.in_channels, shared_budget / (plane_bytes + filter_bytes));
  // With several chunks there is room for neither.
  const int bytes_per_channel = work.chunk == shape.in_channels ? shared_budget / work.chunk : 0;

  work.slices = even_piece(shape.slices, std::min({block_threads / (work.columns * work.strips),
                                                   bytes_per_channel / (plane_bytes + filter_bytes),
                                                   max_extent / (shape.in_channels * work.input.image_pixels())}));
  work.filter_sets = shape.groups > 1 ? work.slices : 1;

  const int across = ceil_div(shape.columns.out, work.columns);
  const int down = ceil_div(shape.rows.out - work.first_row, work.strips * rows_per_strip);
  const int tiles = ceil_div(shape.slices, work.slices) * down * across;
  const int all_passes = ceil_div(shape.out_channels, channels);
  const int passes_that_fit = (bytes_per_channel - work.slices * plane_bytes) / (work.filter_sets * filter_bytes);
  const int passes_to_spare = tiles * all_passes / (wanted_blocks * cuda::multiprocessors(call));
  work.passes = even_piece(all_passes, std::min(passes_that_fit, passes_to_spare));
  const int channel_blocks = ceil_div(all_passes, work.passes);
  work.blocks = tiles * channel_blocks;

  work.tiles = OutputTiles(channel_blocks, down, across, shape.groups);
  work.threads = SmallGrid(work.strips, work.columns);
  work.filters = SmallGrid(work.chunk, shape.columns.taps);
  work.by_passes = SmallDivider(work.passes);
  return work;
}

template <int Channels, int Rows>
void launch_tiles(const Call& call, const BlockWork& work) {
  const unsigned threads = ceil_div(work.columns * work.strips * work.slices, cuda::warp_size) * cuda::warp_size;
  const size_t bytes = work.tile_quads() * sizeof(Quad) + work.filter_columns(Channels) * sizeof(FilterColumn);
  cuda::launch_early(call, correlate_kernel<Channels, Rows>, {static_cast<unsigned>(work.blocks), threads, bytes},
                     work);
}

/// Takes tall strips where they keep to 48 sums, enough blocks remain, and the image is tall enough: rounding its
/// height up to them may compute a quarter more rows than with short ones, a share that is chosen.
template <int Channels>
void launch_best(const Call& call, const Correlation<int>& shape) {
  if constexpr (Channels < 4) {
    const auto rows_computed = [&](int strip) { return int64_t{ceil_div(shape.rows.out, strip)} * strip; };
    if (shape.rows.stride == 1 && 4 * rows_computed(tall_strip) <= 5 * rows_computed(short_strip)) {
      const BlockWork work = block_work(call, shape, Channels, tall_strip);
      if (work.blocks >= wanted_blocks * cuda::multiprocessors(call)) {
        return launch_tiles<Channels, tall_strip>(call, work);
      }
    }
  }
  launch_tiles<Channels, short_strip>(call, block_work(call, shape, Channels, short_strip));
}

}  // namespace

void correlate_tiled(const Call& call) {
  const auto shape = correlation_of<int>(call);
  switch (channels_per_thread(shape.out_channels)) {
    case 1: return launch_best<1>(call, shape);
    case 3: return launch_best<3>(call, shape);
    default: return launch_best<4>(call, shape);
  }
}

}  // namespace kiln::detail::conv::direct
