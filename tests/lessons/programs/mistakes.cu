// Makes the mistake that its argument names. The line that must be blamed ends with that name.
#include <cstring>

float on_host[64] = {1};

__global__ void copy(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x]; }  // overrun, host, null, freed

__global__ void add_up(const float* x, float* total) { *total += x[threadIdx.x]; }  // global_race

__global__ void mirror(float* x, int places) {
  extern __shared__ float tile[];
  tile[threadIdx.x] = x[threadIdx.x];  // shared_race, no_shared_bytes
  x[threadIdx.x] = tile[places - 1 - threadIdx.x];
}

__global__ void tally(int* bins) { atomicAdd(&bins[threadIdx.x], 1); }  // atomic

int main(int, char** argv) {
  const auto is = [&](const char* name) { return std::strcmp(argv[1], name) == 0; };
  float *x, *y;
  cudaMalloc(&x, 128);
  cudaMalloc(&y, 128);
  cudaMemset(x, 0, 128);
  if (is("overrun")) copy<<<1, 33>>>(x, y);
  if (is("host")) copy<<<1, 32>>>(on_host, y);
  if (is("null")) copy<<<1, 32>>>(nullptr, y);
  if (is("global_race")) add_up<<<1, 32>>>(x, y);
  if (is("shared_race")) mirror<<<1, 32, 128>>>(x, 32);
  if (is("no_shared_bytes")) mirror<<<1, 32>>>(x, 32);
  if (is("atomic")) tally<<<1, 33>>>(reinterpret_cast<int*>(x));
  if (is("too_many_threads")) copy<<<1, 2048>>>(x, y);                       // too_many_threads
  if (is("dereference")) on_host[0] = x[1];                                  // dereference
  if (is("long_copy")) cudaMemcpy(x, on_host, 256, cudaMemcpyHostToDevice);  // long_copy
  if (is("wrong_way")) cudaMemcpy(on_host, x, 128, cudaMemcpyHostToDevice);  // wrong_way
  if (is("free_inside")) cudaFree(x + 1);                                    // free_inside
  cudaFree(x);
  if (is("freed")) copy<<<1, 32>>>(x, y);
  if (is("free_twice")) cudaFree(x);  // free_twice
}
