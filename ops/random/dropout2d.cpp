#include "kiln/kernel/require.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/random.h"

namespace kiln {

Tensor dropout2d(const Tensor& input, double p, bool training) {
  require_in("dropout2d", p >= 0 && p <= 1, "p must lie in [0, 1] but is ", p);
  require_in("dropout2d", input.rank() == 3 || input.rank() == 4, "input must be [N, C, H, W] or [N, C, L] but is ",
             input.shape());
  if (!training || p == 0) return input;
  require_in("dropout2d", is_floating(input.dtype()), "needs a floating dtype but got ", input.dtype());
  Shape channels = input.shape();
  for (int dim = 2; dim < input.rank(); ++dim) channels[dim] = 1;
  return input * dropout(ones(channels, input.options()), p);
}

}  // namespace kiln
