#pragma once

#include "kiln/ops/pool.h"
#include "pool/geometry.h"

/// What the records of max pooling and average pooling, and the functions that call them, share.
namespace kiln::pooling {

/// An error in `function`'s name unless both sides are at least `least`, and small enough for the kernels.
void require_size(std::string_view function, const char* name, Size2d size, int64_t least = 1);
/// The height and width of `x`; an error unless it is floating images.
Size2d checked_image(std::string_view function, const Tensor& x);
/// Whether the outputs for these images are to be channels-last.
bool asks_for_channels_last(const Tensor& x);
/// Checks the arguments, and lays the windows over the image.
detail::PoolAttrs plan_pooling(std::string_view function, const Tensor& x, Size2d size,
                               const MaxPool2dOptions& options);

/// The shape of input 0, with the height and width of one side of the pooling.
Shape shape_of(const Call& call, int detail::PoolAxis::*side);
/// Declares an output in the call's layout.
void add_images(Call& call, const Shape& shape, DType dtype);
/// Checks input 0, which lies on side `from` of the pooling, and declares the values on side `to`.
void infer_values(Call& call, int detail::PoolAxis::*from, int detail::PoolAxis::*to);
/// The gradient in the layout of the outputs, which the fast kernels need. It is the smallest tensor to copy.
Tensor arranged(const Tensor& grad, const detail::PoolAttrs& attrs);

}  // namespace kiln::pooling
