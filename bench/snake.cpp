#include "snake.h"

#include <kiln/kernel.h>
#include <kiln/kiln.h>

using namespace kiln;

namespace bench {

KILN_FUNCTOR(Snake, floating, (T x), {
  const T wave = math::sin(x);
  return x + wave * wave;
});

const Op& snake_op = define_elementwise<Snake>({
    .name = "snake",
    .keeps = {keep_input(0)},
    .backward = [](const Backward& b) -> TensorList { return {b.grad() * (1 + sin(2 * b.input(0)))}; },
    .samples = [] { return elementwise_samples(1, -3, 3); },
});

Tensor snake(const Tensor& x) { return snake_op({x}); }

}  // namespace bench
