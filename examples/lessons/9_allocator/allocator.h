// Lesson 9: a caching allocator.
#pragma once

#include <algorithm>
#include <list>
#include <map>
#include <set>
#include <vector>

#include "gpu_work.h"

namespace lesson {

class Allocator {
 public:
  ~Allocator() { empty_cache(); }

  /// Memory for work on `stream`.
  float* allocate(size_t bytes, cudaStream_t stream) {
    collect();
    const size_t size = (std::max<size_t>(bytes, 1) + 511) / 512 * 512;  // so that like requests match
    std::multimap<size_t, float*>& pool = pools_[stream];
    // The smallest cached block that is large enough, unless more than half of it would lie idle.
    if (const auto best = pool.lower_bound(size); best != pool.end() && best->first <= 2 * size)
      return pool.extract(best).mapped();
    float* data = nullptr;
    if (cudaMalloc(&data, size) != cudaSuccess) {
      cudaGetLastError();  // clears it
      empty_cache();
      must(cudaMalloc(&data, size));
    }
    ++mallocs;
    blocks_[data] = {size, stream, {}};
    return data;
  }

  /// Notes that work on another stream than its own uses the block.
  void record_use(float* data, cudaStream_t stream) { blocks_.at(data).other_streams.insert(stream); }

  /// The host is done with the block. The GPU may not be.
  void free(float* data) {
    Waiting& waiting = waiting_.emplace_back(Waiting{data, {}});
    for (const cudaStream_t stream : blocks_.at(data).other_streams) waiting.events.push_back(mark(stream));
    blocks_.at(data).other_streams.clear();
  }

  void empty_cache() {
    must(cudaDeviceSynchronize());
    collect();
    for (const auto& [stream, pool] : pools_) {
      for (const auto& [size, data] : pool) {
        must(cudaFree(data));
        blocks_.erase(data);
      }
    }
    pools_.clear();
  }

  int mallocs = 0;

 private:
  struct Block {
    size_t size;
    cudaStream_t stream;
    std::set<cudaStream_t> other_streams;
  };
  struct Waiting {
    float* data;
    std::vector<cudaEvent_t> events;
  };

  /// Moves each freed block to its own stream's pool, once the other streams are past it.
  void collect() {
    waiting_.remove_if([&](const Waiting& waiting) {
      if (!std::all_of(waiting.events.begin(), waiting.events.end(), is_reached)) return false;
      for (const cudaEvent_t event : waiting.events) must(cudaEventDestroy(event));
      const Block& block = blocks_.at(waiting.data);
      pools_[block.stream].emplace(block.size, waiting.data);
      return true;
    });
  }

  std::map<float*, Block> blocks_;                               // all that cudaMalloc gave
  std::map<cudaStream_t, std::multimap<size_t, float*>> pools_;  // those that can be reused, by size
  std::list<Waiting> waiting_;
};

}  // namespace lesson
