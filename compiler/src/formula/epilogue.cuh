#pragma once

#include "src/formula/device.cuh"

namespace kiln::detail::fused {

/// A formula as a kernel's store: see <kiln/detail/stores.cuh>. It takes each pack in pieces of the formula's width, as
/// the rows of a matrix with one column. Each position has `Gates` neighbouring places.
template <class Formula, int Gates, int Words>
struct FormulaStore {
  static constexpr int span = Formula::W * Gates;
  using Piece = typename Formula::Piece;

  template <int N>
  struct Fetched {
    typename Formula::Loaded of[N / span];
  };

  uint64_t words[Words];

  template <int N>
  __device__ __forceinline__ Fetched<N> fetch(unsigned place, int count) const {
    Fetched<N> fetched;
#pragma unroll
    for (int i = 0; i < N; i += span)
      fetched.of[i / span] = Formula::load(words, Piece::at_row((place + i) / Gates, i < count));
    return fetched;
  }

  template <class T, int N>
  __device__ __forceinline__ void finish(unsigned place, int count, const Pack<T, N>& values,
                                         const Fetched<N>& fetched) const {
#pragma unroll
    for (int i = 0; i < N; i += span) {
      Values<T, Formula::W, 1> given[Gates];
#pragma unroll
      for (int j = 0; j < span; ++j) given[j % Gates].at[0][j / Gates] = values[i + j];
      if (i < count) Formula::finish(words, Piece::at_row((place + i) / Gates, true), given, fetched.of[i / span]);
    }
  }
};

}  // namespace kiln::detail::fused
