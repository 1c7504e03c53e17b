#include "blocks.h"

#include <array>

namespace kiln::detail {
namespace {

template <class T>
void move_elements(const Lines& to, const Lines& from, int64_t lines, int64_t length) {
  with_vectors_for<T>([=](auto /*bytes*/) {
    int64_t line = 0;
    // Short lines that follow one another are each filled a whole vector long, which the next ones overwrite.
    constexpr int64_t lanes = 16;
    if (from.along == 0 && to.along == 1 && to.across == length && length < lanes) {
      for (; (lines - line) * length >= lanes; ++line) {
        T* const out = static_cast<T*>(to.data) + line * length;
        const T value = static_cast<const T*>(from.data)[line * from.across];
#pragma omp simd
        for (int64_t i = 0; i < lanes; ++i) out[i] = value;
      }
    }
    for (; line < lines; ++line) {
      T* const out = static_cast<T*>(to.data) + line * to.across;
      const T* const in = static_cast<const T*>(from.data) + line * from.across;
      if (to.along == 1 && from.along == 1) {
        if (out != in) copy_row(out, in, length);
      } else if (to.along == 1 && from.along == 0) {
        const T value = *in;
#pragma omp simd
        for (int64_t i = 0; i < length; ++i) out[i] = value;
      } else {
#pragma GCC unroll 1
        for (int64_t i = 0; i < length; ++i) out[i * to.along] = in[i * from.along];
      }
    }
  });
}

/// Calls `body.operator()<T>(combine)`, with the reduction's compute type and its function of two values.
template <class Body>
void with_reducer(const Formula::Node& node, const Body& body) {
  const auto typed = [&]<class T>() {
    if (node.reducer == Formula::Reducer::max)
      return body.template operator()<T>([](auto a, auto b) { return math::max(a, b); });
    if (node.reducer == Formula::Reducer::min)
      return body.template operator()<T>([](auto a, auto b) { return math::min(a, b); });
    if constexpr (std::is_integral_v<T>) {  // unsigned, so that overflow wraps
      return body.template operator()<T>([](T a, T b) { return static_cast<T>(static_cast<uint64_t>(a) + b); });
    } else {
      return body.template operator()<T>(std::plus());
    }
  };
  if (node.compute == DType::f32) return typed.template operator()<float>();
  return node.compute == DType::f64 ? typed.template operator()<double>() : typed.template operator()<int64_t>();
}

template <class T, class Combine>
T reduce_line(const T* line, int64_t length, const Combine& combine) {
  constexpr int lanes = 16;
  T result = line[0];
  int64_t i = 1;
  if (length >= lanes) {
    std::array<T, lanes> own;
    std::copy_n(line, lanes, own.begin());
    for (i = lanes; i + lanes <= length; i += lanes) {
#pragma omp simd
      for (int lane = 0; lane < lanes; ++lane) own[lane] = combine(own[lane], line[i + lane]);
    }
#pragma GCC unroll 2
    for (int half = lanes / 2; half >= 4; half /= 2) {
#pragma omp simd
      for (int lane = 0; lane < half; ++lane) own[lane] = combine(own[lane], own[lane + half]);
    }
    result = combine(combine(own[0], own[2]), combine(own[1], own[3]));
  }
  for (; i < length; ++i) result = combine(result, line[i]);
  return result;
}

}  // namespace

void move_lines(size_t bytes, const Lines& to, const Lines& from, int64_t lines, int64_t length) {
  if (bytes == 4 && lines > 1 && to.along == 1 && from.across == 1 && from.along > 1)
    return transpose_words(to.data, to.across, from.data, from.along, length, lines);
  if (bytes == 4 && lines > 1 && from.along == 1 && to.across == 1 && to.along > 1)
    return transpose_words(to.data, to.along, from.data, from.across, lines, length);
  const auto move = bytes == 4   ? move_elements<float>
                    : bytes == 8 ? move_elements<int64_t>
                    : bytes == 2 ? move_elements<uint16_t>
                                 : move_elements<uint8_t>;
  if (to.across == length * to.along && from.across == length * from.along) return move(to, from, 1, lines * length);
  move(to, from, lines, length);
}

void reduce_lines(const Formula::Node& node, void* to, const void* from, int64_t lines, int64_t length, bool is_along) {
  with_reducer(node, [&]<class T>(const auto& combine) {
    T* const out = static_cast<T*>(to);
    const T* const in = static_cast<const T*>(from);
    with_vectors_for<T>([=](auto /*bytes*/) {
      if (is_along) {
        for (int64_t line = 0; line < lines; ++line) out[line] = reduce_line(in + line * length, length, combine);
        return;
      }
      copy_row(out, in, length);
      for (const T* line = in + length; line < in + lines * length; line += length) {
#pragma omp simd
        for (int64_t i = 0; i < length; ++i) out[i] = combine(out[i], line[i]);
      }
    });
  });
}

void gather_totals(const Formula::Node& node, void* totals, const void* results, int64_t count, bool starts) {
  with_reducer(node, [&]<class T>(const auto& combine) {
    using Wide = std::conditional_t<std::is_integral_v<T>, T, double>;
    Wide* const out = static_cast<Wide*>(totals);
    const T* const in = static_cast<const T*>(results);
    if (starts) return convert_row(out, in, count);
    with_vectors_for<T>([=](auto /*bytes*/) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) out[i] = combine(out[i], static_cast<Wide>(in[i]));
    });
  });
}

void finish_results(void* to, DType dtype, void* from, DType held, int64_t count, int64_t divisor) {
  static const LoopFunction divide = defined_functor(find_op("div")).run, keep = identity_functor().run;
  const ElementwiseLoop loop{
      1, divisor != 1 ? 2 : 1, count, {count}, held, {to, dtype, {1}}, {{from, held, {1}}}, {0, divisor}};
  (divisor != 1 ? divide : keep)(loop);
}

}  // namespace kiln::detail
