// Lesson 0: a whole CUDA program. It adds two lists of numbers on the GPU.
#include <cstdio>
#include <cstdlib>
#include <vector>

// The kernel. Each thread runs it once, and adds one pair.
__global__ void add(const float* a, const float* b, float* sum, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) sum[i] = a[i] + b[i];
}

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::printf("CUDA says: %s\n", cudaGetErrorString(error));
  std::exit(1);
}

int main() {
  const int n = 1000;
  const size_t bytes = n * sizeof(float);
  std::vector<float> a(n), b(n), sum(n);
  for (int i = 0; i < n; ++i) {
    a[i] = i;
    b[i] = 2 * i;
  }

  // 1. Allocate memory on the GPU.
  float *gpu_a, *gpu_b, *gpu_sum;
  check(cudaMalloc(&gpu_a, bytes));
  check(cudaMalloc(&gpu_b, bytes));
  check(cudaMalloc(&gpu_sum, bytes));

  // 2. Copy the inputs there.
  check(cudaMemcpy(gpu_a, a.data(), bytes, cudaMemcpyHostToDevice));
  check(cudaMemcpy(gpu_b, b.data(), bytes, cudaMemcpyHostToDevice));

  // 3. Launch enough blocks of 256 threads for every element to have a thread.
  const int threads = 256, blocks = (n + threads - 1) / threads;
  add<<<blocks, threads>>>(gpu_a, gpu_b, gpu_sum, n);
  check(cudaGetLastError());

  // 4. Copy the result back, which waits for the kernel, and check it.
  check(cudaMemcpy(sum.data(), gpu_sum, bytes, cudaMemcpyDeviceToHost));
  int right = 0;
  for (int i = 0; i < n; ++i) right += sum[i] == a[i] + b[i];
  std::printf("%d of %d sums are right\n", right, n);

  check(cudaFree(gpu_a));
  check(cudaFree(gpu_b));
  check(cudaFree(gpu_sum));
  return right == n ? 0 : 1;
}
