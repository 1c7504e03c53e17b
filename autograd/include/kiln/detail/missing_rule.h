#pragma once

#include <string>

#include "kiln/kernel/op.h"

namespace kiln::detail {

/// Notes why an op has no backward rule, for the error of a backward pass that reaches it.
void explain_missing_rule(const Op& op, std::string reason);
/// Empty if none was noted.
std::string why_rule_is_missing(const Op& op);

}  // namespace kiln::detail
