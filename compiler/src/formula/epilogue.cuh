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
      if constexpr (Gates == 1) {
        given[0].at[0] = bit_cast<Pack<Kept<T, span>, N / span>>(values)[i / span];
      } else {
        Pack<T, Formula::W> gates[Gates];
#pragma unroll
        for (int j = 0; j < span; ++j) gates[j % Gates][j / Gates] = values[i + j];
#pragma unroll
        for (int gate = 0; gate < Gates; ++gate) given[gate].set(0, gates[gate]);
      }
      if (i < count) Formula::finish(words, Piece::at_row((place + i) / Gates, true), given, fetched.of[i / span]);
    }
  }
};

/// A formula as a kernel's load, which <kiln/detail/stores.cuh> also describes.
template <class Formula, class T, int Width>
struct FormulaLoad {
  static constexpr int width = Width, pieces = Width / Formula::W;
  using Piece = typename Formula::Piece;

  struct Fetched {
    typename Formula::Loaded of[pieces];
  };

  const uint64_t* words;

  __device__ __forceinline__ Fetched fetch(unsigned place) const {
    Fetched fetched;
#pragma unroll
    for (int i = 0; i < pieces; ++i) fetched.of[i] = Formula::load(words, Piece::at_row(place + i * Formula::W, true));
    return fetched;
  }

  __device__ __forceinline__ Pack<T, Width> finish(unsigned place, bool stores, const Fetched& fetched) const {
    Pack<Kept<T, Formula::W>, pieces> values;
#pragma unroll
    for (int i = 0; i < pieces; ++i)
      values[i] = Formula::finish(words, Piece::at_row(place + i * Formula::W, true), stores, fetched.of[i]).at[0];
    return bit_cast<Pack<T, Width>>(values);
  }
};

}  // namespace kiln::detail::fused
