#pragma once

#include "copy/async_copy.cuh"
#include "src/region/products.cuh"

// What the source of a region's kernel is made of; only NVRTC compiles it. Every value lies in registers as the matrix
// units leave a product, so that a functor needs no other thread. A value goes through shared memory only to be
// multiplied, or to change its columns. layout.h says where in it, and between which barriers.
namespace kiln::detail::fused {

/// A thread's part of its block's tile of rows: see `BlockShape`. Every warp has the whole of a value of up to 8
/// columns. A row or a column past the end holds anything, and is left out where values meet or leave the thread.
/// An array's `walk(row, column)` gives an element's offset.
template <int Strips, int Down, int Across, bool HasTail, int Unroll>
class RowTile {
  static constexpr int own_rows = 2 * Strips, tile_rows = 16 * Strips * Down, threads = warp_threads * Down * Across;

  __device__ static constexpr int packs(int columns) {
    return columns <= 8 ? 1 : ((columns + 15) / 16 * 2 + Across - 1) / Across;
  }

 public:
  template <class T, int Columns, bool HasRows = true>
  using Value = Held<T, HasRows ? own_rows : 1, packs(Columns), Columns == 1 ? 1 : 2>;

  __device__ __forceinline__ explicit RowTile(uint64_t rows) : rows_(rows), first_(blockIdx.x * tile_rows) {}

  /// Blocks take turns at the tiles.
  __device__ __forceinline__ bool next() {
    __syncthreads();
    first_ += gridDim.x * tile_rows;
    return first_ < rows_;
  }

  /// Starts to copy a weight, `Bytes` at a time.
  template <int Rows, int Columns, unsigned Stride, int Bytes, class Buffer>
  __device__ __forceinline__ static void fetch(Buffer buffer, uint64_t word) {
    using T = typename Buffer::Type;
    constexpr int width = Bytes / sizeof(T), across = Buffer::columns / width;
#pragma unroll 1
    for (int i = threadIdx.x; i < Buffer::rows * across; i += threads) {
      const int row = i / across, column = i % across * width;
      const bool exists = row < Rows && column < Columns;
      const T* const from = address<T>(word) + (exists ? row * Stride + column : 0);
      T* const to = buffer.at(Buffer::place_of(row), column);
      if constexpr (Bytes >= 4) {
        copy_async<Bytes / 4>(reinterpret_cast<float*>(to), reinterpret_cast<const float*>(from), exists);
      } else {
        *to = exists ? *from : T(0.F);
      }
    }
  }

  /// Waits for the thread's copies. A barrier must follow before others read them.
  __device__ __forceinline__ static void await_weights() {
    end_copy_group();
    wait_for_copy_groups<0>();
  }
  /// Then it rounds the f32 that it has fetched itself, which pays where a block has many tiles.
  template <int Bytes, class Buffer>
  __device__ __forceinline__ static void round_weight(Buffer buffer) {
    constexpr int width = Bytes / sizeof(float), across = Buffer::columns / width;
#pragma unroll 2
    for (int i = threadIdx.x; i < Buffer::rows * across; i += threads) {
      auto& own =
          *reinterpret_cast<Pack<uint32_t, width>*>(buffer.at(Buffer::place_of(i / across), i % across * width));
      Pack<uint32_t, width> words = own;
      repeat<width>([&](int e, int) { words[e] = product::round_to_tf32(__uint_as_float(words[e])); });
      own = words;
    }
  }

  /// Starts the block's next rows of an array on their way to the L2 cache.
  template <unsigned RowBytes>
  __device__ __forceinline__ void prefetch(uint64_t word) const {
    const uint64_t first = uint64_t{first_ + gridDim.x * tile_rows} * RowBytes, end = uint64_t{rows_} * RowBytes;
#pragma unroll 1
    for (unsigned byte = threadIdx.x * 128; byte < tile_rows * RowBytes && first + byte < end; byte += threads * 128)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(word + first + byte));
  }

