#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kiln/kernel/convert.h"

/// How a thread finds and moves its elements: its number, wide accesses and cheap division.
namespace kiln::cuda {

/// This thread's number in a one-dimensional grid, and the number of threads in it.
__device__ __forceinline__ int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ __forceinline__ int64_t thread_count() { return int64_t{gridDim.x} * blockDim.x; }

/// `N` neighbouring elements that move in one access, from an address aligned to their size (at most 16 bytes).
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];

  __device__ __forceinline__ T& operator[](int i) { return values[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return values[i]; }
};

/// How many `T` make 16 bytes, the widest access.
template <class T>
inline constexpr int pack_size = 16 / sizeof(T);

/// The built-in type of this many bytes. Copying through it keeps the compiler from splitting an access.
template <size_t Bytes>
using Word = std::conditional_t<
    Bytes == 1, uint8_t,
    std::conditional_t<Bytes == 2, uint16_t,
                       std::conditional_t<Bytes == 4, uint32_t, std::conditional_t<Bytes == 8, uint2, uint4>>>>;

/// Reads `N` elements in one access, or in several of 16 bytes.
template <int N, class T>
__device__ __forceinline__ Pack<T, N> load(const T* from) {
  using Words = Pack<Word<sizeof(T) * N>, (sizeof(T) * N + 15) / 16>;
  Words words;
#pragma unroll
  for (int i = 0; i < sizeof(words) / sizeof(words[0]); ++i)
    words[i] = reinterpret_cast<const Word<sizeof(T) * N>*>(from)[i];
  return detail::bit_cast<Pack<T, N>>(words);
}

/// Writes a pack likewise.
template <int N, class T>
__device__ __forceinline__ void store(T* to, const Pack<T, N>& pack) {
  // Beside narrow stores to the same address, and in some unrolled loops, nvcc still splits a uint4, but not this.
  using Whole = std::conditional_t<(sizeof(T) * N >= 16), __uint128_t, Word<sizeof(T) * N>>;
  const auto words = detail::bit_cast<Pack<Whole, (sizeof(T) * N + 15) / 16>>(pack);
#pragma unroll
  for (int i = 0; i < sizeof(words) / sizeof(words[0]); ++i) reinterpret_cast<Whole*>(to)[i] = words[i];
}

/// Converts each element. From sm_80 on, one instruction narrows two floats to 16 bits.
template <class To, class From, int N>
__device__ __forceinline__ Pack<To, N> convert_pack(const Pack<From, N>& from) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_class_v<To> && std::is_same_v<From, float> && N % 2 == 0) {
    Pack<uint32_t, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if constexpr (std::is_same_v<To, Half>) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(from[2 * i + 1]), "f"(from[2 * i]));
      } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(from[2 * i + 1]), "f"(from[2 * i]));
      }
    }
    return detail::bit_cast<Pack<To, N>>(pairs);
  } else
#endif
  {
    Pack<To, N> to;
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = convert<To>(from[i]);
    return to;
  }
}

/// Divides by a number known at launch, with a multiplication and a shift where both fit in 31 bits
/// (Granlund and Montgomery, 1994). Larger values take the plain, slow division.
class Divider {
 public:
  /// What a division gives.
  template <class Index>
  struct Result {
    Index quotient, remainder;
  };

  Divider() = default;
  explicit Divider(int64_t divisor) : divisor_(divisor > 1 ? divisor : 1) {
    if (divisor_ > INT32_MAX) {
      shift_ = 31;  // every 31-bit number gives 0
      return;
    }
    while ((int64_t{1} << shift_) < divisor_) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - divisor_) << 32) / divisor_ + 1);
  }

  /// For `n` below 2^31.
  __device__ __forceinline__ Result<uint32_t> operator()(uint32_t n) const {
    const uint32_t quotient = (__umulhi(n, multiplier_) + n) >> shift_;
    return {quotient, n - quotient * static_cast<uint32_t>(divisor_)};
  }
  /// For any `n` that is not negative.
  __device__ __forceinline__ Result<int64_t> operator()(int64_t n) const {
    if (n > INT32_MAX) return {n / divisor_, n % divisor_};
    const auto small = (*this)(static_cast<uint32_t>(n));
    return {small.quotient, small.remainder};
  }

 private:
  int64_t divisor_ = 1;
  uint32_t multiplier_ = 0;
  uint32_t shift_ = 0;
};

}  // namespace kiln::cuda
