// A whole op. functors.h has its arithmetic, from which `define_elementwise` makes the shape rule and the CPU's kernel,
// and sqrt.cu the GPU's. The record adds what the backward rule keeps, that rule, and inputs for the checks to try.
// The gradient is an op too, with a rule of its own, which gives second derivatives.
#include "elementwise/widened.h"
#include "kiln/kernel.h"
#include "sqrt/functors.h"

namespace kiln {
namespace {

const Op& sqrt_op = define_elementwise<functors::Sqrt>({
    .name = "sqrt",
    .keeps = {keep_output()},
    .backward = [](const Backward& b) -> TensorList { return {sqrt_grad(b.output(), b.grad())}; },
    .samples = [] { return elementwise_samples(1, 0.5, 4); },
});

void check_sqrt_grad(const Call& call) {
  const Tensor &y = call.input(0), &dy = call.input(1);
  require(y.shape() == dy.shape() && y.dtype() == dy.dtype() && is_floating(y.dtype()),
          "y and dy must have one shape and one floating dtype, but y is ", y.dtype(), ' ', y.shape(), " and dy is ",
          dy.dtype(), ' ', dy.shape());
}

// These are the derivatives of z = 0.5 dy / y, not of the guard in functors.h: where dy is 0, z still changes with dy.
TensorList sqrt_grad_backward(const Backward& b) {
  const Tensor y = b.input(0);
  return {b.needs(0) ? sqrt_grad(widened(y), widened(b.grad()) * b.output()) * -2 : Tensor(),
          b.needs(1) ? sqrt_grad(y, b.grad()) : Tensor()};
}

std::vector<Sample> sqrt_grad_samples() {
  std::vector<Sample> samples = elementwise_samples(1, 0.5, 2);
  for (Sample& sample : samples) sample.inputs.push_back(randn(sample.inputs[0].shape(), {DType::f64}));
  samples.push_back({{tensor<double>({1, 2}), tensor<double>({0, 3})}});
  return samples;
}

const Op& sqrt_grad_op = define_elementwise<functors::SqrtGrad>({
    .name = "sqrt_grad",
    .infer = check_sqrt_grad,
    .keeps = {keep_input(0), keep_output(0, 0)},
    .backward = sqrt_grad_backward,
    .samples = sqrt_grad_samples,
});

}  // namespace

Tensor sqrt(const Tensor& x) { return sqrt_op({x}); }

Tensor sqrt_grad(const Tensor& y, const Tensor& dy) { return sqrt_grad_op({y, dy}); }

void sqrt_grad_out(const Tensor& out, const Tensor& y, const Tensor& dy) { sqrt_grad_op.into(out, {y, dy}); }

}  // namespace kiln
