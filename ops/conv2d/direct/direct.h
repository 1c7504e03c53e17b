#pragma once

#include <cstddef>
#include <cstdint>

#include "conv2d/geometry.h"
#include "kiln/kernel/call.h"

// Direct convolution on CUDA: no im2col buffer, and no matrix units.
//
//   direct.cu               chooses between the kernels below, and registers them
//   direct_tile.cuh         how a tile of the image lies in shared memory, and how it gets there: read this first
//   direct_correlate.cu     register-tiled forward pass and input gradient
//   direct_stream.cu        the same for wide f32 images, with copies that run ahead of the arithmetic
//   direct_weight_grad.cu   register-tiled weight gradient
//   direct_plain.cu         plain loops for whatever the tiles do not cover
namespace kiln::detail::direct {

enum class Direction : uint8_t { forward, input_grad };

/// One direction of the image. Output `o` and tap `t` meet at input (o * stride + t * dilation - pad) / spread, if
/// that is a whole number inside the image. At most one of `stride` and `spread` is above 1.
template <class Index>
struct Axis {
  Index in, out, taps, stride, spread, dilation, pad;
};

/// The forward pass and the input gradient are one computation. The gradient correlates dy, spread out by the stride,
/// with a filter that is turned by half a circle and has its two kinds of channel exchanged.
///
/// A slice is one group of one image, so input and output are [slices, channels, rows, columns].
template <class Index>
struct Correlation {
  Index slices, groups;
  Index in_channels, out_channels;  // of one slice
  Axis<Index> rows, columns;
  Index first_tap, out_channel_step, in_channel_step, tap_step;  // in the weight

  KILN_HOST_DEVICE Index group_weights() const { return out_channels * in_channels * rows.taps * columns.taps; }

  /// Where in the weight a tap lies.
  KILN_HOST_DEVICE Index tap(Index group, Index out_channel, Index in_channel, Index row, Index column) const {
    return group * group_weights() + out_channel * out_channel_step + in_channel * in_channel_step + first_tap +
           (row * columns.taps + column) * tap_step;
  }
};

template <class Index>
Correlation<Index> correlation_of(const ConvGeometry& g, Direction direction) {
  const auto narrow = [](int64_t value) { return static_cast<Index>(value); };
  const auto axis = [&](int64_t in, int64_t out, int64_t taps, int64_t stride, int64_t dilation, int64_t pad) {
    if (direction == Direction::forward) {
      return Axis<Index>{narrow(in), narrow(out), narrow(taps), narrow(stride), 1, narrow(dilation), narrow(pad)};
    }
    const int64_t turned_pad = (taps - 1) * dilation - pad;
    return Axis<Index>{narrow(out), narrow(in), narrow(taps), 1, narrow(stride), narrow(dilation), narrow(turned_pad)};
  };
  const auto rows = axis(g.in_height, g.out_height, g.filter_height, g.stride_height, g.dilation_height, g.pad_top);
  const auto columns = axis(g.in_width, g.out_width, g.filter_width, g.stride_width, g.dilation_width, g.pad_left);
  const Index slices = narrow(g.batch * g.groups), groups = narrow(g.groups);
  const Index of_x = narrow(g.in_per_group()), of_y = narrow(g.out_per_group());
  const Index taps = narrow(g.filter_taps()), patch = narrow(g.patch_size());
  if (direction == Direction::forward) return {slices, groups, of_x, of_y, rows, columns, 0, patch, taps, 1};
  return {slices, groups, of_y, of_x, rows, columns, taps - 1, taps, patch, -1};
}

// What the tiled kernels cover, in f32, f16 and bf16 and without dilation.
inline constexpr int max_filter_rows = 7;
inline constexpr int max_filter_columns = 16;
inline constexpr int max_stride = 2;
/// They index within a block in 32 bits, so a slice, the weight and the number of blocks must stay below this.
inline constexpr int max_extent = 1 << 30;

bool can_stream(const Call& call, Direction direction);
void correlate_streamed(const Call& call, Direction direction);
void correlate_tiled(const Call& call, Direction direction);
void correlate_plain(const Call& call, Direction direction);

// The weight gradient's first launch: see add_parts.h.

int tiled_weight_grad_parts(const Call& call);
void weight_grad_tiled(const Call& call);
int plain_weight_grad_parts(const Call& call);
void weight_grad_plain(const Call& call);

}  // namespace kiln::detail::direct
