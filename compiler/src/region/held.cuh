#pragma once

#include "src/formula/device.cuh"

// How a thread of a region's kernel holds its part of a value. Only NVRTC compiles this.
namespace kiln::detail::fused {

/// Two floats as 16-bit ones, in one instruction.
template <class T>
__device__ __forceinline__ uint32_t narrowed(float first, float second) {
  return bit_cast<uint32_t>(cuda::convert_pack<T>(Pack<float, 2>{{first, second}}));
}

// NVRTC would take ten times as long over a kernel's thousand short loops as it does over them written out.
template <int... Each>
struct Numbers {};
template <int Count, int... Later>
struct Counted : Counted<Count - 1, Count - 1, Later...> {};
template <int... Each>
struct Counted<0, Each...> : Numbers<Each...> {};

template <class Body, int... Each>
__device__ __forceinline__ void for_each(Numbers<Each...>, const Body& body) {
  (body(Each), ...);
}
/// Calls `body(i, j)` for each i below `Outer` and j below `Inner`.
template <int Outer, int Inner = 1, class Body>
__device__ __forceinline__ void repeat(const Body& body) {
  for_each(Counted<Outer * Inner>(), [&](int place) { body(place / Inner, place % Inner); });
}

/// A value in one thread: `Packs` pairs of neighbouring columns, in each of `Rows` rows. What is the same in all rows,
/// or has one column, is held once. A pair of 16-bit floats is one word, or the compiler would keep parting them.
template <class T, int Rows, int Packs, int Width>
struct Held {
  using Type = T;
  static constexpr int rows = Rows, packs = Packs, width = Width;
  static constexpr bool is_in_words = std::is_class_v<T> && Width == 2;
  using Unit = std::conditional_t<is_in_words, uint32_t, Pack<T, Width>>;

  Unit at[Rows * Packs];

  __device__ __forceinline__ Unit& pack(int row, int pack) { return at[row * Packs + pack]; }
  __device__ __forceinline__ const Unit& pack(int row, int pack) const { return at[row % Rows * Packs + pack % Packs]; }

  /// A 16-bit float comes as a float.
  __device__ __forceinline__ auto operator()(int row, int place, int i) const {
    const Unit& unit = pack(row, place);
    if constexpr (!is_in_words) {
      return convert<std::conditional_t<std::is_class_v<T>, float, T>>(unit[i % Width]);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(i == 0 ? unit << 16 : unit & 0xFFFF0000U);
    } else {
      return convert<float>(bit_cast<T>(static_cast<uint16_t>(unit >> 16 * i)));
    }
  }

  template <class From>
  __device__ __forceinline__ static Unit unit_of(From first, From second) {
    if constexpr (is_in_words) {
      return narrowed<T>(convert<float>(first), convert<float>(second));
    } else {
      return {{convert<T>(first), convert<T>(second)}};
    }
  }

  /// Takes `element(row, pack, i)` for each of its own.
  template <class Element>
  __device__ __forceinline__ static Held of(const Element& element) {
    return from_places(element, Counted<Rows * Packs>());
  }

 private:
  template <class Element, int... Place>
  __device__ __forceinline__ static Held from_places(const Element& element, Numbers<Place...>) {
    if constexpr (Width == 1) {
      return {{{{convert<T>(element(Place, 0, 0))}}...}};
    } else {
      return {{unit_of(element(Place / Packs, Place % Packs, 0), element(Place / Packs, Place % Packs, 1))...}};
    }
  }
};

template <class T>
__device__ __forceinline__ Held<T, 1, 1, 1> single(T value) {
  return {{{{value}}}};
}

template <class Functor, class T, class Out, class... In>
__device__ __forceinline__ Out apply(const In&... operands) {
  return Out::of(
      [&](int row, int pack, int i) -> T { return Functor::template apply<T>(convert<T>(operands(row, pack, i))...); });
}

}  // namespace kiln::detail::fused
