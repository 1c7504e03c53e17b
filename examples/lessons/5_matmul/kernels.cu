// Lesson 5: c = a b, for a [m, k] and b [k, n], both stored row by row. README.md explains each step.
#ifdef __CUDACC__
#include <cuda_fp16.h>
#include <mma.h>
#endif

#include "harness/steps.h"

namespace lesson {
namespace {

/// Whether the call is one product, small enough for a grid and for offsets of type int.
bool is_one_product(const Call& call) {
  const kiln::Tensor &a = call.input(0), &b = call.input(1);
  return a.rank() == 2 && std::max({a.size(0), a.size(1), b.size(1)}) <= 1 << 15;
}

/// Whether, besides, the rows of all three matrices split into aligned runs of 16 bytes.
template <class T>
bool has_wide_rows(const Call& call) {
  constexpr int run = 16 / sizeof(T);
  return is_one_product(call) && aligned_to_16(call) && call.input(1).size(0) % run == 0 &&
         call.input(1).size(1) % run == 0;
}

/// Launches a block for each `side` by `side` elements of c, with blockIdx.x along its rows.
template <class T>
void multiply(const Call& call, void (*kernel)(const T*, const T*, T*, int, int, int), int side, dim3 threads) {
  const int m = call.input(0).size(0), k = call.input(0).size(1), n = call.input(1).size(1);
  const dim3 blocks(blocks_for(n, side), blocks_for(m, side));
  launch(call, kernel, {blocks, threads}, in<T>(call, 0), in<T>(call, 1), out<T>(call), m, n, k);
}

// Step 1. A thread for each element of c. The lanes of a warp differ in threadIdx.x, so they stand in 32 rows.
constexpr int tile = 32;

__global__ void lanes_down(const float* a, const float* b, float* c, int m, int n, int k) {
  const int row = blockIdx.y * tile + threadIdx.x, column = blockIdx.x * tile + threadIdx.y;
  if (row >= m || column >= n) return;
  float sum = 0;
  for (int i = 0; i < k; ++i) sum += a[row * k + i] * b[i * n + column];
  c[row * n + column] = sum;
}

// Step 2. Swap threadIdx.x and threadIdx.y: the lanes stand side by side in one row.
__global__ void lanes_across(const float* a, const float* b, float* c, int m, int n, int k) {
  const int row = blockIdx.y * tile + threadIdx.y, column = blockIdx.x * tile + threadIdx.x;
  if (row >= m || column >= n) return;
  float sum = 0;
  for (int i = 0; i < k; ++i) sum += a[row * k + i] * b[i * n + column];
  c[row * n + column] = sum;
}

// Step 3. The block copies a tile of each matrix to shared memory, with zeros beyond the edges, and works from there.
__global__ void shared_tiles(const float* a, const float* b, float* c, int m, int n, int k) {
  __shared__ float a_tile[tile][tile];
  __shared__ float b_tile[tile][tile];
  const int x = threadIdx.x, y = threadIdx.y;
  const int row = blockIdx.y * tile + y, column = blockIdx.x * tile + x;
  float sum = 0;
  for (int first = 0; first < k; first += tile) {
    a_tile[y][x] = row < m && first + x < k ? a[row * k + first + x] : 0;
    b_tile[y][x] = first + y < k && column < n ? b[(first + y) * n + column] : 0;
    __syncthreads();  // the tiles are whole
#pragma unroll
    for (int i = 0; i < tile; ++i) sum += a_tile[y][i] * b_tile[i][x];
    __syncthreads();  // and nobody still reads them
  }
  if (row < m && column < n) c[row * n + column] = sum;
}

// Step 4. 16 by 16 threads make 128 by 128 elements, each thread 8 by 8 of them in registers, 8 terms a turn.
constexpr int big_tile = 128, turn_terms = 8, threads = 256;

/// Where things lie, which is all that step 5 changes.
struct Packed {
  static constexpr int a_pitch = big_tile;
  /// The first of four columns that this thread sums, for `part` 0 or 1.
  __device__ static int column(int part) { return threadIdx.x % 16 * 8 + part * 4; }
};

template <class Layout>
struct alignas(16) Tiles {
  float a[turn_terms][Layout::a_pitch];  // transposed, so that a thread's eight rows are neighbours
  float b[turn_terms][big_tile];
};

/// Four neighbours in a row of a matrix, or zeros beyond its edges.
__device__ __forceinline__ float4 load_four(const float* matrix, int rows, int columns, int row, int column) {
  if (row >= rows || column >= columns) return make_float4(0, 0, 0, 0);
  return *reinterpret_cast<const float4*>(matrix + (row * columns + column));
}

/// What one thread carries from global to shared memory in a turn.
struct Share {
  float4 a, b;
};

__device__ __forceinline__ Share fetch(const float* a, const float* b, int m, int n, int k, int first_term) {
  const int t = threadIdx.x;
  return {load_four(a, m, k, blockIdx.y * big_tile + t / 2, first_term + t % 2 * 4),
          load_four(b, k, n, first_term + t / 32, blockIdx.x * big_tile + t % 32 * 4)};
}

template <class Layout>
__device__ __forceinline__ void put(Tiles<Layout>& tiles, const Share& share) {
  const int t = threadIdx.x, row = t / 2, term = t % 2 * 4;
  tiles.a[term][row] = share.a.x;
  tiles.a[term + 1][row] = share.a.y;
  tiles.a[term + 2][row] = share.a.z;
  tiles.a[term + 3][row] = share.a.w;
  *reinterpret_cast<float4*>(&tiles.b[t / 32][t % 32 * 4]) = share.b;
}

/// For each term, four reads of shared memory feed 64 multiply-adds.
template <class Layout>
__device__ __forceinline__ void add_products(float (&sums)[8][8], const Tiles<Layout>& tiles) {
  const int top = threadIdx.x / 16 * 8;
#pragma unroll
  for (int term = 0; term < turn_terms; ++term) {
    const float4 a0 = *reinterpret_cast<const float4*>(&tiles.a[term][top]);
    const float4 a1 = *reinterpret_cast<const float4*>(&tiles.a[term][top + 4]);
    const float4 b0 = *reinterpret_cast<const float4*>(&tiles.b[term][Layout::column(0)]);
    const float4 b1 = *reinterpret_cast<const float4*>(&tiles.b[term][Layout::column(1)]);
    const float left[8] = {a0.x, a0.y, a0.z, a0.w, a1.x, a1.y, a1.z, a1.w};
    const float right[8] = {b0.x, b0.y, b0.z, b0.w, b1.x, b1.y, b1.z, b1.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[i][j] += left[i] * right[j];
    }
  }
}

template <class Layout>
__device__ __forceinline__ void write_sums(const float (&sums)[8][8], float* c, int m, int n) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const int row = blockIdx.y * big_tile + threadIdx.x / 16 * 8 + i;
      const int column = blockIdx.x * big_tile + Layout::column(part), j = 4 * part;
      const float4 four = make_float4(sums[i][j], sums[i][j + 1], sums[i][j + 2], sums[i][j + 3]);
      if (row < m && column < n) *reinterpret_cast<float4*>(c + (row * n + column)) = four;
    }
  }
}

