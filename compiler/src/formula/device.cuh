#pragma once

#include "kiln/detail/early_launch.cuh"
#include "kiln/detail/elementwise_device.cuh"
#include "kiln/kernel/index_error.h"
#include "kiln/kernel/math.h"
#include "kiln/kernel/philox.h"

// What the source of a fused kernel is made of; only NVRTC compiles it. tiling.h says how a formula is seen as a
// matrix. A thread holds each node's values at a few positions of it, in the node's own dtype.
namespace kiln::detail::fused {

using cuda::Pack;
using cuda::wait_for_earlier_kernels;

inline constexpr int block_threads = 256, warp_threads = 32;

template <class T>
__device__ __forceinline__ T number(uint64_t word) {
  return bit_cast<T>(static_cast<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>(word));
}

/// Neighbouring values in registers. Those of 16 bits stay in pairs, a word each: given single ones, the compiler
/// spends more instructions on parting and joining them than on a cheap functor.
template <class T, int Width>
inline constexpr bool is_paired = sizeof(T) == 2 && Width % 2 == 0;
template <class T, int Width>
using Kept = std::conditional_t<is_paired<T, Width>, Pack<uint32_t, (Width + 1) / 2>, Pack<T, Width>>;

/// A node's values in one thread: `Slots` packs, each of `Width` neighbouring positions.
template <class T, int Width, int Slots>
struct Values {
  Kept<T, Width> at[Slots];

  template <class To>
  __device__ __forceinline__ To get(int slot, int i) const {
    if constexpr (!is_paired<T, Width>) {
      return convert<To>(at[slot][i]);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return convert<To>(__uint_as_float(i % 2 == 0 ? at[slot][i / 2] << 16 : at[slot][i / 2] & 0xFFFF0000U));
    } else {
      return convert<To>(bit_cast<Pack<T, 2>>(at[slot][i / 2])[i % 2]);
    }
  }

  template <class From>
  __device__ __forceinline__ void set(int slot, const Pack<From, Width>& values) {
    at[slot] = bit_cast<Kept<T, Width>>(cuda::convert_pack<T>(values));
  }
};

template <int Width, int Slots, class T>
__device__ __forceinline__ Values<T, Width, Slots> everywhere(T value) {
  Values<T, Width, Slots> values;
#pragma unroll
  for (int slot = 0; slot < Slots; ++slot) values.set(slot, splat<Width>(value));
  return values;
}

template <class Functor, class T, class Out, int Width, int Slots, class... In>
__device__ __forceinline__ Values<Out, Width, Slots> compute(const Values<In, Width, Slots>&... operands) {
  Values<Out, Width, Slots> values;
#pragma unroll
  for (int slot = 0; slot < Slots; ++slot) {
    Pack<T, Width> result;
#pragma unroll
    for (int i = 0; i < Width; ++i) result[i] = Functor::template apply<T>(operands.template get<T>(slot, i)...);
    values.set(slot, result);
  }
  return values;
}

// The reducers, as functors. `Sum` also keeps a product apart from a later sum, with which the compiler would merge it
// and skip a rounding: it adds a -0 that is not known to be one, which changes no value.
struct Sum {
  template <class T>
  static __device__ __forceinline__ T apply(T a, T b) {
    return a + b;
  }
};
struct Max {
  template <class T>
  static __device__ __forceinline__ T apply(T a, T b) {
#if __CUDA_ARCH__ >= 800  // one instruction in place of three
    if constexpr (std::is_same_v<T, float>) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    }
#endif
    return math::max(a, b);
  }
};
struct Min {
  template <class T>
  static __device__ __forceinline__ T apply(T a, T b) {
    return math::min(a, b);
  }
};

/// What is made of a reduction's result.
struct Divide {
  template <class T>
  static __device__ __forceinline__ T apply(T total, T divisor) {
    return total / divisor;
  }
};
struct Keep {
  template <class T>
  static __device__ __forceinline__ T apply(T total) {
    return total;
  }
};

/// What dropout multiplies an element by, whose fate is in word `place` of the bits. The words are the draw's seed and
/// number, the threshold and the scale of ops/random/distributions.h, and the first index.
template <class T>
__device__ __forceinline__ T dropout_factor(const Philox::Bits& bits, unsigned place, const uint64_t* words) {
  const uint32_t word = place == 0   ? bits.word[0]
                        : place == 1 ? bits.word[1]
                        : place == 2 ? bits.word[2]
                                     : bits.word[3];
  return word >> 1 >= static_cast<uint32_t>(words[2]) ? number<T>(words[3]) : 0;
}

