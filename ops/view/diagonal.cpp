#include <algorithm>

#include "kiln/detail/op_attrs.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

using detail::DiagonalAttrs;

void infer_diagonal(Call& call) {
  const Tensor& x = call.input(0);
  const auto& [offset, rows, columns] = call.attrs<DiagonalAttrs>();
  require(rows != columns, "needs two dimensions of ", x.shape(), " but got ", rows, " twice");
  const int64_t held = std::clamp(offset, -x.size(rows), x.size(columns));
  const int64_t top = std::max<int64_t>(-held, 0), left = std::max<int64_t>(held, 0);
  Shape shape = x.shape();
  Strides strides = x.strides();
  for (const int dim : {std::max(rows, columns), std::min(rows, columns)}) {
    shape.erase(dim);
    strides.erase(dim);
  }
  shape.push_back(std::min(x.size(rows) - top, x.size(columns) - left));
  strides.push_back(x.stride(rows) + x.stride(columns));
  call.add_view(shape, strides, top * x.stride(rows) + left * x.stride(columns));
}

TensorList diagonal_backward(const Backward& b) {
  const auto& [offset, rows, columns] = b.attrs<DiagonalAttrs>();
  const Tensor whole = zeros(b.input_shape(0), b.grad().options());
  diagonal(whole, offset, rows, columns).copy_(b.grad());
  return {whole};
}

const Op& diagonal_op = define_op({
    .name = "diagonal",
    .infer = infer_diagonal,
    .backward = diagonal_backward,
    .samples = []() -> std::vector<Sample> {
      return {{{randn({3, 4}, {DType::f64})}, DiagonalAttrs{1, 0, 1}},
              {{randn({3, 2, 4}, {DType::f64})}, DiagonalAttrs{-2, 2, 0}}};
    },
    .is_plain_view = true,
});

}  // namespace

Tensor diagonal(const Tensor& x, int64_t offset, int64_t dim1, int64_t dim2) {
  const int rows = wrap_dim("diagonal", dim1, x.rank()), columns = wrap_dim("diagonal", dim2, x.rank());
  return diagonal_op({x}, DiagonalAttrs{offset, rows, columns});
}

Tensor diag(const Tensor& x, int64_t diagonal) {
  if (x.rank() == 2) return kiln::diagonal(x, diagonal).clone();
  require_in("diag", x.rank() == 1, "needs a vector or a matrix but got ", x.shape());
  require_in("diag", diagonal > INT32_MIN && diagonal < INT32_MAX, "no matrix has room for diagonal ", diagonal);
  const int64_t side = x.size(0) + std::abs(diagonal);
  Tensor matrix = zeros({side, side}, x.options());
  kiln::diagonal(matrix, diagonal).copy_(x);
  return matrix;
}

}  // namespace kiln
