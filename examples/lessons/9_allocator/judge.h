// Tries an answer to exercise 9.
#pragma once

#include <algorithm>
#include <cstdio>
#include <set>
#include <vector>

#include "gpu_work.h"

namespace lesson {

constexpr int batch_floats = 256;
constexpr size_t batch_bytes = batch_floats * sizeof(float);

/// Sends batches to the GPU through the pool's buffers, while the stream is busy. Gives what is wrong, or null.
template <class Pool>
const char* find_fault() {
  constexpr int rounds = 3, batches = 4;
  const cudaStream_t stream = new_stream();
  float* on_gpu;
  must(cudaMalloc(&on_gpu, batches * batch_bytes));
  Pool pool;
  std::set<float*> buffers;
  for (int round = 0; round < rounds; ++round) {
    keep_busy(stream);
    for (int batch = 0; batch < batches; ++batch) {
      float* const buffer = pool.take();
      buffers.insert(buffer);
      std::fill_n(buffer, batch_floats, round * batches + batch);
      must(cudaMemcpyAsync(on_gpu + batch * batch_floats, buffer, batch_bytes, cudaMemcpyHostToDevice, stream));
      pool.give_back(buffer, stream);
    }
    must(cudaStreamSynchronize(stream));
    std::vector<float> arrived(batches * batch_floats);
    must(cudaMemcpy(arrived.data(), on_gpu, batches * batch_bytes, cudaMemcpyDeviceToHost));
    for (int i = 0; i < batches * batch_floats; ++i) {
      if (arrived[i] != round * batches + i / batch_floats) return "a batch was overwritten before it had been copied";
    }
  }
  if (buffers.size() == 1) return "the values are right, but the host waited for the GPU: take another buffer instead";
  return buffers.size() > batches ? "the values are right, but buffers that are free again are not reused" : nullptr;
}

/// Gives the program's exit status.
template <class Pool>
int judge_pool() {
  const char* const fault = find_fault<Pool>();
  if (fault != nullptr) {
    std::printf("FAILED: %s\n", fault);
    std::printf(
        "Hint: the host is in no stream. gpu_work.h has `mark` and `is_reached`, which allocator.h uses too.\n");
  } else {
    std::printf("The exercise is solved.\n");
  }
  return fault != nullptr ? 1 : 0;
}

}  // namespace lesson
