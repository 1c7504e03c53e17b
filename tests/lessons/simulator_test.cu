// The simulator's counts against patterns worked by hand, its warp functions, and its reports.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <gtest/gtest.h>

#include <numeric>

#include "simulator/simulator.h"

namespace simulator {
namespace {

constexpr int size = 2048;
constexpr unsigned all = 0xFFFFFFFF;

class Simulator : public testing::Test {
 protected:
  Simulator() { std::iota(x, x + size, 0.0F); }

  /// Launches a kernel of `x`, `y` and one number.
  Counts run(void (*kernel)(const float*, float*, int), const Grid& grid, int number = 0, unsigned block_order = 0) {
    Counts counts;
    configure({{{"x", x, sizeof(x)}, {"y", y, sizeof(y)}}, &counts, block_order});
    launch(kernel, grid, x, y, number);
    return counts;
  }

  std::string fault(void (*kernel)(const float*, float*, int), const Grid& grid, int number = 0) {
    try {
      run(kernel, grid, number);
    } catch (const Fault& fault) {
      return fault.what();
    }
    return "none";
  }

  alignas(128) float x[size];
  alignas(128) float y[size] = {};
};

__global__ void gather(const float* x, float* y, int stride) { y[threadIdx.x] = x[threadIdx.x * stride]; }
__global__ void shift(const float* x, float* y, int offset) { y[threadIdx.x] = (x + offset)[threadIdx.x]; }

TEST_F(Simulator, CountsTheSectorsOfEachRequest) {
  for (const auto& [stride, sectors] : {std::pair{0, 1}, {1, 4}, {2, 8}, {8, 32}, {33, 32}}) {
    const Counts counts = run(gather, {1, 32}, stride);
    EXPECT_EQ(counts.loads.requests, 1);
    EXPECT_EQ(counts.loads.sectors, sectors) << "stride " << stride;
    EXPECT_EQ(counts.stores.requests, 1);
    EXPECT_EQ(counts.bytes_moved(), 32 * (sectors + 4));
  }
  EXPECT_EQ(run(shift, {1, 32}, 1).loads.sectors, 5);
  const Counts ragged = run(shift, {3, 41});  // a whole warp, and one of 9 lanes
  EXPECT_EQ(ragged.loads.requests, 3 * 2);
  EXPECT_EQ(ragged.loads.sectors, 3 * (4 + 2));
}

__device__ float4 doubled(float4 v) { return make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w); }

__global__ void vectors(const float* x, float* y, int form) {
  const auto* from = reinterpret_cast<const float4*>(x) + threadIdx.x;
  auto* to = reinterpret_cast<float4*>(y) + threadIdx.x;
  if (form == 0) *to = *from;
  if (form == 1) *to = doubled(*from);
  if (form == 2) {
    const float4 v = *from;
    *to = {v.w, v.z, v.y, v.x};
  }
}

__global__ void halves(const float* x, float* y, int) {
  const float value = __half2float(reinterpret_cast<const __half*>(x)[threadIdx.x]);
  reinterpret_cast<__nv_bfloat16*>(y)[threadIdx.x] = __float2bfloat16(value);
}

TEST_F(Simulator, CountsAVectorOrAHalfAsOneAccess) {
  for (const int form : {0, 1, 2}) {
    const Counts counts = run(vectors, {1, 32}, form);
    for (const GlobalTraffic& traffic : {counts.loads, counts.stores}) {
      EXPECT_EQ(traffic.requests, 1) << "form " << form;
      EXPECT_EQ(traffic.sectors, 16) << "form " << form;
    }
  }
  const Counts counts = run(halves, {1, 32});
  EXPECT_EQ(counts.loads.sectors, 2);
  EXPECT_EQ(counts.stores.sectors, 2);
}

__global__ void diverge(const float* x, float* y, int) {
  float sum = 0;
  for (unsigned i = threadIdx.x; i < 72; i += 32) sum += x[i];
  if (threadIdx.x % 2 == 0) {
    y[threadIdx.x] += sum;
  } else {
    y[threadIdx.x] = -sum;
  }
}

TEST_F(Simulator, CountsEachRoundOfALoopAndEachSideOfABranch) {
  const Counts counts = run(diverge, {1, 32});
  EXPECT_EQ(counts.loads.requests, 3 + 1);
  EXPECT_EQ(counts.loads.sectors, 4 + 4 + 1 + 4);
  EXPECT_EQ(counts.stores.requests, 2);
  EXPECT_EQ(counts.stores.sectors, 8);
}

template <class T>
__global__ void read_shared(const float*, float* y, int stride) {
  __shared__ T tile[32 * 33];
  const T value = tile[threadIdx.x * stride];
  memcpy(&y[threadIdx.x], &value, sizeof(float));
}

TEST_F(Simulator, CountsBankConflicts) {
  const struct {
    void (*kernel)(const float*, float*, int);
    int stride, passes, conflicts;
  } cases[] = {
      {read_shared<float>, 0, 1, 0},    {read_shared<float>, 1, 1, 0},  {read_shared<float>, 2, 2, 1},
      {read_shared<float>, 32, 32, 31}, {read_shared<float>, 33, 1, 0}, {read_shared<float2>, 0, 1, 0},
      {read_shared<float2>, 1, 2, 0},   {read_shared<float2>, 2, 4, 2}, {read_shared<float4>, 0, 2, 0},
      {read_shared<float4>, 1, 4, 0},   {read_shared<float4>, 2, 8, 4}, {read_shared<float4>, 8, 32, 28},
  };
  for (const auto& each : cases) {
    const SharedTraffic traffic = run(each.kernel, {1, 32}, each.stride).shared_loads;
    EXPECT_EQ(traffic.requests, 1) << "case " << &each - cases;
    EXPECT_EQ(traffic.passes, each.passes) << "case " << &each - cases;
    EXPECT_EQ(traffic.conflicts, each.conflicts) << "case " << &each - cases;
  }
}

__global__ void transpose(const float* x, float* y, int pitch) {
  float* const tile = dynamic_shared<float>();
  const unsigned block = blockIdx.z * 1024;
  tile[threadIdx.x * pitch + threadIdx.y] = x[block + threadIdx.y * 32 + threadIdx.x];
  __syncthreads();
  y[block + threadIdx.y * 32 + threadIdx.x] = tile[threadIdx.y * pitch + threadIdx.x];
}

TEST_F(Simulator, TransposesThroughDynamicSharedMemory) {
  const Grid grid = {{1, 1, 2}, {32, 32}, sizeof(float[32][33])};
  EXPECT_EQ(run(transpose, grid, 33).bank_conflicts(), 0);
  const Counts counts = run(transpose, grid, 32);
  EXPECT_EQ(counts.shared_stores.conflicts, 2 * 32 * 31);
  EXPECT_EQ(counts.shared_loads.conflicts, 0);
  EXPECT_EQ(counts.barriers, 2);
  EXPECT_EQ(y[1024 + 3 * 32 + 5], 1024 + 5 * 32 + 3);
}

__global__ void shuffles(const float* x, float* y, int) {
  const unsigned i = threadIdx.x;
  y[i] = __shfl_down_sync(all, x[i], 3, 8);
  y[64 + i] = __shfl_up_sync(all, x[i], 1);
  y[128 + i] = __shfl_xor_sync(all, x[i], 5);
  y[192 + i] = __shfl_sync(all, x[i], 2, 16);
  y[256 + i] = __popc(__ballot_sync(all, i % 4 == 0)) + 100 * __syncthreads_count(i < 40);
}

TEST_F(Simulator, ShufflesAndVotes) {
  EXPECT_EQ(run(shuffles, {1, 64}).shuffles, 2 * 4);
  for (int i = 0; i < 64; ++i) {
    EXPECT_EQ(y[i], i % 8 < 5 ? i + 3 : i);
    EXPECT_EQ(y[64 + i], i % 32 > 0 ? i - 1 : i);
    EXPECT_EQ(y[128 + i], i ^ 5);
    EXPECT_EQ(y[192 + i], i / 16 * 16 + 2);
    EXPECT_EQ(y[256 + i], 4008);
  }
}

__global__ void add_up(const float*, float* y, int) {
  __shared__ float sum;
  if (threadIdx.x == 0) sum = 0;
  __syncthreads();
  atomicAdd(&sum, blockIdx.x == 0 ? 0x1p23F : 0.25F);
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(y, sum);
}

TEST_F(Simulator, CountsAtomicsWhoseOrderMatters) {
  EXPECT_EQ(run(add_up, {100, 2}).atomics, 300);
  EXPECT_EQ(y[0], 0x1p24F);  // block 0 came first, so each later half was rounded away
  y[0] = 0;
  run(add_up, {100, 2}, 0, 1);
  EXPECT_GT(y[0], 0x1p24F);
}

__global__ void overrun_shared(const float*, float*, int offset) {
  __shared__ float first[32], second[32];
  second[threadIdx.x] = 0;
  first[static_cast<int>(threadIdx.x) + offset] = second[threadIdx.x];
  second[threadIdx.x] = first[static_cast<int>(threadIdx.x) + offset];
}

__global__ void misalign(const float* x, float* y, int offset) {
  *reinterpret_cast<float4*>(y) = *reinterpret_cast<const float4*>(x + offset);
}

TEST_F(Simulator, ReportsStrayAccesses) {
  EXPECT_EQ(fault(shift, {1, 32}, -1),
            "out of bounds in shift: thread (0, 0, 0) of block (0, 0, 0) reads 4 bytes at byte -4 of x, which has 8192 "
            "bytes");
  EXPECT_EQ(fault(overrun_shared, {1, 32}, 1),
            "out of bounds in overrun_shared: thread (31, 0, 0) of block (0, 0, 0) writes 4 bytes at byte 128 of "
            "shared `first`, which has 128 bytes");
  EXPECT_EQ(fault(overrun_shared, {1, 32}, 0), "none");
  EXPECT_EQ(fault(misalign, {1, 1}, 2),
            "misaligned access in misalign: thread (0, 0, 0) of block (0, 0, 0) reads 16 bytes at byte 8 of x, an "
            "address that is 8 past a multiple of 16");
  EXPECT_TRUE(fault(transpose, {1, {32, 32}, 4096}, 33).starts_with("out of bounds in transpose"));
  EXPECT_TRUE(fault(shift, {1, 1025}).starts_with("invalid launch of shift"));
}

enum Sync { none, warp, block };

template <Sync after_write, Sync after_read>
__global__ void swap_twice(const float* x, float* y, int distance) {
  __shared__ float tile[64];
  for (int round = 0; round < 2; ++round) {
    tile[threadIdx.x] = x[threadIdx.x];
    if (after_write != none) after_write == warp ? __syncwarp() : __syncthreads();
    y[threadIdx.x] = tile[threadIdx.x ^ distance];
    if (after_read != none) after_read == warp ? __syncwarp() : __syncthreads();
  }
}

__global__ void count_too_soon(const float*, float*, int) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  atomicAdd(&count, 1);
}

