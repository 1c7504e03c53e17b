// Lesson 9: what a caching allocator saves, and two ways in which it can hand out memory too soon.
#include <cstdio>

#include "allocator.h"

using namespace lesson;

constexpr int n = 256;
constexpr size_t bytes = n * sizeof(float);

__global__ void fill(float* x, float value) { x[threadIdx.x] = value; }
__global__ void copy(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x]; }

/// A training step asks for the same sizes each time, and frees them in the backward pass.
bool show_saving() {
  constexpr int steps = 100, layers = 4;
  Allocator allocator;
  for (int step = 0; step < steps; ++step) {
    float* activations[layers];
    for (int layer = 0; layer < layers; ++layer) activations[layer] = allocator.allocate(bytes << layer, nullptr);
    for (int layer = layers - 1; layer >= 0; --layer) allocator.free(activations[layer]);
  }
  std::printf("\n%d requests in %d steps took %d calls of cudaMalloc.\n", steps * layers, steps, allocator.mallocs);
  return allocator.mallocs == layers;
}

/// A block of ones is copied by one stream, and freed while the copy still waits in its queue. Then the next request
/// is filled with twos.
struct Story {
  const char* label;
  cudaStream_t owner, reader, next;
  bool tells_streams;  // false: the allocator hears of one stream only, and so keeps one pool
  bool records_use;
  bool is_safe;
};

bool tell(const Story& story, float* result) {
  Allocator allocator;
  float* const ones = allocator.allocate(bytes, story.tells_streams ? story.owner : nullptr);
  fill<<<1, n, 0, story.owner>>>(ones, 1);
  must(cudaDeviceSynchronize());

  keep_busy(story.reader);
  copy<<<1, n, 0, story.reader>>>(ones, result);
  if (story.records_use) allocator.record_use(ones, story.reader);
  allocator.free(ones);

  float* const twos = allocator.allocate(bytes, story.tells_streams ? story.next : nullptr);
  fill<<<1, n, 0, story.next>>>(twos, 2);
  allocator.free(twos);

  must(cudaDeviceSynchronize());
  float copied = 0;
  must(cudaMemcpy(&copied, result, sizeof(float), cudaMemcpyDeviceToHost));
  std::printf("  %-44s%-8s%g%s\n", story.label, twos == ones ? "yes" : "no", copied, copied == 1 ? "" : " !");
  return copied == 1 || !story.is_safe;  // a GPU may also win a race by luck
}

int main() {
  std::printf("Lesson 9: a caching allocator\n");
  bool is_right = show_saving();

  const cudaStream_t a = new_stream(), b = new_stream();
  float* result;
  must(cudaMalloc(&result, bytes));
  const Story stories[] = {{"1 all on one stream", a, a, a, true, false, true},
                           {"2 the next is on another stream, one pool", a, a, b, false, false, false},
                           {"3 the same, with a pool for each stream", a, a, b, true, false, true},
                           {"4 another stream reads it", a, b, a, true, false, false},
                           {"5 the same, with record_use", a, b, a, true, true, true}};
  std::printf("\n  %-44s%-8s%s\n", "a block of ones is freed, and ...", "reused", "its copy holds");
  for (const Story& story : stories) is_right = tell(story, result) && is_right;
  must(cudaFree(result));
  if (!is_right) std::printf("\nFAILED: the allocator should reuse its blocks, and only rows 2 and 4 may be wrong.\n");
  return is_right ? 0 : 1;
}
