#include "elementwise/widened.h"
#include "gamma/functors.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

/// Positive values, and negative ones between the poles.
Tensor off_the_poles() { return cat({rand({6}, {DType::f64}) * 12 + 0.5, tensor<double>({-0.375, -2.625})}); }

TensorList polygamma_backward(const Backward& b);

const Op& polygamma_op = define_elementwise<functors::Polygamma>({
    .name = "polygamma",
    .infer = [](Call& call) { require(!call.has_input(1), "the order must be a number"); },
    .keeps = {keep_input(0)},
    .backward = polygamma_backward,
    .samples = []() -> std::vector<Sample> {
      return {{{off_the_poles(), {}}, Numbers{{0, 0}}}, {{off_the_poles(), {}}, Numbers{{0, 1}}}};
    },
});

TensorList polygamma_backward(const Backward& b) {
  const auto order = operand(b, 1).number().as<int64_t>();
  return {b.grad() * apply_elementwise(polygamma_op, {widened(b.input(0)), order + 1})};
}

const Op& lgamma_op = define_elementwise<functors::Lgamma>({
    .name = "lgamma",
    .keeps = {keep_input(0)},
    .backward = [](const Backward& b) -> TensorList { return {b.grad() * digamma(widened(b.input(0)))}; },
    .samples = []() -> std::vector<Sample> { return {{{off_the_poles()}}}; },
});

}  // namespace

Tensor lgamma(const Tensor& x) { return lgamma_op({x}); }
Tensor digamma(const Tensor& x) { return apply_elementwise(polygamma_op, {x, 0}); }

}  // namespace kiln
