#pragma once

#include <bit>
#include <cstdint>

/// Functions for the CPU, within a few units in the last place. They have no branch, call or table, so any compiler can
/// vectorise a loop over them. The polynomials of f32 are minimax fits on the ranges that their comments give.
namespace kiln::detail::float_math {

/// Made of bit masks: given `?:`, a compiler may move the operands' arithmetic into branches and then keep those.
inline float select(bool condition, float a, float b) {
  const uint32_t mask = 0U - static_cast<uint32_t>(condition);
  return std::bit_cast<float>((std::bit_cast<uint32_t>(a) & mask) | (std::bit_cast<uint32_t>(b) & ~mask));
}

/// NaN stays NaN.
inline float at_most(float x, float bound) { return select(x > bound, bound, x); }

/// The coefficients start with the constant.
template <class... Higher>
[[gnu::always_inline]] inline float polynomial(float x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0)
    return lowest;
  else
    return lowest + x * polynomial(x, higher...);
}

/// For n from -126 to 127; 128 gives infinity.
inline float two_to_the(int32_t n) { return std::bit_cast<float>((static_cast<uint32_t>(n) + 127U) << 23); }

/// exp(x) as `fraction` times two to the `exponent`, for |x| up to a few hundred. The fraction of NaN is NaN.
struct Power {
  float fraction;
  int32_t exponent;
};

[[gnu::always_inline]] inline Power power_of_e(float x) {
  constexpr float rounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const auto n = static_cast<int32_t>(std::bit_cast<uint32_t>(x * 1.44269504F + rounder) - 0x4B400000U);
  // log(2) in two parts, of which the first multiplies exactly. The rest is within log(2) / 2 of 0.
  const float rest = x - static_cast<float>(n) * 0.693359375F + static_cast<float>(n) * 2.12194440e-4F;
  return {polynomial(rest, 1.0F, 1.0F, 0.49999994F, 0.166665196F, 0.0416683964F, 0.00836879667F, 0.00138144311F), n};
}

/// exp(x) for x up to 88, but 0 below -87, so that it is never denormal.
[[gnu::always_inline]] inline float normal_exp(float x) {
  const Power power = power_of_e(x);
  return select(x < -87.0F, 0, power.fraction * two_to_the(power.exponent));
}

[[gnu::always_inline]] inline float exp(float x) {
  // Underflow is slow on some processors, so results that must be 0 do not come from it.
  const bool vanishes = x < -104.0F;
  const Power power = power_of_e(select(vanishes, 0, at_most(x, 89.0F)));
  const int32_t half = power.exponent >> 1;  // two factors reach both denormals and infinity
  return select(vanishes, 0, power.fraction * two_to_the(half) * two_to_the(power.exponent - half));
}

[[gnu::always_inline]] inline float sigmoid(float x) {
  const Power power = power_of_e(-x);
  // Halved, to overflow no sooner than exp.
  const float half = select(x > 30.0F, 0, power.fraction * two_to_the(power.exponent - 1));
  return select(x < -89.0F, 0, 0.5F / (0.5F + half));
}

[[gnu::always_inline]] inline float tanh(float x) {
  const float size = at_most(__builtin_fabsf(x), 10.0F), square = size * size;
  const float series = polynomial(square, -0.333332837F, 0.133314908F, -0.0537434965F, 0.0206505787F, -0.00571703678F);
  const Power power = power_of_e(2 * size);
  const float far = 1 - 2 / (1 + power.fraction * two_to_the(power.exponent));
  return __builtin_copysignf(select(size < 0.625F, size + size * (square * series), far), x);
}

[[gnu::always_inline]] inline float erf(float x) {
  const float size = at_most(__builtin_fabsf(x), 4.0F);
  const float series = polynomial(size * size, 0.128379166F, -0.37612626F, 0.112836003F, -0.0268544443F, 0.00518953521F,
                                  -0.000802084105F, 7.8891193e-05F);
  // From 1 to 4, the logarithm of 1 - erf.
  const Power tail = power_of_e(polynomial(size - 1, -1.84960556F, -2.6389668F, -0.84311831F, -0.0415006913F,
                                           0.00989089627F, -0.00182616641F, 0.0001855749F));
  const float far = 1 - tail.fraction * two_to_the(tail.exponent);
  return __builtin_copysignf(select(size < 1, size + size * series, far), x);
}

/// Taylor's series of exp(x) from the term of this `Degree` to the 13th, over x to that power.
template <int Degree>
[[gnu::always_inline]] inline double exp_series(double x, double coefficient) {
  if constexpr (Degree == 13)
    return coefficient;
  else
    return coefficient + x * exp_series<Degree + 1>(x, coefficient / (Degree + 1));
}

/// The steps of `exp` and `power_of_e`, in f64.
[[gnu::always_inline]] inline double exp_f64(double x) {
  const auto unless = [](bool condition, double value) {
    return std::bit_cast<double>(std::bit_cast<uint64_t>(value) & (static_cast<uint64_t>(condition) - 1));
  };
  constexpr double rounder = 0x1.8p52;
  const bool vanishes = x<-746.0, overflows = x> 710.0;
  const double held = unless(vanishes | overflows, x) + unless(!overflows, 710.0);
  const double shifted = held * 1.4426950408889634 + rounder, n = shifted - rounder;
  const double rest = held - n * 0x1.62e42fee00000p-1 - n * 0x1.a39ef35793c76p-33;
  const uint64_t both = std::bit_cast<uint64_t>(shifted) - std::bit_cast<uint64_t>(rounder) + 2046;  // two biases
  const auto first = std::bit_cast<double>(both / 2 << 52), second = std::bit_cast<double>((both - both / 2) << 52);
  return unless(vanishes, exp_series<0>(rest, 1) * first * second);
}

}  // namespace kiln::detail::float_math
