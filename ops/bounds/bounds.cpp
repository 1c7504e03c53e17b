#include <cmath>

#include "bounds/functors.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

/// Values of both signs that are whole numbers plus `fraction`: samples with different fractions never tie.
Tensor spaced(const Shape& shape, double fraction) { return randint(-3, 3, shape, {DType::f64}) + fraction; }

std::vector<Sample> abs_samples() { return {{{spaced({3, 7}, 0.5)}}, {{spaced({}, 0.5)}}}; }

std::vector<Sample> pair_samples() {
  return {{{spaced({3, 7}, 0.5), spaced({3, 7}, 0)}},
          {{spaced({3, 8}, 0.5), spaced({8}, 0)}},
          {{spaced({}, 0.5), spaced({}, 0)}},
          {{spaced({11}, 0.5), {}}, Numbers{{0, 1}}}};
}

const Op& abs_grad_op = define_elementwise<functors::AbsGrad>({
    .name = "abs_grad",
    .keeps = {keep_input(0, 1)},
    .backward = [](const Backward& b) -> TensorList {
      return {{}, b.needs(1) ? apply_elementwise(abs_grad_op, {operand(b, 0), b.grad()}) : Tensor()};
    },
    .samples = pair_samples,
});

const Op& abs_op = define_elementwise<functors::Abs>({
    .name = "abs",
    .keeps = {keep_input(0)},
    .backward = [](const Backward& b) -> TensorList {
      return {abs_grad_op({b.input(0), b.grad()})};
    },
    .samples = abs_samples,
});

/// The rule of an op that picks one of two operands, and passes over the first where `loses(first, second)`.
template <Tensor (*loses)(const Operand&, const Operand&)>
TensorList pick_backward(const Backward& b) {
  const Operand first = operand(b, 0), second = operand(b, 1);
  const Tensor share = where(eq(first, second), b.grad() / 2, b.grad());
  return {b.needs(0) ? where(loses(first, second), 0, share) : Tensor(),
          b.needs(1) ? where(loses(second, first), 0, share) : Tensor()};
}

const Op& minimum_op = define_elementwise<functors::Minimum>({
    .name = "minimum",
    .keeps = {keep_input(0), keep_input(1)},
    .backward = pick_backward<gt>,
    .samples = pair_samples,
});

const Op& maximum_op = define_elementwise<functors::Maximum>({
    .name = "maximum",
    .keeps = {keep_input(0), keep_input(1)},
    .backward = pick_backward<lt>,
    .samples = pair_samples,
});

/// Bounds that are numbers, and tensors of which some cross.
std::vector<Sample> clamp_samples() {
  return {{{spaced({3, 7}, 0.5), {}, {}}, Numbers{{0, -1, 2}}},
          {{spaced({3, 8}, 0.5), spaced({8}, -0.75), spaced({3, 1}, 1)}},
          {{spaced({}, 0.5), {}, spaced({5}, 0)}, Numbers{{0, -HUGE_VAL}}}};
}

std::vector<Sample> clamp_grad_samples() {
  std::vector<Sample> samples = clamp_samples();
  for (Sample& sample : samples) sample.inputs.push_back(randn(sample.inputs[0].shape(), {DType::f64}));
  return samples;
}

Tensor grad_inside_bounds(const Backward& b);

const Op& clamp_grad_op = define_elementwise<functors::ClampGrad>({
    .name = "clamp_grad",
    .keeps = {keep_input(0), keep_input(1), keep_input(2)},
    .backward = [](const Backward& b) -> TensorList {
      return {{}, {}, {}, grad_inside_bounds(b)};
    },
    .samples = clamp_grad_samples,
});

Tensor grad_inside_bounds(const Backward& b) {
  return apply_elementwise(clamp_grad_op, {operand(b, 0), operand(b, 1), operand(b, 2), b.grad()});
}

/// Where the bounds cross, the result is the upper one.
TensorList clamp_backward(const Backward& b) {
  const Operand x = operand(b, 0), low = operand(b, 1), high = operand(b, 2);
  return {b.needs(0) ? grad_inside_bounds(b) : Tensor(),
          b.needs(1) ? where(lt(x, low) * le(low, high), b.grad(), 0) : Tensor(),
          b.needs(2) ? where(gt(maximum(x, low), high), b.grad(), 0) : Tensor()};
}

const Op& clamp_op = define_elementwise<functors::Clamp>({
    .name = "clamp",
    .keeps = {keep_input(0), keep_input(1), keep_input(2)},
    .backward = clamp_backward,
    .samples = clamp_samples,
});

bool holds_floats(const Operand& x) { return is_floating(x.is_tensor() ? x.tensor().dtype() : x.number().dtype()); }

}  // namespace

Tensor abs(const Tensor& x) { return abs_op({x}); }

Tensor minimum(const Operand& x, const Operand& other) { return apply_elementwise(minimum_op, {x, other}); }
Tensor maximum(const Operand& x, const Operand& other) { return apply_elementwise(maximum_op, {x, other}); }

Tensor clamp(const Tensor& x, const std::optional<Operand>& min, const std::optional<Operand>& max) {
  require_in("clamp", min || max, "needs a lower or an upper bound, but got neither");
  // A missing bound is a number that nothing passes, of a kind that does not change the result's dtype.
  const bool is_real = holds_floats(x) || holds_floats(min ? *min : *max);
  return apply_elementwise(clamp_op, {x, min.value_or(is_real ? Scalar(-HUGE_VAL) : Scalar(INT64_MIN)),
                                      max.value_or(is_real ? Scalar(HUGE_VAL) : Scalar(INT64_MAX))});
}

}  // namespace kiln
