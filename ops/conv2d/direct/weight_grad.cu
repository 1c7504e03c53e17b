// The register-tiled weight gradient.
//
// A role is one filter column of one input channel, for a few output channels: few enough sums to stay in registers
// from the first pixel to the last. A block has the roles of some channels of one group, with 8 to 32 neighbouring
// lanes for each. It copies a tile of dy, and the tile of x under it, to shared memory. The lanes of a role share out
// the tile's strips; for each they read a column of x and one of each dy channel, and slide the one down the other.
//
// A block takes every `parts`-th tile of the batch. Only at the end does each role add up its lanes, by shuffles, and
// write its piece of the block's part. Nothing is atomic, so the order of every sum is fixed.

#include "conv2d/direct/tile.cuh"
#include "kiln/detail/early_launch.cuh"

namespace kiln::detail::direct {
namespace {

constexpr int max_block_threads = 320;
constexpr int resident_threads = 2 * max_block_threads;  // in a multiprocessor, which bounds a thread's registers
constexpr int max_tile_columns = 128;
constexpr int strip_rows = 8;
/// Shared memory serves 16-byte reads 8 lanes at a time, so with fewer for a role, two roles could meet in a bank.
constexpr int min_lanes = 8;
/// A block's input channels, and its sets of output channels. More would leave room only for a narrow tile.
constexpr int max_in_channels = 4, max_channel_sets = 8;
constexpr int max_roles = max_block_threads / min_lanes;
static_assert(max_filter_columns <= max_roles);

struct Plan {
  const void* x;
  const void* dy;
  float* out;
  DType dtype;
  Correlation<int> shape;
  TileShape x_tile, dy_tile;
  int in_channels, channel_sets;  // a block's roles, with the filter's columns
  int lanes, threads;
  int tiles, parts, blocks_per_part;
  cuda::Divider by_out_blocks, by_in_blocks, by_tiles_across, by_tiles_down;
  SmallDivider by_lanes, by_filter_columns, by_in_channels;

