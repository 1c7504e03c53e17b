#pragma once

#include <cstdint>

#include "kiln/kernel/call.h"

// Convolution is three ops, each of which is the others' backward rule:
//
//   op                   inputs                       output
//   conv2d               x, weight, optional bias     y
//   conv2d_input_grad    dy, weight                   dx
//   conv2d_weight_grad   x, dy                        dweight
//
// x is [batch, in_channels, in_height, in_width], y is [batch, out_channels, out_height, out_width], the weight is
// [out_channels, in_channels / groups, filter_height, filter_width] and the bias [out_channels], all of one floating
// dtype. A gradient has the shape of what it belongs to. The batch, the channels and the input image may be empty.
//
// y and dx are channels-last where input 0 is channels-last and not also contiguous, and contiguous otherwise.
// dweight follows the forward call's weight in the same way. For an x of one channel, `channels_last_input` decides.
namespace kiln::detail {

/// The sizes of a convolution, which are the attributes of all three ops. Output row i and filter row r meet at input
/// row i * stride_height + r * dilation_height - pad_top, and columns likewise; beyond the input's edges lie zeros.
/// The padding below and to the right follows from the output's size: "same" may make it one larger.
struct ConvGeometry {
  int64_t batch, in_channels, out_channels, groups;
  int64_t in_height, in_width;
  int64_t filter_height, filter_width;
  int64_t out_height, out_width;
  int64_t stride_height, stride_width;
  int64_t dilation_height, dilation_width;
  int64_t pad_top, pad_left;

  constexpr int64_t in_per_group() const { return in_channels / groups; }
  constexpr int64_t out_per_group() const { return out_channels / groups; }
  constexpr int64_t in_pixels() const { return in_height * in_width; }
  constexpr int64_t out_pixels() const { return out_height * out_width; }
  constexpr int64_t filter_taps() const { return filter_height * filter_width; }
  /// The input values under one output value.
  constexpr int64_t patch_size() const { return in_per_group() * filter_taps(); }
};

/// The attributes of the three ops.
struct ConvAttrs {
  ConvGeometry geometry;
  bool channels_last_weight = false;
  bool channels_last_input = false;  ///< Of the forward call, so that its gradients can keep to that layout.
};

inline ConvGeometry geometry_of(const Call& call) { return call.attrs<ConvAttrs>().geometry; }

}  // namespace kiln::detail
