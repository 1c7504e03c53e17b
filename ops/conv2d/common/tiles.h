#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "conv2d/geometry.h"
#include "kiln/kernel/layout.h"

// How the kernels see a convolution, and cut it into tiles: pieces that one block, warp or thread computes.
namespace kiln::detail::conv {

/// The rows or the columns of a convolution. Output `o` and tap `t` meet at input
/// (o * stride + t * dilation - pad) / spread, if that is a whole number inside the image. A spread of 2 is thus an
/// input with a zero between each two pixels. At most one of `stride` and `spread` is above 1.
template <class Index>
struct Axis {
  Index in, out, taps, stride, spread, dilation, pad;

  /// The axis of the input gradient.
  constexpr Axis reversed() const { return {out, in, taps, spread, stride, dilation, (taps - 1) * dilation - pad}; }
};

/// A filter that slides over an image, which signal processing calls a correlation. The forward pass is one, and so is
/// the input gradient: it slides over dy, spread out by the stride, a filter that is turned by half a circle and has
/// its two kinds of channel exchanged. So one kernel serves both.
///
/// A slice is one group of one image, so input and output are [slices, channels, rows, columns].
template <class Index>
struct Correlation {
  Index slices, groups;
  Index in_channels, out_channels;  // of one slice
  Axis<Index> rows, columns;
  Index first_tap, out_channel_step, in_channel_step, tap_step;  // in a contiguous weight

  KILN_HOST_DEVICE Index group_weights() const { return out_channels * in_channels * rows.taps * columns.taps; }

  /// Where in the weight a tap lies.
  KILN_HOST_DEVICE Index tap(Index group, Index out_channel, Index in_channel, Index row, Index column) const {
    return group * group_weights() + out_channel * out_channel_step + in_channel * in_channel_step + first_tap +
           (row * columns.taps + column) * tap_step;
  }
};

/// For a size that is known to fit: a GPU computes faster with 32 bits than with 64.
template <class Index = int>
constexpr Index narrow(int64_t size) {
  return static_cast<Index>(size);
}

/// What a call computes; for a weight gradient, its forward pass.
template <class Index>
Correlation<Index> correlation_of(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const auto n = narrow<Index>;
  const auto axis = [&](int64_t in, int64_t out, int64_t taps, int64_t stride, int64_t dilation, int64_t pad) {
    return Axis<Index>{n(in), n(out), n(taps), n(stride), 1, n(dilation), n(pad)};
  };
  const auto rows = axis(g.in_height, g.out_height, g.filter_height, g.stride_height, g.dilation_height, g.pad_top);
  const auto columns = axis(g.in_width, g.out_width, g.filter_width, g.stride_width, g.dilation_width, g.pad_left);
  const Index slices = n(g.batch * g.groups), groups = n(g.groups);
  const Index of_x = n(g.in_per_group()), of_y = n(g.out_per_group()), taps = n(g.filter_taps()), patch = of_x * taps;
  if (pass_of(call) != ConvPass::input_grad) return {slices, groups, of_x, of_y, rows, columns, 0, patch, taps, 1};
  return {slices, groups, of_y, of_x, rows.reversed(), columns.reversed(), taps - 1, taps, patch, -1};
}

/// How many neighbouring inputs lie under this many outputs, at most.
KILN_HOST_DEVICE constexpr int inputs_under(int outputs, int taps, int stride, int spread = 1) {
  return ((outputs - 1) * stride + taps - 1) / spread + 1;
}

/// The size of the pieces when `total` is cut into as few as possible of at most `most`, and evenly: 10 in pieces of
/// at most 8 gives 5. For tiles and the blocks that a GPU holds at once, it is the fewest blocks that finish as soon.
template <class Index>
constexpr Index even_piece(Index total, std::type_identity_t<Index> most) {
  return ceil_div(total, ceil_div(total, std::max<Index>(most, 1)));
}

}  // namespace kiln::detail::conv
