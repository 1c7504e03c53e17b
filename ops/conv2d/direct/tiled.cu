// The register-tiled forward pass and input gradient.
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
#include "kiln/detail/early_launch.cuh"

namespace kiln::detail::direct {
namespace {

constexpr int block_threads = 128;
constexpr int max_tile_columns = 64;
constexpr int short_strip = 8, tall_strip = 16;  // multiples of 8, so that a strip of a spread input starts on a quad
/// The blocks that must fit in a multiprocessor, which bounds a thread's registers.
constexpr int resident_blocks(int sums_per_thread) {
  if (sums_per_thread <= 8) return 6;
  if (sums_per_thread <= 24) return 5;
  return sums_per_thread <= 48 ? 4 : 3;
}
/// Tall strips and more passes save instructions but make fewer blocks: each multiprocessor must keep this many.
constexpr int wanted_blocks = 7;

/// One column of one filter. The place after the taps carries the output channel's bias.
struct FilterColumn {
  Quad quads[2];
};
static_assert(max_filter_rows < 2 * quad_rows);

struct Plan {
  const void* in;
  const void* weight;
  const void* bias;
  void* out;
  DType dtype;
  Correlation<int> shape;
  TileShape input;
  int columns, strips, slices;  // a block's threads
  int chunk, passes;            // input channels staged at a time; `slices` and `passes` are 1 unless that is all
  int filter_sets;              // the slices of a block share one set if there is one group
  int first_row;                // -1 where that makes each strip of a spread input start on a real row
  int blocks;
  cuda::Divider by_channel_blocks, by_tiles_across, by_tiles_down, by_groups;
  SmallDivider by_columns, by_strips, by_filter_columns, by_chunk, by_passes;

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
__device__ __forceinline__ void load_filter_column(T (&values)[2 * quad_rows], const Plan& plan, const Corner& block,
                                                   int first_channel, int index) {
  const Correlation<int>& shape = plan.shape;
  const auto [filter, column] = plan.by_filter_columns(index / Channels);
  const auto [pass_of_set, channel] = plan.by_chunk(filter);
  const auto [set, pass] = plan.by_passes(pass_of_set);
  const int group = split(block.slice + set, plan.by_groups).remainder;
  const int k = block.channel + pass * Channels + index % Channels, c = first_channel + channel;
  const bool exists = k < shape.out_channels && c < shape.in_channels;
#pragma unroll
  for (int r = 0; r < max_filter_rows; ++r) {
    values[r] =
        exists && r < shape.rows.taps ? static_cast<const T*>(plan.weight)[shape.tap(group, k, c, r, column)] : T{};
  }
  values[max_filter_rows] =
      exists && plan.bias != nullptr ? static_cast<const T*>(plan.bias)[group * shape.out_channels + k] : T{};
}

/// Copies one chunk of input channels, and their filters, to shared memory.
template <int Channels, class T>
__device__ __forceinline__ void stage_chunk(Quad* tile, FilterColumn* filters, const Plan& plan, const Corner& block,
                                            int first_channel, int channels) {
  const Correlation<int>& shape = plan.shape;
  const int count = plan.filter_columns(Channels);
  int index = static_cast<int>(threadIdx.x);
  T taps[2 * quad_rows] = {};
  // Requested before the tile and stored after it, so that the block waits for both at once.
  if (index < count) load_filter_column<Channels>(taps, plan, block, first_channel, index);
  stage_tile(tile, static_cast<const T*>(plan.in), plan.input,
             {.first_plane = int64_t{block.slice} * shape.in_channels + first_channel,
              .planes = min(plan.slices, shape.slices - block.slice) * channels,
              .top = first_meeting(shape.rows, block.row).in,
              .left = first_meeting(shape.columns, block.column).in});
#pragma unroll 1
  while (index < count) {
    filters[index] = {{widen(taps), widen(taps + quad_rows)}};
    index += static_cast<int>(blockDim.x);
    if (index < count) load_filter_column<Channels>(taps, plan, block, first_channel, index);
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
__device__ __forceinline__ void accumulate(float (&sums)[Channels][Rows], const Plan& plan, const Quad* pixels,
                                           const FilterColumn* filters, int first_tap, int channels) {
  const Axis<int>& columns = plan.shape.columns;
#pragma unroll 1
  for (int c = 0; c < channels; ++c, pixels += plan.input.plane_quads(), filters += columns.taps * Channels) {
    const Quad* top = pixels;
#pragma unroll 1
    for (int s = first_tap; s < columns.taps; s += columns.spread, ++top) {
      const Strip<inputs_under(Rows, Taps, Stride, Spread)> in(top, plan.input.columns);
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
__device__ __forceinline__ void accumulate_any(float (&sums)[Channels][Rows], const Plan& plan, Args... args) {
  const Axis<int>& rows = plan.shape.rows;
  with_constant<max_filter_rows>(rows.taps, [&](auto taps) {
    if constexpr (Rows == short_strip) {
      if (rows.stride == 2) return accumulate<taps.value, 2, 1>(sums, plan, args...);
    }
    if (rows.spread == 2) return accumulate<taps.value, 1, 2>(sums, plan, args...);
    accumulate<taps.value, 1, 1>(sums, plan, args...);
  });
}

template <int Channels, int Rows>
__global__ void __launch_bounds__(block_threads, resident_blocks(Channels* Rows))
    correlate_kernel(const __grid_constant__ Plan plan) {
  extern __shared__ Quad shared[];
  Quad* tile = shared;
  auto* filters = reinterpret_cast<FilterColumn*>(shared + plan.tile_quads());
  const Correlation<int>& shape = plan.shape;

  // Blocks that read the same pixels have neighbouring numbers, so they run together and meet in the L2 cache.
  const auto [tile_number, channel_block] = split(blockIdx.x, plan.by_channel_blocks);
  const auto [tile_line, tile_x] = split(tile_number, plan.by_tiles_across);
  const auto [slice_block, tile_y] = split(tile_line, plan.by_tiles_down);
  const Corner block{slice_block * plan.slices, channel_block * plan.passes * Channels,
                     plan.first_row + tile_y * plan.strips * Rows, tile_x * plan.columns};

  const auto [line, column] = plan.by_columns(threadIdx.x);
  const auto [slice, strip] = plan.by_strips(line);
  Corner own{block.slice + slice, block.channel, block.row + strip * Rows, block.column + column};
  const bool has_output =
      slice < plan.slices && own.slice < shape.slices && own.row < shape.rows.out && own.column < shape.columns.out;

  const Meeting meeting = first_meeting(shape.columns, own.column);
  const int quad = (first_meeting(shape.rows, own.row).in - first_meeting(shape.rows, block.row).in) / quad_rows;
  const Quad* own_pixels = tile + (slice * plan.chunk * plan.input.quads + quad) * plan.input.columns +
                           (meeting.in - first_meeting(shape.columns, block.column).in);
  const int filters_per_pass = plan.chunk * shape.columns.taps * Channels;
  const FilterColumn* own_filters = filters + (plan.filter_sets > 1 ? slice : 0) * plan.passes * filters_per_pass;

  cuda::wait_for_earlier_kernels();
#pragma unroll 1
  for (int pass = 0; pass < plan.passes && own.channel < shape.out_channels; ++pass) {
    float sums[Channels][Rows];
#pragma unroll 1
    for (int first_channel = 0; first_channel < shape.in_channels; first_channel += plan.chunk) {
      const int channels = min(plan.chunk, shape.in_channels - first_channel);
      if (pass == 0) {
        if (first_channel > 0) __syncthreads();
        with_element(plan.dtype, [&](auto element) {
          stage_chunk<Channels, decltype(element)>(tile, filters, plan, block, first_channel, channels);
        });
        __syncthreads();
      }
      if (!has_output) continue;
      if (first_channel == 0) start_from_bias(sums, own_filters);
      accumulate_any(sums, plan, own_pixels, own_filters, meeting.tap, channels);
    }
    if (has_output) {
      with_element(plan.dtype,
                   [&](auto element) { store_strips(sums, static_cast<decltype(element)*>(plan.out), shape, own); });
    }
    own.channel += Channels;
    own_filters += filters_per_pass;
  }
}

/// Chooses the tile's columns and strips: as many as there are threads, in even pieces of the image.
void choose_tile(Plan& plan, int rows_per_strip) {
  const Axis<int>& rows = plan.shape.rows;
  const Axis<int>& columns = plan.shape.columns;
  plan.first_row = -(rows.pad & (rows.spread - 1));
  plan.columns = even_piece(columns.out, max_tile_columns);
  for (int most = block_threads / plan.columns;; most /= 2) {
    plan.strips = even_piece(ceil_div(rows.out - plan.first_row, rows_per_strip), most);
    plan.input =
        TileShape(inputs_under(plan.strips * rows_per_strip, rows.taps, rows.stride, rows.spread),
                  inputs_under(plan.columns, columns.taps, columns.stride, columns.spread), rows.in, columns.in);
    if (plan.input.plane_bytes() <= shared_budget * 3 / 4) return;
  }
}

/// Spends shared memory on input channels first, then on slices for idle threads, then on passes.
Plan plan_for(const Call& call, const Correlation<int>& shape, int channels, int rows_per_strip) {
  Plan plan{};
  plan.shape = shape;
  choose_tile(plan, rows_per_strip);
  const int plane_bytes = plan.input.plane_bytes();
  const int filter_bytes = shape.columns.taps * channels * static_cast<int>(sizeof(FilterColumn));
  plan.chunk = even_piece(shape.in_channels, shared_budget / (plane_bytes + filter_bytes));
  // With several chunks there is room for neither.
  const int bytes_per_channel = plan.chunk == shape.in_channels ? shared_budget / plan.chunk : 0;

  plan.slices = even_piece(shape.slices, std::min({block_threads / (plan.columns * plan.strips),
                                                   bytes_per_channel / (plane_bytes + filter_bytes),
                                                   max_extent / (shape.in_channels * plan.input.image_pixels())}));
  plan.filter_sets = shape.groups > 1 ? plan.slices : 1;

  const int across = ceil_div(shape.columns.out, plan.columns);
  const int down = ceil_div(shape.rows.out - plan.first_row, plan.strips * rows_per_strip);
  const int tiles = ceil_div(shape.slices, plan.slices) * down * across;
  const int all_passes = ceil_div(shape.out_channels, channels);
  const int passes_that_fit = (bytes_per_channel - plan.slices * plane_bytes) / (plan.filter_sets * filter_bytes);
  const int passes_to_spare = tiles * all_passes / (wanted_blocks * cuda::multiprocessors(call));
  plan.passes = even_piece(all_passes, std::min(passes_that_fit, passes_to_spare));
  const int channel_blocks = ceil_div(all_passes, plan.passes);
  plan.blocks = tiles * channel_blocks;

  plan.by_channel_blocks = cuda::Divider(channel_blocks);
  plan.by_tiles_across = cuda::Divider(across);
  plan.by_tiles_down = cuda::Divider(down);
  plan.by_columns = SmallDivider(plan.columns);
  plan.by_strips = SmallDivider(plan.strips);
  plan.by_filter_columns = SmallDivider(shape.columns.taps);
  plan.by_chunk = SmallDivider(plan.chunk);
  plan.by_passes = SmallDivider(plan.passes);
  plan.by_groups = cuda::Divider(shape.groups);
  return plan;
}

template <int Channels, int Rows>
void launch_tiles(const Call& call, Plan plan) {
  plan.in = call.input(0).raw_data();
  plan.weight = call.input(1).raw_data();
  plan.bias = call.has_input(2) ? call.input(2).raw_data() : nullptr;
  plan.out = call.output().raw_data();
  plan.dtype = call.output().dtype();
  const unsigned threads = ceil_div(plan.columns * plan.strips * plan.slices, cuda::warp_size) * cuda::warp_size;
  const size_t bytes = plan.tile_quads() * sizeof(Quad) + plan.filter_columns(Channels) * sizeof(FilterColumn);
  cuda::launch_early(call, correlate_kernel<Channels, Rows>, {static_cast<unsigned>(plan.blocks), threads, bytes},
                     plan);
}

/// Takes tall strips where the registers allow them, the image is tall enough to fill them, and enough blocks remain.
template <int Channels>
void launch_best(const Call& call, const Correlation<int>& shape) {
  if constexpr (Channels < 4) {
    const auto rows_computed = [&](int strip) { return int64_t{ceil_div(shape.rows.out, strip)} * strip; };
    if (shape.rows.stride == 1 && 4 * rows_computed(tall_strip) <= 5 * rows_computed(short_strip)) {
      const Plan plan = plan_for(call, shape, Channels, tall_strip);
      if (plan.blocks >= wanted_blocks * cuda::multiprocessors(call)) {
        return launch_tiles<Channels, tall_strip>(call, plan);
      }
    }
  }
  launch_tiles<Channels, short_strip>(call, plan_for(call, shape, Channels, short_strip));
}

}  // namespace

void correlate_tiled(const Call& call, Direction direction) {
  const auto shape = correlation_of<int>(geometry_of(call), direction);
  switch (channels_per_thread(shape.out_channels)) {
    case 1: return launch_best<1>(call, shape);
    case 3: return launch_best<3>(call, shape);
    default: return launch_best<4>(call, shape);
  }
}

}  // namespace kiln::detail::direct
