// A radix sort: each pass orders the keys by eight more bits of their rows, and keeps the order of equal ones. A warp
// takes a stretch of the keys. One launch counts each block's digits, and the next moves each key to its place, which
// is the number of keys with a lesser digit, plus those with the same digit that stand before it.
#include "index/sorted_index.h"
#include "kiln/detail/early_launch.cuh"

namespace kiln::detail {
namespace {

constexpr int digit_bits = 8, digits = 1 << digit_bits;
constexpr int radix_warps = 16, radix_threads = radix_warps * cuda::warp_size;
constexpr int keys_in_flight = 4;
/// Every block reads the counts of all, so there are no more than this.
constexpr int most_radix_blocks = 256;

using WarpCounts = unsigned[radix_warps][digits];

struct RadixPass {
  IndexKeys key_of;
  const int64_t* from;  ///< Null in the first pass, which makes the keys.
  int64_t* to;
  unsigned* of_block;  ///< [blocks, digits]
  int64_t stretch;
  int lowest_bit;

  /// Calls body(key, digit) with the warp's keys, 32 at a time and in order. Lanes past the end get the key -1.
  template <class Body>
  __device__ __forceinline__ void for_each_key(Body body) const {
    const int64_t begin = cuda::thread_index() / cuda::warp_size * stretch;
    const int64_t end = min(begin + stretch, key_of.sorted.entries);
    for (int64_t first = begin; first < end; first += keys_in_flight * cuda::warp_size) {
      int64_t keys[keys_in_flight];
#pragma unroll
      for (int i = 0; i < keys_in_flight; ++i) {
        const int64_t at = first + i * cuda::warp_size + threadIdx.x % cuda::warp_size;
        keys[i] = at >= end ? -1 : from != nullptr ? from[at] : key_of(at);
      }
#pragma unroll
      for (const int64_t key : keys) body(key, static_cast<unsigned>(key >> lowest_bit) % digits);
    }
  }
};

/// Counts each warp's digits. Thread d then gets the block's count of digit d. The whole block must call it.
__device__ __forceinline__ unsigned count_digits(const RadixPass& pass, WarpCounts& of_warp) {
  unsigned* own = of_warp[threadIdx.x / cuda::warp_size];
  for (unsigned digit = threadIdx.x % cuda::warp_size; digit < digits; digit += cuda::warp_size) own[digit] = 0;
  __syncwarp();
  pass.for_each_key([&](int64_t key, unsigned digit) {
    if (key >= 0) atomicAdd(own + digit, 1U);
  });
  __syncthreads();
  unsigned count = 0;
  for (int warp = 0; threadIdx.x < digits && warp < radix_warps; ++warp) count += of_warp[warp][threadIdx.x];
  return count;
}

__global__ void __launch_bounds__(radix_threads) count_digits_kernel(const __grid_constant__ RadixPass pass) {
  cuda::wait_for_earlier_kernels();
  __shared__ WarpCounts of_warp;
  const unsigned count = count_digits(pass, of_warp);
  if (threadIdx.x < digits) pass.of_block[blockIdx.x * digits + threadIdx.x] = count;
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

__global__ void __launch_bounds__(radix_threads) move_keys_kernel(const __grid_constant__ RadixPass pass) {
  cuda::wait_for_earlier_kernels();
  __shared__ WarpCounts of_warp;  // first the counts, and then where the next key with each digit goes
  unsigned total = count_digits(pass, of_warp), place = 0;
  if (gridDim.x > 1 && threadIdx.x < digits) {
    total = 0;
#pragma unroll 16
    for (unsigned block = 0; block < gridDim.x; ++block) {
      const unsigned count = pass.of_block[block * digits + threadIdx.x];
      total += count;
      place += block < blockIdx.x ? count : 0;
    }
  }
  place += sum_before_thread(total);
  for (int warp = 0; threadIdx.x < digits && warp < radix_warps; ++warp) {
    const unsigned count = of_warp[warp][threadIdx.x];
    of_warp[warp][threadIdx.x] = place;
    place += count;
  }
  __syncthreads();

  unsigned* next = of_warp[threadIdx.x / cuda::warp_size];
  const unsigned lanes_before = (1U << threadIdx.x % cuda::warp_size) - 1;
  pass.for_each_key([&](int64_t key, unsigned digit) {
    unsigned alike = __ballot_sync(0xFFFFFFFFU, key >= 0);
#pragma unroll
    for (int bit = 0; bit < digit_bits; ++bit) {
      const bool is_set = (digit >> bit & 1U) != 0;
      alike &= __ballot_sync(0xFFFFFFFFU, is_set) ^ (is_set ? 0U : ~0U);
    }
    const unsigned first = next[digit], before = __popc(alike & lanes_before);
    __syncwarp();
    if (key >= 0) pass.to[first + before] = key;
    if (key >= 0 && before == 0) next[digit] = first + __popc(alike);
    __syncwarp();
  });
}

__global__ void __launch_bounds__(digits) find_starts_kernel(SortedIndex sorted, int64_t* starts) {
  cuda::wait_for_earlier_kernels();
  const int64_t bucket = cuda::thread_index();
  if (bucket <= sorted.buckets) starts[bucket] = sorted.bisect(bucket << sorted.bucket_bits, 0, sorted.entries);
}

/// A second list of keys, and the blocks' counts.
size_t radix_scratch(const Call& call) {
  return call.input(0).numel() * sizeof(int64_t) + most_radix_blocks * digits * sizeof(unsigned);
}

void sort_by_digits(const Call& call) {
  const IndexKeys key_of(call);
  SortedIndex sorted = key_of.sorted;
  int64_t *keys = call.out<int64_t>(), *spare = call.scratch<int64_t>();
  constexpr int64_t unit = keys_in_flight * cuda::warp_size;
  const int64_t stretch = unit * std::max<int64_t>(ceil_div(sorted.entries, unit * radix_warps * most_radix_blocks), 1);
  const cuda::LaunchShape shape{cuda::blocks_for(sorted.entries, stretch * radix_warps), radix_threads};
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
                                                          .may_overlap = true});

}  // namespace
}  // namespace kiln::detail
