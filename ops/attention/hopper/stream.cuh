#pragma once

#include "attention/hopper/arguments.h"
#include "kiln/detail/early_launch.cuh"
#include "matmul/gpu/hopper.cuh"

// How a block of attention gets its rows, and the products that it makes of them. The copy engine brings the block's
// own rows once, and keeps a ring of stages filled with tiles of the streamed ones. No warp is set aside for that,
// since it would take as many registers as the others: a thread refills each stage once all have left it.
namespace kiln::attention::hopper {

using namespace detail::hopper;

/// A block's head, and its number among that head's. A band of heads shares the L2 cache, and takes its blocks in step.
struct Share {
  unsigned batch, head, block;

  __device__ __forceinline__ explicit Share(const Arguments& given) {
    const unsigned band = blockIdx.x / (given.band * given.blocks_of_head) * given.band;
    const unsigned own = blockIdx.x - band * given.blocks_of_head, heads = min(given.band, given.all_heads - band);
    block = own / heads;
    batch = (band + own % heads) / given.heads;
    head = (band + own % heads) % given.heads;
  }
};

template <class Element>
__device__ __forceinline__ Element* row_in(const Strided& x, unsigned batch, unsigned head, int row) {
  return static_cast<Element*>(x.data) + batch * x.strides[0] + head * x.strides[1] + row * x.strides[2];
}

template <class T, Tiling P, bool OwnsKeys>
class Stream {
  static constexpr int group_rows = Tiling::group_rows, line_bytes = Tiling::line_bytes;
  static constexpr int warps = P.groups * Tiling::group_threads / 32;

  struct Shared {
    char own[P.groups][P.owned()][P.boxes()][group_rows * line_bytes];
    char streamed[P.stages][2][P.boxes()][P.rows * line_bytes];
    OfQueries of_queries[P.stages];
    Barrier has_own, is_full[P.stages], is_empty[P.stages];
    unsigned leavers[P.stages];
  };
  static_assert(sizeof(Shared) <= P.shared_bytes());

 public:
  /// A group's rows times a tile's, and a group's rows of a result.
  using Dots = Sums<P.rows>;
  using Rows = Sums<P.boxes() * Tiling::box_columns>;
  /// Dots that are rounded to be an operand.
  using Weights = cuda::Pack<cuda::Pack<uint32_t, 4>, P.rows / 16>;

  __device__ __forceinline__ Stream(const Arguments& given, const Share& share, int first)
      : given_(given),
        own_(OwnsKeys ? given.keys : given.queries),
        streamed_(OwnsKeys ? given.queries : given.keys),
        group_(P.groups == 1 ? 0 : __shfl_sync(~0U, threadIdx.x / Tiling::group_threads, 0)),
        batch_(share.batch),
        head_(share.head),
        key_head_(share.head / given.group),
        first_(first),
        begin_(max(first - own_.before, 0) / group_rows * group_rows),
        end_(end_for(first, P.groups * group_rows)) {
    if (threadIdx.x == 0) {
      shared().has_own.start(1);
      for (int stage = 0; stage < P.stages; ++stage) {
        shared().is_full[stage].start(1);
        shared().is_empty[stage].start(warps);
        shared().leavers[stage] = 0;
      }
      publish_shared();
      prefetch(own_.results[0]);
    }
    __syncthreads();
    cuda::wait_for_earlier_kernels();
    if (threadIdx.x == 0) {
      fetch_own();
      for (int stage = 0; stage < P.stages; ++stage) fetch(stage, begin_ + stage * P.rows);
    }
  }

  /// The upper (0) or the lower (1) of the two own rows of which a thread has sums.
  __device__ __forceinline__ int row(int half) const {
    return first_ + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  }
  __device__ __forceinline__ static constexpr int half_of(int place) { return place / 2 % 2; }

  /// In global memory, those of the tile that has this query.
  __device__ __forceinline__ OfQueries& of_queries_at(int query) const {
    const int64_t tiles = (given_.queries.length + group_rows - 1) / group_rows;
    return given_.of_queries[(batch_ * given_.heads + head_) * tiles + query / group_rows];
  }
  /// In shared memory, those of a stage.
  __device__ __forceinline__ static OfQueries& of_queries_in(int stage) { return shared().of_queries[stage]; }

  /// Calls `use(stage, start)` for each tile that the group's rows meet. It must wait for its products.
  template <class Use>
  __device__ __forceinline__ void for_each_tile(const Use& use) const {
    const int own_begin = own_first() - own_.before - P.rows, own_end = end_for(own_first(), group_rows);
    Turn turn;
    // A block that owns keys brings each tile's `OfQueries` one tile ahead, a number for each thread.
    const auto number_at = [&](int start) {
      return OwnsKeys && start < end_ ? reinterpret_cast<const float*>(&of_queries_at(start))[threadIdx.x] : 0.0F;
    };
    const auto post = [&](float number) {
      if constexpr (OwnsKeys) reinterpret_cast<float*>(&of_queries_in(turn.stage))[threadIdx.x] = number;
    };
    post(number_at(begin_));
    if constexpr (OwnsKeys) __syncthreads();
    shared().has_own.wait(0);
#pragma unroll 1
    for (int start = begin_; start < end_; start += P.rows) {
      const Turn now = turn;
      const float ahead = number_at(start + P.rows);
      shared().is_full[now.stage].wait(now.parity);
      if (P.groups == 1 || (start > own_begin && start < own_end)) use(now.stage, start);
      turn.advance(P.stages);
      post(ahead);
      refill(now, start + P.stages * P.rows);
    }
  }

