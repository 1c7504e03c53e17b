#pragma once

#include "kiln/kernel/call.h"

// What the compiler's passes ask of the calls around a max pooling, whose attributes are private to the ops.
namespace kiln::detail {

/// Whether a dilated window of this pooling misses the image altogether.
bool has_empty_window(const Call& pooling);
/// Whether two calls of pooling ops have the same windows.
bool has_same_windows(const Call& a, const Call& b);

}  // namespace kiln::detail
