#pragma once

#include "checker.h"

namespace kiln::checking {

/// Adds a finding where an elementwise op's backward rule is not the derivative of its functor, on the CPU. It does
/// nothing for any other op, or for a functor that cannot be differentiated.
void check_against_derived(Checker& checker, const OpSample& sample);

}  // namespace kiln::checking
