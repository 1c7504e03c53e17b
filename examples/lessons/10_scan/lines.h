// What lesson 10's kernels need to know of a call.
#pragma once

#include "harness/step.h"

namespace lesson {

/// Whether the call runs along the rows of a matrix that is not empty, and small enough for a grid and `int` indices.
bool scans_rows(const Call& call);

/// Whether it runs from each row's end, as a gradient does.
bool is_reversed(const Call& call);

}  // namespace lesson
