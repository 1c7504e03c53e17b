// Max pooling of contiguous images on the CPU, with any window. One tap at a time challenges the maxima of a whole row
// of windows, so that vector lanes run along it. The gradient goes straight to the taps that won.
#include <algorithm>
#include <array>

#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/independent_iterations.h"
#include "pool/geometry.h"

namespace kiln::detail {
namespace {

/// Calls `body(plane)` for each channel of each image.
template <class Body>
void for_each_plane(const PoolAttrs& attrs, int64_t windows, const Body& body) {
  const int64_t each = int64_t{attrs.rows.output} * attrs.columns.output;
  parallel_for(windows / each, grain_for(each * attrs.rows.size * attrs.columns.size), [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin; plane < end; ++plane) body(plane);
  });
}

constexpr int most_windows = 256;  // of a row, at a time

/// The usual strides are constants, for which the loads vectorise.
template <int Stride>
void challenge(const float* values, int stride, int count, int tap, float* best, int* winners) {
  KILN_INDEPENDENT_ITERATIONS
  for (int i = 0; i < count; ++i) {
    const float value = values[int64_t{i} * (Stride > 0 ? Stride : stride)];
    const bool wins = beats(value, best[i]);
    best[i] = wins ? value : best[i];
    winners[i] = wins ? tap : winners[i];
  }
}

/// For the windows from `first` up to `last` of one row.
void find_row_maxima(const PoolAttrs& attrs, const float* x, int row, int first, int last, float* best,
                     uint8_t* positions) {
  const PoolAxis rows = attrs.rows, columns = attrs.columns;
  const Span down = rows.taps(row);
  std::array<int, most_windows> winners;
  for (int i = first; i < last; ++i) {
    best[i] = -math::infinity<float>();
    winners[i - first] = down.begin * columns.size + (columns.input_at(i, 0) >= 0 ? 0 : columns.taps(i).begin);
  }
  for (int y = down.begin; y < down.end; ++y) {
    for (int tap = 0; tap < columns.size; ++tap) {
      int begin = first, end = last;
      while (begin < end && columns.input_at(begin, tap) < 0) ++begin;
      while (begin < end && columns.input_at(end - 1, tap) >= columns.input) --end;
      if (begin == end) continue;
      const float* const values = x + int64_t{rows.input_at(row, y)} * columns.input + columns.input_at(begin, tap);
      const auto run = [&]<int Stride>() {
        challenge<Stride>(values, columns.stride, end - begin, y * columns.size + tap, best + begin,
                          &winners[begin - first]);
      };
      columns.stride == 1 ? run.operator()<1>() : columns.stride == 2 ? run.operator()<2>() : run.operator()<0>();
    }
  }
  std::copy_n(winners.begin(), last - first, positions + first);
}

void pool_planes(const Call& call) {
  const PoolAttrs attrs = call.attrs<PoolAttrs>();
  const int width = attrs.columns.output;
  const auto* const x = call.in<float>(0);
  auto* const maxima = call.out<float>();
  auto* const positions = call.out<uint8_t>(1);
  for_each_plane(attrs, call.output().numel(), [&](int64_t plane) {
    with_widest_vectors([&](auto /*bytes*/) {
      for (int row = 0; row < attrs.rows.output; ++row) {
        const int64_t start = (plane * attrs.rows.output + row) * width;
        for (int first = 0; first < width; first += most_windows) {
          find_row_maxima(attrs, x + plane * attrs.rows.input * attrs.columns.input, row, first,
                          std::min(first + most_windows, width), maxima + start, positions + start);
        }
      }
    });
  });
}

void unpool_planes(const Call& call) {
  const PoolAttrs attrs = call.attrs<PoolAttrs>();
  const PoolAxis rows = attrs.rows, columns = attrs.columns;
  std::array<std::pair<int, int>, 256> taps = {};  // the row and the column of each position
  for (int tap = 0; tap < rows.size * columns.size; ++tap) taps[tap] = {tap / columns.size, tap % columns.size};
  const auto* const dy = call.in<float>(0);
  const auto* const positions = call.in<uint8_t>(1);
  auto* const all = call.out<float>();
  for_each_plane(attrs, call.input(0).numel(), [&](int64_t plane) {
    float* const dx = all + plane * rows.input * columns.input;
    std::fill_n(dx, int64_t{rows.input} * columns.input, 0.0F);
    int64_t window = plane * rows.output * columns.output;
    for (int row = 0; row < rows.output; ++row) {
      for (int column = 0; column < columns.output; ++column, ++window) {
        const auto [down, across] = taps[positions[window]];
        const int y = rows.input_at(row, down), x = columns.input_at(column, across);
        // A dilated window can miss the image altogether, and its position then lies past its last tap.
        if (positions[window] < rows.size * columns.size && rows.contains(y) && columns.contains(x))
          dx[int64_t{y} * columns.input + x] += dy[window];
      }
    }
  });
}

Kernel planes_kernel(void (*run)(const Call&)) {
  const auto accepts = [](const Call& call) {
    return call.input(0).dtype() == DType::f32 && call.input(0).numel() > 0 &&
           call.attrs<PoolAttrs>().position_dtype() == DType::u8 &&
           all_tensors(call, [](const Tensor& tensor) { return tensor.is_contiguous(); });
  };
  return {.name = "planes", .priority = 1, .strided = true, .accepts = accepts, .run = run};
}

const Kernel& forward_planes = add_kernel("max_pool2d", planes_kernel(pool_planes));
const Kernel& grad_planes = add_kernel("max_pool2d_grad", planes_kernel(unpool_planes));

}  // namespace
}  // namespace kiln::detail
