#include "kiln/kernel/layout.h"

#include <algorithm>

#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/require.h"

namespace kiln {
namespace {

/// Whether the dimensions, taken in this order from the outermost, leave no gaps.
bool is_packed(const Tensor& tensor, const Shape& order) {
  if (tensor.numel() == 0) return true;
  int64_t step = 1;
  for (int i = order.rank() - 1; i >= 0; --i) {
    const int64_t size = tensor.shape()[order[i]];
    if (size != 1 && tensor.strides()[order[i]] != step) return false;
    step *= size;
  }
  return true;
}

}  // namespace

int wrap_dim(std::string_view function, int64_t dim, int rank) {
  const int count = std::max(rank, 1);
  if (dim < -count || dim >= count)
    detail::fail_in(function, "dimension ", dim, " is outside [", -count, ", ", count - 1, "]");
  return static_cast<int>(dim < 0 ? dim + count : dim);
}

Shape detail::memory_order(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  const Strides& strides = tensor.strides();
  Shape order = shape;
  // An insertion sort in which broadcast dimensions and those of size 1, whose strides say nothing, stay in place.
  const auto tells = [&](int64_t dim) { return shape[dim] != 1 && strides[dim] != 0; };
  for (int dim = 0; dim < shape.rank(); ++dim) {
    order[dim] = dim;
    if (!tells(dim)) continue;
    for (int here = dim, before = dim - 1; before >= 0; --before) {
      if (!tells(order[before])) continue;
      if (strides[order[before]] >= strides[dim]) break;
      std::swap(order[before], order[here]);
      here = before;
    }
  }
  return order;
}

Strides strides_like(const Shape& shape, const Tensor& like) {
  if (like.rank() != shape.rank() || like.is_contiguous()) return contiguous_strides(shape);
  const Shape order = is_channels_last(like) ? Shape{0, 2, 3, 1} : detail::memory_order(like);
  Strides strides = shape;
  int64_t step = 1;
  for (int i = shape.rank() - 1; i >= 0; --i) {
    strides[order[i]] = step;
    step *= std::max<int64_t>(shape[order[i]], 1);
  }
  return strides;
}

bool is_dense(const Tensor& tensor) { return is_packed(tensor, detail::memory_order(tensor)); }

bool is_channels_last(const Tensor& tensor) { return tensor.rank() == 4 && is_packed(tensor, {0, 2, 3, 1}); }

bool is_aligned(const Tensor& tensor, size_t bytes) {
  const auto base = reinterpret_cast<uintptr_t>(detail::storage_of(tensor).data());  // null now means aligned later
  return (base + detail::impl_of(tensor).offset * size_of(tensor.dtype())) % bytes == 0;
}

AroundDim around_dim(const Shape& shape, int dim) {
  if (shape.empty()) return {1, 1, 1};
  return {shape.slice(0, dim).numel(), shape[dim], shape.slice(dim + 1, shape.rank()).numel()};
}

bool detail::repeats_elements(const Tensor& tensor) {
  const Shape order = memory_order(tensor);
  int64_t inner = 1;  // the elements that the dimensions inside this one span
  for (int place = order.rank() - 1; place >= 0 && tensor.numel() > 0; --place) {
    const int64_t size = tensor.shape()[order[place]], stride = tensor.strides()[order[place]];
    if (size > 1 && stride < inner) return true;
    inner += (size - 1) * stride;
  }
  return false;
}

}  // namespace kiln
