// What lesson 11's kernels share.
#pragma once

#include "harness/steps.h"
#include "kiln/detail/op_attrs.h"

namespace lesson {

/// A warp takes a row. Those kernels that keep it in registers have this many for each lane.
constexpr int row_warps = 4, per_lane = 32;

/// The operands of a norm's gradient.
struct Norm {
  const float *x, *weight, *dy;
  float* dx;
  int rows, n;
  float eps;
};

inline Norm norm_of(const Call& call) {
  const kiln::Tensor& x = call.input(0);
  return {in<float>(call, 0),
          in<float>(call, 1),
          in<float>(call, 2),
          out<float>(call),
          static_cast<int>(x.size(0)),
          static_cast<int>(x.size(1)),
          static_cast<float>(call.attrs<kiln::detail::RowNormAttrs>().eps)};
}

/// Whether the call has a weight and a matrix, whose rows fit in a warp's registers. `with_parameters`: whether it
/// must also ask for the gradients of the weight and the bias, or must not.
template <bool with_parameters>
bool fits_a_warp(const Call& call) {
  const kiln::Tensor& x = call.input(0);
  const auto& attrs = call.attrs<kiln::detail::RowNormAttrs>();
  return x.rank() == 2 && attrs.rank == 1 && attrs.wants_parameters == with_parameters && call.has_input(1) &&
         x.numel() > 0 && x.numel() <= 1 << 30 && x.size(1) <= 32 * per_lane;
}

/// So many warps, in blocks of `row_warps`. A thread's lane is then threadIdx.x.
inline LaunchShape in_warps(int64_t warps) { return {blocks_for(warps, row_warps), dim3(32, row_warps)}; }

__device__ inline int warp_number() { return blockIdx.x * row_warps + threadIdx.y; }

/// Gives every lane the sum of all 32.
__device__ inline float warp_sum(float value) {
  for (int mask = 16; mask > 0; mask /= 2) value += __shfl_xor_sync(0xffffffff, value, mask);
  return value;
}

}  // namespace lesson
