#pragma once

#include <type_traits>

/// Hot loops are compiled once for each instruction set that the build may meet, and picked at run time. Only the
/// functions below, into which a loop is inlined whole, have instructions beyond the build's own. Whatever stays out
/// of line, and so could be merged by the linker with another file's copy, keeps to those.
namespace kiln::detail {

template <int Bytes>
using VectorBytes = std::integral_constant<int, Bytes>;

/// The size of the vectors that this file is compiled for.
#if defined(__AVX512F__)
inline constexpr int built_vector_bytes = 64;
#elif defined(__AVX2__)
inline constexpr int built_vector_bytes = 32;
#else
inline constexpr int built_vector_bytes = 16;
#endif

/// 64 with AVX-512, 32 with AVX2 and FMA, or else 16; no more than the environment's KILN_VECTOR_BITS allows.
int widest_vector_bytes();

template <class Body>
[[gnu::flatten, gnu::noinline]] auto run_as_built(const Body& body) {
  return body(VectorBytes<built_vector_bytes>{});
}

#if defined(__x86_64__) && !defined(__AVX2__) && !defined(__CUDACC__)
inline constexpr bool picks_vectors = true;

template <class Body>
[[gnu::target("avx2,fma,f16c,bmi,bmi2"), gnu::flatten, gnu::noinline]] auto run_with_avx2(const Body& body) {
  return body(VectorBytes<32>{});
}

template <class Body>
[[gnu::target("avx512f,avx512vl,avx512bw,avx512dq,avx2,fma,f16c,bmi,bmi2"), gnu::flatten, gnu::noinline]] auto
run_with_avx512(const Body& body) {
  return body(VectorBytes<64>{});
}

/// Calls `body(VectorBytes<N>{})`, compiled for the widest vectors here. Use it inside `parallel_for`, not round it.
template <class Body>
auto with_widest_vectors(const Body& body) {
  const int bytes = widest_vector_bytes();
  return bytes == 64 ? run_with_avx512(body) : bytes == 32 ? run_with_avx2(body) : run_as_built(body);
}
#else
inline constexpr bool picks_vectors = false;

template <class Body>
auto with_widest_vectors(const Body& body) {
  return run_as_built(body);
}
#endif

/// The size that `with_widest_vectors` passes, for laying out scratch memory.
inline int vector_bytes() { return picks_vectors ? widest_vector_bytes() : built_vector_bytes; }

}  // namespace kiln::detail
