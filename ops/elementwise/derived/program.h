#pragma once

#include "elementwise/derived/graph.h"
#include "kiln/detail/functor_source.h"

namespace kiln::detail::derived {

/// An expression as a functor: text for NVRTC, and a loop for the CPU, which owns that text.
DefinedFunctor as_functor(const Expression& function);

}  // namespace kiln::detail::derived
