#pragma once

#include <cstdint>

/// The inner loops of convolution on the CPU: sums over lines of pixels, in f32 or f64.
namespace kiln::detail::conv::lines {

/// A tile of sums takes this many lines, or twice as many with AVX-512, by this many vectors.
inline constexpr int height = 4;
inline constexpr int width = 3;

/// Lines of pixels that start at any offsets from one address, and may overlap.
template <class F>
struct Lines {
  F* data;
  const int64_t* offsets;
  int64_t count;

  F* operator[](int64_t line) const { return data + offsets[line]; }
};

/// The most vectors, or pixels of panels, to give `add_dots` at once: it adds them one after another.
inline constexpr int64_t most_terms = 512;

/// Where the vectors that cover a line start. The list goes on to a multiple of `width`.
struct Starts {
  const int64_t* at;
  int64_t count;
};

/// The pixels of a line that are not in a gap.
struct Rows {
  int64_t count, length, pitch;
};

/// The place of the factor from line `from` to line `to`, among those packed for `mix`.
inline int64_t factor_index(int64_t to, int64_t from, int64_t from_count) {
  return (to / height * from_count + from) * height + to % height;
}

/// Sets each line of `to` to a weighted sum of the lines of `from` plus its own one of `biases`. Without biases, it
/// adds the sum to the line.
template <class F>
void mix(Lines<F> to, Lines<F> from, const F* factors, Starts starts, const F* biases);

/// Adds the dot product of each line of `a` with each line of `b` to `dots`, which is [a.count, b.count].
/// Outside `rows`, `a` must be zero, and what `b` holds does not count.
template <class F>
void add_dots(F* dots, Lines<F> a, Lines<F> b, Starts starts, Rows rows);

/// The same with the columns of a product's panels for `b`, which leaves no vector to sum across its lanes.
void add_dots(float* dots, Lines<float> a, Rows rows, const float* panels, int64_t columns);

}  // namespace kiln::detail::conv::lines
