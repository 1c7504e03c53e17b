#pragma once

#include "kiln/kernel/call.h"

// Dropout that also changes the layout of images, for the passes of `compile`. It has no backward rule.
namespace kiln::detail {

/// The channels, and the pixels of an image, must be multiples of this.
inline constexpr int transposing_dropout_side = 4;

/// Whether these are such images, channels-last and not also contiguous.
bool suits_transposing_dropout(const Tensor& images);

/// What the call `dropout` makes of channels-last `x`, or of relu(x), as contiguous images.
Tensor dropout_from_channels_last(const Call& dropout, const Tensor& x, bool applies_relu);
/// Its own result, channels-last, and cleared where `y`, a relu's output that may be left out, is not positive.
Tensor dropout_to_channels_last(const Call& dropout, const Tensor& y);

}  // namespace kiln::detail
