#pragma once

#include <algorithm>

#include "conv2d/geometry.h"
#include "kiln/kernel/layout.h"

// How the tensor-core kernels walk a batch of channels-last images.
//
// The images lie side by side, with their padding between them, which neighbours share. That wide picture is cut into
// strips of 8 columns, and the strips are laid end to end in the same way. A convolution of the batch is then one of a
// single tall image, 8 pixels wide, in which a few rows and columns are nobody's. Teams of four warps take equal runs
// of its rows, whatever the sizes of the batch and the images.
namespace kiln::detail::conv_mma {

inline constexpr int filter_side = 3;  // the largest
inline constexpr int strip_width = 8;
inline constexpr int halo = filter_side - 1;
inline constexpr int staged_width = strip_width + halo;
/// The rows between two barriers. A warp has as many rows in hand as the filter, so their registers rotate once.
inline constexpr int step_rows = filter_side;

inline constexpr int team_warps = 4;
inline constexpr int team_threads = 32 * team_warps;
inline constexpr int teams_per_multiprocessor = 2;  // all that the registers allow
/// A warp's part of the filter, or of its gradient: 144 registers.
inline constexpr int warp_outputs = 16, warp_inputs = 32;

/// One dimension of a correlation: output i reads the inputs from i - pad on.
struct Extent {
  int64_t in, out, filter, pad;

  /// From one image to the next, so that neither reaches the other's pixels.
  constexpr int64_t period() const { return std::max({out, in + pad, out + filter - 1 - pad}); }
  /// That of the input gradient.
  constexpr Extent reversed() const { return {out, in, filter, filter - 1 - pad}; }
};

struct Correlation {
  int64_t batch, inputs, outputs;  // the last two count channels
  Extent rows, columns;

  static constexpr Correlation of(const ConvGeometry& g) {
    return {g.batch,
            g.in_channels,
            g.out_channels,
            {g.in_height, g.out_height, g.filter_height, g.pad_top},
            {g.in_width, g.out_width, g.filter_width, g.pad_left}};
  }
  constexpr Correlation reversed() const { return {batch, outputs, inputs, rows.reversed(), columns.reversed()}; }

  /// Where the output is a whole number of strips wide, no strip need cross from one image to the next.
  constexpr bool strips_cross() const { return columns.out % strip_width != 0; }
  constexpr int64_t column_period() const { return strips_cross() ? columns.period() : columns.out; }
  constexpr int64_t tall_rows() const { return ceil_div(batch * column_period(), strip_width) * rows.period(); }
};

/// The runs of at most `most_teams` teams. Each reads `halo` rows more than it owns.
struct Runs {
  static constexpr int64_t least_steps = 3;  // fewer would not pay for moving the filter

  int64_t steps, teams;

  constexpr Runs(const Correlation& c, int64_t most_teams)
      : steps(std::max(least_steps, ceil_div(ceil_div(c.tall_rows(), most_teams) + halo, step_rows))),
        teams(ceil_div(c.tall_rows(), steps * step_rows - halo)) {}
};

}  // namespace kiln::detail::conv_mma
