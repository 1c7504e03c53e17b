#pragma once

#include <span>

#include "matmul/gemm.h"

/// The three ways to multiply matrices on the CPU.
namespace kiln::detail {

template <class T>
T* element_at(T* first, const MatrixLayout& layout, int64_t matrix, int64_t row, int64_t column) {
  return first + matrix * layout.batch_stride +
         (layout.transposed ? column * layout.leading + row : row * layout.leading + column);
}

inline int64_t step_down(const MatrixLayout& layout) { return layout.transposed ? 1 : layout.leading; }
inline int64_t step_across(const MatrixLayout& layout) { return layout.transposed ? layout.leading : 1; }

/// A rectangle of one matrix of c.
struct ProductBlock {
  int64_t matrix, row, rows, column, columns;
};

/// An f32 product with its epilogue.
struct TiledOperands {
  const float* a;
  const float* b;
  float* c;
  const float* bias = nullptr;
  float* row_sums = nullptr;
  const Epilogue* epilogue = nullptr;  // c then has no gaps
};

/// Copies [depth, columns] of `b` into the panels that cpu_tile.h describes.
void pack_panels(float* panels, const float* b, const MatrixLayout& layout, int64_t depth, int64_t columns);

size_t tiled_scratch_bytes(const Gemm& gemm);
/// Needs k > 0. The result does not depend on the number of threads.
void multiply_in_tiles(const Gemm& gemm, const TiledOperands& operands, std::span<std::byte> scratch);

/// For f32, where m or n is 1, or k is 0. It takes no row sums and no epilogue.
void multiply_with_vector(const Gemm& gemm, const TiledOperands& operands);

/// For f64.
void multiply_with_eigen(const Gemm& gemm, const GemmOperands& operands);

}  // namespace kiln::detail
