// An f32 product with a vector, on the CPU. It reads the matrix once, where it lies: as dot products if the terms of a
// sum are neighbours in memory, and else by adding a line of the matrix to neighbouring sums.
#include <algorithm>
#include <array>

#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/long_sums.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/parallel.h"
#include "matmul/cpu_product.h"

namespace kiln::detail {
namespace {

constexpr int64_t most_sums = 2048;  // at a time, on the stack
constexpr int64_t most_terms = 2048;

/// Sum i is that of `matrix[i * sum_stride + term * term_stride] * vector[term * vector_stride]`.
struct Terms {
  const float *matrix, *vector;
  int64_t sum_stride, term_stride, vector_stride, depth;
};

using FourFloats = Lanes<float, 16>;

/// Adds the dot products of `Rows` rows with `vector`. It takes the terms 16 at a time, then 4, then one.
template <int Bytes, int Rows>
void add_dots(float* sums, const float* rows, int64_t stride, const float* vector, int64_t depth) {
  int64_t term = 0;
  // Adds terms of row i from `first` on, as many as a part has lanes, to `parts[i]`.
  const auto take = [&]<class Part>(Part* parts, int64_t first) {
    Part factors, values;
    load_lanes(factors, vector + first);
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) {
      load_lanes(values, rows + i * stride + first);
      parts[i] += values * factors;
    }
  };
  FourFloats fours[Rows] = {};
  if (depth >= 16) {
    constexpr int vectors = 64 / Bytes;
    Lanes<float, Bytes> parts[vectors][Rows] = {};
    for (; term + 16 <= depth; term += 16) {
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j) take(parts[j], term + j * Bytes / 4);
    }
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) {
      Lanes<float, Bytes> part = parts[0][i];
#pragma GCC unroll 4
      for (int j = 1; j < vectors; ++j) part += parts[j][i];
#pragma GCC unroll 4
      for (int j = 0; j < Bytes / 4; j += 4) fours[i] += FourFloats{part[j], part[j + 1], part[j + 2], part[j + 3]};
    }
  }
  for (; term + 4 <= depth; term += 4) take(fours, term);
  float totals[Rows];
#pragma GCC unroll 4
  for (int i = 0; i < Rows; ++i) totals[i] = (fours[i][0] + fours[i][2]) + (fours[i][1] + fours[i][3]);
  for (int rest = 0; rest < 3 && term + rest < depth; ++rest) take(totals, term + rest);
#pragma GCC unroll 4
  for (int i = 0; i < Rows; ++i) sums[i] += totals[i];
}

template <int Bytes>
void sum_along_rows(LongSums<float>& running, const Terms& terms) {
  std::array<float, most_terms> copy;
  for (int64_t first = 0; first < terms.depth; first += most_terms) {
    const int64_t depth = std::min(most_terms, terms.depth - first);
    const float* vector = terms.vector + first * terms.vector_stride;
    if (terms.vector_stride != 1) {
      for (int64_t i = 0; i < depth; ++i) copy[i] = vector[i * terms.vector_stride];
      vector = copy.data();
    }
    const auto row = [&](int64_t i) { return terms.matrix + i * terms.sum_stride + first; };
    int64_t i = 0;
    for (; i + 4 <= running.size; i += 4) add_dots<Bytes, 4>(running.sums + i, row(i), terms.sum_stride, vector, depth);
    for (; i < running.size; ++i) add_dots<Bytes, 1>(running.sums + i, row(i), 0, vector, depth);
    running.added();
  }
}

/// Adds `Lines` lines of the matrix, from line `first` on, for each load and store of a sum.
template <int Lines>
void add_lines(LongSums<float>& running, const Terms& terms, int64_t first) {
  float factors[Lines];
  for (int j = 0; j < Lines; ++j) factors[j] = terms.vector[(first + j) * terms.vector_stride];
  const int64_t size = running.size, stride = terms.term_stride;
  const float* const lines = terms.matrix + first * stride;
  float* const sums = running.sums;
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) {
    float sum = 0;
#pragma GCC unroll 8
    for (int j = 0; j < Lines; ++j) sum += lines[j * stride + i] * factors[j];
    sums[i] += sum;
  }
  running.added();
}

void sum_down_columns(LongSums<float>& running, const Terms& terms) {
  int64_t term = 0;
  for (; term + 8 <= terms.depth; term += 8) add_lines<8>(running, terms, term);
  for (; term + 2 <= terms.depth; term += 2) add_lines<2>(running, terms, term);
  if (term < terms.depth) add_lines<1>(running, terms, term);
}

/// A block is one row or one column of c. Its sums grow in c itself, unless they lie apart there.
template <int Bytes>
void multiply_block(const Gemm& gemm, const TiledOperands& operands, const ProductBlock& block) {
  const bool is_column = gemm.n == 1, lie_apart = is_column && gemm.c.leading != 1;
  const int64_t count = block.rows * block.columns;
  std::array<float, most_sums> together, totals;
  float* const c = element_at(operands.c, gemm.c, block.matrix, block.row, block.column);
  float* const sums = lie_apart ? together.data() : c;
  if (operands.bias != nullptr && !is_column) {
    std::copy_n(operands.bias + block.column, count, sums);
  } else {
    std::fill_n(sums, count, operands.bias != nullptr ? operands.bias[0] : 0);
  }
  if (gemm.k > 0) {
    const float* a = element_at(operands.a, gemm.a, block.matrix, block.row, 0);
    const float* b = element_at(operands.b, gemm.b, block.matrix, 0, block.column);
    const Terms terms = is_column ? Terms{a, b, step_down(gemm.a), step_across(gemm.a), step_down(gemm.b), gemm.k}
                                  : Terms{b, a, step_across(gemm.b), step_down(gemm.b), step_across(gemm.a), gemm.k};
    LongSums<float> running{sums, totals.data(), count};
    const bool has_dots = terms.term_stride == 1 && (terms.depth > 1 || terms.sum_stride != 1);
    has_dots ? sum_along_rows<Bytes>(running, terms) : sum_down_columns(running, terms);
    running.finish();
  }
  for (int64_t i = 0; lie_apart && i < count; ++i) c[i * gemm.c.leading] = sums[i];
}

}  // namespace

// Threads share out the rows of c, or its one column, in strips. None shares a sum with another.
void multiply_with_vector(const Gemm& gemm, const TiledOperands& operands) {
  constexpr int64_t strip = 16;
  const bool is_column = gemm.n == 1;
  const int64_t length = is_column ? gemm.m : gemm.n, lines = is_column ? 1 : gemm.m;
  const int64_t strips = ceil_div(length, strip);
  parallel_for(gemm.batch * lines * strips, grain_for((gemm.k + 1) * 2), [&](int64_t begin, int64_t end) {
    with_widest_vectors([&]<int Bytes>(VectorBytes<Bytes>) {
      int64_t matrix = begin / strips / lines, line = begin / strips % lines, first = begin % strips * strip;
      for (int64_t left = end - begin; left > 0;) {
        const int64_t count = std::min({left * strip, length - first, most_sums});
        multiply_block<Bytes>(
            gemm, operands,
            is_column ? ProductBlock{matrix, first, count, 0, 1} : ProductBlock{matrix, line, 1, first, count});
        left -= ceil_div(count, strip);
        first += count;
        if (first < length) continue;
        first = 0;
        line = line + 1 < lines ? line + 1 : 0;
        matrix += line == 0 ? 1 : 0;
      }
    });
  });
}

}  // namespace kiln::detail
