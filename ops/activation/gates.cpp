#include "activation/gates.h"

#include "elementwise/widened.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

std::vector<Sample> samples() { return elementwise_samples(1, -4, 4); }
std::vector<Sample> grad_samples() { return elementwise_samples(2, -3, 3); }

const Op& sigmoid_grad_op = define_elementwise<functors::SigmoidGrad>({
    .name = "sigmoid_grad",
    .keeps = {keep_input(0), keep_input(1, 0)},
    .backward = [](const Backward& b) -> TensorList {
      const Operand y = operand(b, 0);
      return {b.needs(0) ? widened(b.grad()) * operand(b, 1) * (1 - widened(y) * 2) : Tensor(),
              b.needs(1) ? apply_elementwise(sigmoid_grad_op, {y, b.grad()}) : Tensor()};
    },
    .samples = [] { return elementwise_samples(2, 0, 1); },
});

const Op& sigmoid_op = define_elementwise<functors::Sigmoid>({
    .name = "sigmoid",
    .keeps = {keep_output()},
    .backward = [](const Backward& b) -> TensorList {
      return {sigmoid_grad_op({b.output(), b.grad()})};
    },
    .samples = samples,
    .reference = [](const TensorList& in, const Attrs&) -> TensorList { return {(1 + tanh(in[0] / 2)) / 2}; },
});

/// Defines the op `name`, and the op `name`_grad of x and dy, whose own rule needs the function's second derivative.
template <class Function, class Gradient>
const Op& define_gated(const std::string& name, Tensor (*gate)(const Tensor&), Tensor (*curvature)(const Tensor&)) {
  const std::string grad_name = name + "_grad";
  const Op& grad_op = define_elementwise<Gradient>({
      .name = grad_name,
      .keeps = {keep_input(0), keep_input(1, 0)},
      .backward = [grad_name, curvature](const Backward& b) -> TensorList {
        TensorList grads(2);
        if (b.needs(0)) {
          constexpr double straight = 1000;  // from here on every curvature is 0, and powers of x could overflow
          const Tensor x = clamp(widened(b.input(0)), -straight, straight);
          grads[0] = curvature(x) * widened(b.grad()) * operand(b, 1);
        }
        if (b.needs(1)) grads[1] = apply_elementwise(find_op(grad_name), {operand(b, 0), b.grad()});
        return grads;
      },
      .samples = grad_samples,
  });
  return define_elementwise<Function>({
      .name = name,
      .keeps = {keep_input(0)},
      .backward = [&grad_op](const Backward& b) -> TensorList {
        return {grad_op({b.input(0), b.grad()})};
      },
      .samples = samples,
      .reference = [gate](const TensorList& in, const Attrs&) -> TensorList { return {in[0] * gate(in[0])}; },
  });
}

Tensor silu_curvature(const Tensor& x) {
  const Tensor gate = sigmoid(x);
  return gate * (1 - gate) * (2 + x * (1 - gate * 2));
}

Tensor gelu_gate(const Tensor& x) { return (1 + erf(x * KILN_SQRT_HALF)) / 2; }

Tensor gelu_curvature(const Tensor& x) {
  const Tensor square = x * x;
  return exp(square * -0.5) * (2 - square) * KILN_NORMAL_PEAK;
}

Tensor gelu_tanh_gate(const Tensor& x) { return (1 + tanh(x * (KILN_GELU_LINEAR + x * x * KILN_GELU_CUBIC) / 2)) / 2; }

/// For x sigmoid(v) it is sigmoid'(v) (2 v' + x v'' + x v'^2 (1 - 2 sigmoid(v))).
Tensor gelu_tanh_curvature(const Tensor& x) {
  const Tensor gate = gelu_tanh_gate(x);
  const Tensor cubic = x * x * KILN_GELU_CUBIC;
  const Tensor rise = KILN_GELU_LINEAR + cubic * 3;
  return gate * (1 - gate) * (rise * 2 + cubic * 6 + x * rise * rise * (1 - gate * 2));
}

Tensor mish_gate(const Tensor& x) { return tanh(softplus(x)); }

Tensor mish_curvature(const Tensor& x) {
  const Tensor gate = mish_gate(x), rise = sigmoid(x);
  return rise * (1 - gate * gate) * (2 + x * (1 - rise - gate * rise * 2));
}

Tensor hardswish_gate(const Tensor& x) { return clamp(x + 3, 0, 6) / 6; }

Tensor hardswish_curvature(const Tensor& x) { return (abs(x) < 3).to(x.dtype()) / 3; }

const Op& mish_op = define_gated<functors::Mish, functors::MishGrad>("mish", mish_gate, mish_curvature);
const Op& hardswish_op =
    define_gated<functors::Hardswish, functors::HardswishGrad>("hardswish", hardswish_gate, hardswish_curvature);
const Op& silu_op = define_gated<functors::Silu, functors::SiluGrad>("silu", sigmoid, silu_curvature);
const Op& gelu_op = define_gated<functors::Gelu, functors::GeluGrad>("gelu", gelu_gate, gelu_curvature);
const Op& gelu_tanh_op =
    define_gated<functors::GeluTanh, functors::GeluTanhGrad>("gelu_tanh", gelu_tanh_gate, gelu_tanh_curvature);

}  // namespace

Tensor sigmoid(const Tensor& x) { return sigmoid_op({x}); }

Tensor silu(const Tensor& input) { return silu_op({input}); }

Tensor gelu(const Tensor& input, const GeluOptions& options) {
  return options.approximate == Approximation::tanh ? gelu_tanh_op({input}) : gelu_op({input});
}

Tensor mish(const Tensor& input) { return mish_op({input}); }

Tensor hardswish(const Tensor& input) { return hardswish_op({input}); }

Tensor glu(const Tensor& input, int64_t dim) {
  require_in("glu", input.rank() > 0 && input.shape()[wrap_dim("glu", dim, input.rank())] % 2 == 0, "dimension ", dim,
             " of ", input.shape(), " cannot be cut in half");
  require_in("glu", is_floating(input.dtype()), "needs a floating dtype but got ", input.dtype());
  const TensorList halves = chunk(input, 2, dim);
  return (halves[0] * sigmoid(widened(halves[1]))).to(input.dtype());
}

}  // namespace kiln
