#pragma once

#include "kiln/kernel/access.cuh"

namespace kiln::detail::conv {

template <class Index>
struct Cell {
  Index plane, row, column;
};

/// Planes of rows by columns, of pixels or of tiles, whose cells are numbered in that order. A thread finds its cell
/// from its number. A GPU has no instruction that divides integers, so `By` is a divisor prepared on the host.
template <class By>
struct GridOf {
  By by_columns, by_rows;

  GridOf() = default;
  template <class Index>
  GridOf(Index rows, Index columns) : by_columns(columns), by_rows(rows) {}

  template <class Index>
  __device__ __forceinline__ auto operator()(Index number) const {
    const auto line = by_columns(number);
    const auto plane = by_rows(line.quotient);
    return Cell<decltype(line.quotient)>{plane.quotient, plane.remainder, line.remainder};
  }
};
using Grid = GridOf<cuda::Divider>;

/// Whether 0 <= index < size. As an unsigned number a negative index is huge, so one comparison checks both ends.
__device__ __forceinline__ bool is_below(int index, int size) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(size);
}

}  // namespace kiln::detail::conv
