#pragma once

#include <optional>
#include <string>

#include "kiln/compile.h"
#include "measure.h"

namespace kiln::detail {

/// The text of `Compiled::explain`.
std::string describe(const Program& program, const Blueprint& blueprint, const CompileStats& stats,
                     const std::optional<Measurement>& times);

}  // namespace kiln::detail
