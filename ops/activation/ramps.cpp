// The activations that are a relu with a bend in place of its corner.
#include "activation/ramps.h"

#include <cmath>

#include "elementwise/widened.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

/// Samples of x, then these numbers, then for a gradient op dy. No x is near 0 or 1.
std::vector<Sample> ramp_samples(const Numbers& numbers, size_t number_count, bool has_upstream) {
  std::vector<Sample> samples;
  for (const Shape& shape : {Shape{3, 7}, Shape{}}) {
    TensorList inputs(1 + number_count);
    inputs[0] = randint(-3, 3, shape, {DType::f64}) + rand(shape, {DType::f64}) * 0.5 + 0.25;
    if (has_upstream) inputs.push_back(randn(shape, {DType::f64}));
    samples.push_back({inputs, numbers});
  }
  return samples;
}

Tensor softplus_slope(const Backward& b);

TensorList softplus_grad_backward(const Backward& b) {
  TensorList grads(4);
  if (b.needs(0)) {
    const Tensor scaled = widened(b.input(0)) * operand(b, 1);
    const Tensor curvature = sigmoid(scaled) * sigmoid(-scaled) * operand(b, 1);
    grads[0] = where(scaled > operand(b, 2), 0, curvature) * b.grad() * b.input(3);
  }
  if (b.needs(3)) grads[3] = softplus_slope(b);
  return grads;
}

const Op& softplus_grad_op = define_elementwise<functors::SoftplusGrad>({
    .name = "softplus_grad",
    .keeps = {keep_input(0), keep_input(3, 0)},
    .backward = softplus_grad_backward,
    .constant_inputs = {1, 2},
    .samples =
        [] {
          return ramp_samples(Numbers{{0, 2, 2}}, 2, true);
        },
});

Tensor softplus_slope(const Backward& b) {
  return apply_elementwise(softplus_grad_op, {b.input(0), operand(b, 1), operand(b, 2), b.grad()});
}

const Op& softplus_op = define_elementwise<functors::Softplus>({
    .name = "softplus",
    .keeps = {keep_input(0)},
    .backward = [](const Backward& b) -> TensorList { return {softplus_slope(b)}; },
    .constant_inputs = {1, 2},
    .samples =
        [] {
          return ramp_samples(Numbers{{0, 2, 2}}, 2, false);
        },
});

Tensor elu_slope(const Backward& b);

TensorList elu_grad_backward(const Backward& b) {
  const Tensor slope = elu_slope(b);
  return {b.needs(0) ? where(b.input(0) < 0, widened(slope) * b.input(2), 0) : Tensor(), {}, slope};
}

const Op& elu_grad_op = define_elementwise<functors::EluGrad>({
    .name = "elu_grad",
    .keeps = {keep_input(0), keep_input(2, 0)},
    .backward = elu_grad_backward,
    .constant_inputs = {1},
    .samples =
        [] {
          return ramp_samples(Numbers{{0, 1.5}}, 1, true);
        },
});

Tensor elu_slope(const Backward& b) { return apply_elementwise(elu_grad_op, {b.input(0), operand(b, 1), b.grad()}); }

const Op& elu_op = define_elementwise<functors::Elu>({
    .name = "elu",
    .keeps = {keep_input(0)},
    .backward = [](const Backward& b) -> TensorList { return {elu_slope(b)}; },
    .constant_inputs = {1},
    .samples =
        [] {
          return ramp_samples(Numbers{{0, 1.5}}, 1, false);
        },
});

}  // namespace

Tensor softplus(const Tensor& input, const SoftplusOptions& options) {
  return apply_elementwise(softplus_op, {autocast_up(input), options.beta, options.threshold});
}

Tensor logsigmoid(const Tensor& input) { return apply_elementwise(softplus_op, {input, -1, HUGE_VAL}); }

Tensor elu(const Tensor& input, double alpha) { return apply_elementwise(elu_op, {input, alpha}); }

}  // namespace kiln
