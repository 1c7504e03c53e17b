// Runs CUDA kernels on the CPU, to count what they ask of memory and to catch their mistakes. See ../README.md.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <vector>

#include "simulator/counts.h"

namespace simulator {

/// What a launch throws when a kernel does what a GPU does not allow. It names the kernel, the thread and the block.
class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A piece of global memory.
struct Buffer {
  std::string name;
  const void* start;
  size_t bytes;
};

/// What the launches that follow work with.
struct Setting {
  /// All the global memory that a kernel may touch.
  std::vector<Buffer> buffers = {};
  /// Where they add their counts. Null: nothing is counted, which is quicker.
  Counts* counts = nullptr;
  /// A GPU runs blocks in any order. With 0 they run here by number; any other value seeds a shuffle.
  unsigned block_order = 0;
};

void configure(Setting setting);

}  // namespace simulator
