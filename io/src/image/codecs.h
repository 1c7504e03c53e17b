#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

#include "kiln/io/image.h"
#include "kiln/kernel/require.h"

/// Reading and writing pictures. All calls of libpng, libjpeg and libexif are behind these functions. Pixels are
/// contiguous u8 [height, width, channels], where 1 to 4 channels are gray, gray and alpha, RGB, and RGB and alpha.
namespace kiln::detail {

/// A picture as its file stores it.
struct StoredImage {
  Tensor pixels;
  std::string exif;  ///< The camera's notes, from their TIFF header on; empty if there are none.
};

StoredImage read_png(std::string_view bytes, int64_t max_pixels);
/// With a positive `least_side`, it may shrink the picture by 2, 4 or 8, which is faster, if no side falls below that.
StoredImage read_jpeg(std::string_view bytes, int64_t max_pixels, int64_t least_side);

std::string write_png(const Tensor& pixels);
std::string write_jpeg(const Tensor& pixels, int quality);

/// The orientation in a camera's notes, from 1 to 8. It is 1, for upright, if they have no valid one.
int exif_orientation(const std::string& exif);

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

inline void require_pixels_within(int64_t height, int64_t width, int64_t max_pixels) {
  require(height * width <= max_pixels, "the picture is too large: it is ", width, " pixels wide and ", height,
          " high, and the option max_pixels allows ", max_pixels, " in all");
}

[[noreturn]] inline void fail_without(const char* what, const char* library, const char* package) {
  fail(what, " needs ", library, ", and kiln was built without it. Install it (Debian's ", package,
       ") and build kiln again");
}

}  // namespace kiln::detail
