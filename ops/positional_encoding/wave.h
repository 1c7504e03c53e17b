#pragma once

#include "kiln/detail/kernel_tools.h"
#include "kiln/ops/positional_encoding.h"

#include <numbers>

namespace kiln::encoding {

inline constexpr double full_turn = 2 * std::numbers::pi;

template <class C>
struct SinCos {
  C sin, cos;
};

/// The sine and cosine of an angle given in turns, of 2 pi each, within 1e-6 for up to half a turn either way.
KILN_HOST_DEVICE SinCos<float> sin_cos_of_turns(float turns) {
  constexpr auto radians = static_cast<float>(full_turn);
#ifdef __CUDA_ARCH__
  return {__sinf(radians * turns), __cosf(radians * turns)};
#else
  // Taylor series, which vectorise. They get a quarter turn at most: taking off half a turn only flips both signs.
  const float halves = ::rintf(2 * turns);
  const float sign = ::rintf(0.5F * halves) == 0.5F * halves ? 1.0F : -1.0F;
  const float x = radians * (turns - 0.5F * halves);
  float sin = 1;
  float cos = 1;
  for (int n = 12; n > 0; n -= 2) {
    sin = 1 - x * x * (1.0F / static_cast<float>(n * (n + 1))) * sin;
    cos = 1 - x * x * (1.0F / static_cast<float>(n * (n - 1))) * cos;
  }
  return {sign * x * sin, sign * cos};
#endif
}

/// One frequency, ready to be evaluated at many positions in the compute type `C`.
template <class C>
class Wave;

template <>
class Wave<double> {
 public:
  using Position = double;

  Wave() = default;
  KILN_HOST_DEVICE explicit Wave(double frequency) : frequency_(frequency) {}

  /// In radians for each unit of position.
  KILN_HOST_DEVICE double frequency() const { return frequency_; }

  KILN_HOST_DEVICE SinCos<double> at(Position position) const {
    return {::sin(position * frequency_), ::cos(position * frequency_)};
  }

 private:
  double frequency_;
};

/// 48 bits of a number, as the sum of two floats.
struct alignas(8) TwoFloats {
  float high, low;

  TwoFloats() = default;
  KILN_HOST_DEVICE explicit TwoFloats(double value)
      : high(static_cast<float>(value)), low(static_cast<float>(value - high)) {}
};

/// At position 10^6 an f32 angle is off by 0.03, and f64 is slow on most GPUs. So the angle is kept in turns, whose
/// whole part drops out exactly inside a fused multiply-add, and only the fraction is ever rounded to f32.
template <>
class Wave<float> {
 public:
  using Position = TwoFloats;

  Wave() = default;
  KILN_HOST_DEVICE explicit Wave(double frequency) : turns_(frequency * (1 / full_turn)) {}

  KILN_HOST_DEVICE float frequency() const { return turns_.high * static_cast<float>(full_turn); }

  KILN_HOST_DEVICE SinCos<float> at(const Position& position) const {
    const float whole = ::rintf(position.high * turns_.high);
    const float fraction = ::fmaf(position.high, turns_.high, -whole);
    return sin_cos_of_turns(fraction + (position.high * turns_.low + position.low * turns_.high));
  }

 private:
  TwoFloats turns_;
};

}  // namespace kiln::encoding
