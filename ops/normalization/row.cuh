#pragma once

#include "normalization/rows.h"
#include "normalization/sums.cuh"

namespace kiln::normalization {

/// What the row kernels are told. `lanes` threads, a power of two, share a row, and a block takes as many rows at a
/// time as it has such groups.
template <class C>
struct RowPlan {
  int64_t count, size;
  int lanes, rows_per_block;
  C eps, share;  // of one element in a mean
  bool is_centered;
};

/// How many packs of a row a thread keeps in registers.
template <class T>
inline constexpr int held_packs = sizeof(T) == 2 ? 2 : 4;

/// One thread's part of a row: every `lanes`-th pack of `width` elements. A row that `is_held` is loaded once, into
/// registers. Any other is loaded again on each pass, mostly from a cache, and may be of any length.
template <class T, int width, bool is_held>
class Row {
 public:
  using C = Compute<T>;
  using Pack = cuda::Pack<C, width>;
  using Column = std::conditional_t<is_held, int, int64_t>;
  static constexpr int slots = is_held ? held_packs<T> : 1;

  /// A tensor's elements in this part. They stay plain words until they are used, so that no load waits for another.
  struct Values {
    const T* row;
    cuda::Word<sizeof(T) * width> words[slots];

    __device__ __forceinline__ Pack at(int slot, Column column) const {
      if constexpr (is_held) {
        return cuda::convert_pack<C>(detail::bit_cast<cuda::Pack<T, width>>(words[slot]));
      } else {
        return cuda::convert_pack<C>(cuda::load<width>(row + column));
      }
    }
  };

  /// Past the last row the part is empty: its thread must still join the sums.
  __device__ __forceinline__ Row(const RowPlan<C>& plan, int64_t row)
      : start_(row * plan.size),
        size_(row < plan.count ? static_cast<Column>(plan.size) : 0),
        lane_(static_cast<int>(threadIdx.x) & (plan.lanes - 1)),
        lanes_(plan.lanes) {}

  /// Calls body(slot, column) for each pack.
  template <class Body>
  __device__ __forceinline__ void for_each(Body body) const {
    if constexpr (is_held) {
#pragma unroll
      for (int slot = 0; slot < slots; ++slot) {
        const int column = (slot * lanes_ + lane_) * width;
        if (column < size_) body(slot, column);
      }
    } else {
#pragma unroll 2
      for (int64_t column = lane_ * width; column < size_; column += lanes_ * width) body(0, column);
    }
  }

  __device__ __forceinline__ Values read(const T* tensor) const {
    Values values{tensor + start_, {}};
    if constexpr (is_held) {
      for_each(
          [&](int slot, int column) { values.words[slot] = *reinterpret_cast<const uint4*>(values.row + column); });
    }
    return values;
  }

  /// The whole row's first element.
  __device__ __forceinline__ C first_of(const T* tensor) const { return size_ > 0 ? convert<C>(tensor[start_]) : C{0}; }

  /// Starts this part of a tensor on its way to the L2 cache.
  __device__ __forceinline__ void prefetch(const T* tensor) const {
    for_each([&](int /*slot*/, Column column) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(tensor + start_ + column)));
    });
  }

  __device__ __forceinline__ void write(T* tensor, Column column, const Pack& pack) const {
    cuda::store(tensor + start_ + column, cuda::convert_pack<T>(pack));
  }

  __device__ __forceinline__ static Pack parameter_at(const Parameter<T>& parameter, Column column, C if_absent) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < width; ++i) pack[i] = if_absent;
    if (!parameter.is_given()) return pack;
    if (std::is_same_v<T, C> || parameter.is_wide)
      return cuda::load<width>(static_cast<const C*>(parameter.data) + column);
    return cuda::convert_pack<C>(cuda::load<width>(static_cast<const T*>(parameter.data) + column));
  }

  /// The sum over the threads that share the row. The whole block must call it.
  template <class Sum>
  __device__ __forceinline__ Sum across_lanes(Sum own) const {
    own = cuda::warp_reduce(own, cuda::Plus{}, lanes_);
    if (lanes_ <= cuda::warp_size) return own;
    __shared__ Sum of_warp[block_threads / cuda::warp_size];
    const int warp = static_cast<int>(threadIdx.x) / cuda::warp_size, warps = lanes_ / cuda::warp_size;
    __syncthreads();  // an earlier call may still be reading
    if (lane_ % cuda::warp_size == 0) of_warp[warp] = own;
    __syncthreads();
    return cuda::warp_reduce(of_warp[(warp & ~(warps - 1)) + (lane_ & (warps - 1))], cuda::Plus{}, warps);
  }

  struct Statistics {
    C mean, rstd;

    __device__ __forceinline__ C normalize(C x) const { return (x - mean) * rstd; }
  };

  /// The mean is summed about `first`, the row's first element, and the variance about the mean, so that a large mean
  /// costs no digits.
  __device__ __forceinline__ Statistics statistics_of(const Values& x, C first, const RowPlan<C>& plan) const {
    C mean = 0;
    if (plan.is_centered) mean = first + plan.share * sum_of(x, [first](C value) { return value - first; });
    const C spread = sum_of(x, [mean](C value) { return (value - mean) * (value - mean); });
    return {mean, inverse_deviation(plan.share * spread, plan.eps)};
  }

 private:
  template <class Term>
  __device__ __forceinline__ C sum_of(const Values& x, Term term) const {
    C sum = 0;
    for_each([&](int slot, Column column) {
      const Pack pack = x.at(slot, column);
      C of_pack = term(pack[0]);
#pragma unroll
      for (int i = 1; i < width; ++i) of_pack += term(pack[i]);
      sum += of_pack;
    });
    return across_lanes(sum);
  }

  int64_t start_;
  Column size_;
  int lane_, lanes_;
};

}  // namespace kiln::normalization
