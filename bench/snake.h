#pragma once

#include <kiln/tensor.h>

namespace bench {

/// The activation x + sin(x)^2, as a user would add it to kiln.
kiln::Tensor snake(const kiln::Tensor& x);

}  // namespace bench
