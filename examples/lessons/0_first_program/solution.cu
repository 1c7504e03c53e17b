// The solution of exercise 0.
#include <vector>

#include "judge.h"

using lesson::check;

__global__ void subtract_neighbours(const float* x, float* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n - 1) y[i] = x[i + 1] - x[i];
}

std::vector<float> differences(const std::vector<float>& x) {
  const int n = x.size();
  std::vector<float> y(n - 1);
  float *gpu_x, *gpu_y;
  check(cudaMalloc(&gpu_x, n * sizeof(float)));
  check(cudaMalloc(&gpu_y, (n - 1) * sizeof(float)));
  check(cudaMemcpy(gpu_x, x.data(), n * sizeof(float), cudaMemcpyHostToDevice));
  const int threads = 256, blocks = (n - 1 + threads - 1) / threads;
  subtract_neighbours<<<blocks, threads>>>(gpu_x, gpu_y, n);
  check(cudaGetLastError());
  check(cudaMemcpy(y.data(), gpu_y, (n - 1) * sizeof(float), cudaMemcpyDeviceToHost));
  check(cudaFree(gpu_x));
  check(cudaFree(gpu_y));
  return y;
}

int main() { return lesson::judge_differences(differences); }
