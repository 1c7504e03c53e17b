#pragma once

#include "kiln/detail/early_launch.cuh"
#include "matmul/gpu/arguments.h"

// The mean and the variance of each column of a product, found while it is written. Each warp leaves a *part* for each
// of its columns, and a second kernel merges those. Both sum the distances from a first value, so that a large mean
// costs no digits.
namespace kiln::detail::product {

/// Some values' count, their mean, and the sum of their squared distances from it.
struct alignas(16) MomentsPart {
  float count, mean, spread;
};

/// A thread's sums for its eight columns, which it shares with the lanes that are a multiple of `RowLanes` away.
template <class T, int RowLanes>
class Moments {
 public:
  /// The whole warp calls it.
  __device__ __forceinline__ void add(const cuda::Pack<T, 8>& values, bool exist, bool are_first) {
    count_ += exist ? 1 : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = convert<float>(values[i]);
      if (are_first) origins_[i] = __shfl_sync(~0U, value, threadIdx.x % RowLanes);
      const float gap = exist ? value - origins_[i] : 0;
      sums_[i] += gap;
      squares_[i] += gap * gap;
    }
  }

  __device__ __forceinline__ void write(const Arguments& p, unsigned part, int column) const {
    const auto of_warp = [](float own) {
#pragma unroll
      for (int mask = RowLanes; mask < 32; mask *= 2) own += __shfl_xor_sync(~0U, own, mask);
      return own;
    };
    const float count = of_warp(static_cast<float>(count_));
    MomentsPart* const to = reinterpret_cast<MomentsPart*>(p.parts) + part * p.b.count + column;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float sum = of_warp(sums_[i]), gap = __fdividef(sum, fmaxf(count, 1)),
                  spread = of_warp(squares_[i]) - sum * gap;
      if (threadIdx.x % 32 < RowLanes && column < p.b.count) to[i] = {count, count > 0 ? origins_[i] + gap : 0, spread};
    }
  }

 private:
  int count_ = 0;
  float origins_[8] = {}, sums_[8] = {}, squares_[8] = {};
};

/// A block takes two columns, whose parts fill 32 bytes.
template <class Store>
__device__ __forceinline__ void merge_moments(const Arguments& p, const Store& /*store*/) {
  __shared__ float2 of_warp[adding_threads / 32][2];
  const int column = blockIdx.x * 2 + threadIdx.x % 2;
  const MomentsPart* const parts = reinterpret_cast<const MomentsPart*>(p.parts) + column;
  cuda::wait_for_earlier_kernels();
  const float origin = parts[0].mean;
  float sum = 0, squares = 0;
#pragma unroll 12
  for (int i = threadIdx.x / 2; i < p.splits; i += adding_threads / 2) {
    const MomentsPart part = parts[i * p.b.count];
    const float gap = part.mean - origin;
    sum += part.count * gap;
    squares += part.spread + part.count * gap * gap;
  }
#pragma unroll
  for (int mask = 2; mask < 32; mask *= 2)
    sum += __shfl_xor_sync(~0U, sum, mask), squares += __shfl_xor_sync(~0U, squares, mask);
  if (threadIdx.x % 32 < 2) of_warp[threadIdx.x / 32][threadIdx.x % 2] = {sum, squares};
  __syncthreads();
  if (threadIdx.x >= 2) return;
#pragma unroll
  for (int warp = 1; warp < adding_threads / 32; ++warp)
    sum += of_warp[warp][threadIdx.x].x, squares += of_warp[warp][threadIdx.x].y;
  const float count = static_cast<float>(p.a.count), gap = sum / count, variance = squares / count - gap * gap;
  float* const moments = static_cast<float*>(p.row_sums);
  moments[column] = origin + gap;
  moments[p.b.count + column] = variance < 0 ? 0 : variance;
}

}  // namespace kiln::detail::product
