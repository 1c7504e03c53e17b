#pragma once

#include "matmul/gpu/add_parts.cuh"
#include "matmul/gpu/hopper.cuh"
#include "matmul/gpu/moments.cuh"

// Products in 16 bits for compute capability 9.0. Only NVRTC compiles them.
//
// A block stays on its multiprocessor and makes one tile of c after another. Its threads have three jobs, which run
// side by side and hand their work on through shared memory:
//
//   one thread *loads*:            it has the copy engine fill a ring of stages, each with 64 terms of a and of b
//   one or two groups *multiply*:  each makes 64 rows of the tile in its registers, and then puts them down
//   the other warps *write*:       they give those rows to the store, so an epilogue runs during the next tile's
//   product
//
// A small c with many terms, as a weight's gradient is, has its terms split among blocks. Those have no writers. They
// leave parts in f32 for `add_parts`.
namespace kiln::detail::product::pipelined {

using hopper::Barrier;
using hopper::Turn;

extern __shared__ __align__(1024) uint4 front_and_stages[];

/// Keeps a value in whole registers from one round of a loop to the next, where each 16 bits would else get their own.
template <class T>
struct Held {
  uint32_t words[(sizeof(T) + 3) / 4] = {};

  __device__ __forceinline__ void set(const T& value) {
    if constexpr (sizeof(T) > 1) memcpy(words, &value, sizeof(T));
  }
  __device__ __forceinline__ T get() const {
    T value;
    memcpy(&value, words, sizeof(T));
    return value;
  }
};

/// The first row and column of a tile of c.
struct Corner {
  int top, left;
};

/// That of a tile of this size, by its number.
template <int Rows, int Columns>
__device__ __forceinline__ Corner corner_of(const PipelinedArguments& given, unsigned number) {
  const unsigned down = (given.product.a.count + Rows - 1U) / Rows;
  const unsigned across = (given.product.b.count + Columns - 1U) / Columns;
  const unsigned band = number / (given.band * across) * given.band, height = min(given.band, down - band);
  const unsigned own = number - band * across;
  return {static_cast<int>(band + own % height) * Rows, static_cast<int>(own / height) * Columns};
}

/// The barriers of the ring of stages.
struct Ring {
  Barrier is_full[Pipeline::most_stages], is_empty[Pipeline::most_stages];

  /// The whole block calls it. A stage is empty once so many warps have left it.
  __device__ __forceinline__ void start(const PipelinedArguments& given, int warps) {
    if (threadIdx.x < given.stages) {
      is_full[threadIdx.x].start(1);
      is_empty[threadIdx.x].start(warps);
    }
    if (threadIdx.x == 32) hopper::prefetch(given.a), hopper::prefetch(given.b);
    hopper::publish_shared();
    __syncthreads();
  }
};

/// Copies 64 terms of some lines. Along the terms, all are one box. Along the lines, each 64 are one, which lies
/// transposed.
template <bool AlongLines, int Count>
__device__ __forceinline__ void copy_lines(unsigned to, const TensorMap& map, int line, int term, Barrier& full) {
  if constexpr (AlongLines) {
#pragma unroll
    for (int i = 0; i < Count; i += Pipeline::depth)
      hopper::copy_box(to + i * Pipeline::line_bytes, map, term, line + i, full);
  } else {
    hopper::copy_box(to, map, line, term, full);
  }
}

/// The line of b that makes a gate's first column in a tile. Each gate has a run of the tile's columns.
template <Pipeline P>
__device__ __forceinline__ int first_line(const Arguments& p, Corner tile, int gate) {
  return static_cast<unsigned>(gate * p.b.count + tile.left) / P.gates;
}

/// A *loader* starts the copies for one tile: it is asked for a and then for b, for each 64 terms in turn. This one
/// reads plain matrices.
template <Pipeline P>
struct MatrixLoader {
  static constexpr int gate_columns = P.columns / P.gates;

  const PipelinedArguments& given;
  Corner tile;

  __device__ __forceinline__ void copy_a(unsigned to, int term, Barrier& full) const {
    copy_lines<P.a_along_lines, P.rows()>(to, given.a, tile.top, term, full);
  }
  __device__ __forceinline__ void copy_b(unsigned to, int term, Barrier& full) const {
#pragma unroll
    for (int gate = 0; gate < P.gates; ++gate, to += gate_columns * Pipeline::line_bytes)
      copy_lines<P.b_along_lines, gate_columns>(to, given.b, first_line<P>(given.product, tile, gate), term, full);
  }
};

/// `Sum` is void unless it sums a's rows.
template <class T, class Sum, Pipeline P>
class Block {
  static constexpr int depth = Pipeline::depth, group_rows = Pipeline::group_rows, gate_columns = P.columns / P.gates;
  static constexpr int line_bytes = Pipeline::line_bytes, box_bytes = depth * line_bytes;
  static constexpr int multipliers = P.groups * Pipeline::group_threads, writers = P.writers();
  static constexpr bool sums_rows = !std::is_same_v<Sum, void>;

