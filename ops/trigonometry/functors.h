#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::functors {

KILN_FUNCTOR(Tan, floating, (T x), { return math::tan(x); });
KILN_FUNCTOR(Asin, floating, (T x), { return math::asin(x); });
KILN_FUNCTOR(Acos, floating, (T x), { return math::acos(x); });
KILN_FUNCTOR(Atan, floating, (T x), { return math::atan(x); });
KILN_FUNCTOR(Atan2, floating, (T up, T right), { return math::atan2(up, right); });

}  // namespace kiln::functors