TEST_F(Simulator, ReportsRaces) {
  EXPECT_TRUE(fault(count_too_soon, {1, 2}).starts_with("shared-memory race"));
  EXPECT_EQ(fault(swap_twice<block, block>, {2, 64}, 32), "none");
  EXPECT_EQ(fault(swap_twice<warp, warp>, {2, 64}, 1), "none");
  EXPECT_EQ(fault(swap_twice<block, none>, {2, 64}, 32),
            "shared-memory race in swap_twice: thread (32, 0, 0) of block (0, 0, 0) reads 4 bytes at byte 0 of shared "
            "`tile`, which thread (0, 0, 0) writes, with no barrier between them");
  EXPECT_TRUE(fault(swap_twice<none, block>, {2, 64}, 1).starts_with("shared-memory race"));
  EXPECT_TRUE(fault(swap_twice<warp, warp>, {2, 64}, 32).starts_with("shared-memory race"));
}

enum Meeting { add_plainly, store_own, store_same, read_neighbour, clear_then_add, fence_then_read };

__global__ void meet(const float* x, float* y, int how) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (how == add_plainly) y[0] += x[i];
  if (how == store_own) y[0] = x[i];
  if (how == store_same) y[0] = 1;
  if (how == read_neighbour) {
    y[i] = x[i];
    __syncthreads();
    y[100 + i] = y[i ^ 1];
  }
  if (how == clear_then_add) {
    if (i == 0) y[0] = 0;
    atomicAdd(y, 1);
  }
  if (how == fence_then_read) {
    y[1 + i] = x[i];
    __threadfence();
    if (atomicAdd(y + 100, 1) == 1) y[0] = y[1] + y[2];
  }
}