  template <class T, int Columns, bool HasRows, bool IsPaired, class Walk>
  __device__ __forceinline__ auto load(uint64_t word, const Walk& walk) const {
    using Own = Value<T, Columns, HasRows>;
    Own value;
    repeat<Own::rows, Own::packs>([&](int i, int j) {
      const unsigned row = exists(i) ? first_ + own_row(i) : 0;
      const auto at = [&](int e) {
        return address<T>(word) + walk(row, has<Columns>(j, e) ? column<Columns>(j, e) : 0);
      };
      if constexpr (IsPaired || Columns == 1) {
        value.pack(i, j) = *reinterpret_cast<const typename Own::Unit*>(at(0));
      } else {
        value.pack(i, j) = bit_cast<typename Own::Unit>(Pack<T, 2>{{*at(0), *at(1)}});
      }
    });
    return value;
  }

  template <int Columns, bool IsPaired, class Own, class Walk>
  __device__ __forceinline__ void store(uint64_t word, const Own& value, const Walk& walk) const {
    using T = typename Own::Type;
    repeat<own_rows, packs(Columns)>([&](int i, int j) {
      const auto at = [&](int e) { return address<T>(word) + walk(first_ + own_row(i), column<Columns>(j, e)); };
      if (!exists(i) || !is_owner<Columns>() || !has<Columns>(j, 0)) return;
      if constexpr (IsPaired) return store_pair(at(0), value, i, j);
      *at(0) = convert<T>(value(i, j, 0));
      if (Columns > 1 && has<Columns>(j, 1)) *at(1) = convert<T>(value(i, j, 1));
    });
  }

  /// The same for a value in shared memory, `Width` elements at a time, which fills whole sectors.
  template <int Columns, unsigned Stride, int Width, class Buffer>
  __device__ __forceinline__ void copy_out(Buffer buffer, uint64_t word) const {
    constexpr int across = Columns / Width;
#pragma unroll 4
    for (int i = threadIdx.x; i < tile_rows * across; i += threads) {
      const unsigned row = i / across, column = i % across * Width;
      if (HasTail && first_ + row >= rows_) break;
      cuda::store(address<typename Buffer::Type>(word) + ((first_ + row) * Stride + column),
                  cuda::load<Width>(buffer.at(row, column)));
    }
  }

  template <int Columns>
  __device__ __forceinline__ auto numbered() const {
    return Value<float, Columns, false>::of(
        [&](int, int j, int e) { return static_cast<float>(column<Columns>(j, e)); });
  }

  /// Writes a value to shared memory, with zeros past its ends.
  template <int Columns, class Buffer, class Own>
  __device__ __forceinline__ void put(Buffer buffer, const Own& value) const {
    using T = typename Buffer::Type;
    constexpr int count = Columns <= 8 ? Buffer::columns / 8 : packs(Columns);
    if (Columns <= 8 && across() > 0) return;
    T* const own = buffer.at(own_row(0), first_column<Columns>() + quad() * 2);
    repeat<own_rows, count>([&](int i, int j) {
      const int first = first_column<Columns>() + 8 * j + quad() * 2;
      if (Columns > 8 && Across * count * 8 > Buffer::columns && first >= Buffer::columns) return;
      if constexpr (Columns == Buffer::columns && !HasTail) {
        store_pair(own + 8 * (i * Buffer::pitch + j), value, i, j);
      } else {
        const auto kept = [&](int, int, int e) { return exists(i) && first + e < Columns ? value(i, j, e) : 0; };
        store_pair(own + 8 * (i * Buffer::pitch + j), Held<T, 1, 1, 2>::of(kept), 0, 0);
      }
    });
  }

  /// Reads it again, which spares its registers meanwhile.
  template <int Columns, class Buffer>
  __device__ __forceinline__ auto get(Buffer buffer) const {
    using Own = Value<typename Buffer::Type, Columns>;
    Own value;
    const auto* const own = buffer.at(own_row(0), column<Columns>(0, 0));
    repeat<own_rows, Own::packs>([&](int i, int j) {
      const auto* const unit = reinterpret_cast<const typename Own::Unit*>(own + 8 * (i * Buffer::pitch + j));
      value.pack(i, j) = has<Columns>(j, 0) ? *unit : typename Own::Unit{};
    });
    return value;
  }

