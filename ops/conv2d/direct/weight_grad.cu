// The weight gradient: for each weight, the sum over all pixels of dy times the pixel of x that the weight met. There
// are few sums and they are long, so the threads share out the pixels as well as the weights.
//
// A role is one filter column of one input channel, for a few output channels: few enough sums to stay in registers
// from the first pixel to the last. A block has the roles of some channels of one group, with 8 to 32 neighbouring
// lanes for each. It copies a tile of dy, and the tile of x under it, to shared memory. The lanes of a role share out
// the tile's strips; for each they read a column of x and one of each dy channel, and slide the one down the other.
//
// A block takes every `parts`-th tile of the batch. Only at the end does each role add up its lanes, by shuffles, and
// write its piece of the block's part. Nothing is atomic, so the order of every sum is fixed.

#include "conv2d/direct/tile.cuh"

namespace kiln::detail::conv::direct {
namespace {

/// 640 resident threads may have 96 registers each: for up to 28 sums, the 40 values that `stage_tile` has in flight,
/// and addresses. They are two blocks, so that one can compute while the other copies.
constexpr int max_block_threads = 320, resident_threads = 2 * max_block_threads;
constexpr int max_grad_columns = 128;  // of a tile; chosen: four for each lane of a whole warp
/// Two quads. With 7 taps and 4 channels, a lane then does 224 multiply-adds for 12 reads.
constexpr int strip_rows = 8;
/// Shared memory serves 16-byte reads 8 lanes at a time, so with fewer for a role, two roles could meet in a bank.
constexpr int min_lanes = 8;
/// A block's input channels, and its sets of output channels. Chosen: more would leave room only for a narrow tile.
constexpr int max_in_channels = 4, max_channel_sets = 8;
constexpr int max_roles = max_block_threads / min_lanes;
static_assert(max_filter_columns <= max_roles);

/// How the work is cut into blocks and roles. The host fills it in, and every thread reads it.
struct RoleWork {
  const void *x, *dy;
  float* out;
  DType dtype;
  Correlation<int> shape;
  TileShape x_tile, dy_tile;
  int in_channels, channel_sets;  // a block's roles, with the filter's columns
  int lanes, threads;
  int tiles, parts, blocks_per_part;
  Grid blocks, places;  // [group][input channels][output channels], and the tiles' [image][row][column]
  SmallDivider by_lanes;
  SmallGrid roles;  // [set][input channel][filter column]

