#pragma once

#include "kiln/detail/early_launch.cuh"
#include "kiln/detail/stores.cuh"
#include "matmul/gpu/arguments.h"

namespace kiln::detail::product {

/// The kernel that ends a product whose terms were split among blocks. For each four neighbouring sums, `Lanes` threads
/// take turns at the parts, and the first adds up the lanes. `Sum` is void unless the parts hold a's row sums.
template <class Out, class Sum, int Lanes, class Store>
__device__ __forceinline__ void add_parts(const Arguments& p, const Store& store) {
  constexpr int fours = adding_threads / Lanes;
  __shared__ cuda::Pack<float, 4> of_lane[Lanes][fours];
  const int lane = threadIdx.x / fours, four = threadIdx.x % fours;
  const int place = (blockIdx.x * fours + four) * 4, size = p.a.count * p.b.count;
  const int count = lane == 0 ? size - place : 0;
  cuda::Pack<float, 4> sums{};
  const auto add = [&](const cuda::Pack<float, 4>& terms) {
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[j] += terms[j];
  };
  cuda::wait_for_earlier_kernels();

  const auto fetched = store.template fetch<4>(place, count);
  for (int first = lane; first < p.splits && place < p.part_size; first += loads_per_lane * Lanes) {
    cuda::Pack<float, 4> parts[loads_per_lane] = {};
#pragma unroll
    for (int i = 0; i < loads_per_lane; ++i) {
      const int split = first + i * Lanes;
      if (split < p.splits) parts[i] = cuda::load<4>(p.parts + split * p.part_size + place);
    }
#pragma unroll
    for (const cuda::Pack<float, 4>& part : parts) add(part);
  }
  of_lane[lane][four] = sums;
  __syncthreads();
  if (lane != 0) return;
#pragma unroll
  for (int other = 1; other < Lanes; ++other) add(of_lane[other][four]);
  store.finish(place, count, cuda::convert_pack<Out>(sums), fetched);
  if constexpr (!std::is_same_v<Sum, void>) {
    const int row = place - (size + 3) / 4 * 4;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (row >= 0 && row + j < p.a.count) static_cast<Sum*>(p.row_sums)[row + j] = convert<Sum>(sums[j]);
    }
  }
}

}  // namespace kiln::detail::product
