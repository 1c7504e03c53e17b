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

/// If set, it is given the accesses that host code makes in the files that hold kernels.
extern void (*host_observer)(const Access& access);

/// "reads", "writes" or "atomically updates".
const char* verb(Action action);

}  // namespace simulator
