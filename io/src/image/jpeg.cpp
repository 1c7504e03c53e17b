// JPEG files, by libjpeg-turbo. Its error handler must not return: ours throws, through frames that own nothing.
#include "codecs.h"

#ifdef KILN_WITH_JPEG
#include <algorithm>
#include <array>
#include <cstdio>  // which jpeglib.h needs before it

// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

namespace kiln::detail {
namespace {

constexpr int exif_marker = JPEG_APP0 + 1;
constexpr std::string_view exif_marker_start("Exif\0\0", 6);
constexpr int max_jpeg_scans = 500;  // each is a pass over the picture; encoders write about ten

[[noreturn]] void fail_in_jpeg(j_common_ptr jpeg) {
  require(jpeg->err->msg_code != JWRN_JPEG_EOF, "the JPEG file is cut short");
  std::array<char, JMSG_LENGTH_MAX> message{};
  jpeg->err->format_message(jpeg, message.data());
  fail(jpeg->is_decompressor ? "the JPEG file is damaged, or of a kind that libjpeg does not read: "
                             : "cannot make a JPEG file: ",
       message.data());
}

// libjpeg only warns of missing or damaged data, and makes the pixels up. These warnings alone lose nothing.
void note_jpeg_message(j_common_ptr jpeg, int level) {
  constexpr std::array<int, 4> harmless{JWRN_ADOBE_XFORM, JWRN_EXTRANEOUS_DATA, JWRN_JFIF_MAJOR, JWRN_NOT_SEQUENTIAL};
  if (level < 0 && std::ranges::find(harmless, jpeg->err->msg_code) == harmless.end()) fail_in_jpeg(jpeg);
}

void limit_jpeg_scans(j_common_ptr jpeg) {
  require(reinterpret_cast<j_decompress_ptr>(jpeg)->input_scan_number <= max_jpeg_scans,
          "a progressive JPEG file may have ", max_jpeg_scans, " scans at most");
}

/// libjpeg's state for reading or for writing.
template <class State>
struct JpegSession {
  jpeg_error_mgr errors{};
  State state{};

  JpegSession() {
    state.err = jpeg_std_error(&errors);
    errors.error_exit = fail_in_jpeg;
    errors.emit_message = note_jpeg_message;
  }
  ~JpegSession() { jpeg_destroy(reinterpret_cast<j_common_ptr>(&state)); }
};

/// Where libjpeg writes: a string that doubles when it is full.
struct JpegOutput : jpeg_destination_mgr {
  std::string bytes;

  JpegOutput() : jpeg_destination_mgr{} {
    init_destination = [](j_compress_ptr jpeg) { grow(jpeg); };
    empty_output_buffer = grow;
    term_destination = [](j_compress_ptr) {};
  }

  static boolean grow(j_compress_ptr jpeg) {
    auto& output = *static_cast<JpegOutput*>(jpeg->dest);
    const size_t used = output.bytes.size();
    output.bytes.resize(2 * used + 4096);
    output.next_output_byte = reinterpret_cast<JOCTET*>(output.bytes.data()) + used;
    output.free_in_buffer = output.bytes.size() - used;
    return TRUE;
  }
};

std::string exif_of(const jpeg_decompress_struct& jpeg) {
  for (jpeg_saved_marker_ptr marker = jpeg.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (data.starts_with(exif_marker_start)) return std::string(data.substr(exif_marker_start.size()));
  }
  return {};
}

// Files hold the inks inverted, as Photoshop writes them, so that 255 is no ink.
Tensor rgb_of_cmyk(const Tensor& inks) {
  const int64_t count = inks.size(0) * inks.size(1);
  Tensor pixels = empty({inks.size(0), inks.size(1), 3}, {.dtype = DType::u8});
  const uint8_t* from = inks.data<uint8_t>();
  auto* to = pixels.data<uint8_t>();
  for (int64_t i = 0; i < count; ++i) {
    for (int c = 0; c < 3; ++c) to[3 * i + c] = static_cast<uint8_t>((from[4 * i + c] * from[4 * i + 3] + 127) / 255);
  }
  return pixels;
}

}  // namespace

StoredImage read_jpeg(std::string_view bytes, int64_t max_pixels, int64_t least_side) {
  jpeg_progress_mgr progress{};
  progress.progress_monitor = limit_jpeg_scans;
  JpegSession<jpeg_decompress_struct> session;
  jpeg_decompress_struct& jpeg = session.state;
  jpeg_create_decompress(&jpeg);
  jpeg.progress = &progress;
  jpeg_mem_src(&jpeg, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
  jpeg_save_markers(&jpeg, exif_marker, 0xFFFF);
  jpeg_read_header(&jpeg, TRUE);
  require_pixels_within(jpeg.image_height, jpeg.image_width, max_pixels);
  require(jpeg.out_color_space != JCS_UNKNOWN, "the JPEG file has ", jpeg.num_components, " channels, not 1, 3 or 4");
  std::string exif = exif_of(jpeg);

  const int64_t side = std::min(jpeg.image_height, jpeg.image_width);
  while (least_side > 0 && jpeg.scale_denom < 8 && side / (2 * jpeg.scale_denom) >= least_side) jpeg.scale_denom *= 2;
  jpeg_start_decompress(&jpeg);
  const int64_t height = jpeg.output_height, width = jpeg.output_width, channels = jpeg.output_components;
  const Tensor pixels = empty({height, width, channels}, {.dtype = DType::u8});
  while (jpeg.output_scanline < jpeg.output_height) {
    JSAMPROW row = pixels.data<uint8_t>() + jpeg.output_scanline * width * channels;
    jpeg_read_scanlines(&jpeg, &row, 1);
  }
  jpeg_finish_decompress(&jpeg);
  return {channels == 4 ? rgb_of_cmyk(pixels) : pixels, std::move(exif)};
}

std::string write_jpeg(const Tensor& pixels, int quality) {
  const int64_t height = pixels.size(0), width = pixels.size(1), channels = pixels.size(2);
  require(std::max(height, width) <= JPEG_MAX_DIMENSION, "a side may have ", JPEG_MAX_DIMENSION,
          " pixels at most in JPEG, but the picture is ", width, " wide and ", height, " high");
  JpegOutput output;
  JpegSession<jpeg_compress_struct> session;
  jpeg_compress_struct& jpeg = session.state;
  jpeg_create_compress(&jpeg);
  jpeg.dest = &output;
  jpeg.image_height = height;
  jpeg.image_width = width;
  jpeg.input_components = static_cast<int>(channels);
  jpeg.in_color_space = channels == 1 ? JCS_GRAYSCALE : JCS_RGB;
  jpeg_set_defaults(&jpeg);
  jpeg_set_quality(&jpeg, quality, TRUE);
  jpeg_start_compress(&jpeg, TRUE);
  for (int64_t y = 0; y < height; ++y) {
    JSAMPROW row = pixels.data<uint8_t>() + y * width * channels;
    jpeg_write_scanlines(&jpeg, &row, 1);
  }
  jpeg_finish_compress(&jpeg);
  return output.bytes.substr(0, output.bytes.size() - output.free_in_buffer);
}

}  // namespace kiln::detail

#else

namespace kiln::detail {

StoredImage read_jpeg(std::string_view /*bytes*/, int64_t /*max_pixels*/, int64_t /*least_side*/) {
  fail_without("reading JPEG", "libjpeg-turbo", "libjpeg-dev");
}

std::string write_jpeg(const Tensor& /*pixels*/, int /*quality*/) {
  fail_without("writing JPEG", "libjpeg-turbo", "libjpeg-dev");
}

}  // namespace kiln::detail

#endif