  using Sums = hopper::Sums<P.columns>;
  using RowSums = hopper::Sums<8>;

  struct Front : Ring {
    T ones[128];  // a times these is its row sums
    T finished[P.rows()][P.pitch()];
  };

 public:
  __device__ __forceinline__ explicit Block(const PipelinedArguments& arguments)
      : given_(arguments), p_(arguments.product), front_(*reinterpret_cast<Front*>(front_and_stages)) {}

  /// `loader_for(corner)` gives a tile's loader.
  template <class Store, class LoaderFor>
  __device__ __forceinline__ void run(const Store& store, const LoaderFor& loader_for) const {
    const int warp_start = __shfl_sync(~0U, threadIdx.x, 0);  // so that the compiler knows that a warp's lanes agree
    if (sums_rows && threadIdx.x < 128) front_.ones[threadIdx.x] = T(1.0F);
    front_.start(given_, multipliers / 32);
    cuda::wait_for_earlier_kernels();

    if (warp_start < multipliers) {
      multiply(warp_start / Pipeline::group_threads);
    } else if (warp_start == multipliers + writers) {
      if (threadIdx.x % 32 == 0) load(loader_for);
    } else if constexpr (!P.is_split) {
      write(store);
    }
  }

 private:
  __device__ __forceinline__ unsigned down() const { return (p_.a.count + P.rows() - 1U) / P.rows(); }
  __device__ __forceinline__ unsigned across() const { return (p_.b.count + P.columns - 1U) / P.columns; }
  __device__ __forceinline__ unsigned tiles() const { return down() * across(); }
  __device__ __forceinline__ Corner tile_at(unsigned number) const {
    return corner_of<P.rows(), P.columns>(given_, number);
  }

  __device__ __forceinline__ int first_term() const { return P.is_split ? blockIdx.y * p_.split_terms : 0; }
  __device__ __forceinline__ int end_term() const { return min(first_term() + p_.split_terms, p_.terms); }
  __device__ __forceinline__ unsigned a_at(int stage) const {
    return hopper::shared_address(&front_) + P.front_bytes() + stage * P.stage_bytes();
  }
  __device__ __forceinline__ unsigned b_at(int stage) const { return a_at(stage) + P.rows() * line_bytes; }

  // The two barriers between a group and the writers, and their threads.
  __device__ __forceinline__ static int has_room(int group) { return 1 + 2 * group; }
  __device__ __forceinline__ static int has_rows(int group) { return 2 + 2 * group; }
  static constexpr int both_sides = Pipeline::group_threads + writers;

  template <class LoaderFor>
  __device__ __forceinline__ void load(const LoaderFor& loader_for) const {
    Turn turn;
    bool has_b = false;
    for (unsigned number = blockIdx.x; number < tiles(); number += gridDim.x) {
      auto loader = loader_for(tile_at(number));
#pragma unroll 1
      for (int term = first_term(); term < end_term(); term += depth, turn.advance(given_.stages)) {
        Barrier& full = front_.is_full[turn.stage];
        has_b |= given_.keeps_b && turn.parity == 1;
        front_.is_empty[turn.stage].wait(turn.parity ^ 1);
        full.arrive_expecting(has_b ? P.rows() * line_bytes : P.stage_bytes());
        loader.copy_a(a_at(turn.stage), term, full);
        if (!has_b) loader.copy_b(b_at(turn.stage), term, full);
      }
    }
  }

  /// A tile, and its bias: a warp's lanes take turns at the pairs of columns.
  struct Start {
    Corner tile;
    uint32_t bias[(P.columns + 63) / 64];
  };

  __device__ __forceinline__ Start start_at(unsigned number) const {
    Start start{tile_at(min(number, tiles() - 1)), {}};
    if (p_.bias == nullptr || first_term() != 0) return start;
#pragma unroll
    for (int i = 0; i < P.columns; i += 64) {
      const int column = i + threadIdx.x % 32 * 2, at = column % gate_columns;
      const T* const first = static_cast<const T*>(p_.bias) + first_line<P>(p_, start.tile, column / gate_columns);
      if (column < P.columns && at * P.gates < p_.b.count - start.tile.left)
        start.bias[i / 64] = *reinterpret_cast<const uint32_t*>(first + at);
    }
    return start;
  }

