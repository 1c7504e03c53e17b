#pragma once

#include "matmul/gpu/matrix_units.cuh"
#include "src/region/held.cuh"

// Products of matrices in shared memory, for a region's kernel. Only NVRTC compiles this.
namespace kiln::detail::fused {

using product::Fragment;

/// A matrix in shared memory, padded with zeros to whole fragments. An f32 weight has the rows of each eight in the
/// order 0 4 1 5 2 6 3 7, so that it can be read either way without two lanes meeting in a bank.
template <class T, int Rows, int Columns, int Pitch, bool IsWeight = false, bool IsRounded = false>
struct Shared {
  using Type = T;
  static constexpr int rows = Rows, columns = Columns, pitch = Pitch;
  static constexpr bool is_rounded = IsRounded;  // to TF32

  int offset;  // in bytes

  __device__ __forceinline__ T* at(int row, int column) const {
    extern __shared__ __align__(16) char region_memory[];
    return reinterpret_cast<T*>(region_memory + offset) + row * Pitch + column;
  }
  __device__ __forceinline__ static int place_of(int row) {
    return IsWeight && sizeof(T) == 4 ? (row & ~7) | (row & 3) * 2 | (row >> 2 & 1) : row;
  }
};

/// An operand of a product, whose lines are the matrix's rows or, if `IsTurned`, its columns. A warp takes `Count` of
/// them, and all warps together would get to line `Reach`. Those past the end repeat the last eight.
/// The matrix units want the quarters of the right operand along the terms first.
template <class Matrix, bool IsRight, bool IsTurned, int Count, int Reach>
class Operand {
  using T = typename Matrix::Type;
  static constexpr int all = IsTurned ? Matrix::columns : Matrix::rows, terms = 32 / sizeof(T);
  static constexpr bool is_by_words = IsTurned && sizeof(T) == 4;  // no instruction turns f32

 public:
  __device__ __forceinline__ Operand(Matrix matrix, int first) {
    const int lane = threadIdx.x % warp_threads, lower = lane >> (IsRight ? 4 : 3) & 1,
              later = lane >> (IsRight ? 3 : 4) & 1;
    repeat<(Count + 15) / 16>([&](int i, int) {
      const int line = Reach > all ? min(first + 16 * i, all - 8) : first;
      halves_[i] = 16 * i + 8 < Count && (Reach <= all || line + 8 < all) ? 8 : 0;
      // By words, terms t and t + 4 come from places 2t and 2t + 1, for both operands of an outer product alike.
      starts_[i] = is_by_words ? matrix.at((lane & 3) * 2, line + (lane >> 2))
                   : IsTurned  ? matrix.at(later * 8 + (lane & 7), line + lower * halves_[i])
                               : matrix.at(line + lower * halves_[i] + Matrix::place_of(lane & 7), later * terms / 2);
      if (Reach <= all) starts_[i] += 16 * i * (IsTurned ? 1 : Matrix::pitch);
    });
  }

  /// Sixteen lines from line `16 * i` on, and the terms of one round.
  __device__ __forceinline__ Fragment operator()(int i, int round) const {
    const T* const at = starts_[i] + round * terms * (IsTurned ? Matrix::pitch : 1);
    if constexpr (is_by_words) {
      const auto* const words = reinterpret_cast<const uint32_t*>(at);
      const int second = IsRight ? Matrix::pitch : halves_[i], third = IsRight ? halves_[i] : Matrix::pitch;
      return rounded({{words[0], words[second], words[third], words[second + third]}});
    } else {
      return rounded(product::read_quarters<IsTurned>(at));
    }
  }

 private:
  __device__ __forceinline__ static Fragment rounded(Fragment words) {
    if constexpr (sizeof(T) == 2 || Matrix::is_rounded) return words;
    const auto one = [](uint32_t word) { return product::round_to_tf32(__uint_as_float(word)); };
    return {{one(words[0]), one(words[1]), one(words[2]), one(words[3])}};
  }

  const T* starts_[(Count + 15) / 16];
  int halves_[(Count + 15) / 16];
};

/// A warp's sums, with the product of two operands' lines added.
template <class T, int Terms, int Unroll, class Sums, class Left, class Right>
__device__ __forceinline__ Sums with_product(Sums sums, const Left left, const Right right) {
#pragma unroll(Unroll)
  for (int round = 0; round < (Terms * sizeof(T) + 31) / 32; ++round) {
    Fragment strips[Sums::rows / 2], pair;
    repeat<Sums::rows / 2>([&](int i, int) { strips[i] = left(i, round); });
    repeat<Sums::packs, Sums::rows / 2>([&](int j, int i) {
      if (j % 2 == 0 && i == 0) pair = right(j / 2, round);
      Pack<float, 2>&upper = sums.pack(2 * i, j), &lower = sums.pack(2 * i + 1, j);
      product::multiply_add<T>(upper[0], upper[1], lower[0], lower[1], strips[i], pair[j % 2 * 2], pair[j % 2 * 2 + 1]);
    });
  }
  return sums;
}

}  // namespace kiln::detail::fused
