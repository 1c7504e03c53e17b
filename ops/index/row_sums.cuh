#pragma once

#include "kiln/detail/kernel_tools.h"

#include "index/entry_sort.h"
#include "index/selection.h"

/// What the CUDA kernels of index_select_grad share. Each row of the table gets the sum of the gradient's rows that
/// came from it, added in a fixed order. The work comes in units: one row, over as many columns as a warp covers.
namespace kiln::detail {

/// The table's outer and inner dimensions together, as columns of `pack` elements.
struct RowUnits {
  int64_t columns, count;
  cuda::Divider by_inner, by_tiles;

  RowUnits(const Selection& selection, int pack)
      : columns(selection.outer * selection.inner / pack),
        count(selection.size * ceil_div(columns, cuda::warp_size)),
        by_inner(selection.inner / pack),
        by_tiles(ceil_div(columns, cuda::warp_size)) {}

  __device__ __forceinline__ int64_t row_of(int64_t unit) const { return by_tiles(unit).quotient; }
};

/// One thread's column of a unit.
template <class T, int Pack>
class ColumnSum {
 public:
  __device__ ColumnSum(const Selection& selection, const RowUnits& units, int64_t unit) : inner_(selection.inner) {
    const auto [row, tile] = units.by_tiles(unit);
    const int64_t column = tile * cuda::warp_size + threadIdx.x % cuda::warp_size;
    const auto [outer, pack] = units.by_inner(column);
    active_ = column < units.columns;
    grad_offset_ = outer * selection.count * inner_ + pack * Pack;
    out_offset_ = (outer * selection.size + row) * inner_ + pack * Pack;
  }

  /// Adds the `count` rows of `grad` that `entries` names.
  __device__ __forceinline__ void add(const T* grad, const uint32_t* entries, int count) {
    if (!active_) return;
    constexpr int in_flight = 8;
    for (int first = 0; first < count; first += in_flight) {
      cuda::Pack<T, Pack> packs[in_flight] = {};
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        if (i < count - first) packs[i] = cuda::load<Pack>(grad + grad_offset_ + entries[first + i] * inner_);
      }
#pragma unroll
      for (const auto& pack : packs) add(cuda::convert_pack<Compute<T>>(pack));
    }
  }

  __device__ __forceinline__ void write(T* out) const {
    if (active_) cuda::store(out + out_offset_, cuda::convert_pack<T>(totals_));
  }

  /// Writes the sum over the block's warps, which all worked on the same unit. Every thread must call it.
  template <int Warps>
  __device__ __forceinline__ void join_warps_and_write(T* out) {
    __shared__ Totals of_thread[Warps * cuda::warp_size];
    __syncthreads();  // an earlier call may still be reading
    of_thread[threadIdx.x] = totals_;
    __syncthreads();
    if (threadIdx.x >= cuda::warp_size) return;
    for (int warp = 1; warp < Warps; ++warp) add(of_thread[warp * cuda::warp_size + threadIdx.x]);
    write(out);
  }

 private:
  using Totals = cuda::Pack<Compute<T>, Pack>;

  __device__ __forceinline__ void add(const Totals& values) {
#pragma unroll
    for (int i = 0; i < Pack; ++i) totals_[i] += values[i];
  }

  Totals totals_ = {};
  int64_t inner_, grad_offset_, out_offset_;
  bool active_;
};

/// Calls `body.operator()<T, Pack>()` with the gradient's element and the number of them in a column.
template <class Body>
void with_columns(const Call& call, const Selection& selection, const Body& body) {
  const bool packed = selection.inner % 4 == 0 && is_aligned(call.input(0), 16) && is_aligned(call.output(), 16);
  with_floating(call.input(0).dtype(),
                [&]<class T>() { packed ? body.template operator()<T, 4>() : body.template operator()<T, 1>(); });
}

}  // namespace kiln::detail
