#pragma once

#include "attention/attention.h"
#include "attention/mma.cuh"
#include "copy/async_copy.cuh"
#include "kiln/detail/early_launch.cuh"

// What the matrix-unit kernels share. A block of four warps owns a tile of 64 queries or keys, and each warp keeps its
// 16 of them in registers. The other side streams through shared memory a tile at a time, and meets them in squares
// of 16 x 16 scores.
namespace kiln::attention {

inline constexpr int side = 16;
inline constexpr int warps = 4;
inline constexpr int tile_rows = warps * side;
inline constexpr int block_threads = warps * cuda::warp_size;

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
inline constexpr bool is_compiled = false;
#else
inline constexpr bool is_compiled = true;
#endif

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % cuda::warp_size); }
/// The shuffle shows the compiler that all lanes agree, so that it guards no branch against their parting.
__device__ __forceinline__ int find_warp() {
  return __shfl_sync(0xFFFFFFFFU, static_cast<int>(threadIdx.x / cuda::warp_size), 0);
}

/// A lane's eight of 16 x 16 sums: four columns in each of two rows, which it shares with three neighbours.
using Square = cuda::Pack<float, 8>;

__device__ __forceinline__ constexpr int half_of(int element) { return element / 2 % 2; }
__device__ __forceinline__ int row_in_half(int half) { return lane() / 4 + 8 * half; }
__device__ __forceinline__ int column_of(int element) { return lane() % 4 * 2 + element % 2 + element / 4 * 8; }

/// A value for each of a lane's two rows.
using Halves = cuda::Pack<float, 2>;

/// Sums lie in the lanes as a left operand does, so they need only be rounded to become one.
template <class T>
__device__ __forceinline__ Fragment as_operand(const Square& square) {
  return detail::bit_cast<Fragment>(cuda::convert_pack<T>(square));
}

/// 16 rows of a head in shared memory.
template <class T, int Size>
struct alignas(16) Strip {
  static constexpr int squares = Size / side;
  /// The strip in registers: as a left operand, and as sums.
  using Operand = cuda::Pack<Fragment, squares>;
  using Sums = cuda::Pack<Square, squares>;

  T rows[side][Size + 8];  // 16 bytes of padding put any eight rows in different banks

  /// Starts to copy rows from `first` on, with zeros for those from `length` on.
  __device__ __forceinline__ void fetch(const Matrix<const T>& from, int first, int length) {
    const T* source = from.data + (first + piece_row(0)) * from.row_stride + piece_column();
#pragma unroll
    for (int i = 0; i < squares; ++i, source += rows_at_once * from.row_stride) {
      detail::copy_async<4>(reinterpret_cast<float*>(&rows[piece_row(i)][piece_column()]),
                            reinterpret_cast<const float*>(source), first + piece_row(i) < length);
    }
  }

  __device__ __forceinline__ Operand operand() const {
    Operand left;
#pragma unroll
    for (int i = 0; i < squares; ++i) left[i] = load_fragment<false>(&rows[lane() % 16][i * side + lane() / 16 * 8]);
    return left;
  }

  /// The dot product of each row of `left` with each of these.
  __device__ __forceinline__ Square dots(const Operand& left) const {
    Square sums{};
#pragma unroll
    for (int i = 0; i < squares; ++i) {
      const T* row = &rows[lane() % 8 + lane() / 16 * 8][i * side + lane() / 8 % 2 * 8];
      multiply(sums, left[i], load_fragment<false>(row));
    }
    return sums;
  }

  /// Adds `weights` times these rows to `sums`.
  __device__ __forceinline__ void add_weighted(Sums& sums, const Square& weights) const {
    const Fragment left = as_operand<T>(weights);
#pragma unroll
    for (int i = 0; i < squares; ++i)
      multiply(sums[i], left, load_fragment<true>(&rows[lane() % 16][i * side + lane() / 16 * 8]));
  }

  /// Writes `sums` times `factors` to rows from `first` on, by way of this strip, so that each store has 16 bytes.
  __device__ __forceinline__ void write(const Matrix<T>& to, int first, int length, const Sums& sums, Halves factors) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < squares; ++i) {
#pragma unroll
      for (int e = 0; e < 8; e += 2) {
        const float factor = factors[half_of(e)];
        const Halves pair{{sums[i][e] * factor, sums[i][e + 1] * factor}};
        cuda::store(&rows[row_in_half(half_of(e))][i * side + column_of(e)], cuda::convert_pack<T>(pair));
      }
    }
    __syncwarp();
    T* target = to.data + (first + piece_row(0)) * to.row_stride + piece_column();
#pragma unroll
    for (int i = 0; i < squares; ++i, target += rows_at_once * to.row_stride) {
      const auto piece = cuda::load<4>(reinterpret_cast<const uint32_t*>(&rows[piece_row(i)][piece_column()]));
      if (first + piece_row(i) < length) cuda::store(reinterpret_cast<uint32_t*>(target), piece);
    }
  }

 private:
  // To and from global memory, neighbouring lanes move neighbouring pieces of 16 bytes.
  static constexpr int pieces = Size / 8, rows_at_once = cuda::warp_size / pieces;
  __device__ __forceinline__ static int piece_row(int i) { return lane() / pieces + i * rows_at_once; }
  __device__ __forceinline__ static int piece_column() { return lane() % pieces * 8; }

  __device__ __forceinline__ static void multiply(Square& sums, const Fragment& left, const Fragment& right) {
    mma<T>(&sums[0], left, right[0], right[1]);
    mma<T>(&sums[4], left, right[2], right[3]);
  }
};

