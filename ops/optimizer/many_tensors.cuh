#pragma once

#include "optimizer/many_tensors.h"

/// How one launch covers many tensors: each gets whole blocks, and a table in the arguments says which.
namespace kiln::optim {

inline constexpr int threads = 256;

// A launch takes longer the more bytes its arguments have, so small models get a small table. Before CUDA 12.1 the
// arguments had to fit in 4 KB.
inline constexpr int small_table = 32;
inline constexpr int large_table = CUDART_VERSION >= 12010 ? 384 : 56;
static_assert(large_table <= Call::ticket_count);

/// The tensors of one launch, passed by value. Target i owns the blocks from first_block[i] to first_block[i + 1].
template <class Target, int Capacity>
struct Table {
  int count;
  unsigned first_block[Capacity + 1];
  Target targets[Capacity];

  unsigned blocks() const { return first_block[count]; }

  __device__ __forceinline__ int owner_of_block() const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (first_block[middle] <= blockIdx.x) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

/// Calls `launch(table)` on tables that hold `target_at(0)` to `target_at(count - 1)`. An empty target gets a block
/// too.
template <class Target, int Capacity, class TargetAt, class Launch>
void for_each_table(size_t count, int64_t elements_per_block, const TargetAt& target_at, const Launch& launch) {
  for (size_t next = 0; next < count;) {
    Table<Target, Capacity> table = {};
    for (; next < count && table.count < Capacity; ++next, ++table.count) {
      const Target& target = table.targets[table.count] = target_at(next);
      table.first_block[table.count + 1] = table.blocks() + cuda::blocks_for(target.size, elements_per_block);
    }
    launch(table);
  }
}

/// One thread's `N` elements of a tile of `threads * N`. They move in 16-byte accesses unless they are cut short or
/// misaligned. Those past the tensor's end load as 0 and are not stored.
template <int N>
struct Run {
  int64_t first;
  int length;
  bool is_wide;

  __device__ __forceinline__ Run(int64_t tile, int64_t size, bool is_aligned)
      : first((tile * threads + threadIdx.x) * N),
        length(static_cast<int>(size - first < N ? size - first : N)),
        is_wide(length == N && is_aligned) {}

  template <class T>
  __device__ __forceinline__ cuda::Pack<T, N> load(const T* from) const {
    if (is_wide) return cuda::load<N>(from + first);
    cuda::Pack<T, N> pack = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < length) pack[i] = from[first + i];
    }
    return pack;
  }

  template <class T>
  __device__ __forceinline__ void store(T* to, const cuda::Pack<T, N>& pack) const {
    if (is_wide) return cuda::store<N>(to + first, pack);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < length) to[first + i] = pack[i];
    }
  }
};

}  // namespace kiln::optim
