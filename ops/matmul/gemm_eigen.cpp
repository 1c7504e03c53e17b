// Products in f64, by Eigen. It is slow to compile, so this is the only file that asks it for one. It keeps to the
// build's own instructions.
#define EIGEN_DONT_PARALLELIZE  // parallel_for splits the work, so that kiln alone decides on threads

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"  // g++ 12 reports it inside its own AVX-512 header
#include <Eigen/Core>
#pragma GCC diagnostic pop
#include <algorithm>

#include "kiln/kernel/layout.h"
#include "kiln/kernel/parallel.h"
#include "matmul/cpu_product.h"

namespace kiln::detail {
namespace {

template <int Order>
using Dense = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Order>;
template <class Matrix>
using View = Eigen::Map<Matrix, Eigen::Unaligned, Eigen::OuterStride<>>;

template <class Body>
void with_view(const double* first, int64_t rows, int64_t columns, const MatrixLayout& layout, const Body& body) {
  const Eigen::OuterStride<> stride(layout.leading);
  if (layout.transposed) return body(View<const Dense<Eigen::ColMajor>>(first, rows, columns, stride));
  body(View<const Dense<Eigen::RowMajor>>(first, rows, columns, stride));
}

void multiply_block(const Gemm& gemm, const GemmOperands& operands, const ProductBlock& block) {
  double* c = element_at(static_cast<double*>(operands.c), gemm.c, block.matrix, block.row, block.column);
  for (int64_t row = 0; row < block.rows; ++row) {
    if (operands.bias != nullptr) {
      std::copy_n(static_cast<const double*>(operands.bias) + block.column, block.columns, c + row * gemm.c.leading);
    } else {
      std::fill_n(c + row * gemm.c.leading, block.columns, 0.0);
    }
  }
  if (gemm.k == 0) return;

  const double* a = element_at(static_cast<const double*>(operands.a), gemm.a, block.matrix, block.row, 0);
  const double* b = element_at(static_cast<const double*>(operands.b), gemm.b, block.matrix, 0, block.column);
  View<Dense<Eigen::RowMajor>> result(c, block.rows, block.columns, Eigen::OuterStride<>(gemm.c.leading));
  with_view(a, block.rows, gemm.k, gemm.a, [&](const auto& left) {
    with_view(b, gemm.k, block.columns, gemm.b, [&](const auto& right) { result.noalias() += left * right; });
  });
}

}  // namespace

// Threads share out the longer side of all matrices of c, in strips. None shares a sum with another.
void multiply_with_eigen(const Gemm& gemm, const GemmOperands& operands) {
  constexpr int64_t strip = 16;
  const bool by_rows = gemm.m >= gemm.n;
  const int64_t length = std::max(gemm.m, gemm.n);
  const int64_t strips = ceil_div(length, strip);
  const int64_t vector_steps = std::min(gemm.m, gemm.n) * (gemm.k + 1) * 2;
  parallel_for(gemm.batch * strips, grain_for(vector_steps), [&](int64_t begin, int64_t end) {
    for (int64_t matrix = begin / strips; matrix * strips < end; ++matrix) {
      const int64_t first = std::max<int64_t>(begin - matrix * strips, 0) * strip;
      const int64_t count = std::min((end - matrix * strips) * strip, length) - first;
      multiply_block(
          gemm, operands,
          by_rows ? ProductBlock{matrix, first, count, 0, gemm.n} : ProductBlock{matrix, 0, gemm.m, first, count});
    }
  });
}

}  // namespace kiln::detail
