// Lesson 14: y = x wᵀ in f16, for x [m, k] and w [n, k], as a linear layer has them. README.md explains each step.
#include "14_hopper/boxes.h"
#include "harness/steps.h"

namespace lesson {
namespace {

using namespace boxes;

/// Queues the products of 64 terms, for the boxes at these addresses in shared memory.
template <int Columns>
__device__ __forceinline__ void queue_products(hopper::Sums<Columns>& sums, unsigned x_box, unsigned w_boxes) {
  hopper::begin_products();
#pragma unroll
  for (int term = 0; term < side; term += 16) {
    sums.template multiply<Half, false, false>(hopper::describe_boxes(x_box + 2 * term),
                                               hopper::describe_boxes(w_boxes + 2 * term));
  }
  hopper::end_products();
}

// Step 1. One group makes 64 by 64 elements of y, and copies the boxes itself.
__global__ void __launch_bounds__(group_threads) by_hand(Matrix x, Matrix w, Half* y) {
  char *const x_box = first_box(), *const w_box = x_box + box_bytes;
  const int top = blockIdx.y * side, left = blockIdx.x * side;
  hopper::Sums<side> sums{};
  for (int term = 0; term < x.columns; term += side) {
    copy_by_hand(x_box, x, top, term);
    copy_by_hand(w_box, w, left, term);
    hopper::publish_shared();
    __syncthreads();
    queue_products(sums, hopper::shared_address(x_box), hopper::shared_address(w_box));
    hopper::wait_for_products<0>();
    __syncthreads();
  }
  write_sums(sums, y, x.rows, w.rows, top, left);
}

void run_by_hand(const Call& call) {
  const Matrix x = matrix_of(call.input(0)), w = matrix_of(call.input(1));
  const dim3 blocks(blocks_for(w.rows, side), blocks_for(x.rows, side));
  launch(call, by_hand, {blocks, group_threads, slack + 2 * box_bytes}, x, w, out<Half>(call));
}

using Run = void (*)(const Call&);

#ifdef __CUDACC__
struct Problem {
  kiln::detail::TensorMap x, w;
  Half* y;
  int m, n, k;
};

// Steps 2 and 3. One thread has the copy engine fill the boxes.
template <int Groups, int Columns>
__global__ void __launch_bounds__(Groups* group_threads) bulk_copies(const __grid_constant__ Problem p) {
  __shared__ hopper::Barrier is_full;
  const unsigned x_boxes = hopper::shared_address(first_box()), w_boxes = x_boxes + Groups * box_bytes;
  const int top = blockIdx.y * Groups * side, left = blockIdx.x * Columns;
  if (threadIdx.x == 0) is_full.start(1);
  hopper::publish_shared();
  hopper::Sums<Columns> sums{};
  for (int step = 0; step * side < p.k; ++step) {
    __syncthreads();
    if (threadIdx.x == 0) {
      is_full.arrive_expecting((Groups + Columns / side) * box_bytes);
      hopper::copy_box(x_boxes, p.x, top, step * side, is_full);
      hopper::copy_box(w_boxes, p.w, left, step * side, is_full);
    }
    is_full.wait(step % 2);
    queue_products(sums, x_boxes + threadIdx.x / group_threads * box_bytes, w_boxes);
    hopper::wait_for_products<0>();
  }
  write_sums(sums, p.y, p.m, p.n, top, left);
}

// Steps 4 and 5. Two groups multiply, and one more warp keeps a ring of stages full.
constexpr int tile_rows = 2 * side, tile_columns = 4 * side, stages = 4, stage_bytes = 6 * box_bytes;
constexpr int multiplying_warps = 8, ring_threads = 32 * (multiplying_warps + 1);

/// The first row and column of a tile. Tiles are counted down bands that are 8 high, from left to right.
__device__ __forceinline__ int2 corner_of(int tile, int down, int across) {
  const int band = tile / (8 * across) * 8, height = min(8, down - band), own = tile - band * across;
  return {(band + own % height) * tile_rows, own / height * tile_columns};
}

__global__ void __launch_bounds__(ring_threads) ring(const __grid_constant__ Problem p) {
  __shared__ hopper::Barrier is_full[stages], is_empty[stages];
  const unsigned first_stage = hopper::shared_address(first_box());
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int down = (p.m + tile_rows - 1) / tile_rows, across = (p.n + tile_columns - 1) / tile_columns;
  const int tiles = down * across;
  if (threadIdx.x < stages) {
    is_full[threadIdx.x].start(1);
    is_empty[threadIdx.x].start(multiplying_warps);
  }
  hopper::publish_shared();
  __syncthreads();

  unsigned step = 0;  // it counts on from one tile to the next
  if (warp == multiplying_warps) {
    for (int tile = blockIdx.x; tile < tiles && lane == 0; tile += gridDim.x) {
      const auto [top, left] = corner_of(tile, down, across);
      for (int term = 0; term < p.k; term += side, ++step) {
        const unsigned stage = step % stages, boxes = first_stage + stage * stage_bytes;
        is_empty[stage].wait((step / stages + 1) % 2);
        is_full[stage].arrive_expecting(stage_bytes);
        hopper::copy_box(boxes, p.x, top, term, is_full[stage]);
        hopper::copy_box(boxes + 2 * box_bytes, p.w, left, term, is_full[stage]);
      }
    }
    return;
  }
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    hopper::Sums<tile_columns> sums{};
    sums.settle();
    int term = 0;
    do {  // if the loop might not run, the compiler would move the sums about, and wait for each product to do so
      const unsigned stage = step % stages, boxes = first_stage + stage * stage_bytes;
      is_full[stage].wait(step / stages % 2);
      queue_products(sums, boxes + warp / 4 * box_bytes, boxes + 2 * box_bytes);
      hopper::wait_for_products<1>();
      if (term > 0 && lane == 0) is_empty[(step - 1) % stages].arrive();
      ++step;
    } while ((term += side) < p.k);
    hopper::wait_for_products<0>();
    if (lane == 0) is_empty[(step - 1) % stages].arrive();
    const auto [top, left] = corner_of(tile, down, across);
    write_sums(sums, p.y, p.m, p.n, top, left);
  }
}

/// Launches a kernel whose tiles have this size, and so copies that many rows of x and of w at a time.
void launch_with_maps(const Call& call, void (*kernel)(Problem), int rows, int columns, const LaunchShape& shape) {
  const Matrix x = matrix_of(call.input(0)), w = matrix_of(call.input(1));
  const auto map_of = [](const Matrix& matrix, int box_rows) {
    return kiln::detail::tensor_map(matrix.first, matrix.rows, matrix.columns, matrix.columns, box_rows);
  };
  const int bytes = static_cast<int>(shape.shared_bytes);
  kiln::cuda::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
                    "asking for more than 48 KiB of shared memory");
  launch(call, kernel, shape, Problem{map_of(x, rows), map_of(w, columns), out<Half>(call), x.rows, w.rows, x.columns});
}

