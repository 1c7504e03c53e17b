// The table on a GPU. Almost nothing is read, so the time goes in sines and in writing. A thread keeps to a few
// neighbouring frequencies, which it prepares once, and goes down the rows, writing 16 bytes at a time where it can.
#include "positional_encoding/positional_encoding.h"

namespace kiln::encoding {
namespace {

using namespace cuda;

constexpr int max_threads = 256;

/// What a thread stores in each row.
enum class Stores : uint8_t {
  planar_packs,      // 16 bytes in each half
  interleaved_pack,  // 16 bytes of pairs
  elements,          // one pair, in any layout and at any alignment; or an odd width's zero
};

template <class T, Stores stores>
constexpr int pairs_per_thread = stores == Stores::planar_packs       ? pack_size<T>
                                 : stores == Stores::interleaved_pack ? pack_size<T> / 2
                                                                      : 1;

/// Stores pair `k` and those that follow it.
template <Stores stores, class T, class C, int pairs>
__device__ __forceinline__ void store_pairs(T* row, const Columns& columns, int64_t k, const Pack<C, pairs>& first,
                                            const Pack<C, pairs>& second) {
  if constexpr (stores == Stores::interleaved_pack) {
    Pack<C, 2 * pairs> both;
#pragma unroll
    for (int i = 0; i < pairs; ++i) {
      both[2 * i] = first[i];
      both[2 * i + 1] = second[i];
    }
    store(row + 2 * k, convert_pack<T>(both));
  } else if (stores == Stores::planar_packs || k < columns.pairs) {
    store(row + columns.first(k), convert_pack<T>(first));
    store(row + columns.second(k), convert_pack<T>(second));
  } else {
    row[2 * k] = T{};
  }
}

/// A block fills a tile of `tile_rows` rows, with threads along x across it and along y down it. All f64 work is done
/// up front: a thread prepares its frequencies and one of the tile's positions, which the block shares.
template <class T, Stores stores>
__global__ void __launch_bounds__(max_threads) encode(T* __restrict__ table, PerRow positions, Columns columns,
                                                      double ratio, int tile_rows, Divider by_tiles_across) {
  using C = Compute<T>;
  using Position = typename Wave<C>::Position;
  constexpr int pairs = pairs_per_thread<T, stores>;
  __shared__ Position tile_positions[max_threads];

  const auto [tile_down, tile_across] = by_tiles_across(blockIdx.x);
  const int64_t first_row = int64_t{tile_down} * tile_rows;
  const int rows = static_cast<int>(min(int64_t{tile_rows}, positions.count() - first_row));
  const int thread = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x);
  if (thread < rows) tile_positions[thread] = Position(positions.get(first_row + thread));

  const int64_t k = (int64_t{tile_across} * blockDim.x + threadIdx.x) * pairs;
  Wave<C> waves[pairs];
  double frequency = columns.frequency(k);
#pragma unroll
  for (int i = 0; i < pairs; ++i, frequency *= ratio) waves[i] = Wave<C>(frequency);
  __syncthreads();
  if (2 * k >= columns.dim) return;

