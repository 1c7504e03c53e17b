#pragma once

#include "copy/async_copy.cuh"
#include "kiln/detail/early_launch.cuh"
#include "kiln/detail/stores.cuh"
#include "matmul/gpu/add_parts.cuh"
#include "matmul/gpu/matrix_units.cuh"

// Products in 16 bits or TF32 whose time is memory traffic, so that an epilogue saves more than a library's faster main
// loop would. Only NVRTC compiles them.
//
// A block makes a tile of c, with a warp for each 32 by 32 elements. Its operands stream through a ring of stages in
// shared memory. The finished tile goes there too, so that each thread can give the store 16 bytes of one row.
//
// A small c with many terms, as a weight's gradient is, would leave most of the GPU idle. Then each block takes a share
// of the terms and writes a part in f32, and a second kernel adds the parts in a fixed order.
namespace kiln::detail::product::tiled {

constexpr int lanes = 32;

/// `Count` lines by `Depth` terms of an operand in shared memory, lying as the operand does.
template <class T, int Count, int Depth, Loads How, int Gates = 1>
struct Panel {
  static constexpr int count = Count, depth = Depth, gates = Gates, pack = cuda::pack_size<T>;
  static constexpr bool is_along_terms = How != Loads::along_lines;
  static constexpr int rows = is_along_terms ? Count : Depth, length = is_along_terms ? Depth : Count;
  static constexpr int pitch = length + (is_along_terms ? pack : 8);  // so that a fragment's rows share no bank
  static constexpr int size = rows * pitch;

  /// Starts to copy from line `line` and term `term` on. What lies outside, or from term `end` on, becomes zero.
  template <int Threads>
  __device__ __forceinline__ static void fill(T* panel, const Lines& from, int line, int term, int end) {
    const T* const first = static_cast<const T*>(from.first);
    constexpr int row_packs = length / pack, packs = rows * row_packs;
#pragma unroll
    for (int done = 0; done < packs; done += Threads) {
      const unsigned i = done + threadIdx.x;
      if (packs % Threads != 0 && i >= packs) break;
      const int row = i / row_packs, at = i % row_packs * pack;
      const int l = line + (is_along_terms ? row : at), k = term + (is_along_terms ? at : row);
      const int own = gated_line<Gates>(l, from.count);
      T* const to = panel + row * pitch + at;
      if constexpr (How == Loads::single) {
        cuda::Pack<T, pack> values{};
#pragma unroll
        for (int j = 0; j < pack; ++j) {
          if (l < from.count && k + j < end) values[j] = first[own * from.line_stride + (k + j) * from.term_stride];
        }
        cuda::store(to, values);
      } else {
        const bool exists = l < from.count && k < end;
        const int offset = is_along_terms ? own * from.line_stride + k : k * from.term_stride + l;
        copy_async<4>(reinterpret_cast<float*>(to), reinterpret_cast<const float*>(first + (exists ? offset : 0)),
                      exists);
      }
    }
  }

  __device__ __forceinline__ static Fragment read(const T* panel, int line, int term) {
    const int lane = threadIdx.x % lanes;
    if constexpr (is_along_terms) {
      return read_quarters<false>(panel + (line + lane % 16) * pitch + term + lane / 16 * pack);
    } else if constexpr (sizeof(T) == 2) {
      return read_quarters<true>(panel + (term + lane / 16 * 8 + lane % 8) * pitch + line + lane / 8 % 2 * 8);
    } else {
      const auto* const own = reinterpret_cast<const uint32_t*>(panel) + (term + lane % 4) * pitch + line + lane / 4;
      return {own[0], own[8], own[4 * pitch], own[4 * pitch + 8]};
    }
  }
};

/// The sum of the terms in a fragment's word.
template <class T>
__device__ __forceinline__ float sum_of(uint32_t word) {
  const auto terms = bit_cast<cuda::Pack<T, 4 / sizeof(T)>>(word);
  return sizeof(T) == 4 ? terms[0] : convert<float>(terms[0]) + convert<float>(terms[4 / sizeof(T) - 1]);
}

template <class T>
__device__ __forceinline__ Fragment as_factors(Fragment words) {
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = round_to_tf32(__uint_as_float(words[i]));
  }
  return words;
}

