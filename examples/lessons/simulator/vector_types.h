// CUDA's vector types, under CUDA's names.
#pragma once

// NOLINTBEGIN(readability-identifier-naming)
namespace simulator {

// With constructors, `p[i] = {a, b}` is one store, as on a GPU, and not one for each member.

template <class T>
struct alignas(2 * sizeof(T)) Vector2 {
  T x, y;
  Vector2() = default;
  [[gnu::always_inline]] constexpr Vector2(T a, T b) : x(a), y(b) {}
};

template <class T>
struct Vector3 {
  T x, y, z;
};

template <class T>
struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Vector4 {
  T x, y, z, w;
  Vector4() = default;
  [[gnu::always_inline]] constexpr Vector4(T a, T b, T c, T d) : x(a), y(b), z(c), w(d) {}
};

}  // namespace simulator

#define SIMULATOR_VECTORS(name, T)                                                          \
  using name##2 = simulator::Vector2<T>;                                                    \
  using name##3 = simulator::Vector3<T>;                                                    \
  using name##4 = simulator::Vector4<T>;                                                    \
  [[gnu::always_inline]] inline name##2 make_##name##2(T x, T y) { return {x, y}; }         \
  [[gnu::always_inline]] inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  [[gnu::always_inline]] inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIMULATOR_VECTORS(float, float)
SIMULATOR_VECTORS(double, double)
SIMULATOR_VECTORS(int, int)
SIMULATOR_VECTORS(uint, unsigned)
SIMULATOR_VECTORS(uchar, unsigned char)
#undef SIMULATOR_VECTORS

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned a = 1, unsigned b = 1, unsigned c = 1) : x(a), y(b), z(c) {}
};
// NOLINTEND(readability-identifier-naming)
