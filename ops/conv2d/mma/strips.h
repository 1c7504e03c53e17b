#pragma once

#include "conv2d/common/tiles.h"
#include "conv2d/mma/mma.cuh"
#include "kiln/detail/epilogue.h"

// How the tensor-core kernels walk a batch of channels-last images.
//
// The images lie side by side, with their padding between them, which neighbours share. That wide picture is cut into
// strips of 8 columns, and the strips are laid end to end in the same way. A convolution of the batch is then one of a
// single tall image, 8 pixels wide, in which a few rows and columns belong to no image. Teams of four warps take equal
// runs of its rows, whatever the sizes of the batch and the images.
namespace kiln::detail::conv::mma {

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

  Plane input() const {
    return {narrow(rows.in), narrow(columns.in), narrow(in_channels), narrow(rows.pad), narrow(columns.pad)};
  }
  Plane output() const { return {narrow(rows.out), narrow(columns.out), narrow(out_channels), 0, 0}; }
};

/// The runs of at most `most_teams` teams. Each reads `halo` rows more than it owns.
struct Runs {
  static constexpr int64_t least_steps = 3;  // fewer would not pay for moving the filter

  int64_t steps, teams;

  Runs(const TallImage& c, int64_t most_teams)
      : steps(std::max(least_steps, ceil_div(ceil_div(c.tall_rows(), most_teams) + halo, step_rows))),
        teams(ceil_div(c.tall_rows(), steps * step_rows - halo)) {}
};

inline Strips strips_of(const TallImage& c, const Runs& runs) {
  return {cuda::Divider(period(c.rows)), cuda::Divider(c.column_period()), narrow<unsigned>(c.slices), c.strips_cross(),
          narrow(runs.steps)};
}

/// The forward pass or the input gradient.
void correlate(const Call& call);
EpiloguePlan plan_correlation(const Call& call);
size_t weight_grad_scratch(const Call& call);
void weight_grad(const Call& call);

}  // namespace kiln::detail::conv::mma
