// The instructions of lesson 14. For compute capability 9.0 they are the real ones, from kiln's own header. For the
// simulator and for other GPUs, this file says in plain C++ what the matrix instruction does.
#pragma once

#include "harness/steps.h"
#include "kiln/detail/tensor_map.h"
#include "kiln/half.h"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "../../../ops/matmul/gpu/hopper.cuh"

namespace lesson {
namespace hopper = kiln::detail::hopper;
}
#else
namespace lesson::hopper {

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(static_cast<const char*>(pointer) - dynamic_shared<char>());
}

/// A descriptor's low bits are an address in shared memory, counted in 16 bytes.
__device__ inline uint64_t describe_boxes(unsigned address) { return address / 16; }

/// One of an operand's elements. Boxes have rows of 128 bytes, and a row holds either one line or one term.
__device__ inline float element(uint64_t descriptor, bool is_along_lines, int line, int term) {
  const int offset = is_along_lines ? line / 64 * 8192 + term * 128 + line % 64 * 2 : line * 128 + term * 2;
  const int address = static_cast<int>(descriptor) * 16 + offset, swizzled = address ^ (address / 128 % 8 * 16);
  return *reinterpret_cast<const kiln::Half*>(dynamic_shared<char>() + swizzled);
}

template <int Columns>
struct Sums {
  float at[Columns / 2];

  template <class T, bool AAlongLines, bool BAlongLines>
  __device__ void multiply(uint64_t a, uint64_t b) {
    const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    for (int term = 0; term < 16; ++term) {
      const float upper = element(a, AAlongLines, row, term), lower = element(a, AAlongLines, row + 8, term);
      for (int i = 0; i < Columns / 4; ++i) {
        const float factor = element(b, BAlongLines, column + i / 2 * 8 + i % 2, term);
        at[i / 2 * 4 + i % 2] += upper * factor;
        at[i / 2 * 4 + i % 2 + 2] += lower * factor;
      }
    }
  }

  __device__ void settle() {}
};

// Here a product is finished at once, so there is nothing to order or to wait for.
__device__ inline void publish_shared() {}
__device__ inline void begin_products() {}
__device__ inline void end_products() {}
template <int Running>
__device__ void wait_for_products() {}

// The steps that use the copy engine are skipped on other GPUs. These only let them compile.
struct Barrier {
  uint64_t state;

  __device__ void start(int) {}
  __device__ void arrive() {}
  __device__ void arrive_expecting(int) {}
  __device__ void wait(int) {}
};
__device__ inline void copy_box(unsigned, const kiln::detail::TensorMap&, int, int, Barrier&) {}

}  // namespace lesson::hopper
#endif
