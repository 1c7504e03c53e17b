// What lesson 12's kernels share. Nothing here is broken.
#pragma once

#include "harness/steps.h"

namespace lesson {

constexpr int block_threads = 64;

/// A contiguous matrix, or a vector as one row.
template <class T>
struct Matrix {
  T* data;
  int rows, columns;

  __host__ __device__ int size() const { return rows * columns; }
  __device__ T& operator[](int i) const { return data[i]; }
  __device__ T& operator()(int row, int column) const { return data[row * columns + column]; }
};

using Input = Matrix<const float>;
using Output = Matrix<float>;

template <class T>
Matrix<T> matrix_of(const kiln::Tensor& x) {
  return {static_cast<T*>(x.raw_data()), static_cast<int>(x.numel() / x.size(-1)), static_cast<int>(x.size(-1))};
}

// Each op's inputs are the forward pass's first, x, then any other of its inputs, and last dy. Its output is dx.
inline Input x_of(const Call& call) { return matrix_of<const float>(call.input(0)); }
inline Input other_of(const Call& call) { return matrix_of<const float>(call.input(1)); }
inline Input dy_of(const Call& call) { return matrix_of<const float>(call.inputs().back()); }
inline Output dx_of(const Call& call) { return matrix_of<float>(call.output()); }

/// A thread for each item.
inline LaunchShape cover(int items) { return {blocks_for(items, block_threads), block_threads}; }

__device__ inline int thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

}  // namespace lesson
