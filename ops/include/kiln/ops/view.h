#pragma once

#include <vector>

#include "kiln/tensor.h"

/// A view shares its tensor's elements, and gradients flow through it.
namespace kiln {

/// The same elements in another shape, of which one size may be -1: a view where that is possible, else a copy.
inline Tensor reshape(const Tensor& x, const Shape& shape) { return x.reshape(shape); }
/// Reshapes the dimensions from `start_dim` to `end_dim`, both included, into one.
inline Tensor flatten(const Tensor& x, int64_t start_dim = 0, int64_t end_dim = -1) {
  return x.flatten(start_dim, end_dim);
}
/// Reshapes `dim` into several dimensions, of which one size may be -1.
Tensor unflatten(const Tensor& x, int64_t dim, const std::vector<int64_t>& sizes);

/// A view without those of these dimensions, by default all, whose size is 1.
Tensor squeeze(const Tensor& x, const Dims& dim = {});
/// A view with a dimension of size 1 inserted at `dim`.
inline Tensor unsqueeze(const Tensor& x, int64_t dim) { return x.unsqueeze(dim); }

/// A view whose dimension i is dimension `dims[i]` of `x`.
inline Tensor permute(const Tensor& x, const Shape& dims) { return x.permute(dims); }
/// A view with two dimensions exchanged.
inline Tensor transpose(const Tensor& x, int64_t dim0, int64_t dim1) { return x.transpose(dim0, dim1); }

/// A view of entry `index` along `dim`, without that dimension.
inline Tensor select(const Tensor& x, int64_t dim, int64_t index) { return x.select(dim, index); }
/// A view of `length` entries along `dim`, from `start` on.
Tensor narrow(const Tensor& x, int64_t dim, int64_t start, int64_t length);
/// A view of a diagonal of `dim1` and `dim2`, which becomes the last dimension. 0 is the main one, 1 the next above.
Tensor diagonal(const Tensor& x, int64_t offset = 0, int64_t dim1 = 0, int64_t dim2 = 1);

/// A contiguous copy, through which gradients flow.
inline Tensor clone(const Tensor& x) { return x.clone(); }
/// A view that the tape does not track.
inline Tensor detach(const Tensor& x) { return x.detach(); }

}  // namespace kiln
