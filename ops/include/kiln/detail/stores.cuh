#pragma once

#include "kiln/kernel/access.cuh"

// A kernel that takes an epilogue writes its output through a *store*, a pack of N elements at a time:
//
//   const auto fetched = store.template fetch<N>(place, count);  // starts to load what else the epilogue reads
//   ...                                                          // work that hides the wait
//   store.finish(place, count, values, fetched);                 // computes, and writes
//
// The values have the output's dtype. Only the first `count` of them exist, which may be none, or more than N for all.
// nvcc compiles the kernel with the store below, and NVRTC with those that `compile` generates.
//
// A kernel that holds a tile in shared memory has its whole block call `store.finish(held)`, with a struct that says
// where the tile lies: see `Held` in ops/matmul/gpu/holding_product.cuh.
//
// A kernel that takes a *load* gets its first input from that, `Load::width` elements at a time:
//
//   const auto fetched = load.fetch(place);                   // starts to read the operands
//   const auto values = load.finish(place, stores, fetched);  // computes
//
// It may ask for a place many times. If the load has results to write, `stores` must be true for each place just once.
namespace kiln::detail {

/// Writes the values as they are.
template <class T>
struct PlainStore {
  struct Nothing {};

  T* first;
  bool takes_packs;  // whether every pack is whole and aligned

  template <int N>
  __device__ __forceinline__ Nothing fetch(unsigned /*place*/, int /*count*/) const {
    return {};
  }

  template <int N>
  __device__ __forceinline__ void finish(unsigned place, int count, const cuda::Pack<T, N>& values, Nothing) const {
    if (count <= 0) return;
    if (takes_packs) return cuda::store(first + place, values);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) first[place + i] = values[i];
    }
  }
};

}  // namespace kiln::detail
