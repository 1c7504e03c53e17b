#include "elementwise/widened.h"
#include "kiln/kernel.h"
#include "log1p/functors.h"

namespace kiln {
namespace {

const Op& log1p_op = define_elementwise<functors::Log1p>({
    .name = "log1p",
    .keeps = {keep_input(0)},
    .backward = [](const Backward& b) -> TensorList { return {b.grad() / (widened(b.input(0)) + 1)}; },
    .samples = [] { return elementwise_samples(1, -0.5, 4); },
});

}  // namespace

Tensor log1p(const Tensor& x) { return log1p_op({autocast_up(x)}); }

}  // namespace kiln
