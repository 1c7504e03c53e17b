#pragma once

#include "kiln/kernel/elementwise.h"

/// The sigmoid, and the activations that multiply x by a gate that rises from 0 to 1.
namespace kiln::functors {

KILN_FUNCTOR(Sigmoid, floating, (T x), { return math::sigmoid(x); });
KILN_FUNCTOR(SigmoidGrad, floating, (T y, T dy), { return dy * y * (1 - y); });

KILN_FUNCTOR(Silu, floating, (T x), { return x * math::sigmoid(x); });
KILN_FUNCTOR(SiluGrad, floating, (T x, T dy), {
  const T gate = math::sigmoid(x);
  return dy * gate * (1 + x * (1 - gate));
});

// Macros, since a functor's text can name nothing else from its file.
#define KILN_SQRT_HALF 0.70710678118654752440
#define KILN_NORMAL_PEAK 0.39894228040143267794  // 1 / sqrt(2 pi)

KILN_FUNCTOR(Gelu, floating, (T x), { return T(0.5) * x * (1 + math::erf(x * T(KILN_SQRT_HALF))); });
KILN_FUNCTOR(GeluGrad, floating, (T x, T dy), {
  const T gate = T(0.5) * (1 + math::erf(x * T(KILN_SQRT_HALF)));
  return dy * (gate + x * T(KILN_NORMAL_PEAK) * math::exp(T(-0.5) * x * x));
});

// The gate (1 + tanh(u)) / 2 is sigmoid(2u), which costs less. These are the coefficients of x and x^3 in 2u.
#define KILN_GELU_LINEAR (4 * KILN_NORMAL_PEAK)
#define KILN_GELU_CUBIC (0.044715 * KILN_GELU_LINEAR)

KILN_FUNCTOR(GeluTanh, floating, (T x),
             { return x * math::sigmoid(x * (T(KILN_GELU_LINEAR) + T(KILN_GELU_CUBIC) * (x * x))); });
KILN_FUNCTOR(GeluTanhGrad, floating, (T x, T dy), {
  const T square = x * x < 1000 ? x * x : T(1000);  // beyond, the gate is flat, and 0 must not meet infinity
  const T gate = math::sigmoid(x * (T(KILN_GELU_LINEAR) + T(KILN_GELU_CUBIC) * square));
  return dy * (gate + gate * (1 - gate) * x * (T(KILN_GELU_LINEAR) + T(3 * KILN_GELU_CUBIC) * square));
});

// With e = exp(x) and n = e (e + 2), tanh(softplus(x)) is n / (n + 2). From 20 on it is 1.
KILN_FUNCTOR(Mish, floating, (T x), {
  const T e = math::exp(x > 20 ? T(20) : x), n = e * (e + 2);
  return x * (n / (n + 2));
});
KILN_FUNCTOR(MishGrad, floating, (T x, T dy), {
  const T held = x > 20 ? T(20) : x;
  const T e = math::exp(held), n = e * (e + 2), inverse = 1 / (n + 2);
  return dy * inverse * (n + 4 * held * e * (e + 1) * inverse);
});

KILN_FUNCTOR(Hardswish, floating, (T x), {
  const T raised = x < -3 ? T(0) : x + 3;
  return x * ((raised > 6 ? T(6) : raised) / 6);
});
KILN_FUNCTOR(HardswishGrad, floating, (T x, T dy), {
  const T between = dy * (x / 3 + T(0.5));
  const T upper = x < 3 ? between : dy;
  return x <= -3 ? T(0) : upper;
});

}  // namespace kiln::functors