/// A warp's rectangle of the tile. Lane 4g + t holds rows g + 8i, by columns 2t + 8j and the one after each.
template <class T, class A, class B>
struct Rectangle {
  static constexpr int rows = A::count < 32 ? A::count : 32, columns = B::count < 32 ? B::count : 32;
  static constexpr int across = B::count / columns, threads = A::count / rows * across * lanes;

  int top = threadIdx.x / lanes / across * rows, left = threadIdx.x / lanes % across * columns;
  cuda::Pack<float, 2> sums[rows / 8][columns / 8] = {};
  float row_sums[rows / 8] = {};  // of this lane's terms

  __device__ __forceinline__ int row(int i) const { return top + threadIdx.x % lanes / 4 + 8 * i; }
  __device__ __forceinline__ int column(int j) const { return left + threadIdx.x % 4 * 2 + 8 * j; }

  __device__ __forceinline__ void start_from(const T* bias, int first, int count) {
#pragma unroll
    for (int j = 0; j < columns / 4; ++j) {
      const int at = first + column(j / 2) + j % 2;
      const float value = at < count ? convert<float>(bias[gated_line<B::gates>(at, count)]) : 0;
#pragma unroll
      for (int i = 0; i < rows / 8; ++i) sums[i][j / 2][j % 2] = value;
    }
  }

  __device__ __forceinline__ void add_stage(const T* of_a, const T* of_b, bool sums_rows) {
#pragma unroll
    for (int term = 0; term < A::depth; term += 2 * A::pack) {
      Fragment b[columns / 16];
#pragma unroll
      for (int j = 0; j < columns / 16; ++j) b[j] = as_factors<T>(B::read(of_b, left + 16 * j, term));
#pragma unroll
      for (int i = 0; i < rows / 8; i += 2) {
        const Fragment words = A::read(of_a, top + 8 * i, term), a = as_factors<T>(words);
        if (sums_rows) {
          row_sums[i] += sum_of<T>(words[0]) + sum_of<T>(words[2]);
          row_sums[i + 1] += sum_of<T>(words[1]) + sum_of<T>(words[3]);
        }
#pragma unroll
        for (int j = 0; j < columns / 8; ++j) {
          multiply_add<T>(sums[i][j][0], sums[i][j][1], sums[i + 1][j][0], sums[i + 1][j][1], a, b[j / 2][j % 2],
                          b[j / 2][j % 2 + 2]);
        }
      }
    }
  }

  template <class Sum>
  __device__ __forceinline__ void write_row_sums(Sum* to, int count) {
#pragma unroll
    for (int i = 0; i < rows / 8; ++i) {
      row_sums[i] += __shfl_xor_sync(0xFFFFFFFFU, row_sums[i], 1);
      row_sums[i] += __shfl_xor_sync(0xFFFFFFFFU, row_sums[i], 2);
      if (threadIdx.x % 4 == 0 && row(i) < count) to[row(i)] = convert<Sum>(row_sums[i]);
    }
  }
};

/// Gives a finished tile in shared memory to the store. A thread has a few packs of it in hand at a time.
template <class Out, int Rows, int Columns, int Threads, class Store>
struct Writer {
  static constexpr int width = cuda::pack_size<Out>, pitch = Columns + 8;
  static constexpr int row_packs = Columns / width, rows_apart = Threads / row_packs, packs = Rows / rows_apart;
  using Fetched = decltype(Store().template fetch<width>(0, 0));
  static constexpr int fitting = sizeof(Fetched) <= 32 ? 4 : sizeof(Fetched) <= 64 ? 2 : 1;  // in 32 registers
  static constexpr int in_hand = fitting < packs ? fitting : packs;

  const Arguments& p;
  const Store& store;
  int top, left;
  Fetched fetched[in_hand];

  __device__ __forceinline__ static int row(int pack) { return threadIdx.x / row_packs + pack * rows_apart; }
  __device__ __forceinline__ static int column() { return threadIdx.x % row_packs * width; }
  __device__ __forceinline__ unsigned place(int pack) const { return (top + row(pack)) * p.b.count + left + column(); }
  __device__ __forceinline__ int count(int pack) const {
    return top + row(pack) < p.a.count ? p.b.count - left - column() : 0;
  }