// The launch bounds ask for two blocks in each multiprocessor, which leaves a thread 128 registers.
template <class Layout>
__global__ void __launch_bounds__(threads, 2)
    register_tiles(const float* a, const float* b, float* c, int m, int n, int k) {
  __shared__ Tiles<Layout> tiles;
  float sums[8][8] = {};
  for (int first = 0; first < k; first += turn_terms) {
    put(tiles, fetch(a, b, m, n, k, first));
    __syncthreads();
    add_products(sums, tiles);
    __syncthreads();
  }
  write_sums<Layout>(sums, c, m, n);
}

// Step 5. The same kernel with no bank conflicts: longer rows in a's tile, and a thread's columns in two runs.
struct Spread {
  static constexpr int a_pitch = big_tile + 4;
  __device__ static int column(int part) { return part * 64 + threadIdx.x % 16 * 4; }
};

// Step 6. The next turn's loads travel while this turn's arithmetic runs, and land in a second pair of tiles.
__global__ void __launch_bounds__(threads, 2)
    double_buffered(const float* a, const float* b, float* c, int m, int n, int k) {
  __shared__ Tiles<Spread> tiles[2];
  float sums[8][8] = {};
  Share next = fetch(a, b, m, n, k, 0);
  for (int first = 0, now = 0; first < k; first += turn_terms, now = 1 - now) {
    put(tiles[now], next);  // last read two turns ago, and every thread has passed a barrier since
    __syncthreads();
    next = fetch(a, b, m, n, k, first + turn_terms);
    add_products(sums, tiles[now]);
  }
  write_sums<Spread>(sums, c, m, n);
}

// Step 7. Step 6 on the matrix units, in f16. Two by four warps each sum 4 by 2 fragments of 16 by 16 elements.
#ifdef __CUDACC__
namespace wmma = nvcuda::wmma;

constexpr int fragment_side = 16, half_terms = 32;
constexpr int a_pitch = half_terms + 8, b_pitch = big_tile + 8;  // 16 bytes more than a row, against bank conflicts
using SumFragment = wmma::fragment<wmma::accumulator, 16, 16, 16, float>;

struct alignas(32) HalfTiles {
  __half a[big_tile][a_pitch];
  __half b[half_terms][b_pitch];
};

__device__ __forceinline__ uint4 load_eight(const __half* matrix, int rows, int columns, int row, int column) {
  if (row >= rows || column >= columns) return make_uint4(0, 0, 0, 0);
  return *reinterpret_cast<const uint4*>(matrix + (row * columns + column));
}

