// An f32 product with a vector, on the CPU. It reads the matrix once, where it lies: as dot products if the terms of a
// sum are neighbours in memory, and else by adding a line of the matrix to neighbouring sums.
#include <algorithm>
#include <array>

#include "kiln/detail/cpu_vectors.h"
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

/// Adds the dot products of `Rows` rows with `vector`.
template <int Rows>
void add_dots(float* sums, const float* rows, int64_t stride, const float* vector, int64_t depth) {
  constexpr int lanes = 16;
  int64_t term = 0;
  if (depth >= lanes) {
    float parts[Rows][lanes] = {};
    for (; term + lanes <= depth; term += lanes) {
#pragma GCC unroll 4
      for (int i = 0; i < Rows; ++i) {
#pragma omp simd
        for (int lane = 0; lane < lanes; ++lane) parts[i][lane] += rows[i * stride + term + lane] * vector[term + lane];
      }
    }
    for (int i = 0; i < Rows; ++i) {
      float four[4];
      for (int j = 0; j < 4; ++j) four[j] = (parts[i][j] + parts[i][j + 8]) + (parts[i][j + 4] + parts[i][j + 12]);
      sums[i] += (four[0] + four[2]) + (four[1] + four[3]);
    }
  }
  float rests[Rows] = {};
  for (; term < depth; ++term) {
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) rests[i] += rows[i * stride + term] * vector[term];
  }
  for (int i = 0; i < Rows; ++i) sums[i] += rests[i];
}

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
    for (; i + 4 <= running.size; i += 4) add_dots<4>(running.sums + i, row(i), terms.sum_stride, vector, depth);
    for (; i < running.size; ++i) add_dots<1>(running.sums + i, row(i), 0, vector, depth);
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
  for (; term < terms.depth; ++term) add_lines<1>(running, terms, term);
}

/// A block is one row or one column of c.
void multiply_block(const Gemm& gemm, const TiledOperands& operands, const ProductBlock& block) {
  const bool is_column = gemm.n == 1;
  const int64_t count = block.rows * block.columns;
  std::array<float, most_sums> sums, totals;
  if (operands.bias != nullptr && !is_column) {
    std::copy_n(operands.bias + block.column, count, sums.begin());
  } else {
    std::fill_n(sums.begin(), count, operands.bias != nullptr ? operands.bias[0] : 0);
  }
  if (gemm.k > 0) {
    const auto down = [](const MatrixLayout& layout) { return layout.transposed ? 1 : layout.leading; };
    const auto across = [](const MatrixLayout& layout) { return layout.transposed ? layout.leading : 1; };
    const float* a = element_at(operands.a, gemm.a, block.matrix, block.row, 0);
    const float* b = element_at(operands.b, gemm.b, block.matrix, 0, block.column);
    const Terms terms = is_column ? Terms{a, b, down(gemm.a), across(gemm.a), down(gemm.b), gemm.k}
                                  : Terms{b, a, across(gemm.b), down(gemm.b), across(gemm.a), gemm.k};
    LongSums<float> running{sums.data(), totals.data(), count};
    with_widest_vectors([&](auto /*bytes*/) {
      terms.term_stride == 1 ? sum_along_rows(running, terms) : sum_down_columns(running, terms);
    });
    running.finish();
  }
  float* const c = element_at(operands.c, gemm.c, block.matrix, block.row, block.column);
  if (is_column && gemm.c.leading != 1) {
    for (int64_t i = 0; i < count; ++i) c[i * gemm.c.leading] = sums[i];
  } else {
    std::copy_n(sums.begin(), count, c);
  }
}

}  // namespace

// Threads share out the rows of c, or its one column, in strips. None shares a sum with another.
void multiply_with_vector(const Gemm& gemm, const TiledOperands& operands) {
  constexpr int64_t strip = 16;
  const bool is_column = gemm.n == 1;
  const int64_t length = is_column ? gemm.m : gemm.n, lines = is_column ? 1 : gemm.m;
  const int64_t strips = ceil_div(length, strip);
  parallel_for(gemm.batch * lines * strips, grain_for((gemm.k + 1) * 2), [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t line = begin / strips, first = begin % strips * strip;
      const int64_t count = std::min({(end - begin) * strip, length - first, most_sums});
      multiply_block(gemm, operands,
                     is_column ? ProductBlock{line, first, count, 0, 1}
                               : ProductBlock{line / lines, line % lines, 1, first, count});
      begin += ceil_div(count, strip);
    }
  });
}

}  // namespace kiln::detail
