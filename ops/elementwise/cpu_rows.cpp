#include "kiln/detail/cpu_rows.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kiln::detail {
namespace {

using Four = Lanes<uint32_t, 16>;

void transpose_square(uint32_t* to, int64_t to_stride, const uint32_t* from, int64_t from_stride) {
  const auto zip_low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
  const auto zip_high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
  const auto row = [=](int i) {
    Four four;
    load_lanes(four, from + i * from_stride);
    return four;
  };
  const Four a = row(0), b = row(1), c = row(2), d = row(3);
  const Four even_low = zip_low(a, c), odd_low = zip_low(b, d), even_high = zip_high(a, c), odd_high = zip_high(b, d);
  store_lanes(to, zip_low(even_low, odd_low));
  store_lanes(to + to_stride, zip_high(even_low, odd_low));
  store_lanes(to + 2 * to_stride, zip_low(even_high, odd_high));
  store_lanes(to + 3 * to_stride, zip_high(even_high, odd_high));
}

template <class To, class From>
void convert_each(To* to, const From* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
}

#ifdef __x86_64__
// These convert whole vectors and say how far they came. Every processor with AVX2 has their instructions, which no
// compiler finds in the plain loop.
// NOLINTBEGIN(portability-simd-intrinsics)
[[gnu::target("avx,f16c")]] int64_t convert_with_avx(float* to, const Half* from, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8)
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  return i;
}

[[gnu::target("avx,f16c")]] int64_t convert_with_avx(Half* to, const float* from, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i narrow = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), narrow);
  }
  return i;
}
// NOLINTEND(portability-simd-intrinsics)
#endif

template <class To, class From>
void convert_halves(To* to, const From* from, int64_t count) {
  int64_t done = 0;
#ifdef __x86_64__
  if (vector_bytes() >= 32) done = convert_with_avx(to, from, count);
#endif
  convert_each(to + done, from + done, count - done);
}

}  // namespace

void transpose_words(void* to, int64_t to_stride, const void* from, int64_t from_stride, int64_t rows,
                     int64_t columns) {
  auto* const out = static_cast<uint32_t*>(to);
  const auto* const in = static_cast<const uint32_t*>(from);
  const int64_t square_rows = rows / 4 * 4, square_columns = columns / 4 * 4;
  for (int64_t j = 0; j < square_columns; j += 4) {
    for (int64_t i = 0; i < square_rows; i += 4)
      transpose_square(out + j * to_stride + i, to_stride, in + i * from_stride + j, from_stride);
  }
  for (int64_t i = square_columns == columns ? square_rows : 0; i < rows; ++i) {
    for (int64_t j = i < square_rows ? square_columns : 0; j < columns; ++j)
      std::memcpy(out + j * to_stride + i, in + i * from_stride + j, sizeof(uint32_t));
  }
}

void convert_row(float* to, const Half* from, int64_t count) { convert_halves(to, from, count); }
void convert_row(Half* to, const float* from, int64_t count) { convert_halves(to, from, count); }

void convert_row(float* to, const BFloat16* from, int64_t count) {
  with_widest_vectors([=](auto /*bytes*/) { convert_each(to, from, count); });
}

void convert_row(BFloat16* to, const float* from, int64_t count) {
  with_widest_vectors([=](auto /*bytes*/) { convert_each(to, from, count); });
}

}  // namespace kiln::detail
