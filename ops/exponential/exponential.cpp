#include <cmath>
#include <numbers>

#include "elementwise/widened.h"
#include "exponential/functors.h"
#include "kiln/autocast.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

const Op& exp_op = define_elementwise<functors::Exp>({
    .name = "exp",
    .keeps = {keep_output()},
    .backward = [](const Backward& b) -> TensorList { return {b.grad() * b.output()}; },
    .samples = [] { return elementwise_samples(1, -2, 2); },
});

const Op& log_op = define_elementwise<functors::Log>({
    .name = "log",
    .keeps = {keep_input(0)},
    .backward = [](const Backward& b) -> TensorList { return {b.grad() / b.input(0)}; },
    .samples = [] { return elementwise_samples(1, 0.5, 4); },
});

const Op& expm1_op = define_elementwise<functors::Expm1>({
    .name = "expm1",
    .keeps = {keep_input(0)},  // far below 0, the result plus 1 has no digits left
    .backward = [](const Backward& b) -> TensorList { return {b.grad() * exp(widened(b.input(0)))}; },
    .samples = [] { return elementwise_samples(1, -2, 2); },
});

const Op& log2_op = define_elementwise<functors::Log2>({
    .name = "log2",
    .keeps = {keep_input(0)},
    .backward = [](const Backward& b) -> TensorList { return {b.grad() / (widened(b.input(0)) * std::numbers::ln2)}; },
    .samples = [] { return elementwise_samples(1, 0.5, 4); },
});

void check_pow(const Call& call) {
  if (call.has_input(1) || is_floating(detail::common_dtype(call))) return;
  const auto exponent = call.attrs<Numbers>().values[1].as<int64_t>();
  require(exponent >= 0, "integers cannot be raised to the negative power ", exponent,
          ": cast them to a floating dtype");
}

/// d(x^p)/dx = p x^(p - 1), and 0 for p = 0, where at x = 0 or NaN the product would be NaN.
Tensor slope_in_base(const Tensor& x, const Operand& exponent, DType dtype) {
  if (exponent.is_tensor()) {
    const Tensor p = exponent.tensor().to(dtype);
    return p * pow(where(gt(abs(x), 0) + ne(p, 0), x, 1), p - 1);
  }
  const auto p = exponent.number().as<double>();
  return p == 0 ? zeros_like(x) : p == 2 ? x * 2 : pow(x, p - 1) * p;
}

/// d(x^p)/dp = x^p log x, and 0 for x = 0 and p >= 0.
Tensor slope_in_exponent(const Operand& base, const Tensor& p, const Tensor& power) {
  const Tensor x = base.is_tensor() ? base.tensor().to(power.dtype()) : full({}, base.number(), power.options());
  return power * log(where(eq(x, 0) * ge(p, 0), 1, x));
}

TensorList pow_backward(const Backward& b) {
  const Tensor grad = widened(b.grad());
  return {b.needs(0) ? grad * slope_in_base(widened(b.input(0)), operand(b, 1), grad.dtype()) : Tensor(),
          b.needs(1) ? grad * slope_in_exponent(operand(b, 0), b.input(1), widened(b.output())) : Tensor()};
}

const Op& pow_op = define_elementwise<functors::Pow>({
    .name = "pow",
    .infer = check_pow,
    .keeps = {keep_input(0), keep_input(1), keep_output(0, 1)},
    .backward = pow_backward,
    .samples = [] { return elementwise_samples(2, 0.5, 2); },
});

std::vector<Sample> small_pow_samples() {
  std::vector<Sample> samples;
  for (const int exponent : {-4, -1, 1, 3, 4})
    samples.push_back({{rand({9}, {DType::f64}) - 1.75, {}}, Numbers{{0, exponent}}});
  return samples;
}

const Op& small_pow_op = define_elementwise<functors::SmallPow>({
    .name = "small_pow",
    .infer = [](Call& call) { require(!call.has_input(1), "the exponent must be a number"); },
    .keeps = {keep_input(0)},
    .backward = pow_backward,
    .samples = small_pow_samples,
    .reference = [](const TensorList& in, const Attrs& attrs) -> TensorList { return {pow_op(in, attrs)}; },
});

Operand cast_up(const Operand& x) { return x.is_tensor() ? autocast_up(x.tensor()) : x; }

}  // namespace

Tensor exp(const Tensor& x) { return exp_op({autocast_up(x)}); }

Tensor log(const Tensor& x) { return log_op({autocast_up(x)}); }

Tensor pow(const Operand& x, const Operand& exponent) {
  const Operand base = cast_up(x);
  // The common powers are products and roots, which are many times faster.
  if (!exponent.is_tensor() && base.tensor().defined() && is_floating(base.tensor().dtype())) {
    const auto p = exponent.number().as<double>();
    if (p == 2) return base * base;
    if (p == -1) return 1 / base.tensor();
    if (std::abs(p) == 0.5) return p > 0 ? sqrt(base.tensor()) : rsqrt(base.tensor());
    if (p != 0 && std::abs(p) <= 4 && p == std::floor(p)) return apply_elementwise(small_pow_op, {base, p});
  }
  return apply_elementwise(pow_op, {base, cast_up(exponent)});
}

Tensor expm1(const Tensor& x) { return expm1_op({autocast_up(x)}); }

Tensor log2(const Tensor& x) { return log2_op({autocast_up(x)}); }

Tensor square(const Tensor& x) { return pow(x, 2); }

Tensor reciprocal(const Tensor& x) { return is_floating(x.dtype()) ? pow(x, -1) : 1 / x; }

}  // namespace kiln
