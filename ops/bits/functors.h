#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::functors {

// The ops take only integers, but a functor must compile for every type.
KILN_FUNCTOR(BitwiseAnd, numeric, (T a, T b), { return T(int64_t(a) & int64_t(b)); });
KILN_FUNCTOR(BitwiseOr, numeric, (T a, T b), { return T(int64_t(a) | int64_t(b)); });
KILN_FUNCTOR(BitwiseXor, numeric, (T a, T b), { return T(int64_t(a) ^ int64_t(b)); });

// A shift that is negative or too far moves all the bits out.
KILN_FUNCTOR(BitwiseLeftShift, numeric, (T a, T b), { return T(b < 0 || b > 63 ? 0 : int64_t(a) << int64_t(b)); });
KILN_FUNCTOR(BitwiseRightShift, numeric, (T a, T b), { return T(int64_t(a) >> (b < 0 || b > 63 ? 63 : int64_t(b))); });

}  // namespace kiln::functors
