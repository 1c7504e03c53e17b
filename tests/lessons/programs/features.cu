// A right program, in the many ways in which people write CUDA. It prints "ok" and its argument.
#include <cuda.h>
#include <cuda_fp16.h>
#include <device_launch_parameters.h>

#include <cassert>
#include <cstdio>
#include <cstring>
#include <memory>
#include <vector>

#define LAUNCH(kernel, ...) kernel<<<1, 32>>>(__VA_ARGS__)

__constant__ float weights[3];
__device__ int counter = 5, unused[2];
__managed__ float answer;
extern __shared__ int everywhere[];

namespace maths {

__host__ __device__ int factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

struct Twice {
  __device__ float operator()(float x) const { return 2 * x; }
};

template <int width, class F>
__global__ void __launch_bounds__(64) apply(float* x, F f, const float* bias, int repeats = 1) {
  static __shared__ float tile[width];
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x += threadIdx.x;  // each thread has its own copy of the arguments
  for (; repeats > 0; --repeats) *x = f(tile[width - 1 - threadIdx.x]) + (bias != nullptr ? *bias : 0);
}

}  // namespace maths

__global__ void fill(float* __restrict__ x, float3 line);
__global__ void fill(int* x, int value) { x[threadIdx.x] = value; }

extern "C" __global__ void smooth(const float* x, float* y) {
  extern __shared__ __align__(16) float rows[][34];
  rows[1][threadIdx.x + 1] = x[threadIdx.x];
  if (threadIdx.x < 2) rows[1][33 * threadIdx.x] = 0;
  __syncthreads();
  float sum = 0;
  for (int k = 0; k < 3; ++k) sum += weights[k] * rows[1][threadIdx.x + k];
  y[threadIdx.x] = sum;
}

__global__ void count() {
  everywhere[threadIdx.x] = maths::factorial(3);
  atomicAdd(&counter, everywhere[threadIdx.x]);
  if (threadIdx.x > 0) return;
  answer = __half2float(__float2half(42));
  printf("a kernel prints <<<%d>>> __global__ {\n", 1'000);
}

__global__ void fill(float* __restrict__ x, float3 line) { x[threadIdx.x] = line.x + line.y * threadIdx.x; }

int main(int argc, char** argv) {
  const auto host = std::make_shared<std::vector<float>>(32);
  const auto fetch = [&](const float* x, int i) {
    cudaMemcpy(host->data(), x, 32 * sizeof(float), cudaMemcpyDeviceToHost);
    return (*host)[i];
  };
  float *x, *y;
  cudaMalloc((void**)&x, 32 * sizeof(float));
  cudaMallocManaged(&y, 32 * sizeof(float));

  LAUNCH(fill, x, {0, 1, 0});
  int launches = 0;
  maths::apply<32><<<(64 >> 6), dim3(32)>>>(x + launches++, maths::Twice(), NULL);
  assert(launches == 1 && fetch(x, 1) == 60);
  argc > 0 ? maths::apply<32><<<1, 32>>>(
                 x, [] __device__(float v) { return v + 1; }, 0, 2)
           : count<<<9, 9>>>();
  assert(fetch(x, 1) == 3);

  const float taps[3] = {1, 10, 100};
  cudaMemcpyToSymbol(weights, taps, sizeof(taps));
  // clang-format off
  smooth << < 1,
              32, sizeof(float[2][34]) >> > (x, y);
  // clang-format on
  assert(y[1] != 531);  // the host has not waited yet
  cudaDeviceSynchronize();
  assert(y[1] == 531);

  cudaStream_t first, second;
  cudaStreamCreate(&first);
  cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking);
  cudaEvent_t filled;
  cudaEventCreate(&filled);
  fill<<<1, 32, 0, first>>>(x, make_float3(7, 0, 0));
  cudaEventRecord(filled, first);
  cudaStreamWaitEvent(second, filled);
  cudaMemcpyAsync(y, x, 32 * sizeof(float), cudaMemcpyDeviceToDevice, second);
  while (cudaStreamQuery(second) == cudaErrorNotReady) continue;
  assert(y[31] == 7);
  fill<<<1, 32, 0, first>>>(x, make_float3(8, 0, 0));
  assert(fetch(x, 0) == 8);  // the default stream waits for `first`

  count<<<1, 32, 32 * sizeof(int)>>>();
  int counted = 0;
  cudaMemcpyFromSymbol(&counted, counter, sizeof(int));
  assert(counted == 5 + 32 * 6 && answer == 42);

  void* huge;
  assert(cudaMalloc(&huge, size_t{1} << 50) == cudaErrorMemoryAllocation);
  assert(std::strcmp(cudaGetErrorString(cudaGetLastError()), "out of memory") == 0 &&
         cudaGetLastError() == cudaSuccess);
  cudaFree(x);
  printf("ok %s\n", argv[argc - 1]);
  return 3;
}
