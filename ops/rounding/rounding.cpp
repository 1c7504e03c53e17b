#include <algorithm>
#include <cmath>
#include <limits>

#include "elementwise/widened.h"
#include "kiln/kernel.h"
#include "rounding/functors.h"

namespace kiln {
namespace {

/// fmod is a call, which keeps the functor's loop from vectorising. But where the quotient's floor is exact, or one too
/// high, a fused multiply-add gives the same bits. So a block with no huge quotient, infinity or NaN takes that way.
template <class T>
void remainders(void* out, const void* const* in, int64_t count) {
  constexpr T huge = 1 / std::numeric_limits<T>::epsilon();
  const T *a = static_cast<const T*>(in[0]), *b = static_cast<const T*>(in[1]);
  T* const to = static_cast<T*>(out);
  int64_t plain = 0;
  for (int64_t i = 0; i < count; ++i) {
    const T dividend = math::abs(a[i]), divisor = math::abs(b[i]);
    const bool is_finite = divisor < math::infinity<T>();
    plain += (dividend < huge * divisor) & is_finite;
  }
  if (plain < count) {
    std::transform(a, a + count, b, to, functors::Remainder::apply<T>);
    return;
  }
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const T rest = std::fma(-math::floor(a[i] / b[i]), b[i], a[i]), raised = rest + b[i];
    to[i] = rest == 0 ? std::copysign(rest, a[i]) : (rest < 0) != (b[i] < 0) ? raised : rest;
  }
}

}  // namespace

template <>
void detail::apply_block<functors::Remainder, float, 0, 1>(void* out, const void* const* in, int64_t count) {
  remainders<float>(out, in, count);
}

template <>
void detail::apply_block<functors::Remainder, double, 0, 1>(void* out, const void* const* in, int64_t count) {
  remainders<double>(out, in, count);
}

namespace {

/// Values of both signs that are neither whole nor halves, where these functions jump.
Tensor between_steps(const Shape& shape) { return randint(-6, 6, shape, {DType::f64}) * 0.5 + 0.25; }

template <class Functor>
const Op& define_staircase(const char* name) {
  return define_elementwise<Functor>({
      .name = name,
      .backward = [](const Backward& b) -> TensorList { return {zeros_like(b.grad())}; },
      .samples = []() -> std::vector<Sample> {
        return {{{between_steps({3, 7})}}, {{between_steps({})}}};
      },
  });
}

const Op& sign_op = define_staircase<functors::Sign>("sign");
const Op& floor_op = define_staircase<functors::Floor>("floor");
const Op& ceil_op = define_staircase<functors::Ceil>("ceil");
const Op& round_op = define_staircase<functors::Round>("round");

void check_remainder(const Call& call) {
  if (call.has_input(1) || is_floating(detail::common_dtype(call))) return;
  require(call.attrs<Numbers>().values[1].as<int64_t>() != 0, "integers cannot be divided by 0");
}

/// The quotient comes from the remainder, since floor(a / b) can be one too high where the division rounds up.
TensorList remainder_backward(const Backward& b) {
  if (!b.needs(1)) return {b.grad(), {}};
  const Operand dividend = widened(operand(b, 0));
  const Tensor divisor = widened(b.input(1));
  return {b.grad(), b.grad() * round((remainder(dividend, divisor) - dividend) / divisor).detach()};
}

const Op& remainder_op = define_elementwise<functors::Remainder>({
    .name = "remainder",
    .infer = check_remainder,
    .keeps = {keep_input(0, 1), keep_input(1, 1)},
    .backward = remainder_backward,
    .samples = []() -> std::vector<Sample> {
      return {{{between_steps({3, 4}), tensor<double>({1, -1.5, 2, -0.5})}},
              {{between_steps({11}), {}}, Numbers{{0, -1.5}}},
              {{tensor<int64_t>({7, -7, 7, INT64_MIN, 5}), tensor<int64_t>({3, 3, -3, -1, 0})}}};
    },
});

}  // namespace

Tensor sign(const Tensor& x) { return sign_op({x}); }
Tensor floor(const Tensor& x) { return is_floating(x.dtype()) ? floor_op({x}) : x.clone(); }
Tensor ceil(const Tensor& x) { return is_floating(x.dtype()) ? ceil_op({x}) : x.clone(); }

Tensor round(const Tensor& x, const RoundOptions& options) {
  if (options.decimals == 0) return is_floating(x.dtype()) ? round_op({x}) : x.clone();
  require_in("round", is_floating(x.dtype()), "decimals need a floating dtype, but the input is ", x.dtype());
  const double unit = std::pow(10, std::abs(static_cast<double>(options.decimals)));
  const Tensor wide = widened(x);
  return (options.decimals > 0 ? round(wide * unit) / unit : round(wide / unit) * unit).to(x.dtype());
}

Tensor remainder(const Operand& x, const Operand& other) { return apply_elementwise(remainder_op, {x, other}); }

}  // namespace kiln
