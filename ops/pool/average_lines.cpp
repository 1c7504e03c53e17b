// Average pooling of contiguous images on the CPU, one axis at a time. The input rows that an output row draws on are
// summed in vector instructions, and that line is then gathered along the width by tables, with no division.
#include <array>

#include "kiln/detail/long_sums.h"
#include "pool/average.h"

namespace kiln::detail {
namespace {

constexpr int max_width = 1024;

template <class T, bool is_gradient>
void average_lines(const Call& call) {
  using C = Compute<T>;
  const auto& attrs = call.attrs<PoolAttrs>();
  const AverageAxis rows{attrs.rows, attrs.averaging}, columns{attrs.columns, attrs.averaging};
  const int64_t in_height = call.input(0).size(-2), in_width = call.input(0).size(-1);
  const int64_t height = call.output().size(-2), width = call.output().size(-1);
  std::array<Span, max_width> sources;
  std::array<C, max_width> shares;  // of each window
  for (int i = 0; i < width; ++i) sources[i] = is_gradient ? columns.windows_over(i) : columns.inputs(i);
  for (int i = 0; i < attrs.columns.output; ++i) shares[i] = 1 / static_cast<C>(columns.divisor(i));

  const T* in = call.in<T>(0);
  T* out = call.out<T>();
  parallel_for(call.output().numel() / width, grain_for(in_width + width), [&](int64_t begin, int64_t end) {
    std::array<C, max_width> line, totals;
    for (int64_t index = begin; index < end; ++index) {
      const int out_row = static_cast<int>(index % height);
      const Span down = is_gradient ? rows.windows_over(out_row) : rows.inputs(out_row);
      std::fill_n(line.begin(), in_width, C{0});
      LongSums<C> running{line.data(), totals.data(), in_width};
      for (int row = down.begin; row < down.end; ++row) {
        const T* from = in + (index / height * in_height + row) * in_width;
        const C share = 1 / static_cast<C>(rows.divisor(is_gradient ? row : out_row));
        for (int i = 0; i < in_width; ++i) line[i] += convert<C>(from[i]) * (is_gradient ? share * shares[i] : share);
        running.added();
      }
      running.finish();
      for (int i = 0; i < width; ++i) {
        C total = 0;
        for (int source = sources[i].begin; source < sources[i].end; ++source) total += line[source];
        out[index * width + i] = convert<T>(is_gradient ? total : total * shares[i]);
      }
    }
  });
}

template <bool is_gradient>
Kernel lines_kernel() {
  const auto accepts = [](const Call& call) {
    return all_tensors(call,
                       [](const Tensor& tensor) { return tensor.is_contiguous() && tensor.size(-1) <= max_width; });
  };
  const auto run = [](const Call& call) {
    with_floating(call.input(0).dtype(), [&]<class T>() { average_lines<T, is_gradient>(call); });
  };
  return {.name = "lines", .priority = 2, .strided = true, .accepts = accepts, .run = run};
}

const Kernel& average_by_lines = add_kernel("avg_pool2d", lines_kernel<false>());
const Kernel& spread_by_lines = add_kernel("avg_pool2d_grad", lines_kernel<true>());

}  // namespace
}  // namespace kiln::detail
