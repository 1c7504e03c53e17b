// These ops take the images and the draw's base. The moves are a function of the draw, so no gradient stores them.
#include "copy/elements.h"
#include "copy/fill.h"
#include "copy/image_layout.h"
#include "kiln/kernel.h"
#include "remap/remap.h"

namespace kiln {
namespace {

using Follows = detail::AxisMap::Follows;

void require_images(std::string_view function, const Tensor& images) {
  require_in(function, images.rank() == 4, "needs images [N, C, H, W] but got ", images.shape());
}

void add_images(Call& call, Size2d size) {
  const Tensor& images = call.input(0);
  const Shape shape{images.size(0), images.size(1), size.height, size.width};
  detail::check_shape(shape);
  const bool channels_last = !images.is_contiguous() && detail::has_channels_innermost(images);
  call.add_output(shape, images.dtype(),
                  channels_last ? detail::channels_last_strides(shape) : contiguous_strides(shape));
}

struct MirrorAttrs {
  RandomState state;
  double p;
};

void run_mirror(const Call& call) {
  const auto& attrs = call.attrs<MirrorAttrs>();
  detail::AxisMaps axes;
  axes[3].follows = Follows::right;
  detail::run_remap(call, axes, 0, detail::Chance{attrs.state, call.in<int64_t>(1), attrs.p});
}

const Op& mirror_op = define_op({
    .name = "random_horizontal_flip",
    .infer =
        [](Call& call) {
          add_images(call, {call.input(0).size(2), call.input(0).size(3)});
        },
    .kernels = detail::copying_kernels(run_mirror),
    .keeps = {keep_input(1)},
    .backward = [](const Backward& b) -> TensorList {
      return {mirror_op({b.grad(), b.input(1)}, b.raw_attrs())};
    },
    .samples = []() -> std::vector<Sample> {
      return {{{randn({5, 2, 1, 4}, {DType::f64}), Tensor()}, MirrorAttrs{{1, 2}, 0.5}},
              {{randint(0, 256, {9, 3, 5, 16}, {DType::u8}), Tensor()}, MirrorAttrs{{3, 4}, 0.5}}};
    },
});

struct CropAttrs {
  RandomState state;
  Size2d image, cut;
  RandomCropOptions options;
  bool puts_back = false;  // each cut where it came from, among the fill value: the gradient
};

void infer_crop(Call& call) {
  const auto& attrs = call.attrs<CropAttrs>();
  const Tensor& images = call.input(0);
  const Size2d given = attrs.puts_back ? attrs.cut : attrs.image;
  require(Size2d(images.size(2), images.size(3)) == given, "needs images of size ", given, " but got ", images.shape());
  detail::require_fits(attrs.options.fill, images.dtype());
  add_images(call, attrs.puts_back ? attrs.image : attrs.cut);
}

void run_crop(const Call& call) {
  const auto& [state, image, cut, options, puts_back] = call.attrs<CropAttrs>();
  const int direction = puts_back ? -1 : 1;
  detail::AxisMaps axes;
  axes[2] = {.shift = direction * options.padding.height, .follows = Follows::down};
  axes[3] = {.shift = direction * options.padding.width, .follows = Follows::right};
  const detail::Chance chance{.state = state,
                              .base = call.in<int64_t>(1),
                              .tops = static_cast<uint64_t>(image.height + 2 * options.padding.height - cut.height + 1),
                              .lefts = static_cast<uint64_t>(image.width + 2 * options.padding.width - cut.width + 1),
                              .direction = direction};
  detail::run_remap(call, axes, options.fill, chance);
}

const Op& crop_op = define_op({
    .name = "random_crop",
    .infer = infer_crop,
    .kernels = detail::copying_kernels(run_crop),
    .keeps = {keep_input(1)},
    .backward = [](const Backward& b) -> TensorList {
      CropAttrs opposite = b.attrs<CropAttrs>();
      opposite.puts_back = !opposite.puts_back;
      opposite.options.fill = 0;
      return {crop_op({b.grad(), b.input(1)}, opposite)};
    },
    .samples = []() -> std::vector<Sample> {
      return {{{randn({3, 2, 3, 5}, {DType::f64}), Tensor()}, CropAttrs{{1, 2}, {3, 5}, {2, 4}, {{1, 2}, -1.5}}},
              {{randint(0, 256, {9, 3, 16, 16}, {DType::u8}), Tensor()}, CropAttrs{{3, 4}, 16, 16, {4, 255}}}};
    },
});

}  // namespace

Tensor random_horizontal_flip(const Tensor& images, double p) {
  require_images("random_horizontal_flip", images);
  require_in("random_horizontal_flip", p >= 0 && p <= 1, "p must lie in [0, 1] but is ", p);
  const Draw draw = next_draw(images.device());
  return mirror_op({images, draw.base}, MirrorAttrs{draw.state, p});
}

Tensor random_crop(const Tensor& images, Size2d size, const RandomCropOptions& options) {
  require_images("random_crop", images);
  const Size2d image(images.size(2), images.size(3)), padding = options.padding;
  const auto is_in_range = [](Size2d s) {
    return std::min(s.height, s.width) >= 0 && std::max(s.height, s.width) <= 1 << 30;
  };
  require_in("random_crop", is_in_range(image) && is_in_range(size) && is_in_range(padding), "the images' size ", image,
             ", the size ", size, " and the padding ", padding, " must lie in [0, 2^30]");
  require_in("random_crop",
             size.height <= image.height + 2 * padding.height && size.width <= image.width + 2 * padding.width,
             "cannot cut ", size, " out of images of size ", image, " with padding ", padding);
  const Draw draw = next_draw(images.device());
  return crop_op({images, draw.base}, CropAttrs{draw.state, image, size, options});
}

}  // namespace kiln
