#pragma once

#include "pool/pixels.h"

/// Average pooling is two ops, each the other's gradient: `avg_pool2d` takes each window's mean, and `avg_pool2d_grad`
/// spreads a value over its window. They are functors like those of max pooling.
namespace kiln::detail {

/// The windows of an average along the height or the width.
struct AverageAxis {
  PoolAxis axis;
  Averaging averaging;

  /// The inputs under a window.
  KILN_HOST_DEVICE Span inputs(int window) const {
    if (averaging == Averaging::adaptive) return stretched(window, axis.output, axis.input);
    const int start = axis.input_at(window, 0);
    return {math::max(start, 0), math::min(start + axis.size, axis.input)};
  }

  KILN_HOST_DEVICE Span windows_over(int place) const {
    return averaging == Averaging::adaptive ? stretched(place, axis.input, axis.output) : axis.windows_over(place);
  }

  /// What a window's sum is divided by. The part that `ceil_mode` hangs beyond the padding never counts.
  KILN_HOST_DEVICE int divisor(int window) const {
    if (averaging == Averaging::count_padding)
      return math::min(axis.size, axis.input + axis.padding - axis.input_at(window, 0));
    const Span span = inputs(window);
    return span.end - span.begin;
  }

 private:
  /// The cells, of `to` on a line, that overlap one of `from` cells on the same line.
  KILN_HOST_DEVICE static Span stretched(int64_t cell, int64_t from, int64_t to) {
    const auto divided = [&](int64_t number) {  // 32 bits divide several times as fast
      return static_cast<int>(number <= UINT32_MAX ? static_cast<uint32_t>(number) / static_cast<uint32_t>(from)
                                                   : number / from);
    };
    return {divided(cell * to), divided((cell + 1) * to + from - 1)};
  }
};

template <class T, int Pack, bool is_gradient>
struct Average {
  using C = Compute<T>;

  AverageAxis rows, columns;
  PixelPacks<T, Pack> in, out;

  explicit Average(const Call& call)
      : rows{call.attrs<PoolAttrs>().rows, call.attrs<PoolAttrs>().averaging},
        columns{call.attrs<PoolAttrs>().columns, call.attrs<PoolAttrs>().averaging},
        in(call.input(0)),
        out(call.output()) {}

  /// In the gradient, an input pixel gathers from the windows over it, so windows that overlap need no atomics.
  KILN_HOST_DEVICE void operator()(Pixel pixel, int64_t first_channel, int64_t channels) const {
    const Span down = is_gradient ? rows.windows_over(pixel.row) : rows.inputs(pixel.row);
    const Span across = is_gradient ? columns.windows_over(pixel.column) : columns.inputs(pixel.column);
    constexpr int64_t longest_in_f32 = 1024;  // the rounding errors of a sum grow with its length
    if (int64_t{down.end - down.begin} * (across.end - across.begin) > longest_in_f32) {
      add_up<double>(pixel, down, across, first_channel, channels);
    } else {
      add_up<C>(pixel, down, across, first_channel, channels);
    }
  }

 private:
  template <class Total>
  KILN_HOST_DEVICE void add_up(Pixel pixel, Span down, Span across, int64_t first_channel, int64_t channels) const {
    const C own_share = is_gradient ? 1 : share_of(pixel.row, pixel.column);
    for (int64_t channel = first_channel; channel < first_channel + channels; channel += Pack) {
      std::array<Total, Pack> totals = {};
      for (int row = down.begin; row < down.end; ++row) {
        for (int column = across.begin; column < across.end; ++column) {
          const auto values = in.template load<C>({pixel.image, row, column}, channel);
          const C share = is_gradient ? share_of(row, column) : 1;
          for_pack<Pack>([&](int i) { totals[i] += values[i] * share; });
        }
      }
      std::array<C, Pack> results;
      for_pack<Pack>([&](int i) { results[i] = static_cast<C>(totals[i]) * own_share; });
      out.store(pixel, channel, results);
    }
  }

  KILN_HOST_DEVICE C share_of(int row, int column) const {
    return 1 / (static_cast<C>(rows.divisor(row)) * static_cast<C>(columns.divisor(column)));
  }
};

}  // namespace kiln::detail
