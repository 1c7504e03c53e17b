#include <numbers>

#include "elementwise/widened.h"
#include "kiln/autocast.h"
#include "kiln/kernel.h"
#include "special/functors.h"

namespace kiln {
namespace {

std::vector<Sample> samples() { return elementwise_samples(1, -3, 3); }

TensorList rsqrt_backward(const Backward& b) {
  const Tensor y = widened(b.output());
  return {y * -0.5 * b.grad() * y * y};
}

const Op& rsqrt_op = define_elementwise<functors::Rsqrt>({
    .name = "rsqrt",
    .keeps = {keep_output()},
    .backward = rsqrt_backward,
    .samples = [] { return elementwise_samples(1, 0.5, 4); },
    .reference = [](const TensorList& in, const Attrs&) -> TensorList { return {1 / sqrt(in[0])}; },
});

const Op& sin_op = define_elementwise<functors::Sin>({
    .name = "sin",
    .keeps = {keep_input(0)},
    .backward = [](const Backward& b) -> TensorList { return {cos(widened(b.input(0))) * b.grad()}; },
    .samples = samples,
});

const Op& cos_op = define_elementwise<functors::Cos>({
    .name = "cos",
    .keeps = {keep_input(0)},
    .backward = [](const Backward& b) -> TensorList { return {sin(widened(b.input(0))) * -b.grad()}; },
    .samples = samples,
});

TensorList erf_backward(const Backward& b) {
  const Tensor x = widened(b.input(0));
  return {exp(-x * x) * (2 * std::numbers::inv_sqrtpi) * b.grad()};
}

const Op& erf_op = define_elementwise<functors::Erf>({
    .name = "erf",
    .keeps = {keep_input(0)},
    .backward = erf_backward,
    .samples = samples,
});

}  // namespace

Tensor rsqrt(const Tensor& x) { return rsqrt_op({autocast_up(x)}); }
Tensor sin(const Tensor& x) { return sin_op({x}); }
Tensor cos(const Tensor& x) { return cos_op({x}); }
Tensor erf(const Tensor& x) { return erf_op({x}); }

}  // namespace kiln