template <int Groups, int Columns>
void run_bulk_copies(const Call& call) {
  const dim3 blocks(blocks_for(call.output().size(1), Columns), blocks_for(call.output().size(0), Groups * side));
  launch_with_maps(call, bulk_copies<Groups, Columns>, Groups * side, Columns,
                   {blocks, Groups * group_threads, slack + (Groups + Columns / side) * box_bytes});
}

template <bool Stays>
void run_ring(const Call& call) {
  const unsigned tiles = blocks_for(call.output().size(0), tile_rows) * blocks_for(call.output().size(1), tile_columns);
  const unsigned blocks = Stays ? std::min<unsigned>(tiles, multiprocessors(call)) : tiles;
  launch_with_maps(call, ring, tile_rows, tile_columns, {blocks, ring_threads, slack + stages * stage_bytes});
}

Run if_hopper(Run run) {
  cudaDeviceProp gpu{};
  return cudaGetDeviceProperties(&gpu, 0) == cudaSuccess && gpu.major == 9 ? run : nullptr;
}

const Run later_steps[] = {if_hopper(run_bulk_copies<1, side>), if_hopper(run_bulk_copies<2, tile_columns>),
                           if_hopper(run_ring<false>), if_hopper(run_ring<true>)};
#else
constexpr Run later_steps[4] = {};  // the simulator has no copy engine
#endif

Step step_of(const char* name, Run run) {
  return {.op = "linear",
          .name = name,
          .dtype = DType::f16,
          .accepts = has_aligned_rows,
          .run = run,
          .needs = "compute capability 9.0"};
}

const Steps steps = {step_of("1 wgmma", run_by_hand), step_of("2 bulk copies", later_steps[0]),
                     step_of("3 larger tiles", later_steps[1]), step_of("4 a ring and a loader", later_steps[2]),
                     step_of("5 blocks that stay", later_steps[3])};

}  // namespace
}  // namespace lesson
