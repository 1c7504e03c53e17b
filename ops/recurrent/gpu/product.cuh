#pragma once

#include "matmul/gpu/matrix_units.cuh"
#include "recurrent/gpu/cluster.cuh"

// A block's product at one step: a matrix that stays on the chip, times one vector for each row of the batch.
//
// Each line of the matrix gives one sum of terms. A tile is 16 lines, and a chunk is 16 words of terms. The warps are
// groups by splits: a group takes some of the tiles, and a split some of the chunks, so that a warp need not read the
// whole of each vector. A warp holds its first chunks in registers, and any others in shared memory. Each split's sums
// are a part, which the cells add in a fixed order.
//
// Lane 4g + t has lines 2g and 2g + 1 of a tile, and words 4t to 4t + 3 of a chunk. That is not the order of the matrix
// units, but they do not mind which line or term is which, and it lets a lane read and write neighbours together.
namespace kiln::recurrent {

/// The block's shared memory. `P` has the constants of a plan.
template <class P>
struct Shared {
  using Sum = Compute<typename P::T>;
  using Operand = std::conditional_t<P::uses_matrix_units, typename P::T, Sum>;
  using Word = std::conditional_t<P::uses_matrix_units, uint32_t, Sum>;
  using Quad = cuda::Pack<Word, 4>;

  static constexpr int per_word = sizeof(Word) / sizeof(Operand);
  static constexpr int multiplying_threads = 32 * P::groups * P::splits;
  static constexpr int stored_quads = 2 * P::tiles * (P::chunks - P::held_chunks);
  static constexpr int buffers = P::blocks > 1 ? 2 : 1;
  static constexpr int part_count = P::is_grad ? P::blocks * P::splits : P::splits;
  static constexpr int width = P::is_grad ? P::units : P::gates * P::units;

  // The padding of a vector and of a part puts the rows that a warp reaches together into different banks.
  Quad weights[stored_quads > 0 ? stored_quads* multiplying_threads : 1];
  Operand vectors[buffers][P::rows][((16 * P::splits * P::chunks) | 16) * per_word];
  Sum parts[buffers][part_count][P::rows][width + 4];
  Operand outbox[P::rows * P::units];
  Mailbox mailbox;

  template <class From>
  static __device__ __forceinline__ Operand operand(From value) {
    if constexpr (P::uses_matrix_units && per_word == 1) {
      return __uint_as_float(detail::product::round_to_tf32(value));
    } else {
      return convert<Operand>(value);
    }
  }
};

template <class P>
class Product {
 public:
  using T = typename P::T;
  using Memory = Shared<P>;
  using Sum = typename Memory::Sum;
  using Word = typename Memory::Word;
  using Quad = typename Memory::Quad;
  using Pair = cuda::Pack<Sum, 2>;

  /// Reads the weights of the block's gates. Those are the lines, or for the gradient the terms.
  __device__ __forceinline__ Product(Memory& shared, const T* weight) : shared_(shared) {
    if (!multiplies()) return;
#pragma unroll
    for (int i = 0; i < P::held_chunks * P::tiles; ++i) {
      const int chunk = i / P::tiles, tile = i % P::tiles;
      fetch(weight, chunk, tile, held_[chunk][2 * tile], held_[chunk][2 * tile + 1]);
    }
#pragma unroll 4
    for (int i = 0; i < Memory::stored_quads / 2; ++i)
      fetch(weight, P::held_chunks + i / P::tiles, i % P::tiles, stored(2 * i), stored(2 * i + 1));
  }

  /// Multiplies the vectors of a buffer. `take(split, row, line, sums)` gets the sums of an even line and the next.
  template <class Take>
  __device__ __forceinline__ void multiply(int buffer, const Take& take) const {
    if (!multiplies()) return;
    Sums sums = {};
#pragma unroll
    for (int chunk = 0; chunk < P::held_chunks; ++chunk) add_chunk(buffer, chunk, held_[chunk], sums);
#pragma unroll 4
    for (int chunk = P::held_chunks; chunk < P::chunks; ++chunk) {
      Quad weights[quads];
#pragma unroll
      for (int i = 0; i < quads; ++i) weights[i] = stored((chunk - P::held_chunks) * quads + i);
      add_chunk(buffer, chunk, weights, sums);
    }
#pragma unroll
    for (int i = 0; i < P::tiles * lane_rows; ++i) {
      const int tile = i / lane_rows, slot = i % lane_rows;
      Pair pair = sums[tile][slot];
      if constexpr (P::uses_matrix_units) {
        const int row = slot / 2 * 8 + 2 * t() + slot % 2;
        if (row < P::rows) take(split(), row, first_line(tile), pair);
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) pair[j % 2] += __shfl_xor_sync(~0U, pair[j % 2], 1 + j / 2);
        if (t() == slot % 4) take(split(), slot, first_line(tile), pair);
      }
    }
  }