  /// Gives `Count` of a value's columns, from `At` on, those of a buffer that are `Step` apart, from `First` on.
  template <int Columns, int At, int Count, int First, int Step, class Own, class Buffer>
  __device__ __forceinline__ void take(Own& value, Buffer buffer) const {
    const auto* const own = buffer.at(own_row(0), First + (column<Columns>(0, 0) - At) * Step);
    fill<Columns, At, Count>(value,
                             [&](int i, int j, int e) { return own[8 * i * Buffer::pitch + (8 * j + e) * Step]; });
  }
  /// The same for any elements, such as those of a value of one column.
  template <int Columns, int At, int Count, class Own, class Element>
  __device__ __forceinline__ void fill(Own& value, const Element& element) const {
    value = Own::of([&](int i, int j, int e) {
      const unsigned place = column<Columns>(j, e) - At;
      return place < Count ? convert<decltype(value(i, j, e))>(element(i, j, e)) : value(i, j, e);
    });
  }

  /// Reduces the warp's columns of each row.
  template <class Reducer, int Columns, class T, class Own>
  __device__ __forceinline__ Value<T, 1> along_rows(const Own& value, T identity) const {
    return Value<T, 1>::of([&](int i, int, int) {
      if (Columns == 1) return value(i, 0, 0);
      T result = identity;
      repeat<packs(Columns), 2>(
          [&](int j, int e) { result = Reducer::apply(result, has<Columns>(j, e) ? value(i, j, e) : identity); });
      result = Reducer::apply(result, __shfl_xor_sync(~0U, result, 1));
      return Reducer::apply(result, __shfl_xor_sync(~0U, result, 2));
    });
  }
  /// Reduces those results over the warps. The whole block must call it.
  template <class Reducer, class Buffer, class Own>
  __device__ __forceinline__ Own across_warps(Buffer buffer, const Own& value) const {
    if (quad() == 0) repeat<own_rows>([&](int i, int) { *buffer.at(own_row(i), across()) = value(i, 0, 0); });
    __syncthreads();
    return Own::of([&](int i, int, int) {
      auto result = *buffer.at(own_row(i), 0);
      repeat<Across - 1>([&](int warp, int) { result = Reducer::apply(result, *buffer.at(own_row(i), warp + 1)); });
      return result;
    });
  }

  /// Rows in a buffer times a weight. The result is rounded to `T`.
  template <class T, bool IsTurned, int Terms, int Columns, class Rows, class Weight, class Bias>
  __device__ __forceinline__ auto multiply(Rows rows, Weight weight, const Bias& bias) const {
    const Operand<Rows, false, false, 16 * Strips, tile_rows> left(rows, down() * 16 * Strips);
    return multiplied<T, IsTurned, Terms, Columns, Unroll>(left, weight, bias);
  }
  /// The same for 16-bit rows that each warp holds whole, which lie just as the matrix units want them.
  template <class T, bool IsTurned, int Terms, int Columns, class Own, class Weight, class Bias>
  __device__ __forceinline__ auto multiply_held(const Own& rows, Weight weight, const Bias& bias) const {
    const auto word = [&](int i, int j) -> uint32_t {
      if constexpr (Terms % 16 == 0) return rows.pack(i, j);
      const int first = 8 * j + 2 * quad();
      return narrowed<typename Own::Type>(first < Terms ? rows(i, j, 0) : 0, first + 1 < Terms ? rows(i, j, 1) : 0);
    };
    const auto left = [&](int i, int round) -> Fragment {
      return {{word(2 * i, 2 * round), word(2 * i + 1, 2 * round), word(2 * i, 2 * round + 1),
               word(2 * i + 1, 2 * round + 1)}};
    };
    return multiplied<T, IsTurned, Terms, Columns, Terms>(left, weight, bias);
  }

