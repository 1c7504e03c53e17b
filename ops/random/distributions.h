#pragma once

#include "kiln/detail/kernel_tools.h"
#include "kiln/detail/op_attrs.h"

/// How Philox's bits become values, on every device. A distribution turns the bits of counter `i` into the `count`
/// elements that start at `i * count`, so no value depends on how the work is shared among threads.
namespace kiln::detail {

KILN_HOST_DEVICE uint64_t join_words(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

/// On [0, 1), from as many bits as the type holds exactly.
KILN_HOST_DEVICE float unit_float(uint32_t word) {
  return static_cast<float>(static_cast<int32_t>(word >> 8)) * 0x1p-24F;
}
KILN_HOST_DEVICE double unit_double(uint32_t high, uint32_t low) {
  return static_cast<double>(static_cast<int64_t>(join_words(high, low) >> 11)) * 0x1p-53;
}

/// On [0, range). Scaling all 128 bits leaves a bias below 2^-64 for any range, so nothing is ever drawn again.
KILN_HOST_DEVICE uint64_t scale_to_range(const Philox::Bits& bits, uint64_t range) {
  const __uint128_t low = __uint128_t{join_words(bits.word[2], bits.word[3])} * range;
  const __uint128_t high = __uint128_t{join_words(bits.word[0], bits.word[1])} * range;
  return static_cast<uint64_t>((high + (low >> 64)) >> 64);
}

/// What a distribution draws from. An f64 takes its leading bits where an f32 does, and the rest from a counter that no
/// element uses, so that a seed gives the same values in every floating dtype, to rounding.
struct Source {
  const Philox::Bits& bits;
  const Philox& philox;
  uint64_t counter;

  KILN_HOST_DEVICE Philox::Bits fine_bits() const { return philox(counter | uint64_t{1} << 63); }
};

template <class T>
struct Uniform {
  using Value = T;
  static constexpr int count = 4;

  KILN_HOST_DEVICE void operator()(const Source& source, T* values) const {
    const uint32_t* word = source.bits.word;
    if constexpr (std::is_same_v<T, double>) {
      const Philox::Bits fine = source.fine_bits();
      for (int i = 0; i < count; ++i) values[i] = unit_double(word[i], fine.word[i]);
    } else {
      // The bits that a 16-bit type lacks are cut off: rounding to nearest could give 1.
      constexpr int lacking = std::is_same_v<T, Half> ? 13 : std::is_same_v<T, BFloat16> ? 16 : 0;
      for (int i = 0; i < count; ++i) {
        values[i] = convert<T>(bit_cast<float>(bit_cast<uint32_t>(unit_float(word[i])) >> lacking << lacking));
      }
    }
  }
};

/// By the Box-Muller transform: a radius and an angle give two independent values. The angle is drawn within an eighth
/// of a turn of 0, where short Taylor series are exact to f32 and vectorise. Two spare bits then carry the point to one
/// of the four quarters of the circle.
template <class T>
struct Normal {
  using Value = T;
  static constexpr int count = 4;

  KILN_HOST_DEVICE void operator()(const Source& source, T* values) const {
    Compute<T> units[count];
    Uniform<Compute<T>>()(source, units);
    pair(units[0], units[1], source.bits.word[1], values);
    pair(units[2], units[3], source.bits.word[3], values + 2);
  }

 private:
  using Real = Compute<T>;

  KILN_HOST_DEVICE static void pair(Real for_radius, Real for_angle, uint32_t spare, T* values) {
    const Real size = math::sqrt(-2 * math::log(1 - for_radius));
    const Real radius = (spare & 1U) != 0 ? -size : size;
    const Real x = (for_angle - Real(0.5)) * Real(1.5707963267948966);
    const bool swapped = (spare & 2U) != 0;
    values[0] = convert<T>(radius * (swapped ? sine(x) : cosine(x)));
    values[1] = convert<T>(radius * (swapped ? cosine(x) : sine(x)));
  }

  KILN_HOST_DEVICE static double sine(double x) { return ::sin(x); }
  KILN_HOST_DEVICE static double cosine(double x) { return ::cos(x); }
  KILN_HOST_DEVICE static float sine(float x) {
    const float xx = x * x;
    return x + x * xx * (-1.F / 6 + xx * (1.F / 120 + xx * (-1.F / 5040 + xx * (1.F / 362880))));
  }
  KILN_HOST_DEVICE static float cosine(float x) {
    const float xx = x * x;
    return 1 + xx * (-0.5F + xx * (1.F / 24 + xx * (-1.F / 720 + xx * (1.F / 40320))));
  }
};

template <class T>
struct UniformInteger {
  using Value = T;
  static constexpr int count = 1;

  int64_t low;
  uint64_t range;

  KILN_HOST_DEVICE void operator()(const Source& source, T* values) const {
    values[0] = convert<T>(static_cast<int64_t>(static_cast<uint64_t>(low) + scale_to_range(source.bits, range)));
  }
};

/// Dropout of one element, which is decided by one word.
template <class T>
class Drop {
 public:
  explicit Drop(double p)
      : threshold_(static_cast<uint32_t>(p * 0x1p31)), scale_(static_cast<Compute<T>>(p < 1 ? 1 / (1 - p) : 0)) {}

  KILN_HOST_DEVICE bool keeps(uint32_t word) const { return word >> 1 >= threshold_; }
  KILN_HOST_DEVICE Compute<T> operator()(T x, uint32_t word) const {
    return convert<Compute<T>>(x) * (keeps(word) ? scale_ : 0);
  }

 private:
  uint32_t threshold_;  // out of 2^31, so that p = 1 fits
  Compute<T> scale_;
};

/// A round of the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012). It pairs each place of [0, n) with its mirror
/// image about a random pivot, and a keyed coin says whether the pair swaps. Every round is a permutation for any n,
/// and each place can be followed through the rounds on its own.
class ShuffleRound {
 public:
  /// A round moves a place with probability one half.
  static constexpr int count = 64;

  ShuffleRound() = default;
  KILN_HOST_DEVICE ShuffleRound(const Philox& philox, uint64_t round, int64_t n)
      : pivot_(static_cast<int64_t>(scale_to_range(philox(2 * round), static_cast<uint64_t>(n)))) {
    const Philox::Bits bits = philox(2 * round + 1);
    key_ = join_words(bits.word[0], bits.word[1]);
  }

  int64_t pivot() const { return pivot_; }

  /// All ones if the pair with this upper place swaps: a branch on a coin would be mispredicted half of the time.
  KILN_HOST_DEVICE int64_t coin(int64_t upper) const {
    const uint64_t mixed = (static_cast<uint64_t>(upper) + key_) * 0x9E3779B97F4A7C15U;
    return static_cast<int64_t>((mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93U) >> 63;
  }

  KILN_HOST_DEVICE int64_t operator()(int64_t place, int64_t n) const {
    const int64_t mirror = pivot_ - place + (place > pivot_ ? n : 0);
    return place ^ ((place ^ mirror) & coin(place > mirror ? place : mirror));
  }

 private:
  int64_t pivot_;
  uint64_t key_;
};

}  // namespace kiln::detail
