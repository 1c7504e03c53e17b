#pragma once

#include "program.h"

namespace kiln::detail {

/// Two times, in seconds, that a program's calls cannot beat on their devices.
struct Floor {
  Cost total;
  double uncached_bytes = 0;  // the part of the total that cannot stay in the cache
  double moving = 0;          // for those bytes
  double computing = 0;       // for the operations, on a GPU's matrix units where their dtype allows
};

Floor floor_of(const Program& program);

}  // namespace kiln::detail
