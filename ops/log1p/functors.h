#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::functors {

KILN_FUNCTOR(Log1p, floating, (T x), { return math::log1p(x); });

}  // namespace kiln::functors