  /// Queues the dot products of the rows of own tensor `which` with those of the streamed one.
  __device__ __forceinline__ void find_dots(Dots& dots, int which, int stage) const {
    const uint64_t a = describe_boxes(shared_address(shared().own[group_][which]));
    const uint64_t b = describe_boxes(shared_address(shared().streamed[stage][which]));
    const auto term = [](int i, int rows) { return (i / 64 * rows * line_bytes + i % 64 * 2) / 16; };
    begin_products();
    dots.template multiply<T, false, false, false>(a, b);
#pragma unroll
    for (int i = 16; i < P.size; i += 16)
      dots.template multiply<T, false, false>(a + term(i, group_rows), b + term(i, P.rows));
    end_products();
  }

  /// Sets to minus infinity the dots of rows that do not meet.
  __device__ __forceinline__ void hide(Dots& dots, int start) const {
    if (start >= own_first() + group_rows - 1 - own_.before && start + P.rows <= end_for(own_first(), 1)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = start + threadIdx.x % 4 * 2, lowest = row(half) - own_.before - own;
      const int end = min(streamed_.length, row(half) + 1 + own_.after) - own;
#pragma unroll
      for (int i = 0; i < P.rows / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column < lowest || column >= end) dots.at[i / 2 * 4 + 2 * half + i % 2] = -__int_as_float(0x7F800000);
      }
    }
  }

  __device__ __forceinline__ static Weights rounded(const Dots& dots) {
    Weights weights;
#pragma unroll
    for (int i = 0; i < P.rows / 16; ++i) weights[i] = dots.template square<T>(16 * i);
    return weights;
  }

  /// Queues the sum of the rows of streamed tensor `which`, so weighted.
  __device__ __forceinline__ void add_weighted(Rows& sums, const Weights& weights, int which, int stage) const {
    const uint64_t b = describe_boxes(shared_address(shared().streamed[stage][which]), P.rows);
    sums.settle();
    begin_products();
#pragma unroll
    for (int i = 0; i < P.rows / 16; ++i) sums.template multiply<T>(weights[i], b + i * line_bytes);
    end_products();
  }

  /// Writes a result, with a factor for each of the thread's rows. It passes through the place of an own tensor.
  __device__ __forceinline__ void write(int which, Rows& sums, float upper, float lower) const {
    auto& boxes = shared().own[group_][which];
    const int line = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16;
#pragma unroll
    for (int i = 0; i < P.size / 2; ++i) sums.at[i] *= half_of(i) == 0 ? upper : lower;
    meet(1 + group_, Tiling::group_threads);
#pragma unroll
    for (int column = 0; column < P.size; column += 16) {
      const int piece = column % 64 / 8 + threadIdx.x % 32 / 16;
      write_square(boxes[column / 64] + line * line_bytes + (piece ^ line % 8) * 16, sums.template square<T>(column));
    }
    publish_shared();
    meet(1 + group_, Tiling::group_threads);
    if (threadIdx.x % Tiling::group_threads != 0) return;
    for (int box = 0; box < P.boxes(); ++box)
      send_box(shared_address(boxes[box]), own_.results[which], batch_, head_, own_first(), box * 64);
    if (which == 1 || !OwnsKeys) wait_until_sent();
  }

 private:
  __device__ __forceinline__ static Shared& shared() {
    extern __shared__ __align__(1024) uint4 attention_tiles[];
    return *reinterpret_cast<Shared*>(attention_tiles);
  }

  __device__ __forceinline__ int own_first() const { return first_ + group_ * group_rows; }

  /// So many own rows, from this one on, meet no streamed row from the result on.
  __device__ __forceinline__ int end_for(int first, int count) const {
    return first < own_.length ? min(streamed_.length, first + count + own_.after) : 0;
  }

  __device__ __forceinline__ void fetch_own() const {
    Barrier& has_own = shared().has_own;
    has_own.arrive_expecting(P.groups * P.own_bytes());
#pragma unroll
    for (int i = 0; i < P.groups * P.owned() * P.boxes(); ++i) {
      const int group = i / P.boxes() / P.owned(), which = i / P.boxes() % P.owned(), box = i % P.boxes();
      copy_box(shared_address(shared().own[group][which][box]), own_.tensors[which], batch_,
               OwnsKeys ? key_head_ : head_, first_ + group * group_rows, box * 64, has_own);
    }
  }

  __device__ __forceinline__ void fetch(int stage, int start) const {
    if (start >= end_) return;
    Barrier& full = shared().is_full[stage];
    full.arrive_expecting(P.stage_bytes());
#pragma unroll
    for (int i = 0; i < 2 * P.boxes(); ++i) {
      const int which = i / P.boxes(), box = i % P.boxes();
      copy_box(shared_address(shared().streamed[stage][which][box]), streamed_.tensors[which], batch_,
               OwnsKeys ? head_ : key_head_, start, box * 64, full);
    }
  }

  /// Several groups must not wait for each other. So a count picks the last warp to leave the stage, and a barrier
  /// orders the others' reads before its copy.
  __device__ __forceinline__ void refill(Turn turn, int next) const {
    if constexpr (P.groups == 1) {
      __syncthreads();
      if (threadIdx.x == 0) fetch(turn.stage, next);
    } else if (threadIdx.x % 32 == 0 && next < end_) {
      shared().is_empty[turn.stage].arrive();
      if (atomicInc(&shared().leavers[turn.stage], warps - 1) == warps - 1) {
        shared().is_empty[turn.stage].wait(turn.parity);
        fetch(turn.stage, next);
      }
    }
    __syncwarp();
  }

  const Arguments& given_;
  const Side &own_, &streamed_;
  int group_;
  unsigned batch_, head_, key_head_;
  int first_;        // of the block's own rows
  int begin_, end_;  // of the streamed rows that they meet
};

}  // namespace kiln::attention::hopper