  KILN_HOST_DEVICE int x_quads() const { return in_channels * x_tile.plane_quads(); }
  int shared_bytes(int channels) const {
    return in_channels * x_tile.plane_bytes() + channel_sets * channels * dy_tile.plane_bytes();
  }
};

/// Adds one strip's products. Rows of dy beyond the image are skipped, since zero times an infinite x is not zero.
template <int Taps, int Stride, bool IsWhole, int Channels>
__device__ __forceinline__ void add_strip(float (&sums)[Channels][max_filter_rows], const RoleWork& work,
                                          const Quad* x_top, const Quad* dy_top, int rows) {
  const Strip<inputs_under(strip_rows, Taps, Stride)> x(x_top, work.x_tile.columns);
#pragma unroll
  for (int k = 0; k < Channels; ++k) {
    const Strip<strip_rows> dy(dy_top + k * work.dy_tile.plane_quads(), work.dy_tile.columns);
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
__device__ __forceinline__ void add_tile(float (&sums)[Channels][max_filter_rows], const RoleWork& work, const Quad* x,
                                         const Quad* dy, int lane, int rows, int columns) {
  constexpr int strip_quads = strip_rows / quad_rows;
#pragma unroll 1
  for (; rows > 0; rows -= strip_rows) {
#pragma unroll 1
    for (int column = lane; column < columns; column += work.lanes) {
      const Quad* x_top = x + column * work.shape.columns.stride;
      if (rows >= strip_rows) {
        add_strip<Taps, Stride, true>(sums, work, x_top, dy + column, rows);
      } else {
        add_strip<Taps, Stride, false>(sums, work, x_top, dy + column, rows);
      }
    }
    x += strip_quads * Stride * work.x_tile.columns;
    dy += strip_quads * work.dy_tile.columns;
  }
}

template <int Channels>
__global__ void __launch_bounds__(max_block_threads, resident_threads / max_block_threads)
    weight_grad_kernel(const __grid_constant__ RoleWork work) {
  extern __shared__ Quad shared[];
  Quad* x_tile = shared;
  Quad* dy_tile = shared + work.x_quads();
  const Correlation<int>& shape = work.shape;

  const auto [group, in_block, out_block] = split(blockIdx.x, work.blocks);
  const int first_c = in_block * work.in_channels, first_k = out_block * work.channel_sets * Channels;
  const int x_planes = min(work.in_channels, shape.in_channels - first_c);
  const int dy_planes = min(work.channel_sets * Channels, shape.out_channels - first_k);

  const auto [role, lane] = work.by_lanes(threadIdx.x);
  const auto [set, c, s] = work.roles(role);
  const bool has_role = c < x_planes && set * Channels < dy_planes;
  const Quad* own_x = x_tile + c * work.x_tile.plane_quads() + s;
  const Quad* own_dy = dy_tile + set * Channels * work.dy_tile.plane_quads();

  float sums[Channels][max_filter_rows] = {};
  cuda::wait_for_earlier_kernels();
#pragma unroll 1
  for (int tile = static_cast<int>(blockIdx.y); tile < work.tiles; tile += work.parts) {
    const auto [image, tile_y, tile_x] = split(tile, work.places);
    const int64_t slice = image * shape.groups + group;
    const int tile_rows = work.dy_tile.quads * quad_rows;
    const int top = tile_y * tile_rows, left = tile_x * work.dy_tile.columns;
    const TilePlace of_x{slice * shape.in_channels + first_c, x_planes, top * shape.rows.stride - shape.rows.pad,
                         left * shape.columns.stride - shape.columns.pad};
    const TilePlace of_dy{slice * shape.out_channels + first_k, dy_planes, top, left};
    with_element(work.dtype, [&](auto element) {
      using T = decltype(element);
      stage_tile(x_tile, static_cast<const T*>(work.x), work.x_tile, of_x);
      stage_tile(dy_tile, static_cast<const T*>(work.dy), work.dy_tile, of_dy);
    });
    __syncthreads();
    if (has_role) {
      const int rows = min(tile_rows, shape.rows.out - top),
                columns = min(work.dy_tile.columns, shape.columns.out - left);
      with_constant<max_filter_rows>(shape.rows.taps, [&](auto taps) {
        if (shape.rows.stride == 2) return add_tile<taps.value, 2>(sums, work, own_x, own_dy, lane, rows, columns);
        add_tile<taps.value, 1>(sums, work, own_x, own_dy, lane, rows, columns);
      });
    }
    __syncthreads();
  }

  // Where the last set is short of channels, its other sums came from planes that were never filled, and are dropped.
  float* part = work.out + int64_t{blockIdx.y} * shape.groups * shape.group_weights();
#pragma unroll
  for (int r = 0; r < max_filter_rows; ++r) {
    if (r >= shape.rows.taps) break;
#pragma unroll
    for (int i = 0; i < Channels; ++i) {
      const float sum = cuda::warp_reduce(sums[i][r], cuda::Plus{}, work.lanes);
      const int k = set * Channels + i;
      if (has_role && lane == 0 && k < dy_planes) part[shape.tap(group, first_k + k, first_c + c, r, s)] = sum;
    }
  }
}

/// Gives a block as many roles as it has room for, then each role as many lanes as the image's width can use.
void choose_roles(RoleWork& work, int channels) {
  const Correlation<int>& shape = work.shape;
  const int filters = max_roles / shape.columns.taps;
  work.in_channels = even_piece(shape.in_channels, std::min(filters, max_in_channels));
  work.channel_sets =
      even_piece(ceil_div(shape.out_channels, channels), std::min(filters / work.in_channels, max_channel_sets));
  const int roles = work.channel_sets * work.in_channels * shape.columns.taps;
  work.lanes = min_lanes;
  while (work.lanes < std::min(cuda::warp_size, shape.columns.out) && 2 * work.lanes * roles <= max_block_threads) {
    work.lanes *= 2;
  }
  work.threads = ceil_div(roles * work.lanes, cuda::warp_size) * cuda::warp_size;
}

void set_tile(RoleWork& work, int strips, int columns) {
  const Axis<int>& down = work.shape.rows;
  const Axis<int>& across = work.shape.columns;
  const int rows = strips * strip_rows;
  work.dy_tile = TileShape(rows, columns, down.out, across.out);
  work.x_tile = TileShape(inputs_under(rows, down.taps, down.stride), inputs_under(columns, across.taps, across.stride),
                          down.in, across.in);
}

/// How many blocks with this much shared memory a multiprocessor holds.
int blocks_that_fit(const Call& call, size_t shared_bytes) {
  constexpr size_t reserved_bytes = 1024;  // what the driver takes for each block
  return static_cast<int>((gpu::properties(call.device()).max_shared_bytes + reserved_bytes) /
                          (shared_bytes + reserved_bytes));
}

/// Takes the widest tile of one strip that fits in shared memory, then makes it as tall as fits.
void choose_grad_tile(const Call& call, RoleWork& work, int channels) {
  // A wide image gains more from large tiles than from a third and fourth block on a multiprocessor.
  const bool is_wide = work.shape.columns.out > max_grad_columns / 2 && blocks_that_fit(call, 2 * shared_budget) >= 2;
  const int budget = is_wide ? 2 * shared_budget : shared_budget;
  const auto fits = [&](int strips, int columns) {
    set_tile(work, strips, columns);
    return work.shared_bytes(channels) <= budget;
  };
  int most_columns = max_grad_columns;
  while (!fits(1, even_piece(work.shape.columns.out, most_columns))) most_columns /= 2;
  const int columns = work.dy_tile.columns, all_strips = ceil_div(work.shape.rows.out, strip_rows);
  int most_strips = 1;
  while (most_strips < all_strips && fits(most_strips + 1, columns)) ++most_strips;
  set_tile(work, even_piece(all_strips, most_strips), columns);
}

/// All but the tensors, which a call does not have yet when it is asked for its scratch.
RoleWork role_work(const Call& call) {
  RoleWork work{};
  work.shape = correlation_of<int>(call);
  const Correlation<int>& shape = work.shape;
  const int channels = channels_per_thread(shape.out_channels);
  choose_roles(work, channels);
  choose_grad_tile(call, work, channels);

  const int across = ceil_div(shape.columns.out, work.dy_tile.columns);
  const int down = ceil_div(shape.rows.out, work.dy_tile.quads * quad_rows);
  const int in_blocks = ceil_div(shape.in_channels, work.in_channels);
  const int out_blocks = ceil_div(shape.out_channels, work.channel_sets * channels);
  work.tiles = shape.slices / shape.groups * down * across;
  work.blocks_per_part = shape.groups * in_blocks * out_blocks;

  // As many parts as make one wave of blocks, so that all start together and end together.
  const int resident = std::min(resident_threads / work.threads, blocks_that_fit(call, work.shared_bytes(channels)));
  work.parts = even_piece(work.tiles, resident * cuda::multiprocessors(call) / work.blocks_per_part);

  work.blocks = Grid(in_blocks, out_blocks);
  work.places = Grid(down, across);
  work.by_lanes = SmallDivider(work.lanes);
  work.roles = SmallGrid(work.in_channels, shape.columns.taps);
  return work;
}

}  // namespace

int tiled_weight_grad_parts(const Call& call) { return role_work(call).parts; }

void weight_grad_tiled(const Call& call) {
  RoleWork work = role_work(call);
  work.x = call.input(0).raw_data();
  work.dy = call.input(1).raw_data();
  work.out = call.scratch<float>();
  work.dtype = call.output().dtype();
  const int channels = channels_per_thread(work.shape.out_channels);
  const auto kernel = channels == 1   ? weight_grad_kernel<1>
                      : channels == 3 ? weight_grad_kernel<3>
                                      : weight_grad_kernel<4>;
  const cuda::LaunchShape launch{dim3(work.blocks_per_part, work.parts), dim3(work.threads),
                                 static_cast<size_t>(work.shared_bytes(channels))};
  cuda::launch_early(call, kernel, launch, work);
}

}  // namespace kiln::detail::conv::direct
