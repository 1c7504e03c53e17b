#pragma once

#include <bit>

#include "attention/attention.h"
#include "attention/mma.cuh"
#include "copy/async_copy.cuh"

// What one warp works on: strips of 16 rows in shared memory, and squares of 16 x 16 sums in registers.
namespace kiln::attention {

inline constexpr int side = 16;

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

/// One head's part of query, key, value, out or a gradient of one. Its rows are contiguous.
template <class T>
struct HeadRows {
  T* data;
  int64_t stride;
  int length, size;
};

/// 16 rows of a head in shared memory, padded with zeros to `Size` columns.
template <class T, int Size>
struct alignas(16) Strip {
  static constexpr int piece = cuda::pack_size<T>;
  static constexpr int squares = Size / side, steps = Size / (2 * piece);
  /// The strip in registers: as a left operand, and as sums.
  using Operand = cuda::Pack<Fragment, steps>;
  using Sums = cuda::Pack<Square, squares>;

  T rows[side][Size + piece];  // 16 bytes of padding put any eight rows in different banks

  /// Starts to copy rows from `first` on, with zeros for what does not exist.
  __device__ __forceinline__ void fetch(const HeadRows<T>& from, int first) {
    const T* source = from.data + (first + piece_row(0)) * from.stride + piece_column();
    const int length = piece_column() < from.size ? from.length : 0;
#pragma unroll
    for (int i = 0; i < rounds; ++i, source += rows_at_once * from.stride) {
      if (!has_piece()) continue;
      detail::copy_async<4>(reinterpret_cast<float*>(&rows[piece_row(i)][piece_column()]),
                            reinterpret_cast<const float*>(source), first + piece_row(i) < length);
    }
  }

  __device__ __forceinline__ Operand operand() const {
    Operand left;
#pragma unroll
    for (int i = 0; i < steps; ++i)
      left[i] = rounded<T>(load_fragment<false>(&rows[lane() % 16][(2 * i + lane() / 16) * piece]));
    return left;
  }

  /// The dot product of each row of `left` with each of these.
  __device__ __forceinline__ Square dots(const Operand& left) const {
    Square sums{};
#pragma unroll
    for (int i = 0; i < steps; ++i) {
      const T* row = &rows[lane() % 8 + lane() / 16 * 8][(2 * i + lane() / 8 % 2) * piece];
      multiply(sums, left[i], rounded<T>(load_fragment<false>(row)));
    }
    return sums;
  }

  /// Adds `weights` times these rows to `sums`. Sums lie in the lanes as a left operand of 16 bits does, so the weights
  /// need only be rounded to become one.
  __device__ __forceinline__ void add_weighted(Sums& sums, const Square& weights) const {
    if constexpr (is_f32) {
      add_eight_rows(sums, weights, 0);
      add_eight_rows(sums, weights, 1);
    } else {
      const auto left = detail::bit_cast<Fragment>(cuda::convert_pack<T>(weights));
#pragma unroll
      for (int i = 0; i < squares; ++i)
        multiply(sums[i], left, load_fragment<true>(&rows[lane() % 16][i * side + lane() / 16 * 8]));
    }
  }

  /// Writes `sums` times `factors` to rows from `first` on, by way of this strip, so that each store has 16 bytes.
  __device__ __forceinline__ void write(const HeadRows<T>& to, int first, const Sums& sums, Halves factors) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < squares; ++i) {
#pragma unroll
      for (int e = 0; e < 8; e += 2) {
        // In f32, the neighbours are those that `add_eight_rows` says.
        const int low = is_f32 ? e % 4 + e / 4 : e, high = low + (is_f32 ? 4 : 1);
        const int column = is_f32 ? lane() % 4 * 4 + e / 4 * 2 : column_of(e);
        const float factor = factors[half_of(e)];
        const Halves pair{{sums[i][low] * factor, sums[i][high] * factor}};
        cuda::store(&rows[row_in_half(half_of(e))][i * side + column], cuda::convert_pack<T>(pair));
      }
    }
    __syncwarp();
    T* target = to.data + (first + piece_row(0)) * to.stride + piece_column();
    const int length = piece_column() < to.size ? to.length : 0;
#pragma unroll
    for (int i = 0; i < rounds; ++i, target += rows_at_once * to.stride) {
      if (!has_piece()) continue;
      const auto words = cuda::load<4>(reinterpret_cast<const uint32_t*>(&rows[piece_row(i)][piece_column()]));
      if (first + piece_row(i) < length) cuda::store(reinterpret_cast<uint32_t*>(target), words);
    }
  }

 private:
  static constexpr bool is_f32 = std::is_same_v<T, float>;

  // To and from global memory, neighbouring lanes move neighbouring pieces of 16 bytes. A power of two of them share a
  // row, so some may be idle.
  static constexpr int pieces = Size / piece, lanes_of_row = static_cast<int>(std::bit_ceil(unsigned{pieces}));
  static constexpr int rows_at_once = cuda::warp_size / lanes_of_row, rounds = side / rows_at_once;
  __device__ __forceinline__ static int piece_row(int i) { return lane() / lanes_of_row + i * rows_at_once; }
  __device__ __forceinline__ static int piece_column() { return lane() % lanes_of_row * piece; }
  __device__ __forceinline__ static bool has_piece() { return pieces == lanes_of_row || piece_column() < Size; }

  __device__ __forceinline__ static void multiply(Square& sums, const Fragment& left, const Fragment& right) {
    mma<T>(&sums[0], left, right[0], right[1]);
    mma<T>(&sums[4], left, right[2], right[3]);
  }

  /// `add_weighted` in f32, for the upper or the lower rows. No instruction transposes f32, but the order of a
  /// product's terms and columns is free. So a lane takes the two rows whose weights it holds, and reads two neighbours
  /// of each: the left half of a square of `sums` has the even columns, and the right half the odd ones.
  __device__ __forceinline__ void add_eight_rows(Sums& sums, const Square& weights, int part) const {
    const auto as_tf32 = [](cuda::Pack<float, 4> four) { return rounded<float>(detail::bit_cast<Fragment>(four)); };
    const int e = 4 * part;
    const Fragment left = as_tf32({{weights[e], weights[e + 2], weights[e + 1], weights[e + 3]}});
#pragma unroll
    for (int i = 0; i < squares; ++i) {
      const auto pair = [&](int row) { return cuda::load<2>(&rows[row][i * side + lane() / 4 * 2]); };
      const Halves upper = pair(column_of(e)), lower = pair(column_of(e + 1));
      multiply(sums[i], left, as_tf32({{upper[0], lower[0], upper[1], lower[1]}}));
    }
  }
};

}  // namespace kiln::attention
