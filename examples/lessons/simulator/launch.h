// What the code of kernels, and of the CUDA functions that they call, needs of the simulator.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "simulator/vector_types.h"

namespace simulator {

inline constexpr int warp_size = 32;
/// Every `__shared__` variable is aligned to this: that is how it is known, and why it has no close neighbour.
inline constexpr size_t shared_spacing = 65536;

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
};

/// A kernel with its arguments.
struct Job {
  const void* kernel;
  void (*run)(const void* arguments);
  const void* arguments;
  size_t argument_bytes;
  const char* name = nullptr;  ///< If null, that of the function `kernel`.
};

/// Runs every thread of every block, or throws a Fault.
void run_grid(const Job& job, const Grid& grid);

template <class... Params>
void launch(void (*kernel)(Params...), const Grid& grid, std::type_identity_t<Params>... args) {
  const auto call = [kernel, args...] { kernel(args...); };
  const auto run = [](const void* closure) { (*static_cast<decltype(&call)>(closure))(); };
  run_grid({reinterpret_cast<const void*>(kernel), run, &call, sizeof(call)}, grid);
}

/// Where the running thread is. It is aligned so that it never lies just behind a `__shared__` variable.
struct alignas(shared_spacing) Position {
  uint3 thread;
  uint3 block;
  dim3 threads;
  dim3 blocks;
};
extern Position position;

/// The memory that `extern __shared__` names. A launch may use as much of it as it asked for.
alignas(shared_spacing) extern std::byte dynamic_shared_memory[size_t{48} << 10];

template <class T>
T* dynamic_shared() {
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

/// Waits for the whole block at the barrier on this line. Gives the number of threads whose `vote` was true.
int sync_block(int line, bool vote = false);

/// Waits for the lanes of `mask`, and orders their accesses to memory.
void sync_warp(unsigned mask);

/// Waits for the lanes of `mask`, and gives the `bits` that lane `source` brought.
uint64_t shuffle(unsigned mask, uint64_t bits, int source);

/// Waits for the lanes of `mask`, and gives a bit for each whose `vote` was true.
unsigned ballot(unsigned mask, bool vote);

/// Takes every access to global memory so far to be ordered before those that follow.
void fence();

/// The running thread's place in its warp.
int lane();

/// Checks and counts an atomic operation, which the caller then does unobserved.
void note_atomic(const void* address, size_t bytes, const void* instruction);

uint16_t float_to_half(float value);
float half_to_float(uint16_t bits);
uint16_t float_to_bfloat16(float value);
float bfloat16_to_float(uint16_t bits);

}  // namespace simulator
