// Runs CUDA kernels on the CPU, to count what they ask of memory and to catch their mistakes. See README.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "simulator/counts.h"

namespace simulator {

/// What a launch throws when a kernel does what a GPU does not allow. It names the kernel, the thread and the block.
class Fault : public std::runtime_error {
 public:
  explicit Fault(const std::string& message, uintptr_t at = 0) : std::runtime_error(message), instruction(at) {}

  uintptr_t instruction;  ///< Just after the wrong access in the program's code, or 0.
};

/// A piece of global memory.
struct Buffer {
  std::string name;
  const void* start;
  size_t bytes;
  bool finds_races = true;  ///< Memory that no kernel writes is quicker without.
  bool is_counted = true;   ///< `__constant__` memory is not.
};

/// What the launches that follow work with.
struct Setting {
  /// All the global memory that a kernel may touch.
  std::vector<Buffer> buffers = {};
  /// Where they add their counts. Null: nothing is counted, which is quicker.
  Counts* counts = nullptr;
  /// A GPU runs blocks in any order. With 0 they run here by number; any other value seeds a shuffle.
  unsigned block_order = 0;
  /// May say where an address outside the buffers lies, as in "in memory that was freed". Otherwise it gives "".
  std::string (*locate)(uintptr_t address) = nullptr;
};

void configure(Setting setting);

}  // namespace simulator
