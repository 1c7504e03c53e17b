#pragma once

#include "subject.h"

namespace kiln::detail::gradients {

/// Runs `check`. If that finds a mismatch, it tries each backward rule on the function's tape by itself, and adds those
/// at fault to the report's `culprits` and, unless the function is that one op, to its notes.
Report check_and_blame(const Problem& problem, const GradcheckOptions& options);

}  // namespace kiln::detail::gradients
