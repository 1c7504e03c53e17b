#pragma once

#include "kiln/kernel/access.cuh"

// The instructions of the matrix units, from compute capability 8.0. A whole warp calls each.
namespace kiln::detail::product {

/// 16 lines by 32 bytes of terms, in quarters: down the lines, and then along the terms. Lane 4g + t holds word t of
/// line g of each.
using Fragment = cuda::Pack<uint32_t, 4>;

/// Reads the quarters from shared memory. Lane 8q + i gives the address of row i of quarter q.
template <bool Transposed>
__device__ __forceinline__ Fragment read_quarters(const void* row) {
  Fragment words;
  const auto from = static_cast<unsigned>(__cvta_generic_to_shared(row));
#define KILN_READ_QUARTERS(options)                                                       \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" options ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(from)                                                                \
               : "memory")
  if constexpr (Transposed) {
    KILN_READ_QUARTERS(".trans");
  } else {
    KILN_READ_QUARTERS("");
  }
#undef KILN_READ_QUARTERS
  return words;
}

/// The matrix units would cut the low bits off, which biases a sum.
__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t rounded = 0;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
#endif
  return rounded;
}

/// Adds the product of 16 lines of a and 8 of b, whose two quarters are `b0` and `b1`. Lane 4g + t holds columns 2t and
/// 2t + 1 of row g in `c0` and `c1`, and of row g + 8 in the others.
template <class T>
__device__ __forceinline__ void multiply_add(float& c0, float& c1, float& c2, float& c3, const Fragment& a, uint32_t b0,
                                             uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define KILN_MULTIPLY_ADD(options)                                                                      \
  asm volatile("mma.sync.aligned." options ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                                                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, float>) {
    KILN_MULTIPLY_ADD("m16n8k8.row.col.f32.tf32.tf32");
  } else if constexpr (std::is_same_v<T, Half>) {
    KILN_MULTIPLY_ADD("m16n8k16.row.col.f32.f16.f16");
  } else {
    KILN_MULTIPLY_ADD("m16n8k16.row.col.f32.bf16.bf16");
  }
#undef KILN_MULTIPLY_ADD
#endif
}

}  // namespace kiln::detail::product
