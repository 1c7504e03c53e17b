// Resizing is done one dimension at a time: each entry of the result is an entry of the input, or a mix of two.
#include <algorithm>
#include <cmath>

#include "elementwise/widened.h"
#include "kiln/detail/per_axis.h"
#include "kiln/detail/trace.h"
#include "kiln/ops.h"
#include "resample/resize.h"

namespace kiln {
namespace {

constexpr std::string_view interpolation = "interpolate";

/// One of the dimensions after the channels.
struct ResizedAxis {
  int64_t from, to;
  double step;  // between the result's entries, in the input's

  bool repeats() const { return to == from || (to % from == 0 && step == static_cast<double>(from) / to); }
};

std::vector<ResizedAxis> resized_axes(const Shape& input, const InterpolateOptions& options) {
  const bool is_scaled = !options.scale_factor.values.empty();
  require_in(interpolation, is_scaled == options.size.values.empty(), "needs either size or scale_factor, but got ",
             is_scaled ? "both" : "neither");
  const size_t count = input.rank() - 2;
  std::vector<ResizedAxis> axes;
  for (size_t i = 0; i < count; ++i) {
    const auto from = static_cast<double>(input[2 + i]);
    const double factor =
        is_scaled ? detail::for_axes(interpolation, "scale_factor", options.scale_factor, count)[i] : 0;
    const double to =
        is_scaled ? std::floor(from * factor) : detail::for_axes(interpolation, "size", options.size, count)[i];
    require_in(interpolation, from >= 1 && to >= 1 && to <= INT32_MAX, "cannot resize dimension ", 2 + i, " of ", input,
               " to ", to, " entries");
    const double step = options.align_corners ? (from - 1) / std::max(to - 1, 1.0) : is_scaled ? 1 / factor : from / to;
    axes.push_back({input[2 + i], static_cast<int64_t>(to), step});
  }
  return axes;
}

/// Repeats each entry of the dimensions from `first` on, in one copy, which `compile` can fuse with its readers.
Tensor repeated_entries(const Tensor& x, int first, const std::vector<ResizedAxis>& axes) {
  Shape single = x.shape(), repeated = x.shape(), joined = x.shape();
  for (int i = static_cast<int>(axes.size()) - 1; i >= 0; --i) {
    single.insert(first + i + 1, 1);
    repeated.insert(first + i + 1, axes[i].to / axes[i].from);
    joined[first + i] = axes[i].to;
  }
  return x.view(single).expand(repeated).clone().view(joined);
}

/// The places are found in f32, whose rounding decides between two entries as it does in PyTorch.
Tensor nearest_entries(const Tensor& x, int dim, const ResizedAxis& axis) {
  const Tensor places = arange(axis.to, {DType::f32, x.device()}) * axis.step;
  return index_select(x, dim, minimum(places.to(DType::i64), axis.from - 1));
}

/// As the op `resize`, for an exported model, whose sizes may change.
Tensor mixed_entries(const Tensor& x, int dim, const ResizedAxis& axis, bool align_corners) {
  const Tensor entries = arange(axis.to, x.options());
  const Tensor places = align_corners ? entries * axis.step : maximum((entries + 0.5) * axis.step - 0.5, 0);
  const Tensor before = minimum(places.to(DType::i64), axis.from - 1), after = minimum(before + 1, axis.from - 1);
  Shape along = Shape::filled(x.rank(), 1);
  along[dim] = axis.to;
  return lerp(index_select(x, dim, before), index_select(x, dim, after), (places - before).view(along));
}

/// In 16 bits only the last pass rounds.
Tensor resized(Tensor x, int first, const std::vector<ResizedAxis>& axes, bool align_corners) {
  const DType dtype = x.dtype();
  const auto changes = [](const ResizedAxis& axis) { return axis.to != axis.from; };
  const auto last = std::ranges::find_if(axes, changes) - axes.begin();
  for (auto i = std::ssize(axes) - 1; i >= last; --i) {
    const auto [from, to, step] = axes[i];
    if (changes(axes[i]))
      x = resize::apply(x, {first + i, from, to, step, align_corners, false, i == last ? dtype : compute_dtype(dtype)});
  }
  return x;
}

}  // namespace

Tensor interpolate(const Tensor& input, const InterpolateOptions& options) {
  const int rank = input.rank();
  const bool is_nearest = options.mode == Interpolation::nearest;
  require_in(interpolation, rank >= 3 && rank <= 5, "input must be [N, C, L], [N, C, H, W] or [N, C, D, H, W] but is ",
             input.shape());
  constexpr const char* modes[] = {"nearest", "linear", "bilinear", "trilinear"};
  require_in(interpolation, is_nearest || static_cast<int>(options.mode) == rank - 2, "the input ", input.shape(),
             " needs the mode nearest or ", modes[rank - 2], ", but got ", modes[static_cast<int>(options.mode)]);
  require_in(interpolation, !is_nearest || !options.align_corners, "the mode nearest cannot align corners");
  require_in(interpolation, is_nearest || is_floating(input.dtype()), "the mode ", modes[rank - 2],
             " needs a floating dtype but got ", input.dtype());
  const std::vector<ResizedAxis> axes = resized_axes(input.shape(), options);

  // The ops below give contiguous results, so channels that lie last are put last.
  const bool channels_last = input.stride(1) == 1 && !input.is_contiguous();
  Shape order = {0}, back = {0};
  for (int dim = 1; dim < rank; ++dim) {
    order.push_back(dim + 1 < rank ? dim + 1 : 1);
    back.push_back(dim > 1 ? dim - 1 : rank - 1);
  }
  const int first = channels_last ? 1 : 2;
  Tensor x = channels_last ? input.permute(order) : input;
  const bool takes_shortcuts = !detail::is_exporting() || options.size.values.empty();
  if (takes_shortcuts && std::ranges::all_of(axes, [&](const ResizedAxis& axis) {
        return is_nearest ? axis.repeats() : axis.to == axis.from;
      })) {
    x = repeated_entries(x, first, axes);
  } else if (!is_nearest && !detail::is_exporting()) {
    x = resized(x, first, axes, options.align_corners);
  } else {
    if (!is_nearest) x = widened(x);
    for (int i = rank - 3; i >= 0; --i) {
      if (takes_shortcuts && axes[i].to == axes[i].from) continue;
      x = is_nearest ? nearest_entries(x, first + i, axes[i])
                     : mixed_entries(x, first + i, axes[i], options.align_corners);
    }
    x = x.to(input.dtype());
  }
  return channels_last ? x.permute(back) : x;
}

}  // namespace kiln