TEST_F(Simulator, ReportsRacesInGlobalMemory) {
  EXPECT_EQ(fault(meet, {1, 1}, add_plainly), "none");
  EXPECT_EQ(
      fault(meet, {1, 2}, add_plainly),
      "global-memory race in meet: thread (1, 0, 0) of block (0, 0, 0) reads 4 bytes at byte 0 of y, which thread "
      "(0, 0, 0) writes, with no barrier between them");
  EXPECT_EQ(
      fault(meet, {2, 1}, store_own),
      "global-memory race in meet: thread (0, 0, 0) of block (1, 0, 0) writes 4 bytes at byte 0 of y, which thread "
      "(0, 0, 0) of block (0, 0, 0) writes, and blocks run in any order");
  EXPECT_EQ(fault(meet, {2, 64}, store_same), "none");
  EXPECT_EQ(fault(meet, {2, 2}, read_neighbour), "none");
  EXPECT_TRUE(fault(meet, {2, 1}, read_neighbour).starts_with("global-memory race"));  // a barrier joins no blocks
  EXPECT_TRUE(fault(meet, {2, 1}, clear_then_add).starts_with("global-memory race"));
  std::fill_n(y, size, 0.0F);
  EXPECT_EQ(fault(meet, {2, 1}, fence_then_read), "none");
  EXPECT_EQ(y[0], x[0] + x[1]);
}

__global__ void part_ways(const float*, float*, int how) {
  if (blockIdx.y == 1 && threadIdx.z == 1) {
    if (how == 1) __syncthreads();
    if (how == 2) __syncwarp();
    return;
  }
  __syncthreads();
}

TEST_F(Simulator, ReportsBarriersThatNotAllReach) {
  const Grid grid = {{1, 2}, {2, 2, 2}};
  const std::string start = "barrier not reached by all threads in part_ways: thread (0, 0, 1) of block (0, 1, 0) ";
  EXPECT_TRUE(fault(part_ways, grid, 0).starts_with(start + "has returned"));
  EXPECT_TRUE(fault(part_ways, grid, 1).starts_with(start + "is at the one on line"));
  EXPECT_TRUE(fault(part_ways, grid, 2).starts_with("shuffle or __syncwarp not reached by all lanes"));
}

}  // namespace
}  // namespace simulator
