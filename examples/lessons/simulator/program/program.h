// What the parts of the simulator's CUDA runtime share. Only whole programs use it: see ../README.md.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "simulator/include/cuda_runtime_api.h"
#include "simulator/simulator.h"

namespace simulator {

/// One object for the life of the process, since a program's own destructors may still call the runtime.
template <class T>
T& the() {
  static T* const object = new T();
  return *object;
}

// reports.cpp

/// As in "sum.cu:12".
std::string text_of(const Site& site);
/// The line that holds an instruction of the program, likewise, or "".
std::string line_of(uintptr_t instruction);
/// Ends the program. `where` is a line of its source, or "".
[[noreturn]] void fail(const std::string& where, const std::string& message);
/// Keeps an error for cudaGetLastError, and gives it back.
cudaError_t remember(cudaError_t error);

// allocations.cpp

/// All the global memory that a kernel may touch now.
std::vector<Buffer> live_buffers();
/// For `Setting::locate`.
std::string locate_stray(uintptr_t address);

// streams.cpp

/// Puts work in a stream's queue. It runs when the host waits for it.
void enqueue(cudaStream_t stream, std::function<void()> work);

}  // namespace simulator
