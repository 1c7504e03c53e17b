#include "random/batches.h"

#include "kiln/detail/cpu_rows.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kiln::detail {

#ifdef __x86_64__
namespace {

template <int Bytes>
using Wide = Lanes<uint64_t, Bytes>;

// These multiply the low half of each lane, which compilers do not find in plain code.
// NOLINTBEGIN(portability-simd-intrinsics)
[[maybe_unused]] void multiply(Wide<16>& x, uint32_t by) {
  x = Wide<16>(_mm_mul_epu32(__m128i(x), _mm_set1_epi64x(by)));
}
[[maybe_unused, gnu::target("avx2")]] void multiply(Wide<32>& x, uint32_t by) {
  x = Wide<32>(_mm256_mul_epu32(__m256i(x), _mm256_set1_epi64x(by)));
}
[[maybe_unused, gnu::target("avx512f")]] void multiply(Wide<64>& x, uint32_t by) {
  x = Wide<64>(_mm512_maskz_mul_epu32(0xFF, __m512i(x), _mm512_set1_epi64(by)));
}
// NOLINTEND(portability-simd-intrinsics)

/// Stores the first lane of each pair in `a` and `b` by turns, and then the second ones.
template <class Vector, size_t... I>
void store_by_turns(Philox::Bits* to, const Vector& a, const Vector& b, std::index_sequence<I...> /*lanes*/) {
  store_lanes(to, Vector{(I % 2 == 0 ? a[I] : b[I - I % 2])...});
  store_lanes(to + sizeof...(I) / 2, Vector{(I % 2 == 0 ? a[I | 1] : b[I])...});
}

/// Philox again, with each word in the low half of a 64-bit lane. The multiplication ignores the high halves, so the
/// rounds need none of the shuffles that take most of the time when a compiler vectorises the plain loop.
template <int Bytes>
void fill_in_lanes(RandomState state, uint64_t first_counter, BitsBatch& batch) {
  using Vector = Wide<Bytes>;
  constexpr size_t lanes = Bytes / 8;
  constexpr size_t chains = Bytes == 64 ? 4 : 2;  // independent, to hide the multiplications' latency
  uint64_t places[lanes], draws[lanes];
  for (size_t i = 0; i < lanes; ++i) {
    places[i] = i / 2 + i % 2 * lanes / 2;  // which `store_by_turns` undoes
    draws[i] = state.draw;
  }
  Vector order, draw;
  load_lanes(order, places);
  load_lanes(draw, draws);
  for (size_t first = 0; first < batch.size(); first += lanes * chains) {
    Vector a[chains], b[chains], c[chains], d[chains];
    for (size_t i = 0; i < chains; ++i) {
      a[i] = order + (first_counter + first + lanes * i);
      b[i] = a[i] >> 32;
      c[i] = draw;
      d[i] = c[i] >> 32;
    }
#pragma GCC unroll 10
    for (uint64_t round = 0; round < 10; ++round) {
      for (size_t i = 0; i < chains; ++i) {
        Vector from_a = a[i], from_c = c[i];
        multiply(from_a, 0xD2511F53U);
        multiply(from_c, 0xCD9E8D57U);
        a[i] = (from_c >> 32) ^ b[i] ^ (state.seed + round * 0x9E3779B9U);
        b[i] = from_c;
        c[i] = (from_a >> 32) ^ d[i] ^ ((state.seed >> 32) + round * 0xBB67AE85U);
        d[i] = from_a;
      }
    }
    for (size_t i = 0; i < chains; ++i) {
      store_by_turns(&batch[first + lanes * i], (a[i] & UINT32_MAX) | b[i] << 32, (c[i] & UINT32_MAX) | d[i] << 32,
                     std::make_index_sequence<lanes>());
    }
  }
}

}  // namespace

void fill_batch(RandomState state, int64_t first_counter, BitsBatch& batch) {
  with_widest_vectors([&](auto bytes) { fill_in_lanes<decltype(bytes)::value>(state, first_counter, batch); });
}

#else

void fill_batch(RandomState state, int64_t first_counter, BitsBatch& batch) {
  const Philox philox(state, nullptr);
  for (size_t i = 0; i < batch.size(); ++i) batch[i] = philox(static_cast<uint64_t>(first_counter) + i);
}

#endif

}  // namespace kiln::detail
