// A radix sort: each pass orders the keys by eight more bits of their rows, and keeps the order of equal ones. A block
// takes a stretch of the keys. One launch counts each block's digits, and the next moves each key to its place, which
// is the number of keys with a lesser digit, plus those with the same digit that stand before it.
#include "index/sorted_index.h"
#include "kiln/detail/early_launch.cuh"

namespace kiln::detail {
namespace {

constexpr int digit_bits = 8, digits = 1 << digit_bits;
constexpr int radix_warps = 16, radix_threads = radix_warps * cuda::warp_size;
/// A block takes a tile at a time, in which each warp has a run of keys, and each thread a few.
constexpr int thread_keys = 4, radix_tile = thread_keys * radix_threads;
/// Every block reads the counts of all, so there are no more than this.
constexpr int most_radix_blocks = 256;

struct RadixPass {
  IndexKeys maker;
  const int64_t* from;  ///< Null in the first pass, which makes the keys.
  int64_t* to;
  unsigned* of_block;  ///< [blocks, digits]
  int64_t stretch;
  int lowest_bit;

  __device__ __forceinline__ int64_t begin() const { return blockIdx.x * stretch; }
  __device__ __forceinline__ int64_t end() const { return min(begin() + stretch, maker.sorted.entries); }
  __device__ __forceinline__ unsigned digit_of(int64_t key) const {
    return static_cast<unsigned>(key >> lowest_bit) % digits;
  }

