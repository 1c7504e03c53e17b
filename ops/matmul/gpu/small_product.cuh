#pragma once

#include "kiln/detail/early_launch.cuh"
#include "matmul/gpu/arguments.h"
#include "matmul/gpu/matrix_units.cuh"

// Small f32 products, whose time is latency. A block makes 32 by 32 elements of c, so that even a small c spreads over
// the GPU. Its 8 warps take turns along k, 16 terms at a time, and read their operands straight into registers: a k of
// 256 is in flight all at once. Their sums meet in shared memory, in a fixed order, and the epilogue follows.
//
// Lane 4g + t holds terms 4t to 4t + 3 of lines 4g to 4g + 3 of each operand,
// a square that takes four 16-byte loads whichever way the operand lies. It sums rows 4g to 4g + 3 by columns 8t to
// 8t + 7 of c. The matrix units number lines and terms otherwise, which a sum of products does not mind.
namespace kiln::detail::product::small {

constexpr int tile = small_tile, threads = small_threads;
constexpr int lanes = 32, warps = threads / lanes;
constexpr int turn_terms = 16;
constexpr int turns_in_flight = 2;

using Four = cuda::Pack<float, 4>;
using Square = float[4][4];  // [line][term]
using Sums = float[4][8];    // [row][column]

/// What lies outside the operand reads as zero.
template <Loads How, int Gates>
__device__ __forceinline__ void load_square(Square& square, const Lines& from, int line, int term, int terms) {
  const auto* const first = static_cast<const float*>(from.first);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int own = gated_line<Gates>(line + i, from.count);
    Four four{};
    if constexpr (How == Loads::along_terms) {
      if (line + i < from.count && term < terms) four = cuda::load<4>(first + (own * from.line_stride + term));
    } else if constexpr (How == Loads::along_lines) {
      if (line < from.count && term + i < terms) four = cuda::load<4>(first + ((term + i) * from.term_stride + line));
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (line + i < from.count && term + j < terms)
          four[j] = first[own * from.line_stride + (term + j) * from.term_stride];
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) (How == Loads::along_lines ? square[j][i] : square[i][j]) = four[j];
  }
}

/// A warp's turn in full precision, with each lane fetching the squares that it needs from the others.
__device__ __forceinline__ void multiply_in_f32(Sums& sums, const Square& a, const Square& b) {
  const int g = threadIdx.x % lanes / 4, t = threadIdx.x % 4;
#pragma unroll 1
  for (int holder = 0; holder < 4; ++holder) {
#pragma unroll
    for (int term = 0; term < 4; ++term) {
      float left[4];
#pragma unroll
      for (int row = 0; row < 4; ++row) left[row] = __shfl_sync(0xFFFFFFFFU, a[row][term], 4 * g + holder);
#pragma unroll
      for (int column = 0; column < 8; ++column) {
        const float right = __shfl_sync(0xFFFFFFFFU, b[column % 4][term], 4 * (2 * t + column / 4) + holder);
#pragma unroll
        for (int row = 0; row < 4; ++row) sums[row][column] += left[row] * right;
      }
    }
  }
}

#if __CUDA_ARCH__ >= 800
/// A warp's turn on the matrix units. To an instruction, a lane's two rows are g and g + 8, its two terms t and t + 4,
/// its line of b is column g, and its sums are columns 2t and 2t + 1: the lines that groups 2t and 2t + 1 gave.
__device__ __forceinline__ void multiply_in_tf32(Sums& sums, const Square& a, const Square& b) {
#pragma unroll
  for (int term = 0; term < 4; term += 2) {
#pragma unroll
    for (int row = 0; row < 4; row += 2) {
      const Fragment left{round_to_tf32(a[row][term]), round_to_tf32(a[row + 1][term]), round_to_tf32(a[row][term + 1]),
                          round_to_tf32(a[row + 1][term + 1])};
#pragma unroll
      for (int line = 0; line < 4; ++line) {
        multiply_add<float>(sums[row][line], sums[row][line + 4], sums[row + 1][line], sums[row + 1][line + 4], left,
                            round_to_tf32(b[line][term]), round_to_tf32(b[line][term + 1]));
      }
    }
  }
}
#else
__device__ __forceinline__ void multiply_in_tf32(Sums& sums, const Square& a, const Square& b) {
  multiply_in_f32(sums, a, b);
}
#endif

