// What the steps and the exercise of lesson 14 share.
#pragma once

#include "14_hopper/instructions.h"

namespace lesson::boxes {

using kiln::Half;

/// A box is 64 by 64 elements in shared memory, and a group is four warps.
constexpr int side = 64, box_bytes = side * side * sizeof(Half), group_threads = 128;

struct Matrix {
  const Half* first;
  int rows, columns;
};

inline Matrix matrix_of(const kiln::Tensor& tensor) {
  return {static_cast<const Half*>(tensor.raw_data()), static_cast<int>(tensor.size(0)),
          static_cast<int>(tensor.size(1))};
}

/// Whether the call is one product without a bias, whose rows all split into aligned runs of 16 bytes.
inline bool has_aligned_rows(const Call& call) {
  const auto fits = [](const kiln::Tensor& tensor) {
    return tensor.rank() == 2 && tensor.numel() > 0 && tensor.numel() <= 1 << 30 && tensor.size(0) <= 1 << 20 &&
           tensor.size(1) <= 1 << 20 && tensor.size(1) % 8 == 0;
  };
  return !call.has_input(2) && aligned_to_16(call) && fits(call.input(0)) && fits(call.input(1)) && fits(call.output());
}

/// The swizzle repeats every 1024 bytes, so boxes start at a multiple of that. A launch asks for that much more.
constexpr int slack = 1024;

__device__ inline char* first_box() {
  char* const start = dynamic_shared<char>();
  return start + (slack - hopper::shared_address(start) % slack) % slack;
}

/// Has a group copy a box, with zeros outside the matrix. Eight neighbouring threads take one row.
__device__ inline void copy_by_hand(char* box, const Matrix& from, int top, int left) {
  for (int i = threadIdx.x; i < side * 8; i += group_threads) {
    const int row = i / 8, run = i % 8;
    uint4 eight = make_uint4(0, 0, 0, 0);
    if (top + row < from.rows && left + 8 * run < from.columns)
      eight = *reinterpret_cast<const uint4*>(from.first + (top + row) * from.columns + left + 8 * run);
    *reinterpret_cast<uint4*>(box + row * 128 + (run ^ (row % 8)) * 16) = eight;
  }
}

/// Rounds the sums of a block's groups, which stand one below the other, and writes them to y [m, n].
template <int Columns>
__device__ void write_sums(hopper::Sums<Columns>& sums, Half* y, int m, int n, int top, int left) {
  struct alignas(4) Pair {
    Half first, second;
  };
  sums.settle();
#pragma unroll
  for (int i = 0; i < Columns / 4; ++i) {
    const int row = top + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i % 2 * 8;
    const int column = left + threadIdx.x % 4 * 2 + i / 2 * 8;
    const Pair pair = {Half(sums.at[2 * i]), Half(sums.at[2 * i + 1])};
    if (row < m && column < n) *reinterpret_cast<Pair*>(y + row * n + column) = pair;
  }
}

}  // namespace lesson::boxes
