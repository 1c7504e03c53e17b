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
struct alignas(4 * sizeof(T)) Vector4 {
  T x, y, z, w;
  Vector4() = default;
  [[gnu::always_inline]] constexpr Vector4(T a, T b, T c, T d) : x(a), y(b), z(c), w(d) {}
};

}  // namespace simulator

using float2 = simulator::Vector2<float>;
using double2 = simulator::Vector2<double>;
using int2 = simulator::Vector2<int>;
using uint2 = simulator::Vector2<unsigned>;
using float4 = simulator::Vector4<float>;
using int4 = simulator::Vector4<int>;
using uint4 = simulator::Vector4<unsigned>;

[[gnu::always_inline]] inline float2 make_float2(float x, float y) { return {x, y}; }
[[gnu::always_inline]] inline double2 make_double2(double x, double y) { return {x, y}; }
[[gnu::always_inline]] inline int2 make_int2(int x, int y) { return {x, y}; }
[[gnu::always_inline]] inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
[[gnu::always_inline]] inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
[[gnu::always_inline]] inline int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }
[[gnu::always_inline]] inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned a = 1, unsigned b = 1, unsigned c = 1) : x(a), y(b), z(c) {}
};
// NOLINTEND(readability-identifier-naming)
