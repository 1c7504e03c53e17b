#include "kiln/kernel/require.h"
#include "kiln/ops/resample.h"

namespace kiln {
namespace {

void check_shuffle(std::string_view function, const Tensor& x, int64_t factor) {
  require_in(function, x.rank() >= 3, "input must be [..., C, H, W] but is ", x.shape());
  require_in(function, factor > 0 && factor <= INT32_MAX, "the factor must be a positive 32-bit number but is ",
             factor);
}

/// Splits the last three dimensions into five `parts`, puts these in another `order`, and joins them to an `image`.
/// Channels-last images stay so.
Tensor shuffled_pixels(const Tensor& x, Shape parts, Shape order, const Shape& image) {
  Shape shape = x.shape().slice(0, x.rank() - 3);
  parts.insert(0, shape.numel());
  order.insert(0, 0);
  for (const int64_t size : image) shape.push_back(size);
  const Tensor moved = x.reshape(parts).permute(order);
  if (x.rank() != 4 || x.stride(1) != 1 || x.is_contiguous()) return moved.clone().view(shape);
  const bool gains_channels = image[0] > x.size(1);
  return moved.permute(gains_channels ? Shape{0, 4, 5, 1, 2, 3} : Shape{0, 2, 3, 4, 5, 1})
      .clone()
      .view({shape[0], shape[2], shape[3], shape[1]})
      .permute({0, 3, 1, 2});
}

}  // namespace

Tensor pixel_shuffle(const Tensor& input, int64_t upscale_factor) {
  const int64_t r = upscale_factor;
  check_shuffle("pixel_shuffle", input, r);
  require_in("pixel_shuffle", input.size(-3) % (r * r) == 0, "the channels of ", input.shape(),
             " must be a multiple of ", r * r, ", the factor's square");
  const int64_t channels = input.size(-3) / (r * r), height = input.size(-2), width = input.size(-1);
  return shuffled_pixels(input, {channels, r, r, height, width}, {1, 4, 2, 5, 3}, {channels, height * r, width * r});
}

Tensor pixel_unshuffle(const Tensor& input, int64_t downscale_factor) {
  const int64_t r = downscale_factor;
  check_shuffle("pixel_unshuffle", input, r);
  require_in("pixel_unshuffle", input.size(-2) % r == 0 && input.size(-1) % r == 0, "the height and width of ",
             input.shape(), " must be multiples of the factor ", r);
  const int64_t channels = input.size(-3), height = input.size(-2) / r, width = input.size(-1) / r;
  return shuffled_pixels(input, {channels, height, r, width, r}, {1, 3, 5, 2, 4}, {channels * r * r, height, width});
}

}  // namespace kiln
