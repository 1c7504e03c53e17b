#include "elementwise/widened.h"
#include "kiln/kernel.h"
#include "trigonometry/functors.h"

namespace kiln {
namespace {

/// An op whose gradient is the upstream one over `run(x)`: how far x moves for each unit of the result.
template <class Functor>
const Op& define_inverse(const char* name, Tensor (*run)(const Tensor&)) {
  return define_elementwise<Functor>({
      .name = name,
      .keeps = {keep_input(0)},
      .backward = [run](const Backward& b) -> TensorList { return {b.grad() / run(widened(b.input(0)))}; },
      .samples = [] { return elementwise_samples(1, -0.8, 0.8); },
  });
}

const Op& asin_op = define_inverse<functors::Asin>("asin", [](const Tensor& x) { return sqrt(1 - x * x); });
const Op& acos_op = define_inverse<functors::Acos>("acos", [](const Tensor& x) { return -sqrt(1 - x * x); });
const Op& atan_op = define_inverse<functors::Atan>("atan", [](const Tensor& x) { return 1 + x * x; });

TensorList tan_backward(const Backward& b) {
  const Tensor y = widened(b.output());
  return {b.grad() * (1 + y * y)};
}

const Op& tan_op = define_elementwise<functors::Tan>({
    .name = "tan",
    .keeps = {keep_output()},
    .backward = tan_backward,
    .samples = [] { return elementwise_samples(1, -1.2, 1.2); },
    .reference = [](const TensorList& in, const Attrs&) -> TensorList { return {sin(in[0]) / cos(in[0])}; },
});

/// At the origin both gradients are 0.
TensorList atan2_backward(const Backward& b) {
  const DType dtype = compute_dtype(b.grad().dtype());
  const Tensor up = b.input(0).to(dtype), right = b.input(1).to(dtype);
  const Tensor squared_length = up * up + right * right;
  const Tensor scaled = b.grad() / where(squared_length == 0, 1, squared_length);
  return {b.needs(0) ? scaled * right : Tensor(), b.needs(1) ? scaled * -up : Tensor()};
}

const Op& atan2_op = define_elementwise<functors::Atan2>({
    .name = "atan2",
    .keeps = {keep_input(0), keep_input(1)},
    .backward = atan2_backward,
    .samples = []() -> std::vector<Sample> {
      return {{{tensor<double>({-2, 0.5, 1}, {3, 1}), randn({3, 8}, {DType::f64})}},
              {{randn({9}, {DType::f64}), rand({9}, {DType::f64}) + 0.5}}};
    },
});

}  // namespace

Tensor tan(const Tensor& x) { return tan_op({autocast_up(x)}); }
Tensor asin(const Tensor& x) { return asin_op({autocast_up(x)}); }
Tensor acos(const Tensor& x) { return acos_op({autocast_up(x)}); }
Tensor atan(const Tensor& x) { return atan_op({x}); }
Tensor atan2(const Tensor& x, const Tensor& other) { return apply_elementwise(atan2_op, {x, other}); }

}  // namespace kiln
