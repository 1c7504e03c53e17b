#pragma once

#include <cstdint>
#include <functional>

#include "kiln/tensor.h"

namespace kiln::optim {

/// The loss at `length` times a direction, with its gradient there and its slope along the direction.
struct LinePoint {
  double length, loss, slope;
  Tensor gradient;
};

/// Seeks a length at which the loss has fallen enough below that of `start`, whose length is 0 and whose slope is
/// negative, and at which the slope has flattened enough. It evaluates `first`, and up to `most_trials` more, and does
/// not narrow an interval below `resolution`. Failing that, it gives the best point that it met.
LinePoint search_strong_wolfe(const std::function<LinePoint(double)>& evaluate, const LinePoint& start, double first,
                              int64_t most_trials, double resolution);

}  // namespace kiln::optim
