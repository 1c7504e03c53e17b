#pragma once

#include <algorithm>

#include "conv2d/common/bands.h"
#include "conv2d/common/scratch_layout.h"
#include "conv2d/cpu/lines.h"
#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/long_sums.h"
#include "kiln/device.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/parallel.h"
#include "matmul/cpu_tile.h"

namespace kiln::detail::conv::cpu {

/// The sizes of the planes, in elements, and their places in the scratch, in bytes.
struct Planes {
  ConvGeometry g;
  ConvPass pass;
  bool is_mirrored;  // an input gradient, which `g` and `pass` describe as a forward pass from dy to dx
  int64_t lanes;
  int64_t row_phases, column_phases;
  int64_t extra_rows;  // that a phase of x has beyond those of y
  int64_t pitch;
  Bands bands;
  int64_t phase_size, x_plane, y_plane;
  int64_t panel_columns;  // a group's channels of dy in whole panels, if the weight gradient takes them so; else 0
  int64_t group_weights;  // room for one group's, packed or summed

  ScratchLayout shared, own;  // each worker's own part follows the shared one
  size_t tap_offsets, channel_offsets, starts, factors, biases;
  size_t x_planes, y_planes, panels;
  size_t sums, totals, terms;  // of each group's LongSums
  bool has_totals;

  explicit Planes(const Call& call)
      : Planes(geometry_of(call), pass_of(call),
               pass_of(call) == ConvPass::input_grad && suits_mirror(geometry_of(call)),
               size_of(compute_dtype(call.output().dtype()))) {}

  int64_t items() const { return g.batch * bands.count() * g.groups; }

  int64_t wanted_workers() const {
    const int64_t item_steps = (g.out_per_group() + 1) * (g.patch_size() + 1) * bands.max_rows() * pitch / lanes;
    return std::clamp<int64_t>(items() / grain_for(item_steps), 1, num_threads());
  }

 private:
  Planes(const ConvGeometry& geometry, ConvPass which, bool mirrors, size_t element)
      : g(mirrors ? mirrored(geometry) : geometry),
        pass(mirrors ? ConvPass::forward : which),
        is_mirrored(mirrors),
        lanes(element == sizeof(float) ? lanes_for<float>() : lanes_for<double>()),
        row_phases(std::min(g.stride_height, (g.filter_height - 1) * g.dilation_height + 1)),
        column_phases(std::min(g.stride_width, (g.filter_width - 1) * g.dilation_width + 1)),
        extra_rows((g.filter_height - 1) * g.dilation_height / g.stride_height),
        pitch(g.out_width + (g.filter_width - 1) * g.dilation_width / g.stride_width),
        bands(g, pass, wanted_rows(element)),
        phase_size((bands.max_rows() + extra_rows) * pitch),
        x_plane(padded(row_phases * column_phases * phase_size + pitch - g.out_width)),
        y_plane(padded(bands.max_rows() * pitch)),
        panel_columns(pass == ConvPass::weight_grad && element == sizeof(float) ? columns_in_panels() : 0),
        group_weights(std::max(g.out_per_group() + lines::height, panel_columns) * (g.patch_size() + lines::height)) {
    const bool sums_weights = pass == ConvPass::weight_grad;
    tap_offsets = shared.add(g.patch_size() * sizeof(int64_t));
    channel_offsets = shared.add(g.out_per_group() * sizeof(int64_t));
    starts = shared.add((y_plane / lanes + 1) * sizeof(int64_t));
    factors = shared.add(sums_weights ? 0 : g.groups * group_weights * element);
    biases = shared.add(g.out_channels * element);
    x_planes = own.add(g.in_per_group() * x_plane * element + 1);  // never empty: workers are counted by their bytes
    y_planes = own.add(g.out_per_group() * y_plane * element);
    panels = own.add(panel_columns * std::min(bands.max_rows() * g.out_width, lines::most_terms) * element);
    sums = own.add(sums_weights ? g.groups * group_weights * element : 0);
    // At most: a piece of a band is half full or more, but for the last.
    const int64_t pieces = g.batch * bands.count() * (1 + 2 * bands.max_rows() * pitch / lines::most_terms);
    has_totals = sums_weights && pieces >= LongSums<float>::chain;
    totals = own.add(has_totals ? g.groups * group_weights * element : 0);
    terms = own.add(sums_weights ? g.groups * sizeof(int64_t) : 0);
  }

  /// With a stride of 1, dx is the convolution of dy with the mirrored filter. That visits each pixel of dx, not of
  /// dy, but spares adding to unaligned lines, which costs as much as about ten more channels.
  static bool suits_mirror(const ConvGeometry& g) {
    return g.stride_height == 1 && g.stride_width == 1 && g.in_pixels() > 0 &&
           g.in_pixels() * g.out_per_group() <= g.out_pixels() * (g.out_per_group() + 10);
  }

  static ConvGeometry mirrored(ConvGeometry g) {
    std::swap(g.in_channels, g.out_channels);
    std::swap(g.in_height, g.out_height);
    std::swap(g.in_width, g.out_width);
    g.pad_top = (g.filter_height - 1) * g.dilation_height - g.pad_top;
    g.pad_left = (g.filter_width - 1) * g.dilation_width - g.pad_left;
    return g;
  }

  /// A band fits the cache, and a few tall images still give many threads one each. It does not depend on their number,
  /// which may change after a compiled step has its scratch.
  int64_t wanted_rows(size_t element) const {
    constexpr int64_t band_bytes = int64_t{512} * 1024, enough_items = 32, least_rows = 16;
    const int64_t row_size = (g.in_per_group() * row_phases * column_phases + g.out_per_group()) * pitch;
    return std::min(band_bytes / static_cast<int64_t>(element) / std::max<int64_t>(row_size, 1),
                    std::max(least_rows, std::min(g.batch * g.groups, enough_items) * g.out_height / enough_items));
  }

  int64_t columns_in_panels() const {
    const int64_t width = product_tile::panel_width(vector_bytes());
    const int64_t columns = ceil_div(g.out_per_group(), width) * width;
    return 4 * g.out_per_group() >= 3 * columns ? columns : 0;
  }

  /// With room for a tile that starts at the end, and an odd number of cache lines, which spreads planes over sets.
  int64_t padded(int64_t size) const {
    constexpr int64_t line = 16;
    return (ceil_div(size + lines::width * lanes, line) | 1) * line;
  }
};

}  // namespace kiln::detail::conv::cpu