/// A block's shared memory. Two tensors stream through it, in two stages each. A warp fills only its own strip of any
/// tile, so it may read that one before the block's barrier.
template <class T, int Size>
struct Tiles {
  Strip<T, Size> first[2][warps], second[2][warps];
  Strip<T, Size> own[warps];  // never read by another warp
  float2 of_query[2][tile_rows];

  __device__ __forceinline__ static Tiles& get() {
    extern __shared__ uint4 shared_words[];
    return *reinterpret_cast<Tiles*>(shared_words);
  }

  /// Starts to copy a warp's share of a tile of each tensor.
  __device__ __forceinline__ void fetch(int stage, int warp, const Matrix<const T>& a, const Matrix<const T>& b,
                                        int start, int length) {
    first[stage][warp].fetch(a, start + warp * side, length);
    second[stage][warp].fetch(b, start + warp * side, length);
  }
};

/// Waits for all that this warp has fetched.
__device__ __forceinline__ void wait_for_fetches() {
  detail::end_copy_group();
  detail::wait_for_copy_groups<0>();
}

/// Calls `use(stage, start)` for the tiles from `begin` to `end`, while `fetch(stage, start)` brings the next.
/// The first has already arrived, in stage 0. One barrier tells both that a tile is whole and that the last is free.
template <class Fetch, class Use>
__device__ __forceinline__ void stream_tiles(int begin, int end, const Fetch& fetch, const Use& use) {
  for (int start = begin, stage = 0; start < end; start += tile_rows, stage ^= 1) {
    __syncthreads();
    if (start + tile_rows < end) fetch(stage ^ 1, start + tile_rows);
    use(stage, start);
    wait_for_fetches();
  }
}

/// Which keys one head's queries see.
struct Sight {
  int queries, keys;
  bool is_causal;
  Matrix<const bool> mask;

  __device__ __forceinline__ Sight(const Problem& p, Head head)
      : queries(static_cast<int>(p.queries)),
        keys(static_cast<int>(p.keys)),
        is_causal(p.is_causal),
        mask(p.mask.of<const bool>(head)) {}

  /// The `count` queries from `query` on see no key from this one on.
  __device__ __forceinline__ int key_end(int query, int count) const {
    if (query >= queries) return 0;
    return is_causal ? min(keys, min(query + count, queries)) : keys;
  }

  /// Whether 16 queries from `query` on all see `count` keys from `key` on.
  __device__ __forceinline__ bool sees_all(int query, int key, int count) const {
    return mask.data == nullptr && query + side <= queries && key + count <= key_end(query, 1);
  }

  /// Sets hidden scores to minus infinity. The square's rows are queries, or keys if it is `Transposed`.
  template <bool Transposed>
  __device__ __forceinline__ void hide(Square& scores, int query, int key) const {
    if (sees_all(query, key, side)) return;
    const auto hide_if = [&](const auto& is_hidden) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int row = row_in_half(half_of(e)), column = column_of(e);
        if (is_hidden(query + (Transposed ? column : row), key + (Transposed ? row : column)))
          scores[e] = -math::infinity<float>();
      }
    };
    hide_if([&](int i, int j) { return j >= key_end(i, 1); });
    if (mask.data != nullptr) hide_if([&](int i, int j) { return !mask(min(i, queries - 1), min(j, keys - 1)); });
  }
};

/// Rounds each score by itself. Fused with the later subtraction, a huge one would not cancel against its maximum.
__device__ __forceinline__ Square scaled(Square dots, float scale) {
#pragma unroll
  for (int e = 0; e < 8; ++e) dots[e] = __fmul_rn(dots[e], scale);
  return dots;
}

/// Launches `choose.operator()<T, Size>()` with `blocks_of_head` neighbouring blocks for each head, which then share
/// its rows in the L2 cache.
template <class Choose>
void launch_on_tiles(const Call& call, const Problem& p, int64_t blocks_of_head, const Choose& choose) {
  const auto launch = [&]<class T, int Size>() {
    const auto blocks = static_cast<unsigned>(p.batch * p.heads * blocks_of_head);
    cuda::launch_early(call, choose.template operator()<T, Size>(), {blocks, block_threads, sizeof(Tiles<T, Size>)}, p,
                       static_cast<float>(p.scale), static_cast<unsigned>(blocks_of_head));
  };
  const auto with_size = [&]<class T>() {
    if (p.head_size == 32) return launch.template operator()<T, 32>();
    if (p.head_size == 64) return launch.template operator()<T, 64>();
    launch.template operator()<T, 128>();
  };
  if (p.dtype == DType::f16) return with_size.template operator()<Half>();
  with_size.template operator()<BFloat16>();
}

}  // namespace kiln::attention
