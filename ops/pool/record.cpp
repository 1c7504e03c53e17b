#include "pool/record.h"

#include "copy/channels_last.h"

namespace kiln::pooling {

using detail::PoolAttrs;
using detail::PoolAxis;

/// Kernels count along an axis in 32 bits, and add a few such numbers together.
constexpr int64_t longest = 1 << 29;

void require_size(std::string_view function, const char* name, Size2d size, int64_t least) {
  require_in(function, std::min(size.height, size.width) >= least && std::max(size.height, size.width) <= longest, name,
             " must lie between ", least, " and ", longest, " but is ", size);
}

Size2d checked_image(std::string_view function, const Tensor& x) {
  require_in(function, x.rank() == 3 || x.rank() == 4, "input must be [N, C, H, W] or [C, H, W] but is ", x.shape());
  require_in(function, is_floating(x.dtype()), "needs a floating dtype but got ", x.dtype());
  const Size2d image(x.size(-2), x.size(-1));
  require_size(function, "the image's size", image);
  return image;
}

bool asks_for_channels_last(const Tensor& x) { return x.size(-3) > 1 && x.stride(-3) == 1 && !x.is_contiguous(); }

PoolAttrs plan_pooling(std::string_view function, const Tensor& x, Size2d size, const MaxPool2dOptions& options) {
  const Size2d image = checked_image(function, x), stride = options.stride.value_or(size);
  require_size(function, "kernel_size", size);
  require_size(function, "stride", stride);
  require_size(function, "dilation", options.dilation);
  require_in(function, size.height * size.width <= longest, "kernel_size ", size, " has more than ", longest,
             " elements");

  const auto along = [&](int64_t Size2d::*axis) {
    const int64_t input = image.*axis, step = stride.*axis, padding = options.padding.*axis;
    require_in(function, padding >= 0 && padding <= size.*axis / 2,
               "padding must lie between 0 and half of kernel_size ", size, " but is ", options.padding);
    const int64_t room = input + 2 * padding - (size.*axis - 1) * options.dilation.*axis - 1;
    const int64_t reach = options.ceil_mode ? room + step - 1 : room;
    require_in(function, reach >= 0, "input ", x.shape(), " with padding ", options.padding,
               " is too small for kernel_size ", size,
               options.dilation == Size2d(1) ? std::string() : detail::concat(" with dilation ", options.dilation));
    int64_t output = reach / step + 1;
    if ((output - 1) * step >= input + padding) --output;  // ceil_mode adds no window that starts beyond the image
    return PoolAxis{static_cast<int>(input), static_cast<int>(output),  static_cast<int>(size.*axis),
                    static_cast<int>(step),  static_cast<int>(padding), static_cast<int>(options.dilation.*axis)};
  };
  return {along(&Size2d::height), along(&Size2d::width), asks_for_channels_last(x), {}, options.ceil_mode};
}

Shape shape_of(const Call& call, int PoolAxis::*side) {
  const auto& attrs = call.attrs<PoolAttrs>();
  Shape shape = call.input(0).shape();
  shape[-2] = attrs.rows.*side;
  shape[-1] = attrs.columns.*side;
  return shape;
}

void add_images(Call& call, const Shape& shape, DType dtype) {
  Strides strides = contiguous_strides(shape);
  if (call.attrs<PoolAttrs>().channels_last) {
    strides[-3] = 1;
    strides[-2] = shape[-1] * shape[-3];
    strides[-1] = shape[-3];
  }
  call.add_output(shape, dtype, strides);
}

void infer_values(Call& call, int PoolAxis::*from, int PoolAxis::*to) {
  const Tensor& values = call.input(0);
  require(is_floating(values.dtype()), "needs a floating dtype but got ", values.dtype());
  require((values.rank() == 3 || values.rank() == 4) && values.shape() == shape_of(call, from), "input ",
          values.shape(), " does not fit the windows");
  add_images(call, shape_of(call, to), values.dtype());
}

Tensor arranged(const Tensor& grad, const PoolAttrs& attrs) {
  if (!attrs.channels_last) return grad.contiguous();
  if (grad.rank() == 3 || grad.stride(1) == 1) return grad;
  return detail::to_channels_last(grad);
}

}  // namespace kiln::pooling
