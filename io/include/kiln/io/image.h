#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "kiln/ops/window.h"
#include "kiln/tensor.h"

namespace kiln::io {

/// Options of `load_image`.
struct ImageOptions {
  /// The channels to give: "gray" (1), "gray_alpha" (2), "rgb" (3) or "rgba" (4). "unchanged" gives the one of those
  /// that holds what the file has. Alpha is dropped, not blended, and is 255 where the file has none.
  std::string mode = "unchanged";
  bool apply_exif_orientation = true;  ///< Turn the picture upright, as the camera noted.
  int64_t max_pixels = 178'956'970;    ///< A larger picture is refused from its header. This is Pillow's limit.
};

/// A PNG or JPEG picture, whatever the file's name, as u8 [channels, height, width] on the CPU. Of 16 bits it keeps the
/// upper 8. A file that is cut short, damaged or too large is an error that names it.
Tensor load_image(const std::string& path, const ImageOptions& options = {});

/// As `load_image`, for a file's content in memory.
Tensor decode_image(std::string_view bytes, const ImageOptions& options = {});

/// Options of `save_image`.
struct SaveImageOptions {
  int64_t quality = 95;  ///< Of a JPEG file, from 1 to 100.
};

/// Writes a picture as PNG or JPEG, by the path's extension, and whole or not at all. `image` is [height, width],
/// [1 to 4 channels, height, width], or a batch of those, which `make_grid` lays out. It may be on any device, and is
/// u8, bool, or floating from 0 to 1, where other values are clamped and NaN is 0. JPEG cannot hold alpha.
void save_image(const std::string& path, const Tensor& image, const SaveImageOptions& options = {});

/// The content of the PNG file that `save_image` would write.
std::string encode_png(const Tensor& image);
/// The content of the JPEG file that `save_image` would write.
std::string encode_jpeg(const Tensor& image, const SaveImageOptions& options = {});

/// Options of `make_grid`.
struct GridOptions {
  int64_t nrow = 8;                                           ///< Pictures in each row.
  int64_t padding = 2;                                        ///< Pixels between the pictures, and round them.
  bool normalize = false;                                     ///< Give f32 in which `value_range` has become 0 to 1.
  std::optional<std::pair<double, double>> value_range = {};  ///< By default the lowest and the highest value.
  bool scale_each = false;                                    ///< Take that default from each picture by itself.
  double pad_value = 0;
};

/// Lays pictures [N, C, H, W] out in rows, as one picture [C, height, width] on their device. As in torchvision, one
/// channel becomes three, and a single picture gets no padding.
Tensor make_grid(const Tensor& images, const GridOptions& options = {});

/// Scales a u8 picture [channels, height, width] on the CPU, as Pillow's bilinear filter does: in a smaller picture,
/// each pixel averages all those that it covers.
Tensor resize(const Tensor& image, Size2d size);
/// Scales such a picture until it just covers `size`, and cuts that out of its middle.
Tensor resize_and_crop(const Tensor& image, Size2d size);

/// Options of `random_resized_crop`.
struct ResizedCropOptions {
  std::pair<double, double> scale = {0.08, 1};           ///< The least and the greatest share of the area.
  std::pair<double, double> ratio = {3.0 / 4, 4.0 / 3};  ///< The least and the greatest width over height.
};

/// Cuts a random part out of such a picture, and scales that to `size`.
Tensor random_resized_crop(const Tensor& image, Size2d size, const ResizedCropOptions& options = {});

}  // namespace kiln::io
