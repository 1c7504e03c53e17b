#include "codecs.h"
#include "kiln/io/image.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/compare.h"
#include "kiln/ops/math.h"
#include "src/atomic_file.h"
#include "src/file_errors.h"
#include "src/text.h"

namespace kiln::io {
namespace {

Tensor image_bytes(const Tensor& image) {
  if (image.dtype() == DType::u8) return image;
  require(is_floating(image.dtype()) || image.dtype() == DType::boolean,
          "the image must be u8, bool, or floating from 0 to 1, but is ", image.dtype());
  const Tensor values = image.to(DType::f32);
  return clamp(where(values > 0, values * 255 + 0.5, 0), 0, 255).to(DType::u8);  // NaN is not above 0
}

Tensor pixels_to_store(const Tensor& image) {
  require(image.defined(), "the image is undefined");
  require(image.rank() >= 2 && image.rank() <= 4 && image.numel() > 0 && (image.rank() == 2 || image.size(-3) <= 4),
          "the image must be [height, width], [1 to 4 channels, height, width] or a batch of those, but is ",
          image.shape());
  Tensor planes = image_bytes(image.detach().to(Device::cpu()));
  if (planes.rank() == 2) planes = planes.unsqueeze(0);
  if (planes.rank() == 4) planes = make_grid(planes);
  return planes.permute({1, 2, 0}).contiguous();
}

std::string jpeg_of(const Tensor& image, const SaveImageOptions& options) {
  require(options.quality >= 1 && options.quality <= 100, "the quality must be from 1 to 100, but is ",
          options.quality);
  const Tensor pixels = pixels_to_store(image);
  require(pixels.size(2) % 2 != 0, "JPEG cannot hold the alpha channel of ", image.shape(), "; use PNG");
  return detail::write_jpeg(pixels, static_cast<int>(options.quality));
}

}  // namespace

std::string encode_png(const Tensor& image) {
  detail::forbid_in_trace("io::encode_png");
  return detail::with_prefix([&] { return detail::write_png(pixels_to_store(image)); }, "io::encode_png: ");
}

std::string encode_jpeg(const Tensor& image, const SaveImageOptions& options) {
  detail::forbid_in_trace("io::encode_jpeg");
  return detail::with_prefix([&] { return jpeg_of(image, options); }, "io::encode_jpeg: ");
}

void save_image(const std::string& path, const Tensor& image, const SaveImageOptions& options) {
  detail::on_file("io::save_image", path, [&] {
    const std::string name = detail::lower_case(path);
    const bool is_png = name.ends_with(".png");
    require(is_png || name.ends_with(".jpg") || name.ends_with(".jpeg"), "end the name with .png, .jpg or .jpeg");
    detail::replace_file(path, is_png ? detail::write_png(pixels_to_store(image)) : jpeg_of(image, options));
  });
}

}  // namespace kiln::io
