#pragma once

#include "kiln/detail/kernel_tools.h"
#include "kiln/kernel/builtin_attrs.h"

#ifndef __CUDACC__
#include "kiln/detail/float_math.h"
#endif

/// Ops that reduce along one dimension and then rewrite each element are written once, as a function of a `row` and
/// of the tensors' addresses. The kernels of rows_cpu.h and rows.cuh each bring their own kind of row, with:
///
///   row.read(tensor, padding)       this row of a tensor; `padding` is a value that the reductions will not notice
///   row.normaliser(x)               the Normaliser of what was read
///   row.sum(term, xs...)            the sum of term(x...) along the row
///   row.write(out, f, found, xs...) sets each element to f(found, x...), where `found` came from one of the two above
///
/// A row may stand for several neighbours at once, so only `f` sees what was found as a plain value.
namespace kiln::rows {

using Attributes = SoftmaxAttrs;

/// The call's first input as [outer, size, inner]. A scalar is one row of one element.
inline AroundDim extent_of(const Call& call) {
  const Shape& shape = call.input(0).shape();
  return shape.empty() ? AroundDim{1, 1, 1} : around_dim(shape, call.attrs<Attributes>().dim);
}

/// log(sum(exp(x))) in two parts. Added up, a large maximum would round the other away.
template <class C>
struct Normaliser {
  C max, log_sum;

  KILN_HOST_DEVICE C log_probability(C x) const { return (x - max) - log_sum; }
};

/// The larger value. It may drop a NaN, which still reaches the result through the sum.
struct Larger {
  template <class C>
  KILN_HOST_DEVICE C operator()(C a, C b) const {
#ifdef __CUDA_ARCH__
    return ::fmax(a, b);
#else
    return a > b ? a : b;
#endif
  }
};

/// exp(x) for x <= 0, where only the absolute error matters.
KILN_HOST_DEVICE double probability(double x) { return math::exp(x); }
KILN_HOST_DEVICE float probability(float x) {
#ifdef __CUDA_ARCH__
  float power;  // __expf would spend three more instructions on results below 2^-126
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504F));
  return power;
#elif defined(__CUDACC__)
  return math::exp(x);
#else
  return detail::float_math::normal_exp(x);
#endif
}

}  // namespace kiln::rows