  __device__ __forceinline__ void fetch(int first) {
#pragma unroll
    for (int i = 0; i < in_hand; ++i) fetched[i] = store.template fetch<width>(place(first + i), count(first + i));
  }

  /// The first packs must have been fetched.
  __device__ __forceinline__ void finish(const Out* tile) {
#pragma unroll 1
    for (int first = 0; first < packs; first += in_hand) {
      if (first > 0) fetch(first);
#pragma unroll
      for (int i = 0; i < in_hand; ++i) {
        const int pack = first + i;
        store.finish(place(pack), count(pack), cuda::load<width>(tile + row(pack) * pitch + column()), fetched[i]);
      }
    }
  }
};

/// Multiplies terms `begin` up to `end` for the tile number `blockIdx.x`. `Sum` is void unless it sums a's rows.
template <class T, class Out, class Sum, class A, class B, int Stages, class Store>
__device__ __forceinline__ void multiply_terms(const Arguments& p, int begin, int end, Sum* row_sums,
                                               const Store& store) {
  extern __shared__ uint4 shared[];
  using Own = Rectangle<T, A, B>;
  const unsigned across = (p.b.count + B::count - 1) / B::count;
  const int top = blockIdx.x / across * A::count, left = blockIdx.x % across * B::count;
  const auto stage = [&](int step) { return reinterpret_cast<T*>(shared) + step % Stages * (A::size + B::size); };
  const auto fill = [&](int step) {
    if (const int term = begin + step * A::depth; term < end) {
      A::template fill<Own::threads>(stage(step), p.a, top, term, end);
      B::template fill<Own::threads>(stage(step) + A::size, p.b, left, term, end);
    }
    end_copy_group();
  };
  cuda::wait_for_earlier_kernels();

#pragma unroll 1
  for (int step = 0; step < Stages - 1; ++step) fill(step);
  Writer<Out, A::count, B::count, Own::threads, Store> writer{p, store, top, left};
  writer.fetch(0);
  Own own;
  if (p.bias != nullptr && begin == 0) own.start_from(static_cast<const T*>(p.bias), left, p.b.count);
  const bool sums_rows = !std::is_same_v<Sum, void> && left + own.left == 0;
#pragma unroll 1
  for (int step = 0; begin + step * A::depth < end; ++step) {
    wait_for_copy_groups<Stages - 2>();
    __syncthreads();
    fill(step + Stages - 1);
    own.add_stage(stage(step), stage(step) + A::size, sums_rows);
  }
  if constexpr (!std::is_same_v<Sum, void>) {
    if (sums_rows) own.write_row_sums(row_sums + top, p.a.count - top);
  }

  Out* const tile = reinterpret_cast<Out*>(shared);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Own::rows / 8; ++i) {
#pragma unroll
    for (int j = 0; j < Own::columns / 8; ++j)
      cuda::store(tile + own.row(i) * writer.pitch + own.column(j), cuda::convert_pack<Out>(own.sums[i][j]));
  }
  __syncthreads();
  writer.finish(tile);
}

// The two kernels.

template <class T, class Out, class Sum, class A, class B, int Stages, class Store>
__device__ __forceinline__ void multiply(const Arguments& p, const Store& store) {
  multiply_terms<T, Out, Sum, A, B, Stages>(p, 0, p.terms, static_cast<Sum*>(p.row_sums), store);
}

template <class T, class Out, class Sum, class A, class B, int Stages, class Store>
__device__ __forceinline__ void multiply_part(const Arguments& p, const Store& /*store*/) {
  using PartSum = std::conditional_t<std::is_same_v<Sum, void>, void, float>;
  float* const part = p.parts + blockIdx.y * p.part_size;
  const int begin = blockIdx.y * p.split_terms;
  multiply_terms<T, float, PartSum, A, B, Stages>(p, begin, min(begin + p.split_terms, p.terms),
                                                  part + (p.a.count * p.b.count + 3) / 4 * 4,
                                                  PlainStore<float>{part, p.b.count % 4 == 0});
}

}  // namespace kiln::detail::product::tiled
