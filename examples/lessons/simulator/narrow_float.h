#pragma once

#include <cuda_runtime.h>

namespace simulator {

/// A 16-bit float. Arithmetic on it is done in float.
template <uint16_t (*narrow)(float), float (*widen)(uint16_t)>
struct NarrowFloat {
  uint16_t bits;

  NarrowFloat() = default;
  __device__ NarrowFloat(float value) : bits(narrow(value)) {}
  __device__ operator float() const { return widen(bits); }
};

}  // namespace simulator
