#pragma once

#include <compare>
#include <cstdint>
#include <string_view>

#include "kiln/kernel/op.h"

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
// Images lie in memory either contiguous, one channel after another, or channels-last, with the channels of each pixel
// side by side. y and dx are channels-last if input 0 is, and dweight if the forward call's weight was. An x of one
// channel is in both layouts at once, and there `channels_last_input` decides.
namespace kiln::detail::conv {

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
  /// A tap is one place in a filter: a 3 by 3 filter has nine.
  constexpr int64_t filter_taps() const { return filter_height * filter_width; }
  /// The input values under one output value.
  constexpr int64_t patch_size() const { return in_per_group() * filter_taps(); }

  friend auto operator<=>(const ConvGeometry&, const ConvGeometry&) = default;
};

/// The attributes of the three ops.
struct ConvAttrs {
  ConvGeometry geometry;
  bool channels_last_weight = false;
  bool channels_last_input = false;  ///< Of the forward call, so that its gradients can keep to that layout.
};

inline ConvGeometry geometry_of(const Call& call) { return call.attrs<ConvAttrs>().geometry; }

/// Which of the three computations a call is.
enum class ConvPass : uint8_t { forward, input_grad, weight_grad };

inline ConvPass pass_of(const Call& call) {
  const std::string_view op = call.op().name();
  if (op == "conv2d") return ConvPass::forward;
  return op == "conv2d_input_grad" ? ConvPass::input_grad : ConvPass::weight_grad;
}

/// The three tensors of a convolution, or their gradients, whichever of them the call writes.
struct ConvOperands {
  const Tensor &x, &weight, &y;
};

inline ConvOperands operands_of(const Call& call) {
  const ConvPass pass = pass_of(call);
  if (pass == ConvPass::forward) return {call.input(0), call.input(1), call.output()};
  if (pass == ConvPass::input_grad) return {call.output(), call.input(1), call.input(0)};
  return {call.input(0), call.output(), call.input(1)};
}

}  // namespace kiln::detail::conv
