#pragma once

#include "findings.h"

// The checks of what a function does to memory.
namespace kiln::detail::gradients {

/// Looks for writes into the variables, the outputs and the upstream gradients.
std::vector<Report::Mismatch> check_operands_unchanged(Subject& subject);

/// Runs both passes on new memory that holds zeros, and on such that holds NaN.
std::vector<Report::Mismatch> check_initialized(const Subject& subject);

}  // namespace kiln::detail::gradients
