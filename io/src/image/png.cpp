// PNG files, by libpng. Its error handler must not return: ours throws, through libpng's frames, which own nothing.
#include "codecs.h"

#ifdef KILN_WITH_PNG
#include <png.h>

#include <array>
#include <cstring>
#include <new>

namespace kiln::detail {
namespace {

void ignore_png_warning(png_structp /*png*/, png_const_charp /*message*/) {}

void take_png_bytes(png_structp png, png_bytep to, size_t count) {
  std::string_view& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
  require(count <= rest.size(), "the PNG file is cut short");
  std::memcpy(to, rest.data(), count);
  rest.remove_prefix(count);
}

void append_png_bytes(png_structp png, png_bytep from, size_t count) {
  static_cast<std::string*>(png_get_io_ptr(png))->append(reinterpret_cast<const char*>(from), count);
}

struct PngReader {
  png_structp png = png_create_read_struct(
      PNG_LIBPNG_VER_STRING, nullptr,
      [](png_structp, png_const_charp message) { fail("the PNG file is damaged: ", message); }, ignore_png_warning);
  png_infop info = png_create_info_struct(png);

  ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }
};

struct PngWriter {
  png_structp png = png_create_write_struct(
      PNG_LIBPNG_VER_STRING, nullptr,
      [](png_structp, png_const_charp message) { fail("cannot make a PNG file: ", message); }, ignore_png_warning);
  png_infop info = png_create_info_struct(png);

  ~PngWriter() { png_destroy_write_struct(&png, &info); }
};

}  // namespace

StoredImage read_png(std::string_view bytes, int64_t max_pixels) {
  PngReader reader;
  const auto& [png, info] = reader;
  if (info == nullptr) throw std::bad_alloc();
  png_set_read_fn(png, &bytes, take_png_bytes);
  png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
  // Text and colour profiles are not used, so they are not unpacked either.
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT, reinterpret_cast<png_const_bytep>("eXIf"), 1);
  png_read_info(png, info);
  const int64_t height = png_get_image_height(png, info), width = png_get_image_width(png, info);
  require_pixels_within(height, width, max_pixels);
  require(width <= PNG_USER_WIDTH_MAX, "the picture is too large: it is ", width, " pixels wide, and the limit is ",
          PNG_USER_WIDTH_MAX);

  png_set_expand(png);  // a palette to RGB, fewer than 8 bits to 8, and a transparent colour to alpha
  png_set_strip_16(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  const Tensor pixels = empty({height, width, png_get_channels(png, info)}, {.dtype = DType::u8});
  const int64_t row_bytes = width * pixels.size(2);
  for (int pass = 0; pass < passes; ++pass) {
    for (int64_t y = 0; y < height; ++y) png_read_row(png, pixels.data<uint8_t>() + y * row_bytes, nullptr);
  }
  png_read_end(png, info);

  png_uint_32 exif_size = 0;
  png_bytep exif = nullptr;
  png_get_eXIf_1(png, info, &exif_size, &exif);
  return {pixels, std::string(exif, exif + exif_size)};
}

std::string write_png(const Tensor& pixels) {
  constexpr std::array colors{PNG_COLOR_TYPE_GRAY, PNG_COLOR_TYPE_GA, PNG_COLOR_TYPE_RGB, PNG_COLOR_TYPE_RGBA};
  const int64_t height = pixels.size(0), width = pixels.size(1), channels = pixels.size(2);
  std::string bytes;
  PngWriter writer;
  const auto& [png, info] = writer;
  if (info == nullptr) throw std::bad_alloc();
  png_set_write_fn(png, &bytes, append_png_bytes, [](png_structp) {});
  require(height <= PNG_USER_HEIGHT_MAX && width <= PNG_USER_WIDTH_MAX, "a side may have ", PNG_USER_WIDTH_MAX,
          " pixels at most, but the picture is ", width, " wide and ", height, " high");
  png_set_IHDR(png, info, width, height, 8, colors.at(channels - 1), PNG_INTERLACE_NONE, PNG_COMPRESSION_TYPE_DEFAULT,
               PNG_FILTER_TYPE_DEFAULT);
  png_write_info(png, info);
  for (int64_t y = 0; y < height; ++y) png_write_row(png, pixels.data<uint8_t>() + y * width * channels);
  png_write_end(png, nullptr);
  return bytes;
}

}  // namespace kiln::detail

#else

namespace kiln::detail {

StoredImage read_png(std::string_view /*bytes*/, int64_t /*max_pixels*/) {
  fail_without("reading PNG", "libpng", "libpng-dev");
}

std::string write_png(const Tensor& /*pixels*/) { fail_without("writing PNG", "libpng", "libpng-dev"); }

}  // namespace kiln::detail

#endif
