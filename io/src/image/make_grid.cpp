#include <algorithm>

#include "kiln/io/image.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/arrange.h"
#include "kiln/ops/math.h"
#include "kiln/ops/reduce.h"

namespace kiln::io {
namespace {

Tensor normalized_images(const Tensor& images, const GridOptions& options) {
  constexpr double least_range = 1e-5;  // so that a picture of one colour is black
  const Tensor values = images.to(DType::f32);
  if (options.value_range) {
    const auto [low, high] = *options.value_range;
    require_in("io::make_grid", low <= high, "value_range must be the lowest value and then the highest, but is ", low,
               " and ", high);
    return (clamp(values, low, high) - low) / std::max(high - low, least_range);
  }
  const Dims dims = options.scale_each ? Dims{1, 2, 3} : Dims{0, 1, 2, 3};
  const Tensor low = amin(values, dims, {.keepdim = true}), high = amax(values, dims, {.keepdim = true});
  return (values - low) / clamp(high - low, least_range);
}

}  // namespace

Tensor make_grid(const Tensor& images, const GridOptions& options) {
  constexpr const char* function = "io::make_grid";
  require_in(function, images.defined(), "the images are undefined");
  require_in(function, images.rank() >= 2 && images.rank() <= 4 && images.numel() > 0,
             "needs one picture, or pictures [N, C, H, W], but got ", images.shape());
  require_in(function, options.nrow > 0, "nrow must be positive but is ", options.nrow);
  require_in(function, options.padding >= 0, "padding must not be negative but is ", options.padding);
  Tensor batch = images.detach();
  while (batch.rank() < 4) batch = batch.unsqueeze(0);
  if (options.normalize) batch = normalized_images(batch, options);
  if (batch.size(1) == 1) batch = batch.expand({-1, 3, -1, -1});
  const int64_t count = batch.size(0), channels = batch.size(1), gap = options.padding;
  if (count == 1) return batch[0].contiguous();

  // Each cell has its padding above it and to its left. The sheet then needs it only below and to the right.
  const int64_t columns = std::min(options.nrow, count), rows = (count + columns - 1) / columns;
  const Tensor cells = pad(batch, {gap, 0, gap, 0, 0, 0, 0, rows * columns - count}, {.value = options.pad_value});
  const int64_t height = cells.size(2), width = cells.size(3);
  const Tensor sheet = cells.reshape({rows, columns, channels, height, width}).permute({2, 0, 3, 1, 4});
  return pad(sheet.reshape({channels, rows * height, columns * width}), {0, gap, 0, gap}, {.value = options.pad_value});
}

}  // namespace kiln::io
