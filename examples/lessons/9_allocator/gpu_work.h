// What lesson 9's programs share: streams, events, and something for the GPU to do.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace lesson {

inline void must(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::printf("FAILED: CUDA says: %s\n", cudaGetErrorString(error));
  std::exit(1);
}

inline cudaStream_t new_stream() {
  cudaStream_t stream;
  must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

/// A new event, at the present end of the stream's queue.
inline cudaEvent_t mark(cudaStream_t stream) {
  cudaEvent_t event;
  must(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  must(cudaEventRecord(event, stream));
  return event;
}

/// Whether all the work before the event is done. It does not wait.
inline bool is_reached(cudaEvent_t event) { return cudaEventQuery(event) == cudaSuccess; }

__global__ void spin(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) continue;
}

/// Stands for the long queue that a stream has in training.
inline void keep_busy(cudaStream_t stream) {
  spin<<<1, 1, 0, stream>>>(100000000);
  must(cudaGetLastError());
}

}  // namespace lesson