/// The block of a kernel that is all generated. Its reductions take turns at a table of 32 bytes for each thread.
struct OwnBlock {
  static constexpr int threads = block_threads;

  __device__ __forceinline__ static void* table() {
    __shared__ uint64_t words[4 * threads];
    return words;
  }
};

/// Reduces each value over `Lanes` threads that are `Stride` apart. The first gets the result, and with `ToAll` the
/// others do too. The whole block must call it.
template <class Reducer, int Lanes, int Stride, bool ToAll, class Block, class T, int Count>
__device__ __forceinline__ void across_lanes(T (&values)[Count]) {
  constexpr int span = Lanes * Stride, step = Stride > warp_threads ? Stride : warp_threads;
#pragma unroll
  for (int mask = Stride; mask < span && mask < warp_threads; mask *= 2) {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = Reducer::apply(values[i], __shfl_xor_sync(~0U, values[i], mask));
  }
  if constexpr (span > step) {
    static_assert(sizeof(T) * Count <= 4 * sizeof(uint64_t));
    T* const table = static_cast<T*>(Block::table());
    __syncthreads();  // an earlier call may still be reading
#pragma unroll
    for (int i = 0; i < Count; ++i) table[i * Block::threads + threadIdx.x] = values[i];
    __syncthreads();
    if (!ToAll && threadIdx.x % span >= step) return;
    const T* const first = table + (threadIdx.x / span * span + threadIdx.x % step);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      values[i] = first[i * Block::threads];
#pragma unroll
      for (int other = step; other < span; other += step)
        values[i] = Reducer::apply(values[i], first[i * Block::threads + other]);
    }
  }
}

/// A thread's positions in its block's chunk of the matrix: see `GpuTile`. Neighbouring threads take neighbouring
/// elements. One that is past the end loads the first row or column in its place, and stores nothing, so that every
/// thread can take part in a reduction. An array's `walk(row, column)` gives the offset of a pack's first element, and
/// the others are `Stride` apart.
template <class Index, Index Columns, bool IsTurned, bool HoldsRows, int Width, int Slots, int ColumnLanes,
          bool IsEpilogue = false, class Block = OwnBlock>
class Tile {
  static constexpr int row_lanes = Block::threads / ColumnLanes;
  static constexpr int row_width = IsTurned ? Width : 1, column_width = IsTurned ? 1 : Width;
  static constexpr int row_slots = HoldsRows ? 1 : Slots, column_slots = HoldsRows ? Slots : 1;
  static constexpr Index chunk_rows = row_lanes * row_width * row_slots;
  static constexpr Index tile_columns = ColumnLanes * column_width * column_slots;
  static constexpr Index tiles = (Columns + tile_columns - 1) / tile_columns;

  template <class T>
  using Own = Values<T, Width, Slots>;

 public:
  /// The word is twice the number of rows, and one more to run backwards.
  __device__ __forceinline__ Tile(uint64_t word, unsigned block)
      : rows_(static_cast<Index>(word >> 1)), part_(block / tiles), chunk_(part_), runs_backwards_(word & 1) {
    const unsigned lane = IsTurned ? threadIdx.x / row_lanes : threadIdx.x % ColumnLanes;
    first_column_ = block % tiles * tile_columns + lane * column_width;
    first_row_ = first_row_of(chunk_);
  }

  /// For an epilogue, whose kernel says which row a thread has.
  __device__ __forceinline__ static Tile at_row(Index row, bool exists) {
    Tile tile(0, 0);
    tile.rows_ = exists ? ~Index{0} : 0;
    tile.first_row_ = row;
    return tile;
  }

  /// A formula with totals has a block for each part of each tile, and those take turns at the chunks.
  __device__ __forceinline__ bool next_chunk(uint64_t parts) {
    chunk_ += static_cast<Index>(parts);
    first_row_ = first_row_of(chunk_ < chunks() ? chunk_ : runs_backwards_ ? chunks() - 1 : 0);
    return chunk_ < chunks();
  }

  /// An array that is packed with a stride of 2 is *woven* with another: it is the even (0) or the odd (1) `Strand`.
  template <class T, bool IsPacked, Index Stride, int Strand = 0, class Walk>
  __device__ __forceinline__ Own<T> read(uint64_t word, const Walk& walk) const {
    return read_at<T, IsPacked, Stride, Strand>([&](int slot) { return address<T>(word) + offset(walk, slot); });
  }

