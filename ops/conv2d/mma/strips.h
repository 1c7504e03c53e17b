#pragma once

#include "conv2d/common/tiles.h"

// How the tensor-core kernels walk a batch of channels-last images.
//
// The images lie side by side, with their padding between them, which neighbours share. That wide picture is cut into
// strips of 8 columns, and the strips are laid end to end in the same way. A convolution of the batch is then one of a
// single tall image, 8 pixels wide, in which a few rows and columns belong to no image. Teams of four warps take equal
// runs of its rows, whatever the sizes of the batch and the images.
namespace kiln::detail::conv::mma {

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

/// From one image to the next, so that neither reaches the other's pixels.
constexpr int64_t period(const Axis<int64_t>& axis) {
  return std::max({axis.out, axis.in + axis.pad, axis.out + axis.taps - 1 - axis.pad});
}

/// A call with one group and a stride of 1, whose slices are therefore its images.
struct TallImage : Correlation<int64_t> {
  explicit TallImage(const Call& call) : Correlation(correlation_of<int64_t>(call)) {}

  /// Where the output is a whole number of strips wide, no strip need cross from one image to the next.
  bool strips_cross() const { return columns.out % strip_width != 0; }
  int64_t column_period() const { return strips_cross() ? period(columns) : columns.out; }
  int64_t tall_rows() const { return ceil_div(slices * column_period(), strip_width) * period(rows); }
};

/// The runs of at most `most_teams` teams. Each reads `halo` rows more than it owns.
struct Runs {
  static constexpr int64_t least_steps = 3;  // fewer would not pay for moving the filter

  int64_t steps, teams;

  Runs(const TallImage& c, int64_t most_teams)
      : steps(std::max(least_steps, ceil_div(ceil_div(c.tall_rows(), most_teams) + halo, step_rows))),
        teams(ceil_div(c.tall_rows(), steps * step_rows - halo)) {}
};

}  // namespace kiln::detail::conv::mma