  /// As `Tile::drop`, where the indices count the elements row by row.
  template <int Columns, class Own>
  __device__ __forceinline__ auto drop(const Own& value, uint64_t base, const uint64_t* words) const {
    using T = typename Own::Type;
    const Philox philox({words[0], words[1]}, reinterpret_cast<const int64_t*>(base));
    return Value<T, Columns>::of([&](int i, int j, int e) {
      const unsigned index = (first_ + own_row(i)) * Columns + column<Columns>(j, e);
      const Philox::Bits bits = philox((Columns % 2 == 0 ? index - e : index) / 4);  // so a pair has one draw
      return convert<Compute<T>>(value(i, j, e)) * dropout_factor<Compute<T>>(bits, index % 4, words);
    });
  }

  /// The words are an `IndexError`.
  template <int Limit, class Own>
  __device__ __forceinline__ void check(const Own& index, const uint64_t* words) const {
    repeat<own_rows>([&](int i, int) {
      if (exists(i) && static_cast<uint64_t>(index(i, 0, 0)) >= Limit)
        reinterpret_cast<const IndexError*>(words)->report(index(i, 0, 0), first_ + own_row(i), Limit);
    });
  }

  /// Takes this tile into the thread's share of a total.
  template <class Reducer, class Totals, class Own>
  __device__ __forceinline__ void gather(Totals& totals, const Own& value) const {
    totals = Totals::of([&](int, int j, int e) {
      auto total = totals(0, j, e);
      repeat<own_rows>([&](int i, int) { total = exists(i) ? Reducer::apply(total, value(i, j, e)) : total; });
      return total;
    });
  }
  /// After the last tile, each line of warps puts its share in a row of the buffer.
  template <class Reducer, int Columns, class Buffer, class Totals>
  __device__ __forceinline__ void put_total(Buffer buffer, const Totals& totals) const {
    repeat<Totals::packs, Totals::width>([&](int j, int e) {
      auto total = totals(0, j, e);
      repeat<3>([&](int bit, int) { total = Reducer::apply(total, __shfl_xor_sync(~0U, total, 4 << bit)); });
      if (threadIdx.x % warp_threads < 4 && is_owner<Columns>() && has<Columns>(j, e))
        *buffer.at(down(), column<Columns>(j, e)) = total;
    });
  }
  /// After a barrier, those make the block's part.
  template <class Reducer, class Buffer>
  __device__ __forceinline__ void store_total(Buffer buffer, uint64_t word) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < Buffer::columns; i += threads) {
      auto total = *buffer.at(0, i);
      repeat<Down - 1>([&](int row, int) { total = Reducer::apply(total, *buffer.at(row + 1, i)); });
      address<decltype(total)>(word)[blockIdx.x * Buffer::columns + i] = total;
    }
  }

  /// A total of outer products [Lines, Columns], of which `WarpsDown` by `WarpsAcross` warps hold a rectangle each.
  template <int Lines, int Columns, int WarpsDown, int WarpsAcross>
  struct Outer {
    static constexpr int strips = ((Lines + 15) / 16 + WarpsDown - 1) / WarpsDown;
    static constexpr int count = ((Columns + 7) / 8 + WarpsAcross - 1) / WarpsAcross;
    Held<float, 2 * strips, count, 2> sums = {};

    __device__ __forceinline__ static bool is_idle() {
      return WarpsDown * WarpsAcross < Down * Across && threadIdx.x / warp_threads >= WarpsDown * WarpsAcross;
    }
    __device__ __forceinline__ static int top() { return threadIdx.x / warp_threads / WarpsAcross * 16 * strips; }
    __device__ __forceinline__ static int left() { return threadIdx.x / warp_threads % WarpsAcross * 8 * count; }

    template <class A, class B>
    __device__ __forceinline__ void add(A a, B b) {
      if (is_idle()) return;
      sums = with_product<typename A::Type, tile_rows, Unroll>(
          sums, Operand<A, false, true, 16 * strips, WarpsDown * 16 * strips>(a, top()),
          Operand<B, true, true, 8 * count, WarpsAcross * 8 * count>(b, left()));
    }

    __device__ __forceinline__ void store(uint64_t word) const {
      if (is_idle()) return;
      float* const part = address<float>(word) + size_t{blockIdx.x} * Lines * Columns;
      repeat<2 * strips, count>([&](int i, int j) {
        const int line = top() + 8 * i + threadIdx.x % warp_threads / 4, first = left() + 8 * j + 2 * quad();
        float* const to = part + line * Columns + first;
        if ((Lines < WarpsDown * 16 * strips && line >= Lines) ||
            (Columns < WarpsAcross * 8 * count && first >= Columns))
          return;
        if constexpr (Columns % 2 == 0) return store_pair(to, sums, i, j);
        to[0] = sums(i, j, 0);
        if (first + 1 < Columns) to[1] = sums(i, j, 1);
      });
    }
  };

 private:
  /// Told that this memory is global, as `Tile::address` tells it, the optimiser of CUDA 13.0 may never end.
  template <class T>
  __device__ __forceinline__ static T* address(uint64_t word) {
    return reinterpret_cast<T*>(word);
  }

  template <class T, bool IsTurned, int Terms, int Columns, int Rounds, class Left, class Weight, class Bias>
  __device__ __forceinline__ static auto multiplied(const Left& left, Weight weight, const Bias& bias) {
    constexpr int count = 8 * packs(Columns), reach = Columns <= 8 ? 8 : Across * count;
    const auto sums = with_product<typename Weight::Type, Terms, Rounds>(
        Held<float, own_rows, packs(Columns), 2>::of(bias), left,
        Operand<Weight, true, IsTurned, count, reach>(weight, first_column<Columns>()));
    return Value<T, Columns>::of([&](int i, int j, int e) {
      return Columns == 1 ? __shfl_sync(~0U, sums(i, 0, 0), threadIdx.x % warp_threads & ~3) : sums(i, j, e);
    });
  }

  /// Stores a pack as two columns.
  template <class T, class Own>
  __device__ __forceinline__ static void store_pair(T* to, const Own& value, int i, int j) {
    using Word = cuda::Word<2 * sizeof(T)>;
    if constexpr (Own::width == 2) {
      *reinterpret_cast<Word*>(to) = bit_cast<Word>(value.pack(i, j));
    } else {
      to[0] = to[1] = value.pack(i, j)[0];
    }
  }

  __device__ __forceinline__ static int down() { return threadIdx.x / warp_threads / Across % Down; }
  __device__ __forceinline__ static int own_row(int i) {
    return down() * 16 * Strips + 8 * i + int(threadIdx.x % warp_threads / 4);
  }
  __device__ __forceinline__ static int quad() { return threadIdx.x % 4; }
  __device__ __forceinline__ static int across() { return threadIdx.x / warp_threads % Across; }
  __device__ __forceinline__ bool exists(int i) const { return !HasTail || first_ + own_row(i) < rows_; }

  template <int Columns>
  __device__ __forceinline__ static int first_column() {
    return Columns <= 8 ? 0 : across() * 8 * packs(Columns);
  }
  template <int Columns>
  __device__ __forceinline__ static int column(int pack, int e) {
    return Columns == 1 ? 0 : first_column<Columns>() + 8 * pack + 2 * quad() + e;
  }
  template <int Columns>
  __device__ __forceinline__ static bool has(int pack, int e) {
    return Columns == 1 || Columns == (Columns <= 8 ? 8 : Across * 8 * packs(Columns)) ||
           column<Columns>(pack, e) < Columns;
  }
  /// Of the threads that hold the same elements, one stores them.
  template <int Columns>
  __device__ __forceinline__ static bool is_owner() {
    return Columns > 8 || (across() == 0 && (Columns > 1 || quad() == 0));
  }

  unsigned rows_, first_;
};

}  // namespace kiln::detail::fused
