#pragma once

#include "src/formula/device.cuh"

namespace kiln::detail::fused {

/// A thread's positions in the part of a formula that reads the tile which a kernel holds: see holding.h, and for
/// `Held` <kiln/detail/stores.cuh>. Each row of the kernel's output has `Count` segments, which are `Stride` apart from
/// column `First` on. Each of those is a row of the formula's matrix, and the block takes them a chunk at a time.
template <class Held, class Index, Index Columns, int Width, int Slots, int ColumnLanes, int First, int Stride,
          int Count>
class HeldTile : public Tile<Index, Columns, false, true, Width, Slots, ColumnLanes, true, Held> {
  using Base = Tile<Index, Columns, false, true, Width, Slots, ColumnLanes, true, Held>;

  static constexpr unsigned row_lanes = Held::threads / ColumnLanes;
  static constexpr unsigned fitting = (Held::columns + Stride - 1) / Stride,
                            per_row = fitting < Count ? fitting : Count;
  static constexpr unsigned chunks = (Held::rows * per_row + row_lanes - 1) / row_lanes;
  static constexpr Index none = ~Index{0};

 public:
  __device__ __forceinline__ explicit HeldTile(const Held& held)
      : Base(0, 0), held_(held), first_segment_(max(held.left - First, 0) / Stride) {
    this->rows_ = none;
    this->part_ = blockIdx.x;
    go_to(0);
  }

  __device__ __forceinline__ bool is_empty() const {
    return first_segment_ >= Count || held_.left + Held::columns <= First;
  }

  /// After the last chunk, the first lanes have row 0, and so write the totals.
  __device__ __forceinline__ bool next_chunk() {
    go_to(++this->chunk_);
    if (this->chunk_ >= chunks) this->first_row_ = threadIdx.x / ColumnLanes;
    return this->chunk_ < chunks;
  }

  /// Loads from the tile. `Offset` is the column of the array's first element, less `First`.
  template <class T, bool IsPacked, Index Step, int Strand, int Offset, class Walk>
  __device__ __forceinline__ Values<T, Width, Slots> read_held(const Walk& walk) const {
    return this->template read_at<T, IsPacked, Step, Strand>([&](int slot) {
      return Held::values() + place_ + Offset + walk(0, this->has_column(slot) ? this->column(slot) : 0);
    });
  }

 private:
  __device__ __forceinline__ void go_to(unsigned chunk) {
    const unsigned own = chunk * row_lanes + threadIdx.x / ColumnLanes;
    const int row = own / per_row, segment = first_segment_ + own % per_row;
    const int column = First + segment * Stride - held_.left;
    const bool exists = row < min(Held::rows, held_.all_rows - held_.top) && segment < Count && column < Held::columns;
    this->first_row_ = exists ? static_cast<Index>(held_.top + row) * Count + segment : none;
    place_ = exists ? row * Held::pitch + column : 0;
  }

  const Held& held_;
  int first_segment_;  // that lies in the tile
  int place_;          // of the thread's segment there
};

}  // namespace kiln::detail::fused
