#pragma once

#include <cmath>
#include <cstdint>

#include "kiln/detail/host_device.h"

#ifdef __CUDACC__
#define KILN_OWN(name) ::name##f
#define KILN_EXP_F64 ::exp
#else
#include "kiln/detail/float_math.h"
#define KILN_OWN(name) ::kiln::detail::float_math::name
#define KILN_EXP_F64 ::kiln::detail::float_math::exp_f64
#endif

// glibc has vector forms of these functions. Declared so, they let GCC vectorise a plain loop without -ffast-math.
#if defined(__GLIBC__) && __GLIBC__ * 100 + __GLIBC_MINOR__ >= 235 && defined(__x86_64__) && defined(__GNUC__) && \
    !defined(__clang__) && !defined(__CUDACC__)
#define KILN_LIBM_FORM(type, name, ...) \
  type vector_##name(__VA_ARGS__) noexcept __asm__(#name) __attribute__((const, simd("notinbranch")))
#define KILN_LIBM_FUNCTION(name)         \
  KILN_LIBM_FORM(float, name##f, float); \
  KILN_LIBM_FORM(double, name, double)
#define KILN_LIBM(name) ::kiln::detail::vector_##name
#define KILN_ERF KILN_LIBM(erff)  // its table is faster than kiln's polynomials
namespace kiln::detail {
extern "C" {
KILN_LIBM_FUNCTION(log);
KILN_LIBM_FUNCTION(log2);
KILN_LIBM_FUNCTION(expm1);
KILN_LIBM_FUNCTION(log1p);
KILN_LIBM_FUNCTION(sin);
KILN_LIBM_FUNCTION(cos);
KILN_LIBM_FUNCTION(tan);
KILN_LIBM_FUNCTION(asin);
KILN_LIBM_FUNCTION(acos);
KILN_LIBM_FUNCTION(atan);
KILN_LIBM_FUNCTION(erf);
KILN_LIBM_FUNCTION(erfc);
KILN_LIBM_FORM(double, tanh, double);
KILN_LIBM_FORM(float, powf, float, float);
KILN_LIBM_FORM(double, pow, double, double);
KILN_LIBM_FORM(float, atan2f, float, float);
KILN_LIBM_FORM(double, atan2, double, double);
}
}  // namespace kiln::detail
#undef KILN_LIBM_FORM
#undef KILN_LIBM_FUNCTION
#else
#define KILN_LIBM(name) ::name
#define KILN_ERF KILN_OWN(erf)
#endif

/// Scalar maths for functors and kernels, on host and device. Inside namespace kiln, plain `sqrt` means the op.
namespace kiln::math {

/// As in <cmath>.
KILN_HOST_DEVICE float sqrt(float x) { return ::sqrtf(x); }
KILN_HOST_DEVICE double sqrt(double x) { return ::sqrt(x); }
KILN_HOST_DEVICE float exp(float x) { return KILN_OWN(exp)(x); }
KILN_HOST_DEVICE double exp(double x) { return KILN_EXP_F64(x); }
KILN_HOST_DEVICE float log(float x) { return KILN_LIBM(logf)(x); }
KILN_HOST_DEVICE double log(double x) { return KILN_LIBM(log)(x); }
KILN_HOST_DEVICE float pow(float x, float y) { return KILN_LIBM(powf)(x, y); }
KILN_HOST_DEVICE double pow(double x, double y) { return KILN_LIBM(pow)(x, y); }
KILN_HOST_DEVICE float expm1(float x) { return KILN_LIBM(expm1f)(x); }
KILN_HOST_DEVICE double expm1(double x) { return KILN_LIBM(expm1)(x); }
KILN_HOST_DEVICE float log1p(float x) { return KILN_LIBM(log1pf)(x); }
KILN_HOST_DEVICE double log1p(double x) { return KILN_LIBM(log1p)(x); }
KILN_HOST_DEVICE float sin(float x) { return KILN_LIBM(sinf)(x); }
KILN_HOST_DEVICE double sin(double x) { return KILN_LIBM(sin)(x); }
KILN_HOST_DEVICE float cos(float x) { return KILN_LIBM(cosf)(x); }
KILN_HOST_DEVICE double cos(double x) { return KILN_LIBM(cos)(x); }
KILN_HOST_DEVICE float log2(float x) { return KILN_LIBM(log2f)(x); }
KILN_HOST_DEVICE double log2(double x) { return KILN_LIBM(log2)(x); }
KILN_HOST_DEVICE float tan(float x) { return KILN_LIBM(tanf)(x); }
KILN_HOST_DEVICE double tan(double x) { return KILN_LIBM(tan)(x); }
KILN_HOST_DEVICE float asin(float x) { return KILN_LIBM(asinf)(x); }
KILN_HOST_DEVICE double asin(double x) { return KILN_LIBM(asin)(x); }
KILN_HOST_DEVICE float acos(float x) { return KILN_LIBM(acosf)(x); }
KILN_HOST_DEVICE double acos(double x) { return KILN_LIBM(acos)(x); }
KILN_HOST_DEVICE float atan(float x) { return KILN_LIBM(atanf)(x); }
KILN_HOST_DEVICE double atan(double x) { return KILN_LIBM(atan)(x); }
KILN_HOST_DEVICE float atan2(float y, float x) { return KILN_LIBM(atan2f)(y, x); }
KILN_HOST_DEVICE double atan2(double y, double x) { return KILN_LIBM(atan2)(y, x); }
KILN_HOST_DEVICE float tanh(float x) { return KILN_OWN(tanh)(x); }
KILN_HOST_DEVICE double tanh(double x) { return KILN_LIBM(tanh)(x); }
KILN_HOST_DEVICE float erf(float x) { return KILN_ERF(x); }
KILN_HOST_DEVICE double erf(double x) { return KILN_LIBM(erf)(x); }
KILN_HOST_DEVICE float erfc(float x) { return KILN_LIBM(erfcf)(x); }
KILN_HOST_DEVICE double erfc(double x) { return KILN_LIBM(erfc)(x); }
KILN_HOST_DEVICE float floor(float x) { return ::floorf(x); }
KILN_HOST_DEVICE double floor(double x) { return ::floor(x); }
KILN_HOST_DEVICE float ceil(float x) { return ::ceilf(x); }
KILN_HOST_DEVICE double ceil(double x) { return ::ceil(x); }
KILN_HOST_DEVICE float round(float x) { return ::rintf(x); }  // halves go to the even neighbour, as in PyTorch
KILN_HOST_DEVICE double round(double x) { return ::rint(x); }
KILN_HOST_DEVICE float abs(float x) { return ::fabsf(x); }
KILN_HOST_DEVICE double abs(double x) { return ::fabs(x); }
KILN_HOST_DEVICE int64_t abs(int64_t x) { return x < 0 ? static_cast<int64_t>(0 - static_cast<uint64_t>(x)) : x; }

/// What is left by a division that rounds toward zero. For integers, a divisor of 0 gives 0.
KILN_HOST_DEVICE int64_t fmod(int64_t x, int64_t y) { return y == 0 || y == -1 ? 0 : x % y; }
KILN_HOST_DEVICE double fmod(double x, double y) { return ::fmod(x, y); }
KILN_HOST_DEVICE float fmod(float x, float y) {
#ifndef __CUDACC__  // glibc's is a loop over bits, while for a quotient that f32 could count, f64 is exact
  const double times = ::trunc(static_cast<double>(x) / y);
  if (::fabs(times) < 0x1p24 && ::fabsf(y) < HUGE_VALF) return ::copysignf(static_cast<float>(x - times * y), x);
#endif
  return ::fmodf(x, y);
}

/// The logarithm of the gamma function's absolute value.
template <class T>
KILN_HOST_DEVICE T lgamma(T x) {
#ifdef __CUDACC__
  return sizeof(T) == sizeof(float) ? ::lgammaf(static_cast<float>(x)) : ::lgamma(static_cast<double>(x));
#else
  int sign = 0;  // plain lgamma writes this to a global
  return sizeof(T) == sizeof(float) ? ::lgammaf_r(static_cast<float>(x), &sign) : ::lgamma_r(x, &sign);
#endif
}

/// An integer power, which wraps on overflow. A negative power is rounded toward zero.
KILN_HOST_DEVICE int64_t pow(int64_t x, int64_t y) {
  if (y < 0) return x == 1 || x == -1 ? (y % 2 == 0 ? 1 : x) : 0;
  uint64_t power = 1;
  for (auto square = static_cast<uint64_t>(x); y > 0; y /= 2, square *= square) power *= y % 2 == 1 ? square : 1;
  return static_cast<int64_t>(power);
}

/// Whether `x` is NaN, which no integer is.
template <class T>
KILN_HOST_DEVICE bool is_nan(T x) {
  return x != x;
}

/// The smaller and the larger of two values; NaN if either is.
template <class T>
KILN_HOST_DEVICE T min(T a, T b) {
  return a < b || is_nan(a) ? a : b;
}
template <class T>
KILN_HOST_DEVICE T max(T a, T b) {
  return a > b || is_nan(a) ? a : b;
}

/// 1 / (1 + exp(-x)).
template <class T>
KILN_HOST_DEVICE T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}
#ifndef __CUDACC__
inline float sigmoid(float x) { return KILN_OWN(sigmoid)(x); }
#endif

/// Positive infinity, of a floating type.
template <class T>
KILN_HOST_DEVICE T infinity() {
  return static_cast<T>(__builtin_huge_valf());
}

}  // namespace kiln::math

#undef KILN_ERF
#undef KILN_EXP_F64
#undef KILN_LIBM
#undef KILN_OWN

#ifdef __CUDA_ARCH__
namespace kiln::math {

// Four instructions in place of twenty, so that 16-bit activations wait for memory and not for arithmetic. The error
// is a few units in the last place of 1.
KILN_HOST_DEVICE float sigmoid(float x) {
  float power, quotient;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.44269504F));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(quotient) : "f"(1 + power));
  return quotient;
}

}  // namespace kiln::math
#endif