  for (int row = static_cast<int>(threadIdx.y); row < rows; row += static_cast<int>(blockDim.y)) {
    const Position position = tile_positions[row];
    Pack<C, pairs> first, second;
#pragma unroll
    for (int i = 0; i < pairs; ++i) {
      const SinCos<C> pair = waves[i].at(position);
      first[i] = columns.first_of(pair);
      second[i] = columns.second_of(pair);
    }
    store_pairs<stores>(table + (first_row + row) * columns.dim, columns, k, first, second);
  }
}

/// A thread takes one row while that leaves the GPU room, for the least latency; then more, to reuse its frequencies.
/// `turns` is how many it takes, and 2048 the threads that a multiprocessor holds.
template <class T, Stores stores>
void launch_encode(const Call& call, const Columns& columns) {
  constexpr int64_t most_turns = stores == Stores::planar_packs ? 8 : 16;
  const PerRow positions(call.input(0));
  const int64_t threads_across = ceil_div(columns.dim, 2 * pairs_per_thread<T, stores>);
  const int64_t tiles_across = ceil_div(threads_across, max_threads);
  // Tiles that share a row are whole warps wide, so that each starts on a cache line.
  const auto width = static_cast<unsigned>(
      tiles_across == 1 ? threads_across : ceil_div(threads_across, tiles_across * warp_size) * warp_size);
  const unsigned height = max_threads / width;
  const int64_t turns = std::clamp<int64_t>(positions.count() * threads_across / (2048 * multiprocessors(call)), 1,
                                            std::min<int64_t>(most_turns, width));
  const auto tile_rows = static_cast<int>(height * turns);  // at most one for each thread
  const unsigned blocks = blocks_for(ceil_div(positions.count(), tile_rows) * tiles_across, 1);
  launch(call, encode<T, stores>, {blocks, dim3(width, height)}, call.out<T>(), positions, columns, columns.ratio(1),
         tile_rows, Divider(tiles_across));
}

void run(const Call& call) {
  const Columns columns(call.attrs<Attributes>());
  with_floating(call.output().dtype(), [&]<class T>() {
    const int multiple = columns.is_interleaved ? pack_size<T> : 2 * pack_size<T>;
    if (columns.dim % multiple != 0 || !is_aligned(call.output(), 16)) {
      launch_encode<T, Stores::elements>(call, columns);
    } else if (columns.is_interleaved) {
      launch_encode<T, Stores::interleaved_pack>(call, columns);
    } else {
      launch_encode<T, Stores::planar_packs>(call, columns);
    }
  });
}

constexpr int rows_per_warp = 4;
constexpr int grad_threads = 128;

/// A warp sums a few rows at once, with its lanes across the pairs, so that each frequency serves them all.
/// Past the last row it repeats that one, and stores nothing.
template <class T>
__global__ void __launch_bounds__(grad_threads)
    sum_gradients(const T* __restrict__ dy, PerRow positions, PerRow gradients, Columns columns, double warp_ratio) {
  using C = Compute<T>;
  using Position = typename Wave<C>::Position;
  const int lane = static_cast<int>(threadIdx.x % warp_size);
  const int64_t first_row = thread_index() / warp_size * rows_per_warp;
  if (first_row >= positions.count()) return;

  Position position[rows_per_warp];
  const T* from[rows_per_warp];
#pragma unroll
  for (int j = 0; j < rows_per_warp; ++j) {
    const int64_t row = min(first_row + j, positions.count() - 1);
    position[j] = Position(positions.get(row));
    from[j] = dy + row * columns.dim;
  }
  C total[rows_per_warp] = {};
  double frequency = columns.frequency(lane);
#pragma unroll 2
  for (int64_t k = lane; k < columns.pairs; k += warp_size, frequency *= warp_ratio) {
    const Wave<C> wave(frequency);
#pragma unroll
    for (int j = 0; j < rows_per_warp; ++j) {
      const SinCos<C> pair = wave.at(position[j]);
      const SinCos<C> upstream =
          columns.named(convert<C>(from[j][columns.first(k)]), convert<C>(from[j][columns.second(k)]));
      total[j] += position_gradient(wave.frequency(), pair.sin, pair.cos, upstream.sin, upstream.cos);
    }
  }
#pragma unroll
  for (int j = 0; j < rows_per_warp; ++j) {
    const C gradient = warp_reduce(total[j]);
    if (lane == 0 && first_row + j < positions.count()) gradients.set(first_row + j, gradient);
  }
}

void run_grad(const Call& call) {
  const Columns columns(call.attrs<Attributes>());
  const PerRow positions(call.input(0));
  const unsigned blocks = blocks_for(positions.count(), grad_threads / warp_size * rows_per_warp);
  with_floating(call.input(1).dtype(), [&]<class T>() {
    launch(call, sum_gradients<T>, {blocks, grad_threads}, call.in<T>(1), positions, PerRow(call.output()), columns,
           columns.ratio(warp_size));
  });
}

const Kernel& forward_kernel =
    add_kernel("positional_encoding",
               {.name = "turns", .device = DeviceType::cuda, .run = run, .may_overlap = true, .may_fuse = true});
const Kernel& grad_kernel = add_kernel(
    "positional_encoding_grad", {.name = "turns", .device = DeviceType::cuda, .run = run_grad, .may_overlap = true});

}  // namespace
}  // namespace kiln::encoding
