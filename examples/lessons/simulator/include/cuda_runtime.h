// Stands in for CUDA's header of this name: the keywords and functions of device code.
#pragma once

#include <math.h>
#include <string.h>

#include <cstdint>
#include <type_traits>

#include "simulator/launch.h"

#ifdef SIMULATOR_PROGRAM  // a whole program, in which translate.py replaces the keywords that are not defined here
#include <cuda_runtime_api.h>
#else
// Inlining gives each use of a function's loads an address of its own, by which a warp's requests are told apart.
#define __device__ __attribute__((always_inline))
#define __global__
// Blocks run one at a time, so they can all use the same variable.
#define __shared__ static __attribute__((aligned(simulator::shared_spacing)))
#endif
#define __forceinline__ inline
#define __host__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

inline constexpr const uint3& threadIdx = simulator::position.thread;
inline constexpr const uint3& blockIdx = simulator::position.block;
inline constexpr const dim3& blockDim = simulator::position.threads;
inline constexpr const dim3& gridDim = simulator::position.blocks;
inline constexpr int warpSize = simulator::warp_size;

// Barriers and votes

inline void __syncthreads(int line = __builtin_LINE()) { simulator::sync_block(line); }
inline int __syncthreads_count(int vote, int line = __builtin_LINE()) { return simulator::sync_block(line, vote); }
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) { return simulator::sync_block(line, vote) > 0; }
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) { return simulator::sync_block(line, !vote) == 0; }
inline void __syncwarp(unsigned mask = ~0U) { simulator::sync_warp(mask); }
inline void __threadfence() { simulator::fence(); }
inline void __threadfence_block() {}
inline unsigned __ballot_sync(unsigned mask, int vote) { return simulator::ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return simulator::ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return simulator::ballot(mask, !vote) == 0; }

// Shuffles, within groups of `width` lanes

template <class T>
__device__ inline T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = simulator::shuffle(mask, bits, (simulator::lane() & -width) + (source & (width - 1)));
  memcpy(static_cast<void*>(&value), &bits, sizeof(T));
  return value;
}

template <class T>
__device__ inline T __shfl_down_sync(unsigned mask, T value, int delta, int width = warpSize) {
  const int own = simulator::lane() % width;
  return __shfl_sync(mask, value, own + delta < width ? own + delta : own, width);
}

template <class T>
__device__ inline T __shfl_up_sync(unsigned mask, T value, int delta, int width = warpSize) {
  const int own = simulator::lane() % width;
  return __shfl_sync(mask, value, own >= delta ? own - delta : own, width);
}

/// A lane may read from an earlier group, but not from a later one.
template <class T>
__device__ inline T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
  const int own = simulator::lane();
  return __shfl_sync(mask, value, (own ^ bits) / width > own / width ? own : own ^ bits);
}

// Atomics. Threads take turns, so plain arithmetic is atomic enough.

#define SIMULATOR_ATOMIC(name, result)                                                   \
  template <class T>                                                                     \
  __attribute__((no_sanitize("thread"))) T name(T* address, std::type_identity_t<T> x) { \
    simulator::note_atomic(address, sizeof(T), __builtin_return_address(0));             \
    const T old = *address;                                                              \
    *address = result;                                                                   \
    return old;                                                                          \
  }
SIMULATOR_ATOMIC(atomicAdd, old + x)
SIMULATOR_ATOMIC(atomicSub, old - x)
SIMULATOR_ATOMIC(atomicExch, x)
SIMULATOR_ATOMIC(atomicMin, x < old ? x : old)
SIMULATOR_ATOMIC(atomicMax, x > old ? x : old)
SIMULATOR_ATOMIC(atomicOr, old | x)
SIMULATOR_ATOMIC(atomicAnd, (old & x))
SIMULATOR_ATOMIC(atomicXor, old ^ x)
SIMULATOR_ATOMIC(atomicDec, old == 0 || old > x ? x : old - 1)
SIMULATOR_ATOMIC(atomicInc, old >= x ? 0 : old + 1)
#undef SIMULATOR_ATOMIC

template <class T>
__attribute__((no_sanitize("thread"))) T atomicCAS(T* address, std::type_identity_t<T> expected,
                                                   std::type_identity_t<T> x) {
  simulator::note_atomic(address, sizeof(T), __builtin_return_address(0));
  const T old = *address;
  if (old == expected) *address = x;
  return old;
}

// Loads with a hint to the caches, which are not simulated

template <class T>
__device__ inline T __ldg(const T* address) {
  return *address;
}
#define __ldcg __ldg
#define __ldcs __ldg

// Maths beyond <math.h>. The fast forms are as exact here as the ordinary ones; on a GPU they are not.

#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __sincosf sincosf
#define __fmaf_rn fmaf
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs

inline int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline void sincospif(float x, float* sine, float* cosine) {
  *sine = static_cast<float>(sin(M_PI * x));
  *cosine = static_cast<float>(cos(M_PI * x));
}
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  const std::common_type_t<A, B> x = a, y = b;
  return y < x || x != x ? y : x;
}

template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  const std::common_type_t<A, B> x = a, y = b;
  return y > x || x != x ? y : x;
}
