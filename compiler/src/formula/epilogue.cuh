#pragma once

#include "src/formula/device.cuh"

namespace kiln::detail::fused {

/// A formula as a kernel's store: see <kiln/detail/stores.cuh>. It takes each pack in pieces of the formula's width, as
/// the rows of a matrix with one column.
template <class Formula, int Words>
struct FormulaStore {
  static constexpr int width = Formula::W;
  using Piece = typename Formula::Piece;

  template <int N>
  struct Fetched {
    typename Formula::Loaded of[N / width];
  };

  uint64_t words[Words];

  template <int N>
  __device__ __forceinline__ Fetched<N> fetch(unsigned place, int count) const {
    Fetched<N> fetched;
#pragma unroll
    for (int i = 0; i < N; i += width)
      fetched.of[i / width] = Formula::load(words, Piece::at_row(place + i, i < count));
    return fetched;
  }

  template <class T, int N>
  __device__ __forceinline__ void finish(unsigned place, int count, const Pack<T, N>& values,
                                         const Fetched<N>& fetched) const {
    const auto pieces = bit_cast<Pack<Values<T, width, 1>, N / width>>(values);
#pragma unroll
    for (int i = 0; i < N; i += width) {
      if (i < count) Formula::finish(words, Piece::at_row(place + i, true), pieces[i / width], fetched.of[i / width]);
    }
  }
};

}  // namespace kiln::detail::fused
