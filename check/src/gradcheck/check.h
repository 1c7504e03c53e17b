#pragma once

#include "subject.h"

namespace kiln::detail::gradients {

/// Takes a problem through every check. The caller has switched recording on, and restores the random state.
Report check(const Problem& problem, const GradcheckOptions& options);

/// Runs `check`. If that finds a mismatch, it tries each backward rule on the function's tape by itself, and adds those
/// at fault to the report's `culprits` and, unless the function is that one op, to its notes.
Report check_and_blame(const Problem& problem, const GradcheckOptions& options);

}  // namespace kiln::detail::gradients