  /// The thread's keys in the tile at `start`, which lie a warp apart. Those past the end are -1.
  __device__ __forceinline__ void load(int64_t start, int64_t (&keys)[thread_keys]) const {
    const unsigned lane = threadIdx.x % cuda::warp_size;
    const int64_t first = start + (threadIdx.x - lane) * thread_keys + lane, last = maker.sorted.entries - 1;
#pragma unroll
    for (int i = 0; i < thread_keys; ++i) {
      const int64_t at = min(first + i * cuda::warp_size, last);
      keys[i] = from != nullptr ? from[at] : maker.index[at];
    }
#pragma unroll
    for (int i = 0; i < thread_keys; ++i) {
      const int64_t at = first + i * cuda::warp_size;
      keys[i] = at > last ? -1 : from != nullptr ? keys[i] : maker.key_of(at, keys[i]);
    }
  }
};

__global__ void __launch_bounds__(radix_threads) count_digits_kernel(const __grid_constant__ RadixPass pass) {
  cuda::wait_for_earlier_kernels();
  __shared__ unsigned counts[digits];
  if (threadIdx.x < digits) counts[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll 1
  for (int64_t start = pass.begin(); start < pass.end(); start += radix_tile) {
    int64_t keys[thread_keys];
    pass.load(start, keys);
#pragma unroll
    for (const int64_t key : keys) {
      if (key >= 0) atomicAdd(counts + pass.digit_of(key), 1U);
    }
  }
  __syncthreads();
  if (threadIdx.x < digits) pass.of_block[blockIdx.x * digits + threadIdx.x] = counts[threadIdx.x];
}

/// The sum of the values of the threads before this one. The whole block must call it.
__device__ __forceinline__ unsigned sum_before_thread(unsigned value) {
  __shared__ unsigned of_warp[radix_warps];
  const unsigned lane = threadIdx.x % cuda::warp_size, warp = threadIdx.x / cuda::warp_size;
  unsigned through = value;
#pragma unroll
  for (unsigned distance = 1; distance < cuda::warp_size; distance *= 2) {
    const unsigned earlier = __shfl_up_sync(0xFFFFFFFFU, through, distance);
    if (lane >= distance) through += earlier;
  }
  if (lane == cuda::warp_size - 1) of_warp[warp] = through;
  __syncthreads();
  return through - value + cuda::warp_reduce(lane < warp ? of_warp[lane] : 0U);
}

/// Adds 32 keys to their warp's `counts`, and gives the number with the same digit that came before this one.
__device__ __forceinline__ unsigned rank_in_warp(bool exists, unsigned digit, unsigned* counts) {
  unsigned alike = __ballot_sync(0xFFFFFFFFU, exists);
#pragma unroll
  for (int bit = 0; bit < digit_bits; ++bit) {
    const bool is_set = (digit >> bit & 1U) != 0;
    alike &= __ballot_sync(0xFFFFFFFFU, is_set) ^ (is_set ? 0U : ~0U);
  }
  __syncwarp();
  const unsigned earlier = counts[digit], before = __popc(alike & ((1U << threadIdx.x % cuda::warp_size) - 1));
  __syncwarp();
  if (exists && before == 0) counts[digit] = earlier + __popc(alike);
  return earlier + before;
}

/// Thread d also looks after digit d. A grid of one block has one tile, and needs no counts from an earlier launch.
__global__ void __launch_bounds__(radix_threads) move_keys_kernel(const __grid_constant__ RadixPass pass) {
  cuda::wait_for_earlier_kernels();
  __shared__ unsigned of_warp[radix_warps][digits], of_tile[digits];
  const bool has_digit = threadIdx.x < digits;
  unsigned* own = of_warp[threadIdx.x / cuda::warp_size];
  unsigned total = 0, place = 0;
  if (gridDim.x > 1 && has_digit) {
#pragma unroll 1
    for (unsigned first = 0; first < gridDim.x; first += 32) {
#pragma unroll
      for (unsigned block = first; block != first + 32; ++block) {
        const unsigned count = block < gridDim.x ? pass.of_block[block * digits + threadIdx.x] : 0;
        total += count;
        place += block < blockIdx.x ? count : 0;
      }
    }
  }
#pragma unroll 1
  for (int64_t start = pass.begin(); start < pass.end(); start += radix_tile) {
    int64_t keys[thread_keys];
    unsigned ranks[thread_keys], count = 0;
    pass.load(start, keys);
    __syncwarp();
    for (unsigned digit = threadIdx.x % cuda::warp_size; digit < digits; digit += cuda::warp_size) own[digit] = 0;
#pragma unroll
    for (int i = 0; i < thread_keys; ++i) ranks[i] = rank_in_warp(keys[i] >= 0, pass.digit_of(keys[i]), own);
    __syncthreads();
    for (int warp = 0; has_digit && warp < radix_warps; ++warp) {
      const unsigned in_warp = of_warp[warp][threadIdx.x];
      of_warp[warp][threadIdx.x] = count;
      count += in_warp;
    }
    if (start == pass.begin()) place += sum_before_thread(gridDim.x > 1 ? total : count);
    if (has_digit) of_tile[threadIdx.x] = place;
    place += count;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < thread_keys; ++i) {
      const unsigned digit = pass.digit_of(keys[i]);
      if (keys[i] >= 0) pass.to[of_tile[digit] + own[digit] + ranks[i]] = keys[i];
    }
  }
}

/// A thread searches for one bucket's start. It cuts its range in eight at a time, since loads that depend on each
/// other cost far more than those that do not.
__global__ void __launch_bounds__(digits) find_starts_kernel(SortedIndex sorted, int64_t* starts) {
  cuda::wait_for_earlier_kernels();
  const int64_t bucket = cuda::thread_index(), row = bucket << sorted.bucket_bits;
  if (bucket > sorted.buckets) return;
  int64_t lesser = 0;  // keys that are known to come before the bucket
#pragma unroll 1
  for (int64_t step = int64_t{1} << (sorted.entry_bits - 1) / 3 * 3; step > 0 && sorted.entries > 0; step /= 8) {
    int parts = 0;
#pragma unroll
    for (int i = 1; i < 8; ++i) parts += sorted.row_at(min(lesser + i * step, sorted.entries) - 1) < row ? 1 : 0;
    lesser = min(lesser + parts * step, sorted.entries);
  }
  starts[bucket] = lesser;
}

/// A second list of keys, and the blocks' counts.
size_t radix_scratch(const Call& call) {
  return call.input(0).numel() * sizeof(int64_t) + most_radix_blocks * digits * sizeof(unsigned);
}

void sort_by_digits(const Call& call) {
  const IndexKeys key_of(call);
  SortedIndex sorted = key_of.sorted;
  int64_t *keys = call.out<int64_t>(), *spare = call.scratch<int64_t>();
  const int64_t stretch = radix_tile * std::max<int64_t>(ceil_div(sorted.entries, radix_tile * most_radix_blocks), 1);
  const cuda::LaunchShape shape{cuda::blocks_for(sorted.entries, stretch), radix_threads};
  RadixPass pass{key_of,  nullptr,          nullptr, reinterpret_cast<unsigned*>(spare + sorted.entries),
                 stretch, sorted.entry_bits};
  for (int left = std::max(ceil_div(sorted.row_bits(), digit_bits), 1); left > 0; --left) {
    pass.to = left % 2 == 1 ? keys : spare;
    if (shape.blocks.x > 1) cuda::launch_early(call, count_digits_kernel, shape, pass);
    cuda::launch_early(call, move_keys_kernel, shape, pass);
    pass.from = pass.to;
    pass.lowest_bit += digit_bits;
  }
  sorted.keys = keys;
  cuda::launch_early(call, find_starts_kernel, {cuda::blocks_for(sorted.buckets + 1, digits), digits}, sorted,
                     keys + sorted.entries);
}

const Kernel& sort_index_cuda = add_kernel("sort_index", {.name = "radix",
                                                          .device = DeviceType::cuda,
                                                          .scratch = radix_scratch,
                                                          .run = sort_by_digits,
                                                          .may_overlap = true,
                                                          .may_fuse = true});

}  // namespace
}  // namespace kiln::detail
