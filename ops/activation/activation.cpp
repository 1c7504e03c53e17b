#include "activation/functors.h"
#include "elementwise/widened.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

/// Values of both signs, none near the kink.
std::vector<Sample> samples_off_zero(int arity) {
  std::vector<Sample> samples = elementwise_samples(1, -2, 2);
  for (Sample& sample : samples) {
    const Tensor x = sample.inputs[0];
    sample.inputs[0] = where(x < 0, x - 0.1, x + 0.1);
    if (arity == 2) sample.inputs.push_back(randn(x.shape(), x.options()));
  }
  return samples;
}

const Op& relu_grad_op = define_elementwise<functors::ReluGrad>({
    .name = "relu_grad",
    .keeps = {keep_input(0, 1)},
    .backward = [](const Backward& b) -> TensorList {
      return {{}, b.needs(1) ? relu_grad_op({b.input(0), b.grad()}) : Tensor()};
    },
    .samples = [] { return samples_off_zero(2); },
});

const Op& relu_op = define_elementwise<functors::Relu>({
    .name = "relu",
    .keeps = {keep_output()},  // the next layer keeps it anyway, so the input can go
    .backward = [](const Backward& b) -> TensorList {
      return {relu_grad_op({b.output(), b.grad()})};
    },
    .samples = [] { return samples_off_zero(1); },
});

std::vector<Sample> leaky_relu_samples() {
  std::vector<Sample> samples = samples_off_zero(2);
  for (Sample& sample : samples) sample = {{sample.inputs[0], sample.inputs[1], {}}, Numbers{{0, 0, 0.25}}};
  return samples;
}

const Op& leaky_relu_op = define_elementwise<functors::LeakyRelu>({
    .name = "leaky_relu",
    .keeps = {keep_input(0), keep_input(2)},
    .backward = [](const Backward& b) -> TensorList {
      return {{}, apply_elementwise(leaky_relu_op, {b.input(0), b.grad(), operand(b, 2)})};
    },
    .constant_inputs = {2},
    .samples = leaky_relu_samples,
});

const Op& tanh_grad_op = define_elementwise<functors::TanhGrad>({
    .name = "tanh_grad",
    .keeps = {keep_input(0), keep_input(1, 0)},
    .backward = [](const Backward& b) -> TensorList {
      return {b.needs(0) ? widened(b.grad()) * b.input(1) * b.input(0) * -2 : Tensor(),
              b.needs(1) ? tanh_grad_op({b.input(0), b.grad()}) : Tensor()};
    },
    .samples = [] { return samples_off_zero(2); },
});

const Op& tanh_op = define_elementwise<functors::Tanh>({
    .name = "tanh",
    .keeps = {keep_output()},
    .backward = [](const Backward& b) -> TensorList {
      return {tanh_grad_op({b.output(), b.grad()})};
    },
    .samples = [] { return elementwise_samples(1, -2, 2); },
});

}  // namespace

Tensor relu(const Tensor& x) { return relu_op({x}); }
Tensor tanh(const Tensor& x) { return tanh_op({x}); }

Tensor leaky_relu(const Tensor& input, double negative_slope) {
  return apply_elementwise(leaky_relu_op, {input, input, negative_slope});
}

}  // namespace kiln
