#pragma once

#include "matmul/gpu/pipelined_product.cuh"

// A product in 16 bits for compute capability 9.0, whose epilogue reads several columns of a row together, as a norm or
// a rotation does. Only NVRTC compiles it.
//
// A block makes one tile of c with the stages of pipelined_product.cuh, and then *holds* it in their place. All its
// threads run the epilogue on that. A wide tile takes every register, so there are no writers, and no warp only loads:
// the first thread refills each stage once all groups have left it.
namespace kiln::detail::product::holding {

using hopper::Barrier;
using hopper::Turn;
using pipelined::Corner;
using pipelined::front_and_stages;

/// What the store is given: the tile, its corner in c, c's rows, and 32 bytes of shared memory for each thread.
template <class T, Holding H>
struct Held {
  static constexpr int rows = H.rows(), columns = H.columns(), pitch = H.pitch(), threads = H.threads();

  int top, left, all_rows;

  __device__ __forceinline__ static T* values() { return reinterpret_cast<T*>(front_and_stages + H.front_bytes / 16); }
  __device__ __forceinline__ static void* table() { return values() + rows * pitch; }
};

template <class T, Holding H>
class Block {
  static constexpr int depth = Pipeline::depth, line_bytes = Pipeline::line_bytes;

  using Sums = hopper::Sums<H.group_columns>;
  using Front = pipelined::Ring;

 public:
  __device__ __forceinline__ explicit Block(const PipelinedArguments& arguments)
      : given_(arguments),
        p_(arguments.product),
        front_(*reinterpret_cast<Front*>(front_and_stages)),
        tile_(pipelined::corner_of<H.blocks * H.rows(), H.columns()>(arguments, blockIdx.x / H.blocks)),
        group_(__shfl_sync(~0U, threadIdx.x / Pipeline::group_threads, 0)) {
    tile_.top += blockIdx.x % H.blocks * H.rows();
  }

  template <class Store>
  __device__ __forceinline__ void run(const Store& store) const {
    front_.start(given_, H.blocks * H.threads() / 32);
    if constexpr (H.blocks > 1) hopper::meet_cluster();
    cuda::wait_for_earlier_kernels();
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < given_.stages; ++stage) fetch(stage, stage * depth);
    }

    Sums sums{};
    if (p_.bias != nullptr) start_from_bias(sums);
    add_terms(sums);
    __syncthreads();  // no group reads a stage any more
    put_down(sums);
    __syncthreads();
    store.finish(Held<T, H>{tile_.top, tile_.left, p_.a.count});
  }

 private:
  __device__ __forceinline__ int first_row() const { return group_ / H.across * Pipeline::group_rows; }
  __device__ __forceinline__ int first_column() const { return group_ % H.across * H.group_columns; }
  __device__ __forceinline__ unsigned a_at(int stage) const {
    return hopper::shared_address(&front_) + H.front_bytes + stage * H.stage_bytes();
  }
  __device__ __forceinline__ unsigned b_at(int stage) const { return a_at(stage) + H.rows() * line_bytes; }

  /// The copy engine is slow to fill a box that lies outside b, so those are left out. No result is read from them.
  __device__ __forceinline__ void fetch(int stage, int term) const {
    constexpr int box = H.box_columns();
    const int boxes = (min(H.columns(), p_.b.count - tile_.left) + box - 1) / box;
    const int half = blockIdx.x % H.blocks * (box / 2);
    Barrier& full = front_.is_full[stage];
    full.arrive_expecting((H.rows() + boxes * box) * line_bytes);
    hopper::copy_box(a_at(stage), given_.a, tile_.top, term, full);
#pragma unroll
    for (int i = 0; i < H.columns() / box; ++i) {
      const int line = tile_.left + i * box, row = half + (H.b_along_lines ? term : line);
      const int column = H.b_along_lines ? line : term;
      const unsigned to = b_at(stage) + (i * box + half) * line_bytes;
      if (i >= boxes) break;
      H.blocks == 1 ? hopper::copy_box(to, given_.b, row, column, full)
                    : hopper::copy_box_to_both(to, given_.b, row, column, full);
    }
  }

  __device__ __forceinline__ void start_from_bias(Sums& sums) const {
    const int own = tile_.left + first_column() + threadIdx.x % 4 * 2;
#pragma unroll
    for (int column = 0; column < H.group_columns; column += 8) {
      const auto pair = cuda::load<2>(static_cast<const T*>(p_.bias) + min(own + column, p_.b.count - 2));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.at[column / 2 + i] = pair[i % 2];
    }
  }

  /// As in pipelined_product.cuh, a stage is released one step late.
  __device__ __forceinline__ void add_terms(Sums& sums) const {
    constexpr int b_step = H.b_along_lines ? 128 : 2;
    Turn turn, previous;
    int term = 0;
    sums.settle();
#pragma unroll 1
    do {
      const uint64_t a = hopper::describe_boxes(a_at(turn.stage) + first_row() * line_bytes);
      const uint64_t b = hopper::describe_boxes(b_at(turn.stage) + first_column() * line_bytes);
      front_.is_full[turn.stage].wait(turn.parity);
      hopper::begin_products();
#pragma unroll
      for (int i = 0; i < depth / 16; ++i) sums.template multiply<T, false, H.b_along_lines>(a + i * 2, b + i * b_step);
      hopper::end_products();
      hopper::wait_for_products<1>();
      if (term > 0) refill(previous, term + (given_.stages - 1) * depth);
      previous = turn;
      turn.advance(given_.stages);
    } while ((term += depth) < p_.terms);
    hopper::wait_for_products<0>();
    sums.settle();
  }

  /// A block waits for all arrivals at its barriers, so none comes after it has ended.
  __device__ __forceinline__ void refill(Turn turn, int term) const {
    if (term >= p_.terms) return;
    Barrier& is_empty = front_.is_empty[turn.stage];
    if (threadIdx.x % 32 < H.blocks) H.blocks == 1 ? is_empty.arrive() : is_empty.arrive_in(threadIdx.x % 32);
    if (threadIdx.x == 0) {
      is_empty.wait(turn.parity);
      fetch(turn.stage, term);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void put_down(const Sums& sums) const {
    const int row = first_row() + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16;
    T* const first = Held<T, H>::values() + row * H.pitch() + first_column() + threadIdx.x % 32 / 16 * 8;
#pragma unroll
    for (int column = 0; column < H.group_columns; column += 16)
      hopper::write_square(first + column, sums.template square<T>(column));
  }

  const PipelinedArguments& given_;
  const Arguments& p_;
  Front& front_;
  Corner tile_;
  int group_;
};

template <class T, Holding H, class Store>
__device__ __forceinline__ void multiply(const PipelinedArguments& given, const Store& store) {
  Block<T, H>(given).run(store);
}

}  // namespace kiln::detail::product::holding
