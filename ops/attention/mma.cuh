#pragma once

#include "kiln/kernel/cuda.cuh"

// The instructions of the matrix units, from compute capability 8.0. A whole warp calls each.
namespace kiln::attention {

/// Four 8 x 8 matrices of 16-bit values. Of each, a lane holds two neighbours: in row lane / 4, from column
/// lane % 4 * 2. In f32 the matrices are 8 x 4, and a lane holds one value of each.
using Fragment = cuda::Pack<uint32_t, 4>;

/// Reads a fragment from shared memory. Lanes 8 m to 8 m + 7 give the addresses of the rows of matrix m.
template <bool Transposed>
__device__ __forceinline__ Fragment load_fragment(const void* row) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(row));
  Fragment f;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address)
                 : "memory");
  }
  return f;
}

/// Rounds f32 to TF32, since the matrix units would truncate it. Other types stay as they are.
template <class T>
__device__ __forceinline__ Fragment rounded(Fragment f) {
#pragma unroll
  for (int i = 0; i < 4 && std::is_same_v<T, float>; ++i) {
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(f[i]) : "f"(__uint_as_float(f[i])));
#elif __CUDA_ARCH__ >= 800
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(f[i]) : "f"(__uint_as_float(f[i])));
#endif
  }
  return f;
}

/// c [16, 8] += a [16, 16] b [16, 8], or in f32 a [16, 8] b [8, 8]. The matrices of `a` are its quarters, down and then
/// across; `b0` and `b1` are the halves of b, transposed; `c` points to two neighbours of the upper half, and then two
/// of the lower.
template <class T>
__device__ __forceinline__ void mma(float* c, const Fragment& a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, float>) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else if constexpr (std::is_same_v<T, Half>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
#endif
}

}  // namespace kiln::attention
