#pragma once

#include <string>
#include <vector>

#include "kiln/kernel/op.h"

namespace kiln {

/// Loads a shared library that is linked to this libkiln, and returns the ops that it defines, by name. It stays loaded
/// for the life of the process, and loading it again gives the same result. If one of its ops or kernels is refused,
/// as when a name is taken, the error lists them, and none is registered. Load before other threads use ops.
std::vector<const Op*> load_library(const std::string& path);

}  // namespace kiln
