#include "bindings.h"
#include "kiln/io/image.h"

namespace kiln::python {
namespace {

using Bounds = std::pair<double, double>;

Tensor load_picture(const std::string& path, const std::string& mode, bool apply_exif_orientation, int64_t max_pixels) {
  return io::load_image(path, {mode, apply_exif_orientation, max_pixels});
}

Tensor decode_picture(const std::string& bytes, const std::string& mode, bool apply_exif_orientation,
                      int64_t max_pixels) {
  return io::decode_image(bytes, {mode, apply_exif_orientation, max_pixels});
}

void save_picture(const std::string& path, const Tensor& image, int64_t quality) {
  io::save_image(path, image, {quality});
}

// As JPEG if there is a quality, else as PNG.
py::bytes encode_picture(const Tensor& image, std::optional<int64_t> quality) {
  std::string bytes;
  {
    const ReleaseGil released;
    bytes = quality ? io::encode_jpeg(image, {*quality}) : io::encode_png(image);
  }
  return bytes;
}

Tensor picture_grid(const Tensor& images, int64_t nrow, int64_t padding, bool normalize,
                    std::optional<Bounds> value_range, bool scale_each, double pad_value) {
  return io::make_grid(images, {nrow, padding, normalize, value_range, scale_each, pad_value});
}

Tensor random_part(const Tensor& image, Size2d size, Bounds scale, Bounds ratio) {
  return io::random_resized_crop(image, size, {scale, ratio});
}

}  // namespace

void bind_images(py::module_& module) {
  module.def("load_image", load_picture, WithoutGil());
  module.def("decode_image", decode_picture, WithoutGil());
  module.def("save_image", save_picture, WithoutGil());
  module.def("encode_image", encode_picture);
  module.def("make_grid", picture_grid, WithoutGil());
  module.def("resize_image", io::resize, WithoutGil());
  module.def("resize_and_crop", io::resize_and_crop, WithoutGil());
  module.def("random_resized_crop", random_part, WithoutGil());
}

}  // namespace kiln::python
