#pragma once

#include <optional>

#include "kiln/kernel/call.h"
#include "kiln/ops/window.h"

// What the compiler's passes and the exporter ask of the calls of pooling ops, whose attributes are private to the ops.
namespace kiln::detail {

/// Whether a dilated window of this pooling misses the image altogether.
bool has_empty_window(const Call& pooling);
/// Whether two calls of pooling ops have the same windows.
bool has_same_windows(const Call& a, const Call& b);
/// Whether the gradient of this pooling hands all of each output's value to pixels of the image, and none to padding.
bool keeps_sums(const Call& pooling);

struct PoolSettings {
  Size2d size, stride, padding, dilation;
  bool ceil_mode, count_include_pad;
};
/// None for an adaptive pooling.
std::optional<PoolSettings> settings_of(const Call& pooling);

struct PoolWindows {
  Size2d size, stride, dilation;
  bool tile_the_image;  ///< Each pixel lies in exactly one.
};
/// None unless the windows are alike, and all lie inside the image.
std::optional<PoolWindows> windows_inside(const Call& pooling);

}  // namespace kiln::detail
