#include <algorithm>

#include "copy/fill.h"
#include "kiln/detail/expands_to.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

/// `value` as a number of the dtype's own kind, with which `where` keeps that dtype.
Scalar number_for(DType dtype, Scalar value) {
  if (is_floating(dtype)) return value;
  if (dtype == DType::boolean) return value.as<bool>();
  require_in("masked_fill", detail::fits_in(value, dtype), "the value ", value.as<double>(), " does not fit in ",
             dtype);
  return value.as<int64_t>();
}

/// Zeroes the elements of each matrix for which `is_cut(column, row + diagonal)`.
Tensor triangle(const char* name, const Tensor& x, int64_t diagonal, Tensor (*is_cut)(const Operand&, const Operand&)) {
  require_in(name, x.rank() >= 2, "needs at least two dimensions but got ", x.shape());
  const int64_t rows = x.size(-2), columns = x.size(-1), first = std::clamp(diagonal, -rows, columns);
  const TensorOptions options{.device = x.device()};
  return masked_fill(x, is_cut(arange(columns, options), arange(first, first + rows, 1, options).unsqueeze(1)), 0);
}

}  // namespace

Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value) {
  require_in("masked_fill", mask.dtype() == DType::boolean, "the mask must be bool, but is ", mask.dtype());
  require_in("masked_fill", detail::expands_to(mask.shape(), x.shape()), "the mask ", mask.shape(),
             " does not broadcast to the input's shape ", x.shape());
  return where(mask, number_for(x.dtype(), value), x);
}

Tensor nonzero(const Tensor& x) {
  detail::forbid_in_trace("nonzero");
  const std::vector<uint8_t> flags = x.detach().to(DType::boolean).to_vector<uint8_t>();
  const int rank = x.rank();
  const int64_t count = std::ranges::count(flags, 1), width = rank > 0 ? x.size(-1) : 1;
  const Tensor places = empty({count, rank}, {DType::i64});
  auto* next = reinterpret_cast<int64_t*>(detail::address_of(places));
  std::vector<int64_t> columns(static_cast<size_t>(width));
  Shape place = Shape::filled(rank, 0);
  for (auto row = flags.begin(); rank > 0 && row != flags.end(); row += width) {
    int64_t found = 0;
    for (int64_t column = 0; column < width; ++column) {  // with no branch, which would be guessed wrong
      columns[found] = column;
      found += row[column];
    }
    for (int dim = 0; dim < rank; ++dim) {
      for (int64_t i = 0; i < found; ++i) next[i * rank + dim] = dim == rank - 1 ? columns[i] : place[dim];
    }
    next += found * rank;
    for (int dim = rank - 2; dim >= 0 && ++place[dim] == x.shape()[dim]; --dim) place[dim] = 0;
  }
  return places.to(x.device());
}

Tensor masked_select(const Tensor& x, const Tensor& mask) {
  require_in("masked_select", mask.dtype() == DType::boolean, "the mask must be bool, but is ", mask.dtype());
  const Shape shape = broadcast_shapes(x.shape(), mask.shape());
  return index(x.expand(shape).flatten(), {mask.expand(shape).flatten()});
}

Tensor tril(const Tensor& x, int64_t diagonal) { return triangle("tril", x, diagonal, gt); }
Tensor triu(const Tensor& x, int64_t diagonal) { return triangle("triu", x, diagonal, lt); }

}  // namespace kiln
