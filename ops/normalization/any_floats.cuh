#pragma once

#include "normalization/rows.h"

/// How a kernel for `T` reaches `AnyFloats`, whose dtype it learns only as it runs. Single elements may be of any
/// dtype. Packs are of `T`, or of 16 bits where `T` is float.
namespace kiln::normalization {

template <class T>
bool moves_in_packs(DType dtype) {
  return dtype == dtype_of<T> || (std::is_same_v<T, float> && size_of(dtype) == 2);
}

/// Calls `body` with the operand's data as a pointer of its own type.
template <class T, int width, class Body>
__device__ __forceinline__ void with_elements(const AnyFloats& operand, Body body) {
  if constexpr (width == 1 || std::is_same_v<T, float>) {
    if (operand.dtype == DType::bf16) return body(static_cast<BFloat16*>(operand.data));
    if (operand.dtype == DType::f16) return body(static_cast<Half*>(operand.data));
  }
  if constexpr (width == 1) {
    if (operand.dtype == DType::f32) return body(static_cast<float*>(operand.data));
    body(static_cast<double*>(operand.data));
  } else {
    body(static_cast<T*>(operand.data));
  }
}

/// a + b, of which neither is left unrounded by a fused multiply-add.
__device__ __forceinline__ float rounded_sum(float a, float b) { return __fadd_rn(a, b); }
__device__ __forceinline__ double rounded_sum(double a, double b) { return __dadd_rn(a, b); }

}  // namespace kiln::normalization
