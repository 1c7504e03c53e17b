#pragma once

#include <algorithm>
#include <string>

#include "kiln/io/image.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {

/// How many channels a mode has; 0 for "unchanged". An error if it is no mode.
int channels_of_mode(const std::string& mode);

/// An error unless pictures can be scaled to this size.
inline void require_picture_size(Size2d size) {
  constexpr int64_t most = 65536;
  require(std::min(size.height, size.width) > 0 && std::max(size.height, size.width) <= most,
          "each side of the size must be from 1 to ", most, ", but it is ", size);
}

/// As `io::load_image`, with errors in `function`'s name, and with the `least_side` of `read_jpeg`.
Tensor load_image_as(const char* function, const std::string& path, const io::ImageOptions& options,
                     int64_t least_side);

}  // namespace kiln::detail