 private:
  /// Quad 2 * tile + half has words 2 * half and the next, each for both lines.
  static constexpr int quads = 2 * P::tiles;
  /// The matrix units take 8 rows at once, and leave a lane 2. Without them, a lane has some terms of every row.
  static constexpr int lane_rows = P::uses_matrix_units ? (P::rows + 7) / 8 * 2 : P::rows;
  using Sums = Pair[P::tiles][lane_rows];

  static __device__ __forceinline__ bool multiplies() {
    return Memory::multiplying_threads == P::threads || threadIdx.x < Memory::multiplying_threads;
  }
  static __device__ __forceinline__ int t() { return threadIdx.x % 4; }
  static __device__ __forceinline__ int g() { return threadIdx.x / 4 % 8; }
  static __device__ __forceinline__ int split() { return threadIdx.x / 32 / P::groups; }
  static __device__ __forceinline__ int first_line(int tile) {
    return 16 * (threadIdx.x / 32 % P::groups * P::tiles + tile) + 2 * g();
  }
  static __device__ __forceinline__ int first_term(int chunk) {
    return (16 * (split() * P::chunks + chunk) + 4 * t()) * Memory::per_word;
  }

  __device__ __forceinline__ Quad& stored(int i) const {
    return shared_.weights[i * Memory::multiplying_threads + threadIdx.x];
  }

  /// The weights from `N` neighbouring units to the block's gate `first + offset`; zeros for what does not exist. The
  /// gates count by kind, and then by unit. `first` and its offsets are of one kind, so that one division serves them.
  template <int N>
  static __device__ __forceinline__ cuda::Pack<T, N> read_run(const T* weight, int first, int offset, int from) {
    const int kind = first / P::units, unit = blockIdx.x % P::blocks * P::units + first % P::units + offset;
    const bool exists = kind < P::gates && unit < P::hidden;
    const T* start = weight + (kind * P::hidden + unit) * P::hidden + from;
    cuda::Pack<T, N> run = {};
    if constexpr (P::is_weight_aligned && P::hidden % N == 0) {
      if (exists && from < P::hidden) run = cuda::load<N>(start);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) run[i] = exists && from + i < P::hidden ? start[i] : T{};
    }
    return run;
  }

  static __device__ __forceinline__ void fetch(const T* weight, int chunk, int tile, Quad& first, Quad& second) {
    constexpr int per_word = Memory::per_word, terms = 4 * per_word, length = P::is_grad ? 2 : terms;
    cuda::Pack<typename Memory::Operand, 2 * terms> values;
#pragma unroll
    for (int i = 0; i < 2 * terms / length; ++i) {
      const auto run = P::is_grad ? read_run<length>(weight, first_term(chunk), i, first_line(tile))
                                  : read_run<length>(weight, first_line(tile), i, first_term(chunk));
#pragma unroll
      for (int j = 0; j < length; ++j) {
        const int line = P::is_grad ? j : i, term = P::is_grad ? i : j;
        values[(term / per_word * 2 + line) * per_word + term % per_word] = Memory::operand(run[j]);
      }
    }
    const auto both = detail::bit_cast<cuda::Pack<Quad, 2>>(values);
    first = both[0];
    second = both[1];
  }

  __device__ __forceinline__ void add_chunk(int buffer, int chunk, const Quad (&weights)[quads], Sums& sums) const {
#pragma unroll
    for (int slot = 0; slot < lane_rows; slot += P::uses_matrix_units ? 2 : 1) {
      const int row = P::uses_matrix_units ? (4 * slot + g()) % P::rows : slot;
      const Quad words = cuda::load<4>(reinterpret_cast<const Word*>(&shared_.vectors[buffer][row][first_term(chunk)]));
#pragma unroll
      for (int i = 0; i < quads; ++i) {
        const int tile = i % P::tiles, half = i / P::tiles;
        const Quad& weight = weights[2 * tile + half];
        Pair& pair = sums[tile][slot];
        if constexpr (P::uses_matrix_units) {
          Pair& next = sums[tile][slot + 1];
          detail::product::multiply_add<T>(pair[0], next[0], pair[1], next[1], weight, words[2 * half],
                                           words[2 * half + 1]);
        } else {
#pragma unroll
          for (int j = 0; j < 4; ++j) pair[j % 2] += weight[j] * words[2 * half + j / 2];
        }
      }
    }
  }

  Memory& shared_;
  Quad held_[P::held_chunks][quads];
};

}  // namespace kiln::recurrent
