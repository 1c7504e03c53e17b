#pragma once

#include <cstdint>

#include "kiln/kernel/layout.h"

// How a batch of images lies in memory.
namespace kiln::detail::conv {

/// Channels-last, and not contiguous as well.
inline bool lies_channels_last(const Tensor& tensor) { return is_channels_last(tensor) && !tensor.is_contiguous(); }

/// Whether it is channels-last, starts at a multiple of `alignment` bytes, and has from 1 to `most` elements.
inline bool has_packed_pixels(const Tensor& images, size_t alignment, int64_t most = INT64_MAX) {
  return images.numel() > 0 && images.numel() <= most && is_channels_last(images) && is_aligned(images, alignment);
}

/// Strides with no gaps for a shape of rank 4.
inline Strides packed_strides(const Shape& shape, bool channels_last) {
  if (!channels_last) return contiguous_strides(shape);
  const Strides order = contiguous_strides({shape[0], shape[2], shape[3], shape[1]});
  return {order[0], order[3], order[1], order[2]};
}

/// The address and strides of a tensor of rank 4, as a kernel takes them.
template <class T>
struct Images {
  T* data;
  int64_t image_stride, channel_stride, row_stride, column_stride;

  Images(T* first, const Strides& strides)
      : data(first),
        image_stride(strides[0]),
        channel_stride(strides[1]),
        row_stride(strides[2]),
        column_stride(strides[3]) {}
  explicit Images(const Tensor& tensor) : Images(static_cast<T*>(tensor.raw_data()), tensor.strides()) {}

  constexpr T* at(int64_t image, int64_t channel, int64_t row, int64_t column) const {
    return data + image * image_stride + channel * channel_stride + row * row_stride + column * column_stride;
  }
};

}  // namespace kiln::detail::conv