  /// Starts the block's next chunk of an array on its way to the L2 cache.
  template <class T, class Walk>
  __device__ __forceinline__ void prefetch(uint64_t word, uint64_t parts, const Walk& walk) const {
    Tile next = *this;
    if (!next.next_chunk(parts)) return;
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(word + next.offset(walk, slot) * sizeof(T)));
  }

  /// An array that repeats from row to row is written by the first row, and likewise for columns.
  template <bool IsPacked, Index Stride, bool HasRows, bool HasColumns, class T, class Walk>
  __device__ __forceinline__ void write(uint64_t word, Index part_stride, const Own<T>& values,
                                        const Walk& walk) const {
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      if (!(HasRows ? row(slot) < rows_ : row(slot) == 0) || !(HasColumns ? has_column(slot) : column(slot) == 0))
        continue;
      T* const first = address<T>(word) + (part_ * part_stride + walk(row(slot), column(slot)));
      if constexpr (IsPacked) {
        cuda::store(reinterpret_cast<std::conditional_t<is_paired<T, Width>, uint32_t, T>*>(first), values.at[slot]);
      } else {
#pragma unroll
        for (int i = 0; i < (Stride == 0 ? 1 : Width); ++i)
          first[i * Stride] = bit_cast<Pack<T, Width>>(values.at[slot])[i];
      }
    }
  }

  /// Writes both strands of woven arrays, at the even one's place.
  template <class T, class Walk>
  __device__ __forceinline__ void weave(uint64_t word, const Own<T>& even, const Own<T>& odd, const Walk& walk) const {
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      Pack<T, 2 * Width> both;
#pragma unroll
      for (int i = 0; i < 2 * Width; ++i) both[i] = bit_cast<Pack<T, Width>>((i % 2 == 0 ? even : odd).at[slot])[i / 2];
      if (exists(slot)) cuda::store(address<T>(word) + walk(row(slot), column(slot)), both);
    }
  }

  /// `base` is the draw's. Where the indices are packed, one draw serves four.
  template <bool IsPacked, Index Stride, class T, class Walk>
  __device__ __forceinline__ Own<T> drop(const Own<T>& values, uint64_t base, const uint64_t* words,
                                         const Walk& walk) const {
    const Philox philox({words[0], words[1]}, reinterpret_cast<const int64_t*>(base));
    Own<T> results;
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      Pack<Compute<T>, Width> result;
      Philox::Bits bits;
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        constexpr bool shares = IsPacked && Width % 4 == 0;
        const Index index = static_cast<Index>(words[4]) + offset(walk, slot) + i * Stride;
        if (!shares || i % 4 == 0) bits = philox(index / 4);
        result[i] = values.template get<Compute<T>>(slot, i) *
                    dropout_factor<Compute<T>>(bits, shares ? i % 4 : index % 4, words);
      }
      results.set(slot, result);
    }
    return results;
  }

  /// The offsets of an array that starts at `First`.
  template <Index Stride, Index First, class Walk>
  __device__ __forceinline__ Own<float> numbered(const Walk& walk) const {
    Own<float> values;
#pragma unroll
    for (int i = 0; i < Slots * Width; ++i)
      values.at[i / Width][i % Width] = static_cast<float>(First + offset(walk, i / Width)) + i % Width * Stride;
    return values;
  }

  /// Reports an index that is not below `Limit`, with its place in such an array.
  template <Index Stride, Index First, uint64_t Limit, class Walk>
  __device__ __forceinline__ Own<float> checked(const Own<int64_t>& indices, const uint64_t* error,
                                                const Walk& walk) const {
    Own<float> values;
    int64_t bad = 0;
    Index place = 0;
#pragma unroll
    for (int i = 0; i < Slots * Width; ++i) {
      const int64_t index = indices.at[i / Width][i % Width];
      const bool is_good = static_cast<uint64_t>(index) < Limit;
      values.at[i / Width][i % Width] = static_cast<float>(is_good ? static_cast<int>(index) : -1);
      if (is_good || !exists(i / Width)) continue;
      bad = index;
      place = First + offset(walk, i / Width) + i % Width * Stride;
    }
    if (bad != 0) reinterpret_cast<const IndexError*>(error)->report(bad, place, Limit);
    return values;
  }

  /// Reduces each held row.
  template <class Reducer, class T>
  __device__ __forceinline__ Own<T> along_rows(Own<T> values, T identity) const {
    T results[row_width];
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        const T term = has_column(slot) ? values.at[slot][i] : identity;
        results[i % row_width] = slot == 0 && i < row_width ? term : Reducer::apply(results[i % row_width], term);
      }
    }
    across_lanes<Reducer, ColumnLanes, IsTurned ? row_lanes : 1, true, Block>(results);
