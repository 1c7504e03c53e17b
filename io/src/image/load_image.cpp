#include <algorithm>
#include <array>
#include <cstring>

#include "codecs.h"
#include "src/file_errors.h"
#include "src/format.h"
#include "src/text.h"

namespace kiln::detail {
namespace {

constexpr uint64_t max_image_bytes = uint64_t{1} << 30;
constexpr size_t image_head_bytes = 32;
constexpr std::string_view png_start = "\x89PNG", jpeg_start = "\xFF\xD8\xFF";

void require_png_or_jpeg(std::string_view head) {
  if (head.starts_with(png_start) || head.starts_with(jpeg_start)) return;
  require(!head.empty(), "the file is empty");
  require(!png_start.starts_with(head) && !jpeg_start.starts_with(head), "the file is cut short");
  const Stranger* other = stranger_of(head);
  fail("the content is neither PNG nor JPEG", other == nullptr ? "" : concat("; it seems to be ", other->meaning));
}

/// The stored pixels as they are seen upright: where the top left one lies, and the bytes from each to the next.
struct UprightPixels {
  const uint8_t* first;
  int64_t height, width, down, right;

  UprightPixels(const Tensor& pixels, int orientation)
      : first(pixels.data<uint8_t>()),
        height(pixels.size(0)),
        width(pixels.size(1)),
        down(pixels.size(1) * pixels.size(2)),
        right(pixels.size(2)) {
    if (orientation >= 5) {  // 5 to 8 are 1 to 4, with rows and columns exchanged first
      std::swap(height, width);
      std::swap(down, right);
    }
    const int mirrors = (orientation - 1) % 4;
    if (mirrors == 1 || mirrors == 2) {
      first += (width - 1) * right;
      right = -right;
    }
    if (mirrors == 2 || mirrors == 3) {
      first += (height - 1) * down;
      down = -down;
    }
  }
};

// ITU-R 601's weights in 16 bits, as Pillow has them.
void weigh_colors(const uint8_t* from, int64_t step, uint8_t* to, int64_t count) {
  for (int64_t x = 0; x < count; ++x, from += step)
    to[x] = static_cast<uint8_t>((19595 * from[0] + 38470 * from[1] + 7471 * from[2] + 32768) >> 16);
}

void gather_bytes(const uint8_t* from, int64_t step, uint8_t* to, int64_t count) {
  if (step == 3) {  // the usual case, which is vectorised once the step is a constant
    for (int64_t x = 0; x < count; ++x) to[x] = from[3 * x];
  } else {
    for (int64_t x = 0; x < count; ++x) to[x] = from[step * x];
  }
}

Tensor upright_planes(const Tensor& pixels, int orientation, int64_t channels) {
  const UprightPixels view(pixels, orientation);
  const int64_t stored = pixels.size(2);
  Tensor planes = empty({channels, view.height, view.width}, {.dtype = DType::u8});
  auto* const all = planes.data<uint8_t>();
  for (int64_t y = 0; y < view.height; ++y) {
    const uint8_t* row = view.first + y * view.down;
    for (int64_t channel = 0; channel < channels; ++channel) {
      uint8_t* to = all + (channel * view.height + y) * view.width;
      const bool is_alpha = channels % 2 == 0 && channel == channels - 1;
      if (is_alpha && stored % 2 != 0) {
        std::memset(to, 255, view.width);
      } else if (is_alpha) {
        gather_bytes(row + stored - 1, view.right, to, view.width);
      } else if (channels < 3 && stored >= 3) {
        weigh_colors(row, view.right, to, view.width);
      } else {
        gather_bytes(row + (stored >= 3 ? channel : 0), view.right, to, view.width);
      }
    }
  }
  return planes;
}

Tensor decode_planes(std::string_view bytes, const io::ImageOptions& options, int64_t least_side) {
  const int channels = channels_of_mode(options.mode);
  require_png_or_jpeg(bytes);
  const StoredImage image = bytes.starts_with(png_start) ? read_png(bytes, options.max_pixels)
                                                         : read_jpeg(bytes, options.max_pixels, least_side);
  const int orientation = options.apply_exif_orientation && !image.exif.empty() ? exif_orientation(image.exif) : 1;
  return upright_planes(image.pixels, orientation, channels != 0 ? channels : image.pixels.size(2));
}

}  // namespace

int channels_of_mode(const std::string& mode) {
  constexpr std::array<std::string_view, 5> modes{"unchanged", "gray", "gray_alpha", "rgb", "rgba"};
  if (const auto* found = std::ranges::find(modes, lower_case(mode)); found != modes.end())
    return static_cast<int>(found - modes.begin());
  fail(R"(the mode must be "unchanged", "gray", "gray_alpha", "rgb" or "rgba", but is )", excerpt(mode));
}

Tensor load_image_as(const char* function, const std::string& path, const io::ImageOptions& options,
                     int64_t least_side) {
  return on_file(function, path, [&] {
    InputFile file(path);
    require_png_or_jpeg(file.head(image_head_bytes));
    file.limit_growth();
    const uint64_t size = file.size();
    require(size <= max_image_bytes, "the file is too large: it has ", size, " bytes, and a picture may have ",
            max_image_bytes);
    return decode_planes(file.head(size), options, least_side);
  });
}

}  // namespace kiln::detail

namespace kiln::io {

Tensor load_image(const std::string& path, const ImageOptions& options) {
  return detail::load_image_as("io::load_image", path, options, 0);
}

Tensor decode_image(std::string_view bytes, const ImageOptions& options) {
  detail::forbid_in_trace("io::decode_image");
  return detail::with_prefix([&] { return detail::decode_planes(bytes, options, 0); }, "io::decode_image: ");
}

}  // namespace kiln::io