  /// The matrix units are idle from one tile to the next, so the next start is fetched during the last product.
  __device__ __forceinline__ void multiply(int group) const {
    Turn turn;
    Start start = start_at(blockIdx.x);
    for (unsigned number = blockIdx.x; number < tiles(); number += gridDim.x) {
      const auto look_ahead = [&] { start = start_at(number + gridDim.x); };
      if (sums_rows && start.tile.left == 0) {
        make_rows<sums_rows>(group, start, turn, look_ahead);
      } else {
        make_rows<false>(group, start, turn, look_ahead);
      }
    }
  }

  template <bool SumsRows, class Meanwhile>
  __device__ __forceinline__ void make_rows(int group, const Start start, Turn& turn,
                                            const Meanwhile& meanwhile) const {
    const Corner tile = start.tile;
    Sums sums{};
    RowSums row_sums{};
    if (p_.bias != nullptr) start_from_bias(start, sums);
    add_terms<SumsRows>(group, turn, sums, row_sums, meanwhile);
    const int row = tile.top + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    if constexpr (P.is_split) {
      float* const part = p_.parts + blockIdx.y * p_.part_size;
      if constexpr (SumsRows) write_row_sums(row_sums, row, part + (p_.a.count * p_.b.count + 3) / 4 * 4);
      write_part(sums, row, tile.left + threadIdx.x % 4 * 2, part);
    } else {
      if constexpr (SumsRows) write_row_sums(row_sums, row, static_cast<Sum*>(p_.row_sums));
      put_down(group, sums);
    }
  }

  __device__ __forceinline__ void start_from_bias(const Start& start, Sums& sums) const {
#pragma unroll
    for (int column = 0; column < P.columns; column += 8) {
      const uint32_t word = __shfl_sync(~0U, start.bias[column / 64], column % 64 / 2 + threadIdx.x % 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.at[column / 2 + i] = bit_cast<cuda::Pack<T, 2>>(word)[i % 2];
    }
  }

  /// A stage is released one step late, so that the matrix units always have a batch queued. With a loop that might not
  /// run, the compiler would move the sums between registers, and so wait for each product.
  template <bool SumsRows, class Meanwhile>
  __device__ __forceinline__ void add_terms(int group, Turn& turn, Sums& sums, RowSums& row_sums,
                                            const Meanwhile& meanwhile) const {
    constexpr int a_step = P.a_along_lines ? 128 : 2, b_step = P.b_along_lines ? 128 : 2;  // 16 terms, in 16 bytes
    const uint64_t ones = hopper::describe_plain(hopper::shared_address(front_.ones));
    int term = first_term(), previous = -1;
    const auto release = [&] {
      if (previous >= 0 && threadIdx.x % 32 == 0) front_.is_empty[previous].arrive();
    };
    sums.settle();
    if constexpr (SumsRows) row_sums.settle();
#pragma unroll 1
    do {
      const uint64_t a = hopper::describe_boxes(a_at(turn.stage) + group * box_bytes);
      const uint64_t b = hopper::describe_boxes(b_at(turn.stage));
      front_.is_full[turn.stage].wait(turn.parity);
      hopper::begin_products();
#pragma unroll
      for (int i = 0; i < depth / 16; ++i) {
        sums.template multiply<T, P.a_along_lines, P.b_along_lines>(a + i * a_step, b + i * b_step);
        if constexpr (SumsRows) row_sums.multiply<T, P.a_along_lines, false>(a + i * a_step, ones);
      }
      hopper::end_products();
      hopper::wait_for_products<1>();
      release();
      previous = turn.stage;
      turn.advance(given_.stages);
    } while ((term += depth) < end_term());
    if constexpr (!P.is_split) meanwhile();  // a block that splits the terms has one tile
    hopper::wait_for_products<0>();
    release();
    sums.settle();
    if constexpr (SumsRows) row_sums.settle();
  }

  template <class Out>
  __device__ __forceinline__ void write_row_sums(const RowSums& sums, int row, Out* to) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (threadIdx.x % 4 == 0 && row + 8 * i < p_.a.count) to[row + 8 * i] = convert<Out>(sums.at[2 * i]);
    }
  }

  __device__ __forceinline__ void write_part(const Sums& sums, int row, int column, float* part) const {
#pragma unroll
    for (int i = 0; i < P.columns / 4; ++i) {
      const int r = row + i % 2 * 8, c = column + i / 2 * 8;
      if (r < p_.a.count && c < p_.b.count)
        cuda::store(part + r * p_.b.count + c, cuda::Pack<float, 2>{sums.at[2 * i], sums.at[2 * i + 1]});
    }
  }