#pragma unroll
    for (int i = 0; i < Slots * Width; ++i) values.at[i / Width][i % Width] = results[i % row_width];
    return values;
  }

  /// Takes this chunk into the thread's share of a total.
  template <class Reducer, class T>
  __device__ __forceinline__ void gather(Own<T>& totals, const Own<T>& terms) const {
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      Pack<T, Width>& own = totals.at[slot % column_slots];
#pragma unroll
      for (int i = 0; i < Width; ++i) own[i] = row(slot) < rows_ ? Reducer::apply(own[i], terms.at[slot][i]) : own[i];
    }
  }

  /// After the last chunk: the block's share of a total.
  template <class Reducer, class T>
  __device__ __forceinline__ Own<T> down_columns(Own<T> totals) const {
#pragma unroll
    for (int slot = 0; slot < column_slots; ++slot) {
      T results[column_width];
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        const T term = totals.at[slot][i];
        results[i % column_width] = i < column_width ? term : Reducer::apply(results[i % column_width], term);
      }
      across_lanes<Reducer, row_lanes, IsTurned ? 1 : ColumnLanes, false, Block>(results);
#pragma unroll
      for (int i = 0; i < Width; ++i) totals.at[slot][i] = results[i % column_width];
    }
    return totals;
  }

 protected:
  template <class T, bool IsPacked, Index Stride, int Strand, class AddressOf>
  __device__ __forceinline__ Own<T> read_at(const AddressOf& address_of) const {
    Own<T> values;
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      const T* const first = address_of(slot);
      if constexpr (IsPacked && Stride == 2) {
        const Pack<T, 2 * Width> both = cuda::load<2 * Width>(first - Strand);
        Pack<T, Width> pack;
#pragma unroll
        for (int i = 0; i < Width; ++i) pack[i] = both[2 * i + Strand];
        values.set(slot, pack);
      } else if constexpr (IsPacked && is_paired<T, Width>) {
        values.at[slot] = cuda::load<Width / 2>(reinterpret_cast<const uint32_t*>(first));
      } else if constexpr (IsPacked) {
        values.at[slot] = cuda::load<Width>(first);
      } else {
        Pack<T, Width> pack;
#pragma unroll
        for (int i = 0; i < Width; ++i) pack[i] = first[i * Stride];
        values.set(slot, pack);
      }
    }
    return values;
  }

  /// The compiler makes better code where it knows that memory is global. But told so inside some hand-written kernels,
  /// the optimiser of CUDA 13.0 never ends.
  template <class T>
  __device__ __forceinline__ static T* address(uint64_t word) {
    if constexpr (IsEpilogue) {
      return reinterpret_cast<T*>(word);
    } else {
      return static_cast<T*>(__cvta_global_to_generic(word));
    }
  }

  __device__ __forceinline__ Index chunks() const { return (rows_ + chunk_rows - 1) / chunk_rows; }
  __device__ __forceinline__ Index first_row_of(Index chunk) const {
    const unsigned lane = IsTurned ? threadIdx.x % row_lanes : threadIdx.x / ColumnLanes;
    return (runs_backwards_ ? chunks() - 1 - chunk : chunk) * chunk_rows + lane * row_width;
  }
  __device__ __forceinline__ Index row(int slot) const { return first_row_ + slot % row_slots * row_lanes * row_width; }
  __device__ __forceinline__ Index column(int slot) const {
    return tile_columns == 1 && Columns == 1 ? 0 : first_column_ + slot % column_slots * ColumnLanes * column_width;
  }
  __device__ __forceinline__ bool has_column(int slot) const {
    const bool is_always_there = Columns % tile_columns == 0 || (HoldsRows && slot + 1 < Slots);
    return is_always_there || column(slot) < Columns;
  }
  __device__ __forceinline__ bool exists(int slot) const { return row(slot) < rows_ && has_column(slot); }
  template <class Walk>
  __device__ __forceinline__ Index offset(const Walk& walk, int slot) const {
    return walk(row(slot) < rows_ ? row(slot) : 0, has_column(slot) ? column(slot) : 0);
  }

  Index rows_, part_, chunk_, first_row_, first_column_;
  bool runs_backwards_;
};

/// Among several formulas, the one that a block works on.
struct Share {
  unsigned kind, first_word, block;
};

/// Word i holds formula i's first block in its low half, then 16 bits each for its kind and its first word.
__device__ __forceinline__ Share find_share(const uint64_t* words, int formulas) {
  int low = 0;
  for (int high = formulas; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (static_cast<uint32_t>(words[middle]) <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const uint64_t word = words[low];
  return {static_cast<uint16_t>(word >> 32), static_cast<uint16_t>(word >> 48),
          blockIdx.x - static_cast<uint32_t>(word)};
}

}  // namespace kiln::detail::fused
