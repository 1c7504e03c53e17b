// The views that are made of other views.
#include "kiln/kernel.h"

namespace kiln {
namespace {

/// `wrap_dim`, whose failure Python sees as an IndexError.
int place_of_dim(const char* function, const Tensor& x, int64_t dim) {
  try {
    return wrap_dim(function, dim, x.rank());
  } catch (const Error& error) {
    throw IndexingError(error.what());
  }
}

int64_t size_of_dim(const char* function, const Tensor& x, int64_t dim) {
  if (x.rank() == 0) throw IndexingError(detail::in_context(function, "a tensor of rank 0 has no dimensions"));
  return x.size(place_of_dim(function, x, dim));
}

}  // namespace

Tensor unflatten(const Tensor& x, int64_t dim, const std::vector<int64_t>& sizes) {
  const int64_t size = size_of_dim("unflatten", x, dim);
  const Shape given(sizes);
  // A -1 is filled in here, since for an empty tensor `reshape` could not tell it.
  double product = 1;  // which cannot overflow
  for (const int64_t each : given) product *= static_cast<double>(each);
  const bool has_open_size = product < 0 && product > -0x1p62;
  Shape shape = x.shape();
  int place = wrap_dim("unflatten", dim, x.rank());
  shape.erase(place);
  double filled_product = 1;
  for (int64_t each : given) {
    if (each == -1 && has_open_size) each = size / static_cast<int64_t>(-product);
    filled_product *= static_cast<double>(each);
    shape.insert(place++, each);
  }
  require_in("unflatten", filled_product == static_cast<double>(size), "the sizes ", given, " do not multiply to ",
             size, ", that of dimension ", place - given.rank());
  return x.reshape(shape);
}

Tensor squeeze(const Tensor& x, const Dims& dims) {
  bool is_named[max_rank] = {};
  for (const int64_t dim : dims) is_named[place_of_dim("squeeze", x, dim)] = true;
  Shape shape;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (x.size(dim) != 1 || !(dims.empty() || is_named[dim])) shape.push_back(x.size(dim));
  }
  return x.view(shape);
}

Tensor narrow(const Tensor& x, int64_t dim, int64_t start, int64_t length) {
  const int64_t size = size_of_dim("narrow", x, dim), first = start < 0 ? start + size : start;
  require_in("narrow", first >= 0 && length >= 0 && length <= size - first, length, " entries from ", start,
             " do not lie in dimension ", dim, " of size ", size);
  return x.slice(dim, first, first + length);
}

TensorList chunk(const Tensor& x, int64_t chunks, int64_t dim) {
  require_in("chunk", chunks > 0, "the number of chunks must be positive, not ", chunks);
  const int64_t size = size_of_dim("chunk", x, dim);
  if (size == 0) return split_with_sizes(x, std::vector<int64_t>(static_cast<size_t>(chunks), 0), dim);
  return split(x, (size - 1) / chunks + 1, dim);
}

}  // namespace kiln
