#include "arithmetic/functors.h"
#include "elementwise/widened.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

TensorList lerp_backward(const Backward& b) {
  const Operand weight = widened(operand(b, 2));
  const auto rest = [&] { return weight.is_tensor() ? Operand(1 - weight) : 1 - weight.number().as<double>(); };
  return {b.needs(0) ? b.grad() * rest() : Tensor(), b.needs(1) ? b.grad() * weight : Tensor(),
          b.needs(2) ? b.grad() * (widened(b.input(1)) - b.input(0)) : Tensor()};
}

std::vector<Sample> lerp_samples() {
  std::vector<Sample> samples = elementwise_samples(3, -1, 2);
  samples.push_back({{randn({3, 8}, {DType::f64}), randn({8}, {DType::f64}), {}}, Numbers{{0, 0, 0.75}}});
  return samples;
}

const Op& lerp_op = define_elementwise<functors::Lerp>({
    .name = "lerp",
    .keeps = {keep_input(0, 2), keep_input(1, 2), keep_input(2)},
    .backward = lerp_backward,
    .samples = lerp_samples,
});

}  // namespace

Tensor lerp(const Tensor& x, const Tensor& end, const Operand& weight) {
  return apply_elementwise(lerp_op, {x, end, weight});
}

}  // namespace kiln
