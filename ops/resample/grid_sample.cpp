// The pixels, with a border of zeros, are the rows of a table. Each point names the rows of the pixels around it, and
// weighs them.
#include "elementwise/widened.h"
#include "kiln/autocast.h"
#include "kiln/kernel/require.h"
#include "kiln/ops.h"

namespace kiln {
namespace {

/// Wide enough for both neighbours of a place outside the image.
constexpr int64_t zero_border = 2;

/// Folds places into the range from `low` to `low + span`, as two mirrors at its ends would.
Tensor mirrored_places(const Tensor& places, double low, double span) {
  const Tensor distance = remainder(abs(places - low), 2 * span);
  return where(distance < span, distance, 2 * span - distance) + low;
}

/// From coordinates between -1 and 1 to places among `size` pixels, whose centres are whole numbers.
Tensor places_among(const Tensor& coordinates, int64_t size, const GridSampleOptions& options) {
  const auto last = static_cast<double>(size - 1);
  const double low = options.align_corners ? 0 : -0.5, span = last - 2 * low;
  Tensor places = (where(isnan(coordinates), -1, coordinates) + 1) * (span / 2) + low;
  if (options.padding_mode == GridPadding::zeros) return clamp(places, -zero_border, last + 1);
  if (options.padding_mode == GridPadding::reflection && span > 0) places = mirrored_places(places, low, span);
  return where(places <= 0, 0, where(places >= last, last, places));  // unlike `clamp`, with no gradient at a bound
}

void check_grid(const Tensor& input, const Tensor& grid, const GridSampleOptions& options) {
  constexpr std::string_view name = "grid_sample";
  const int rank = input.rank();
  require_in(name, (rank == 4 || rank == 5) && input.shape().slice(2, rank).numel() > 0,
             "input must be [N, C, H, W] or [N, C, D, H, W] with at least one pixel, but is ", input.shape());
  require_in(name, grid.rank() == rank && grid.size(0) == input.size(0) && grid.size(-1) == rank - 2, "the grid is ",
             grid.shape(), " but the input ", input.shape(), " needs [", input.size(0),
             rank == 4 ? ", P, Q, 2]" : ", P, Q, R, 3]");
  require_in(name, is_floating(input.dtype()) && is_floating(grid.dtype()), "needs floating dtypes but got ",
             input.dtype(), " and ", grid.dtype());
  require_in(name, input.device() == grid.device(), "input is on ", input.device(), " but the grid is on ",
             grid.device());
  require_in(name, options.mode == Interpolation::nearest || options.mode == Interpolation::bilinear,
             "the mode must be nearest or bilinear, for volumes too");
}

}  // namespace

Tensor grid_sample(const Tensor& input, const Tensor& grid, const GridSampleOptions& options) {
  check_grid(input, grid, options);
  const Autocast off(std::nullopt);
  const int64_t images = input.size(0), channels = input.size(1);
  const bool is_nearest = options.mode == Interpolation::nearest;
  const TensorList coordinates = unbind(widened(grid).flatten(1, -2), -1);
  const int64_t points = coordinates[0].size(1);

  // Every dimension doubles the neighbours, whose rows lie at the same `offsets` from that of each point's first.
  const TensorOptions whole{DType::i64, input.device()};
  const Tensor steps = arange(zero_border, zero_border + (is_nearest ? 1 : 2), 1, whole).unsqueeze(1);
  Tensor firsts = arange(images, whole).unsqueeze(1), offsets = zeros({1}, whole), weights;
  std::vector<int64_t> borders = {0, 0};
  Shape channels_last = {0};
  for (int dim = 2; dim < input.rank(); ++dim) {
    const int64_t size = input.size(dim) + 2 * zero_border;
    const Tensor places = places_among(coordinates[input.rank() - 1 - dim], input.size(dim), options);
    const Tensor pixel = is_nearest ? round(places.detach()) : floor(places.detach());
    firsts = firsts * size + pixel.to(DType::i64);
    offsets = (offsets * size + steps).flatten();
    borders.insert(borders.end(), 2, zero_border);
    channels_last.push_back(dim);
    if (is_nearest) continue;
    const Tensor share = places - pixel, shares = stack({1 - share, share}).unsqueeze(1);
    weights = (weights.defined() ? shares * weights : shares).flatten(0, 1);
  }

  channels_last.push_back(1);
  const Tensor table = pad(widened(input).permute(channels_last), borders).flatten(0, -2);
  const Tensor rows = offsets.view({offsets.size(0), 1, 1}) + firsts;
  const Tensor values = index_select(table, 0, rows.flatten()).view({rows.size(0), images, points, channels});
  const Tensor mixed = is_nearest ? values.squeeze(0) : sum(values * weights.unsqueeze(-1), 0);
  Shape shape = grid.shape().slice(0, grid.rank() - 1);
  shape.insert(1, channels);
  return mixed.transpose(1, 2).contiguous().view(shape).to(input.dtype());
}

}  // namespace kiln
