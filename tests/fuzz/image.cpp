// PNG and JPEG pictures. An input is a file.
#include "io/pictures.h"
#include "target.h"

namespace kiln::test::fuzz {
namespace {

Texts image_seeds() {
  const Tensor image = (arange(3 * 9 * 10) * 37).to(DType::u8).view({3, 9, 10});
  const std::string palette = png_chunk("PLTE", bytes({255, 0, 0, 0, 0, 255})) + png_chunk("tRNS", bytes({9}));
  Texts files{png_file(2, 1, 1, 3, bytes({0, 64}), palette), png_file(1, 1, 16, 4, bytes({0, 1, 2, 3, 4})),
              png_file(3, 2, 8, 0, bytes({0, 1, 0, 3, 0, 2, 0, 4, 5, 6}), png_chunk("eXIf", exif_notes(7)), 1)};
  if (!has_image_libraries()) return files;
  files.insert(files.end(),
               {io::encode_png(image), io::encode_jpeg(image[0]), with_orientation(io::encode_jpeg(image), 6)});
  return files;
}

// Else nearly every change to a PNG file would stop at its chunk's checksum.
std::string with_right_checksums(std::string file) {
  for (size_t start = 8; file.starts_with("\x89PNG") && start + 12 <= file.size();) {
    size_t length = 0;
    for (size_t i = 0; i < 4; ++i) length = length << 8 | static_cast<uint8_t>(file[start + i]);
    if (length > file.size() - start - 12) break;
    file.replace(start + 8 + length, 4, big_endian_32(crc_of(file.substr(start + 4, length + 4))));
    start += length + 12;
  }
  return file;
}

bool run_image(const std::string& input) {
  if (!has_image_libraries()) return true;
  constexpr int64_t max_pixels = 1 << 16;
  const std::string path = scratch().file(with_right_checksums(input));
  Tensor image;
  if (!accepts(path, [&] { image = io::load_image(path, {.max_pixels = max_pixels}); })) return false;
  check(image.dtype() == DType::u8 && image.rank() == 3 && image[0].numel() <= max_pixels,
        "it is a picture within the limit");
  check(equal(io::decode_image(io::encode_png(image)), image), "what loads is saved and loaded unchanged");
  check(equal(io::load_image(path, {.mode = "rgb"})[0], image[0]), "the first channel is red, or gray");
  check(io::resize_and_crop(image, {3, 5}).shape() == Shape{image.size(0), 3, 5}, "it can be scaled");
  return true;
}

}  // namespace

constinit const Target image_target{"image", image_seeds,
                                    "IHDR PLTE tRNS IDAT IEND eXIf Exif II MM Adobe \xFF\xC0 \xFF\xC2 \xFF\xC4 "
                                    "\xFF\xC9 \xFF\xD0 \xFF\xD9 \xFF\xDA \xFF\xDD \xFF\xEE",
                                    run_image};

}  // namespace kiln::test::fuzz
