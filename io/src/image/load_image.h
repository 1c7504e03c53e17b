#pragma once

#include <string>
#include <string_view>

#include "kiln/io/image.h"

namespace kiln::detail {

/// How many channels a mode has; 0 for "unchanged". An error if it is no mode.
int channels_of_mode(const std::string& mode);

/// As `io::load_image`, with errors in `function`'s name, and with the `least_side` of `read_jpeg`.
Tensor load_image_as(const char* function, const std::string& path, const io::ImageOptions& options,
                     int64_t least_side);

}  // namespace kiln::detail