__device__ __forceinline__ void add_lines(Four& totals, const Square& a) {
#pragma unroll
  for (int i = 0; i < 4; ++i) totals[i] += (a[i][0] + a[i][1]) + (a[i][2] + a[i][3]);
}

/// What the warps of a block have summed.
struct Shares {
  Four of_c[warps][tile][tile / 4];
  Four of_rows[threads];  // each thread's sums of its four lines of a; registers have no room for them

  /// Neighbouring groups of lanes swap their places in pairs, and so write to different banks.
  __device__ __forceinline__ Four& at(int warp, int row, int four) { return of_c[warp][row][four ^ (row / 4 % 2)]; }
};

template <Loads OfA, Loads OfB, bool Tf32, bool SumsRows, int Gates, class Store>
__device__ __forceinline__ void multiply(const Arguments& p, const Store& store) {
  __shared__ Shares shares;
  const int thread = threadIdx.x, warp = thread / lanes, g = thread % lanes / 4, t = thread % 4;
  const int top = blockIdx.y * tile, left = blockIdx.x * tile;
  constexpr int round_terms = warps * turn_terms, flight_terms = turns_in_flight * round_terms;
  cuda::wait_for_earlier_kernels();

  Square a[turns_in_flight], b[turns_in_flight];
  const auto load_turn = [&](int slot, int start) {
    int line = 4 * g;
    asm volatile("" : "+r"(line));  // or the compiler keeps every address in registers, and spills the operands
    load_square<OfA, 1>(a[slot], p.a, top + line, start + 4 * t, p.terms);
    load_square<OfB, Gates>(b[slot], p.b, left + line, start + 4 * t, p.terms);
  };
#pragma unroll
  for (int slot = 0; slot < turns_in_flight; ++slot) load_turn(slot, warp * turn_terms + slot * round_terms);

  Sums sums = {};
  const bool sums_rows = SumsRows && blockIdx.x == 0;
  if (sums_rows) shares.of_rows[thread] = {};
#pragma unroll 1
  for (int first = warp * turn_terms; first < p.terms; first += flight_terms) {
#pragma unroll
    for (int slot = 0; slot < turns_in_flight; ++slot) {
      const int start = first + slot * round_terms;
      Tf32 ? multiply_in_tf32(sums, a[slot], b[slot]) : multiply_in_f32(sums, a[slot], b[slot]);
      if (sums_rows) add_lines(shares.of_rows[thread], a[slot]);
      if (first + flight_terms < p.terms) load_turn(slot, start + flight_terms);
    }
  }

  // The four elements of c that this thread writes in the end. What they need loads while the warps meet.
  const int row = thread / (tile / 4), four = thread % (tile / 4), column = left + 4 * four;
  const unsigned place = (top + row) * p.b.count + column;
  const int count = top + row < p.a.count ? p.b.count - column : 0;
  const auto fetched = store.template fetch<4>(place, count);
  Four bias{};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (p.bias != nullptr && j < count)
      bias[j] = static_cast<const float*>(p.bias)[gated_line<Gates>(column + j, p.b.count)];
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    shares.at(warp, 4 * g + i, 2 * t) = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    shares.at(warp, 4 * g + i, 2 * t + 1) = {sums[i][4], sums[i][5], sums[i][6], sums[i][7]};
  }
  __syncthreads();

  Four total{};
#pragma unroll
  for (int from = 0; from < warps; ++from) {
    const Four share = shares.at(from, row, four);
#pragma unroll
    for (int j = 0; j < 4; ++j) total[j] += share[j];
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) total[j] += bias[j];
  store.finish(place, count, total, fetched);
  if (sums_rows && thread < tile && top + thread < p.a.count) {
    float of_row = 0;
#pragma unroll
    for (int from = 0; from < 4 * warps; ++from)
      of_row += shares.of_rows[from / 4 * lanes + thread / 4 * 4 + from % 4][thread % 4];
    static_cast<float*>(p.row_sums)[top + thread] = of_row;
  }
}

}  // namespace kiln::detail::product::small