  __device__ __forceinline__ void put_down(int group, const Sums& sums) const {
    T* const row = front_.finished[threadIdx.x / 32 * 16 + threadIdx.x % 16] + threadIdx.x % 32 / 16 * 8;
    hopper::meet(has_room(group), both_sides);
#pragma unroll
    for (int column = 0; column < P.columns; column += 16)
      hopper::write_square(row + column, sums.template square<T>(column));
    hopper::signal(has_rows(group), both_sides);
  }

  /// The writers take each group's rows in turn. A thread takes packs of 8 columns of each gate, as many at a time as
  /// its registers hold. What else the epilogue reads is fetched one batch ahead, even for rows not yet finished.
  template <class Store>
  __device__ __forceinline__ void write(const Store& store) const {
    constexpr int width = 8 * P.gates, row_packs = P.columns / width;
    constexpr int packs = (row_packs * group_rows + writers - 1) / writers;
    using Fetched = decltype(store.template fetch<width>(0, 0));
    constexpr int pack_bytes = 2 * sizeof(Fetched) + width * sizeof(T), room = 4 * (P.registers() - 44);
    constexpr int fitting = pack_bytes > room ? 1 : room / pack_bytes > 6 ? 6 : room / pack_bytes;
    constexpr int batches = (packs + fitting - 1) / fitting, batch = (packs + batches - 1) / batches;
    const unsigned writer = threadIdx.x - multipliers;
    const auto row = [&](int pack) -> int { return (writer + pack * writers) / row_packs; };
    const auto column = [&](int pack) -> int { return (writer + pack * writers) % row_packs * width; };
    const auto place = [&](Corner at, int pack) {
      return static_cast<unsigned>(at.top + row(pack)) * p_.b.count + at.left + column(pack);
    };
    const auto count = [&](Corner at, int pack) {
      return row(pack) < min(group_rows, p_.a.count - at.top) ? p_.b.count - at.left - column(pack) : 0;
    };
    const auto fetch = [&](Corner at, int first) {
      cuda::Pack<Held<Fetched>, 8> fetched;
#pragma unroll
      for (int i = 0; i < batch; ++i)
        fetched[i].set(store.template fetch<width>(place(at, first + i), count(at, first + i)));
      return fetched;
    };

    Moments<T, row_packs> moments;
    Corner at = tile_at(blockIdx.x);
    auto fetched = fetch(at, 0);
    for (int group = 0; group < P.groups; ++group) hopper::signal(has_room(group), both_sides);
    for (unsigned number = blockIdx.x; number < tiles(); number += gridDim.x) {
      const bool has_next = number + gridDim.x < tiles();
      const Corner next_tile = has_next ? tile_at(number + gridDim.x) : Corner{p_.a.count, 0};
#pragma unroll 1
      for (int turn = 0; turn < P.groups * batches; ++turn) {
        const int group = turn / batches, first = turn % batches * batch;
        const bool is_last = turn % batches == batches - 1;
        const Corner next = !is_last ? at : group + 1 < P.groups ? Corner{at.top + group_rows, at.left} : next_tile;
        const auto ahead = fetch(next, is_last ? 0 : first + batch);
        if (first == 0) hopper::meet(has_rows(group), both_sides);
        cuda::Pack<T, width> values[batch];
#pragma unroll
        for (int i = 0; i < batch; ++i)
          values[i] = pick_up(group * group_rows + min(row(first + i), group_rows - 1), column(first + i) / P.gates);
        if (is_last && has_next) hopper::signal(has_room(group), both_sides);
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          store.finish(place(at, first + i), count(at, first + i), values[i], fetched[i].get());
          if constexpr (P.takes_moments)
            moments.add(values[i], count(at, first + i) > 0, number == blockIdx.x && turn + i == 0);
        }
        fetched = ahead;
        at = next;
      }
    }
    if constexpr (P.takes_moments)
      moments.write(p_, blockIdx.x / across() * (writers / 32) + writer / 32, tile_at(blockIdx.x).left + column(0));
  }

  /// Eight finished columns of each gate, interleaved as a store takes them.
  __device__ __forceinline__ cuda::Pack<T, 8 * P.gates> pick_up(int row, int column) const {
    cuda::Pack<T, 8 * P.gates> values;
#pragma unroll
    for (int gate = 0; gate < P.gates; ++gate) {
      const cuda::Pack<T, 8> own = cuda::load<8>(front_.finished[row] + gate * gate_columns + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i * P.gates + gate] = own[i];
    }
    return values;
  }

  const PipelinedArguments& given_;
  const Arguments& p_;
  Front& front_;
};

template <class T, class Sum, Pipeline P, class Store>
__device__ __forceinline__ void multiply(const PipelinedArguments& given, const Store& store) {
  Block<T, Sum, P>(given).run(store, [&](Corner tile) { return MatrixLoader<P>{given, tile}; });
}

}  // namespace kiln::detail::product::pipelined