/// `top` and `left` are the warp's place in the block's tile.
__device__ __forceinline__ void add_fragments(SumFragment (&sums)[4][2], const HalfTiles& tiles, int top, int left) {
#pragma unroll
  for (int term = 0; term < half_terms; term += fragment_side) {
    wmma::fragment<wmma::matrix_b, 16, 16, 16, __half, wmma::row_major> of_b[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) wmma::load_matrix_sync(of_b[j], &tiles.b[term][left + j * fragment_side], b_pitch);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wmma::fragment<wmma::matrix_a, 16, 16, 16, __half, wmma::row_major> of_a;
      wmma::load_matrix_sync(of_a, &tiles.a[top + i * fragment_side][term], a_pitch);
#pragma unroll
      for (int j = 0; j < 2; ++j) wmma::mma_sync(sums[i][j], of_a, of_b[j], sums[i][j]);
    }
  }
}

/// Which lane holds which element of a fragment is not specified. So it passes through the warp's own 256 floats of
/// shared memory, from where each lane takes half a row, rounds it and writes it.
__device__ __forceinline__ void write_fragment(const SumFragment& sums, float* stage, __half* c, int m, int n, int top,
                                               int left) {
  const int lane = threadIdx.x % 32, row = top + lane / 2, column = left + lane % 2 * 8;
  wmma::store_matrix_sync(stage, sums, fragment_side, wmma::mem_row_major);
  __syncwarp();
  __half halves[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) halves[i] = __float2half(stage[8 * lane + i]);
  __syncwarp();  // before the next fragment overwrites the stage
  uint4 bits;
  memcpy(&bits, halves, 16);
  if (row < m && column < n) *reinterpret_cast<uint4*>(c + (row * n + column)) = bits;
}

__global__ void __launch_bounds__(threads, 2)
    matrix_units(const __half* a, const __half* b, __half* c, int m, int n, int k) {
  __shared__ HalfTiles tiles[2];
  __shared__ __align__(32) float stages[threads / 32][fragment_side * fragment_side];
  const int t = threadIdx.x, warp = t / 32, warp_top = warp / 4 * 64, warp_left = warp % 4 * 32;
  const int top = blockIdx.y * big_tile, left = blockIdx.x * big_tile;

  // A thread carries two runs of eight elements of each tile, half a tile apart.
  const int a_row = t / 4, a_term = t % 4 * 8, b_term = t / 16, b_column = t % 16 * 8;
  uint4 next_a[2], next_b[2];
  const auto fetch_turn = [&](int first) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      next_a[i] = load_eight(a, m, k, top + a_row + 64 * i, first + a_term);
      next_b[i] = load_eight(b, k, n, first + b_term + 16 * i, left + b_column);
    }
  };

  SumFragment sums[4][2];
#pragma unroll
  for (int i = 0; i < 8; ++i) wmma::fill_fragment(sums[i / 2][i % 2], 0.0F);
  fetch_turn(0);
  for (int first = 0, now = 0; first < k; first += half_terms, now = 1 - now) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      *reinterpret_cast<uint4*>(&tiles[now].a[a_row + 64 * i][a_term]) = next_a[i];
      *reinterpret_cast<uint4*>(&tiles[now].b[b_term + 16 * i][b_column]) = next_b[i];
    }
    __syncthreads();
    fetch_turn(first + half_terms);
    add_fragments(sums, tiles[now], warp_top, warp_left);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    write_fragment(sums[i / 2][i % 2], stages[warp], c, m, n, top + warp_top + i / 2 * fragment_side,
                   left + warp_left + i % 2 * fragment_side);
  }
}

void run_matrix_units(const Call& call) { multiply(call, matrix_units, big_tile, threads); }
#else
constexpr void (*run_matrix_units)(const Call&) = nullptr;  // the simulator has no matrix units
#endif

void run_down(const Call& call) { multiply(call, lanes_down, tile, dim3(tile, tile)); }
void run_across(const Call& call) { multiply(call, lanes_across, tile, dim3(tile, tile)); }
void run_shared(const Call& call) { multiply(call, shared_tiles, tile, dim3(tile, tile)); }
void run_packed(const Call& call) { multiply(call, register_tiles<Packed>, big_tile, threads); }
void run_spread(const Call& call) { multiply(call, register_tiles<Spread>, big_tile, threads); }
void run_buffered(const Call& call) { multiply(call, double_buffered, big_tile, threads); }

const Steps steps = {
    {.op = "matmul", .name = "1 a thread an element", .accepts = is_one_product, .run = run_down},
    {.op = "matmul", .name = "2 coalesced", .accepts = is_one_product, .run = run_across},
    {.op = "matmul", .name = "3 shared tiles", .accepts = is_one_product, .run = run_shared},
    {.op = "matmul", .name = "4 register tiles", .accepts = has_wide_rows<float>, .run = run_packed},
    {.op = "matmul", .name = "5 no bank conflicts", .accepts = has_wide_rows<float>, .run = run_spread},
    {.op = "matmul", .name = "6 double buffers", .accepts = has_wide_rows<float>, .run = run_buffered},
    {.op = "matmul",
     .name = "7 matrix units",
     .dtype = DType::f16,
     .accepts = has_wide_rows<uint16_t>,
     .run = run_matrix_units},
};

}  // namespace
}  // namespace lesson
