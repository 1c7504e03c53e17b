#pragma once

#include <algorithm>
#include <cstring>

#include "kiln/detail/cpu_vectors.h"
#include "kiln/kernel/convert.h"

/// What the CPU's loops over rows of elements share.
namespace kiln::detail {

/// `with_widest_vectors` for a loop over f32. Loops over other types are compiled once, which keeps the library small.
template <class T, class Body>
auto with_vectors_for(const Body& body) {
  if constexpr (std::is_same_v<T, float>)
    return with_widest_vectors(body);
  else
    return run_as_built(body);
}

/// How many elements there are in the vectors of `with_vectors_for`.
template <class T>
int lanes_for() {
  return (std::is_same_v<T, float> ? vector_bytes() : built_vector_bytes) / static_cast<int>(sizeof(T));
}

template <class T, int Bytes>
using Lanes [[gnu::vector_size(Bytes)]] = T;

/// By reference, since how a vector is passed depends on the instruction set.
template <class Vector>
void load_lanes(Vector& to, const void* from) {
  std::memcpy(&to, from, sizeof(Vector));
}

template <class Vector>
void store_lanes(void* to, const Vector& from) {
  std::memcpy(to, &from, sizeof(Vector));
}

/// Copies between places that are apart or the same. For a short row, a call of memmove costs more than the moves,
/// of which the last may overlap the one before.
template <class T>
void copy_row(T* to, const T* from, int64_t count) {
  constexpr int64_t step = 32 / sizeof(T);
  const int64_t size = count * static_cast<int64_t>(sizeof(T));
  const auto by_ends = [=]<int64_t Bytes>() {
    std::memmove(to, from, Bytes);
    std::memmove(reinterpret_cast<char*>(to) + size - Bytes, reinterpret_cast<const char*>(from) + size - Bytes, Bytes);
  };
  if (size < 4 || count > 16 * step) {
    std::memmove(to, from, size);
    return;
  }
  if (size < 8) return by_ends.template operator()<4>();
  if (size < 16) return by_ends.template operator()<8>();
  if (size < 32) return by_ends.template operator()<16>();
  const auto move = [=](int64_t at) {
    Lanes<char, built_vector_bytes == 16 ? 16 : 32> bytes;
    for (size_t part = 0; part < step; part += sizeof(bytes) / sizeof(T)) {
      load_lanes(bytes, from + at + part);
      store_lanes(to + at + part, bytes);
    }
  };
  for (int64_t at = 0; at < count; at += step) move(std::min(at, count - step));
}

/// For elements of four bytes: sets `to[j * to_stride + i]` to `from[i * from_stride + j]`, for each row i and column
/// j.
void transpose_words(void* to, int64_t to_stride, const void* from, int64_t from_stride, int64_t rows, int64_t columns);

/// Converts neighbouring elements, with the processor's own instructions where it has them.
void convert_row(float* to, const Half* from, int64_t count);
void convert_row(Half* to, const float* from, int64_t count);
void convert_row(float* to, const BFloat16* from, int64_t count);
void convert_row(BFloat16* to, const float* from, int64_t count);

template <class To, class From>
void convert_row(To* to, const From* from, int64_t count) {
  if constexpr (std::is_same_v<To, From>) {
    copy_row(to, from, count);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
  }
}

}  // namespace kiln::detail
