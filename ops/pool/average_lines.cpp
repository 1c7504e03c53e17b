// Average pooling of images without gaps on the CPU, one axis at a time. The input rows that an output row draws on are
// summed in vector instructions, and that line is then gathered along the width by tables, with no division.
#include "index/task_buffers.h"
#include "kiln/detail/long_sums.h"
#include "pool/pixel_kernels.h"

namespace kiln::detail {
namespace {

/// Rounding errors grow with a sum's length, so this one is in f64.
template <class C>
C sum_of_long_run(const C* values, int64_t count, int64_t step) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < count; ++i) total += values[i * step];
  return static_cast<C>(total);
}

/// The sum of `count` elements that lie `step` apart.
template <class C>
[[gnu::always_inline]] inline C sum_of_run(const C* values, int64_t count, int64_t step) {
  if (count == 1) return values[0];
  if (count >= 16) return sum_of_long_run(values, count, step);
  C total = 0;
#pragma GCC unroll 1
  for (int64_t i = 0; i < count; ++i) total += values[i * step];
  return total;
}

/// How many channels lie side by side in a line.
int64_t channels_in_line(const Call& call) {
  return call.attrs<PoolAttrs>().channels_last ? call.output().size(-3) : 1;
}

/// A thread takes a range of the output's rows, with the tables and two lines in its buffer.
BufferedTasks ranges_of_rows(const Call& call) {
  const int64_t work = call.input(0).numel() + call.output().numel();
  const int64_t count = std::clamp<int64_t>(work / parallel_grain, 1, num_threads());
  const int64_t longest = std::max(call.input(0).size(-1), call.output().size(-1)) * channels_in_line(call);
  return {count, parallel_grain, longest * (sizeof(Span) + 3 * sizeof(double))};
}

template <class T, bool is_gradient>
void average_lines(const Call& call) {
  using C = Compute<T>;
  const auto& attrs = call.attrs<PoolAttrs>();
  const AverageAxis rows{attrs.rows, attrs.averaging}, columns{attrs.columns, attrs.averaging};
  const int64_t channels = channels_in_line(call);
  const int64_t in_height = call.input(0).size(-2), in_length = call.input(0).size(-1) * channels;
  const int64_t height = call.output().size(-2), width = call.output().size(-1), length = width * channels;
  const T* in = call.in<T>(0);
  T* out = call.out<T>();
  const BufferedTasks ranges = ranges_of_rows(call);
  ranges.run(call, [&](int64_t range, void* buffer) {
    auto* const sources = static_cast<Span*>(buffer);
    C *const line = reinterpret_cast<C*>(sources + width), *const totals = line + in_length;
    C* const shares = totals + in_length;  // of each window
    for (int i = 0; i < width; ++i) sources[i] = is_gradient ? columns.windows_over(i) : columns.inputs(i);
    for (int i = 0; i < attrs.columns.output; ++i)
      std::fill_n(shares + i * channels, channels, 1 / static_cast<C>(columns.divisor(i)));

    const int64_t all = call.output().numel() / length;
    const int64_t begin = all * range / ranges.count, end = all * (range + 1) / ranges.count;
    Span summed{0, -1};
    for (int64_t index = begin; index < end; ++index) {
      const int out_row = static_cast<int>(index % height);
      const Span down = is_gradient ? rows.windows_over(out_row) : rows.inputs(out_row);
      T* const to = out + index * length;
      if (is_gradient && out_row > 0 && down.begin == summed.begin && down.end == summed.end) {
        std::copy_n(to - length, length, to);  // it lies under the same windows as the row above
        continue;
      }
      summed = down;
      std::fill_n(line, in_length, C{0});
      LongSums<C> running{line, totals, in_length};
      for (int row = down.begin; row < down.end; ++row) {
        const T* from = in + (index / height * in_height + row) * in_length;
        const C share = 1 / static_cast<C>(rows.divisor(is_gradient ? row : out_row));
#pragma omp simd
        for (int64_t i = 0; i < in_length; ++i)
          line[i] += convert<C>(from[i]) * (is_gradient ? share * shares[i] : share);
        running.added();
      }
      running.finish();
      for (int64_t channel = 0; channel < channels; ++channel) {
        for (int64_t i = 0, at = channel; i < width; ++i, at += channels) {
          const auto [first, last] = sources[i];
          const C total = sum_of_run(line + first * channels + channel, last - first, channels);
          to[at] = convert<T>(is_gradient ? total : total * shares[at]);
        }
      }
    }
  });
}

template <bool is_gradient>
Kernel lines_kernel() {
  const auto accepts = [](const Call& call) {
    const bool channels_last = call.attrs<PoolAttrs>().channels_last;
    return !lies_in_packs(call, 8) && all_tensors(call, [&](const Tensor& tensor) {
      return channels_last ? is_channels_last(tensor) : tensor.is_contiguous();
    });
  };
  const auto scratch = [](const Call& call) { return ranges_of_rows(call).scratch_bytes(); };
  const auto run = [](const Call& call) {
    with_floating(call.input(0).dtype(), [&]<class T>() { average_lines<T, is_gradient>(call); });
  };
  return {.name = "lines", .priority = 2, .strided = true, .accepts = accepts, .scratch = scratch, .run = run};
}

const Kernel& average_by_lines = add_kernel("avg_pool2d", lines_kernel<false>());
const Kernel& spread_by_lines = add_kernel("avg_pool2d_grad", lines_kernel<true>());

}  // namespace
}  // namespace kiln::detail
