#pragma once

#include <iosfwd>

#include "result.h"

namespace bench {

/// A table of the compiled steps' memory, first calls and losses, held against their limits. Those of a case's
/// "limits" count on a GPU only.
void print_steps(std::ostream& out, const std::vector<Result>& results, Device device);

/// The same figures for one compiled step, and its losses.
Json step_json(const Result& result, Device device);

}  // namespace bench
