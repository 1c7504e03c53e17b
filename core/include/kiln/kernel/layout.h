#pragma once

#include <cstdint>
#include <string_view>

#include "kiln/tensor.h"

namespace kiln {

/// a / b rounded up, for a positive `b` and an `a` that is not negative.
template <class A, class B>
KILN_HOST_DEVICE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

/// `dim` as a number from 0, where a negative one counts from the end; an error in `function`'s name if it is out of
/// range. As in PyTorch, rank 0 takes 0 and -1.
int wrap_dim(std::string_view function, int64_t dim, int rank);

/// Strides with no gaps for `shape`, whose dimensions lie in memory in the same order as those of `like`.
/// An output made with them keeps its input's layout, such as channels-last.
Strides strides_like(const Shape& shape, const Tensor& like);

/// Whether the elements fill their span exactly once, in any order of dimensions.
bool is_dense(const Tensor& tensor);

/// Whether this is [N, C, H, W] lying in memory as N, H, W, C with no gaps. It may be contiguous as well.
bool is_channels_last(const Tensor& tensor);

/// Whether the first element's address is a multiple of `bytes` (at most 64). Works before memory is assigned.
bool is_aligned(const Tensor& tensor, size_t bytes);

/// A shape seen as [outer, size, inner] around one dimension.
struct AroundDim {
  int64_t outer, size, inner;
};
/// `shape` around `dim`, which counts from 0.
AroundDim around_dim(const Shape& shape, int dim);

}  // namespace kiln
