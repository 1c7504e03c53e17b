#pragma once

#include <array>
#include <string>

#include "kiln/profiler.h"

namespace kiln::detail {

inline const char* phase_name(Phase phase) {
  return std::array{"forward", "backward", "update"}.at(static_cast<size_t>(phase));
}

/// As in "forward" or "backward of linear".
inline std::string part_of_step(const Profile::Work& work) {
  return phase_name(work.phase) + (work.backward_of.empty() ? "" : " of " + work.backward_of);
}

}  // namespace kiln::detail