  KILN_HOST_DEVICE int x_quads() const { return in_channels * x_tile.plane_quads(); }
  int shared_bytes(int channels) const {
    return in_channels * x_tile.plane_bytes() + channel_sets * channels * dy_tile.plane_bytes();
  }
};

/// Adds one strip's products. Rows of dy beyond the image are skipped, since zero times an infinite x is not zero.
template <int Taps, int Stride, bool IsWhole, int Channels>
__device__ __forceinline__ void add_strip(float (&sums)[Channels][max_filter_rows], const Plan& plan, const Quad* x_top,
                                          const Quad* dy_top, int rows) {
  const Strip<inputs_under(strip_rows, Taps, Stride)> x(x_top, plan.x_tile.columns);
#pragma unroll
  for (int k = 0; k < Channels; ++k) {
    const Strip<strip_rows> dy(dy_top + k * plan.dy_tile.plane_quads(), plan.dy_tile.columns);
#pragma unroll
    for (int i = 0; i < strip_rows; ++i) {
#pragma unroll
      for (int r = 0; r < Taps; ++r) {
        if (IsWhole || i < rows) sums[k][r] += x[i * Stride + r] * dy[i];
      }
    }
  }
}

/// Adds a lane's share of a tile, of which `rows` by `columns` pixels lie inside dy.
template <int Taps, int Stride, int Channels>
__device__ __forceinline__ void add_tile(float (&sums)[Channels][max_filter_rows], const Plan& plan, const Quad* x,
                                         const Quad* dy, int lane, int rows, int columns) {
  constexpr int strip_quads = strip_rows / quad_rows;
#pragma unroll 1
  for (; rows > 0; rows -= strip_rows) {
#pragma unroll 1
    for (int column = lane; column < columns; column += plan.lanes) {
      const Quad* x_top = x + column * plan.shape.columns.stride;
      if (rows >= strip_rows) {
        add_strip<Taps, Stride, true>(sums, plan, x_top, dy + column, rows);
      } else {
        add_strip<Taps, Stride, false>(sums, plan, x_top, dy + column, rows);
      }
    }
    x += strip_quads * Stride * plan.x_tile.columns;
    dy += strip_quads * plan.dy_tile.columns;
  }
}

template <int Channels>
__global__ void __launch_bounds__(max_block_threads, resident_threads / max_block_threads)
    weight_grad_kernel(const __grid_constant__ Plan plan) {
  extern __shared__ Quad shared[];
  Quad* x_tile = shared;
  Quad* dy_tile = shared + plan.x_quads();
  const Correlation<int>& shape = plan.shape;

  const auto [in_block_of_group, out_block] = split(blockIdx.x, plan.by_out_blocks);
  const auto [group, in_block] = split(in_block_of_group, plan.by_in_blocks);
  const int first_c = in_block * plan.in_channels, first_k = out_block * plan.channel_sets * Channels;
  const int x_planes = min(plan.in_channels, shape.in_channels - first_c);
  const int dy_planes = min(plan.channel_sets * Channels, shape.out_channels - first_k);

  const auto [role, lane] = plan.by_lanes(threadIdx.x);
  const auto [filter, s] = plan.by_filter_columns(role);
  const auto [set, c] = plan.by_in_channels(filter);
  const bool has_role = c < x_planes && set * Channels < dy_planes;
  const Quad* own_x = x_tile + c * plan.x_tile.plane_quads() + s;
  const Quad* own_dy = dy_tile + set * Channels * plan.dy_tile.plane_quads();

  float sums[Channels][max_filter_rows] = {};
  cuda::wait_for_earlier_kernels();
#pragma unroll 1
  for (int tile = static_cast<int>(blockIdx.y); tile < plan.tiles; tile += plan.parts) {
    const auto [tile_line, tile_x] = split(tile, plan.by_tiles_across);
    const auto [image, tile_y] = split(tile_line, plan.by_tiles_down);
    const int64_t slice = image * shape.groups + group;
    const int tile_rows = plan.dy_tile.quads * quad_rows;
    const int top = tile_y * tile_rows, left = tile_x * plan.dy_tile.columns;
    const TilePlace of_x{slice * shape.in_channels + first_c, x_planes, top * shape.rows.stride - shape.rows.pad,
                         left * shape.columns.stride - shape.columns.pad};
    const TilePlace of_dy{slice * shape.out_channels + first_k, dy_planes, top, left};
    with_element(plan.dtype, [&](auto element) {
      using T = decltype(element);
      stage_tile(x_tile, static_cast<const T*>(plan.x), plan.x_tile, of_x);
      stage_tile(dy_tile, static_cast<const T*>(plan.dy), plan.dy_tile, of_dy);
    });
    __syncthreads();
    if (has_role) {
      const int rows = min(tile_rows, shape.rows.out - top),
                columns = min(plan.dy_tile.columns, shape.columns.out - left);
      with_constant<max_filter_rows>(shape.rows.taps, [&](auto taps) {
        if (shape.rows.stride == 2) return add_tile<taps.value, 2>(sums, plan, own_x, own_dy, lane, rows, columns);
        add_tile<taps.value, 1>(sums, plan, own_x, own_dy, lane, rows, columns);
      });
    }
    __syncthreads();
  }

  // Where the last set is short of channels, its other sums came from planes that were never filled, and are dropped.
  float* part = plan.out + int64_t{blockIdx.y} * shape.groups * shape.group_weights();
#pragma unroll
  for (int r = 0; r < max_filter_rows; ++r) {
    if (r >= shape.rows.taps) break;
#pragma unroll
    for (int i = 0; i < Channels; ++i) {
      const float sum = cuda::warp_reduce(sums[i][r], cuda::Plus{}, plan.lanes);
      const int k = set * Channels + i;
      if (has_role && lane == 0 && k < dy_planes) part[shape.tap(group, first_k + k, first_c + c, r, s)] = sum;
    }
  }
}

/// Gives a block as many roles as it has room for, then each role as many lanes as the image's width can use.
void choose_roles(Plan& plan, int channels) {
  const Correlation<int>& shape = plan.shape;
  const int filters = max_roles / shape.columns.taps;
  plan.in_channels = even_piece(shape.in_channels, std::min(filters, max_in_channels));
  plan.channel_sets =
      even_piece(ceil_div(shape.out_channels, channels), std::min(filters / plan.in_channels, max_channel_sets));
  const int roles = plan.channel_sets * plan.in_channels * shape.columns.taps;
  plan.lanes = min_lanes;
  while (plan.lanes < std::min(cuda::warp_size, shape.columns.out) && 2 * plan.lanes * roles <= max_block_threads) {
    plan.lanes *= 2;
  }
  plan.threads = ceil_div(roles * plan.lanes, cuda::warp_size) * cuda::warp_size;
}

void set_tile(Plan& plan, int strips, int columns) {
  const Axis<int>& down = plan.shape.rows;
  const Axis<int>& across = plan.shape.columns;
  const int rows = strips * strip_rows;
  plan.dy_tile = TileShape(rows, columns, down.out, across.out);
  plan.x_tile = TileShape(inputs_under(rows, down.taps, down.stride), inputs_under(columns, across.taps, across.stride),
                          down.in, across.in);
}

/// Takes the widest tile of one strip that fits in shared memory, then makes it as tall as fits.
void choose_tile(const Call& call, Plan& plan, int channels) {
  // A wide image gains more from large tiles than from a third and fourth block on a multiprocessor.
  const bool is_wide = plan.shape.columns.out > max_tile_columns / 2 && blocks_that_fit(call, 2 * shared_budget) >= 2;
  const int budget = is_wide ? 2 * shared_budget : shared_budget;
  const auto fits = [&](int strips, int columns) {
    set_tile(plan, strips, columns);
    return plan.shared_bytes(channels) <= budget;
  };
  int most_columns = max_tile_columns;
  while (!fits(1, even_piece(plan.shape.columns.out, most_columns))) most_columns /= 2;
  const int columns = plan.dy_tile.columns, all_strips = ceil_div(plan.shape.rows.out, strip_rows);
  int most_strips = 1;
  while (most_strips < all_strips && fits(most_strips + 1, columns)) ++most_strips;
  set_tile(plan, even_piece(all_strips, most_strips), columns);
}

/// All but the tensors, which a call does not have yet when it is asked for its scratch.
Plan plan_for(const Call& call) {
  const ConvGeometry geometry = geometry_of(call);
  Plan plan{};
  plan.shape = correlation_of<int>(geometry, Direction::forward);
  const Correlation<int>& shape = plan.shape;
  const int channels = channels_per_thread(shape.out_channels);
  choose_roles(plan, channels);
  choose_tile(call, plan, channels);

  const int across = ceil_div(shape.columns.out, plan.dy_tile.columns);
  const int down = ceil_div(shape.rows.out, plan.dy_tile.quads * quad_rows);
  const int in_blocks = ceil_div(shape.in_channels, plan.in_channels);
  const int out_blocks = ceil_div(shape.out_channels, plan.channel_sets * channels);
  plan.tiles = static_cast<int>(geometry.batch) * down * across;
  plan.blocks_per_part = shape.groups * in_blocks * out_blocks;

  // As many parts as make one wave of blocks, so that all start together and end together.
  const int resident = std::min(resident_threads / plan.threads, blocks_that_fit(call, plan.shared_bytes(channels)));
  const int most_parts = std::max(resident * cuda::multiprocessors(call) / plan.blocks_per_part, 1);
  plan.parts = ceil_div(plan.tiles, ceil_div(plan.tiles, most_parts));

  plan.by_out_blocks = cuda::Divider(out_blocks);
  plan.by_in_blocks = cuda::Divider(in_blocks);
  plan.by_tiles_across = cuda::Divider(across);
  plan.by_tiles_down = cuda::Divider(down);
  plan.by_lanes = SmallDivider(plan.lanes);
  plan.by_filter_columns = SmallDivider(shape.columns.taps);
  plan.by_in_channels = SmallDivider(plan.in_channels);
  return plan;
}

}  // namespace

int tiled_weight_grad_parts(const Call& call) { return plan_for(call).parts; }

void weight_grad_tiled(const Call& call) {
  Plan plan = plan_for(call);
  plan.x = call.input(0).raw_data();
  plan.dy = call.input(1).raw_data();
  plan.out = call.scratch<float>();
  plan.dtype = call.output().dtype();
  const int channels = channels_per_thread(plan.shape.out_channels);
  const auto kernel = channels == 1   ? weight_grad_kernel<1>
                      : channels == 3 ? weight_grad_kernel<3>
                                      : weight_grad_kernel<4>;
  const cuda::LaunchShape launch{dim3(plan.blocks_per_part, plan.parts), dim3(plan.threads),
                                 static_cast<size_t>(plan.shared_bytes(channels))};
  cuda::launch_early(call, kernel, launch, plan);
}

}  // namespace kiln::detail::direct
