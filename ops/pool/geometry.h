#pragma once

#include <algorithm>

#include "kiln/detail/kernel_tools.h"
#include "kiln/ops/window.h"

/// Max pooling is three ops. `max_pool2d(x)` gives the maxima and their positions: for each output, which tap of its
/// window won, counted in row-major order. `max_pool2d_grad(dy, positions)` carries values from the outputs to those
/// taps, and `max_pool2d_pick(x, positions)` from the taps to the outputs, so each is the other's gradient.
namespace kiln::detail {

struct Span {
  int begin, end;
};

/// `ceil_div`, with no division for the usual steps: a GPU has no instruction for one.
KILN_HOST_DEVICE int steps_to(int distance, int step) {
  return step <= 2 ? distance - (distance >> 1) * (step - 1) : ceil_div(distance, step);
}

/// The windows along the height or the width.
struct PoolAxis {
  int input, output;
  int size, stride, padding, dilation;

  /// The input that a tap of a window reads, which may lie in the padding.
  KILN_HOST_DEVICE int input_at(int window, int tap) const { return window * stride - padding + tap * dilation; }
  KILN_HOST_DEVICE bool contains(int place) const { return place >= 0 && place < input; }

  /// The taps of a window that lie inside the image.
  KILN_HOST_DEVICE Span taps(int window) const {
    const int start = input_at(window, 0);
    return {start >= 0 ? 0 : steps_to(-start, dilation),
            input_at(window, size - 1) < input ? size : steps_to(input - start, dilation)};
  }

  /// The windows whose first and last taps enclose an input.
  KILN_HOST_DEVICE Span windows_over(int place) const {
    const int beyond_first = place - input_at(0, size - 1), end = steps_to(place + padding + 1, stride);
    return {beyond_first <= 0 ? 0 : steps_to(beyond_first, stride), end < output ? end : output};
  }

  /// The tap by which one of those windows reads the input, or -1 if its dilation steps over it.
  KILN_HOST_DEVICE int tap_at(int window, int place) const {
    const int distance = place - input_at(window, 0);
    if (dilation == 1) return distance;
    return distance % dilation == 0 ? distance / dilation : -1;
  }

  /// Whether the windows are the pairs (0, 1), (2, 3) and so on, all inside the image.
  bool is_pairs() const { return size == 2 && stride == 2 && padding == 0 && dilation == 1 && output == input / 2; }

  /// Whether each input lies in exactly one window, and each window inside the image.
  bool is_tiling() const { return size == stride && padding == 0 && dilation == 1 && input == int64_t{output} * size; }

  friend bool operator==(const PoolAxis&, const PoolAxis&) = default;
};

/// The windows of an average: with or without their padding in the divisor, or stretched to cover the image. Adaptive
/// ones use only an axis's `input` and `output`.
enum class Averaging : uint8_t { count_padding, skip_padding, adaptive };

struct PoolAttrs {
  PoolAxis rows, columns;
  bool channels_last;  ///< The layout of the outputs.
  Averaging averaging = Averaging::count_padding;
  bool ceil_mode = false;  ///< What decided the sizes of the outputs.

  bool is_tiling() const { return rows.is_tiling() && columns.is_tiling(); }
  DType position_dtype() const { return rows.size * columns.size <= 256 ? DType::u8 : DType::i32; }
};

/// Whether a later tap takes over as the maximum. As in PyTorch, a NaN always does.
template <class T>
KILN_HOST_DEVICE bool beats(T later, T best) {
  return static_cast<bool>((later > best) | math::is_nan(later));  // no branch, so that loops vectorise
}

/// The maximum of a 2x2 window, and its position.
template <class T>
KILN_HOST_DEVICE T max_of_four(T first, T second, T third, T fourth, uint8_t& position) {
  int winner = 0;
  const auto challenge = [&](T value, int tap) {
    const bool wins = beats(value, first);
    first = wins ? value : first;
    winner = wins ? tap : winner;
  };
  challenge(second, 1);
  challenge(third, 2);
  challenge(fourth, 3);
  position = static_cast<uint8_t>(winner);
  return first;
}

/// Whether `holds` is true of all the images of a call.
template <class Predicate>
bool all_tensors(const Call& call, const Predicate& holds) {
  return std::ranges::all_of(call.inputs(), holds) && std::ranges::all_of(call.outputs(), holds);
}

/// Whether the call pools contiguous images by 2x2 windows that do not overlap.
inline bool is_contiguous_2x2(const Call& call) {
  const auto& attrs = call.attrs<PoolAttrs>();
  return attrs.rows.is_pairs() && attrs.columns.is_pairs() &&
         all_tensors(call, [](const Tensor& tensor) { return tensor.is_contiguous(); });
}

}  // namespace kiln::detail
