#pragma once

#include <cstddef>
#include <cstdint>

namespace simulator {

enum class Action : uint8_t { load, store, atomic };

/// One thread's load, store or atomic operation.
struct Access {
  uintptr_t address;
  size_t bytes;
  Action action;
  uintptr_t instruction;  ///< Where in the code it is made.
};

/// Whether the code that is running is a kernel's.
bool is_observing();

/// Checks and counts an access, if a kernel is making it.
void observe(const Access& access);

}  // namespace simulator
