#pragma once

#include "kiln/kernel/call.h"
#include "kiln/ops/conv.h"

/// For those who add a kernel to one of the three convolution ops, whose tensors all have four dimensions but the bias:
///
///     op                   inputs                       output
///     conv2d               x, weight, optional bias     y
///     conv2d_input_grad    dy, weight                   dx
///     conv2d_weight_grad   x, dy                        dweight
namespace kiln {

/// The options of a call of any of the three. `padding.size()` is what lies above the image and to its left. Below and
/// to the right there is one more where `Padding::same` came to an odd number, as the shape of y shows.
Conv2dOptions conv2d_options(const Call& call);

/// The attributes with which any of the three is called, as by a `Sample`, for an x and a weight of these shapes.
Attrs conv2d_attrs(const Shape& x, const Shape& weight, const Conv2dOptions& options = {});

}  // namespace kiln
