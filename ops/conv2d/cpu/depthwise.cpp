// One filter for each channel, on channels-last images. Vector lanes run across the channels.
//
// The three passes are one computation. A pixel of the result, or a tap of the weight's gradient, is a sum of products
// of the two other operands over a rectangle. The sums of up to 8 vectors of channels stay in registers meanwhile.
#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "conv2d/kernels.h"
#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/kernel_tools.h"

namespace kiln::detail::conv {
namespace {

/// The weight's gradient is summed in so many parts at most. The cut depends on the shape alone, not on the threads.
constexpr int64_t depthwise_parts = 16;

/// One side of such a rectangle: where it starts in each of the two operands, and their steps, in elements.
struct RectangleSide {
  int64_t a = 0, b = 0, a_step = 0, b_step = 0, count = 0;

  void add(int64_t in_a, int64_t in_b) {
    if (count == 0) a = in_a, b = in_b;
    if (count == 1) a_step = in_a - a, b_step = in_b - b;
    ++count;
  }
  RectangleSide part(int64_t first, int64_t most) const {
    return {a + first * a_step, b + first * b_step, a_step, b_step, std::min(most, count - first)};
  }
};

/// For each row or column of the pass's result, the side of its rectangle. The filters lie as [rows, columns,
/// channels].
std::vector<RectangleSide> sides_along(int dim, ConvPass pass, const ConvGeometry& g, const ConvOperands& tensors) {
  const bool is_down = dim == 2;
  const int64_t inputs = tensors.x.size(dim), outputs = tensors.y.size(dim), taps = tensors.weight.size(dim);
  const int64_t stride = is_down ? g.stride_height : g.stride_width, pad = is_down ? g.pad_top : g.pad_left;
  const int64_t dilation = is_down ? g.dilation_height : g.dilation_width;
  const int64_t x_step = tensors.x.stride(dim), y_step = tensors.y.stride(dim);
  const int64_t tap_step = (is_down ? g.filter_width : 1) * g.in_channels;
  std::vector<RectangleSide> sides(pass == ConvPass::forward ? outputs : pass == ConvPass::input_grad ? inputs : taps);
  for (int64_t y = 0; y < outputs; ++y) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t x = y * stride + tap * dilation - pad;
      if (x < 0 || x >= inputs) continue;
      if (pass == ConvPass::forward) sides[y].add(x * x_step, tap * tap_step);
      if (pass == ConvPass::input_grad) sides[x].add(y * y_step, tap * tap_step);
      if (pass == ConvPass::weight_grad) sides[tap].add(x * x_step, y * y_step);
    }
  }
  return sides;
}

/// For the channels from `first` on: to = start + the sum of a * b over the rectangle. It takes `Count` vectors at a
/// time, then fewer, and then single channels.
template <int Bytes, int Count, class T>
[[gnu::always_inline]] inline void sum_rectangle(T* to, const T* start, const T* a, const T* b,
                                                 const RectangleSide& down, const RectangleSide& across, int64_t first,
                                                 int64_t channels) {
  constexpr int64_t lanes = Bytes / sizeof(T);
  for (; first + Count * lanes <= channels; first += Count * lanes) {
    Lanes<T, Bytes> sums[Count], left, right;
#pragma GCC unroll 8
    for (int v = 0; v < Count; ++v) load_lanes(sums[v], start + first + v * lanes);
    for (int64_t i = 0; i < down.count; ++i) {
      int64_t in_a = down.a + i * down.a_step + across.a + first, in_b = down.b + i * down.b_step + across.b + first;
      for (int64_t j = 0; j < across.count; ++j, in_a += across.a_step, in_b += across.b_step) {
#pragma GCC unroll 8
        for (int v = 0; v < Count; ++v) {
          load_lanes(left, a + in_a + v * lanes);
          load_lanes(right, b + in_b + v * lanes);
          sums[v] += left * right;
        }
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < Count; ++v) store_lanes(to + first + v * lanes, sums[v]);
  }
  if (first == channels) return;
  if constexpr (Count > 1) {
    sum_rectangle<Bytes, Count / 2>(to, start, a, b, down, across, first, channels);
  } else if constexpr (lanes > 1) {
    sum_rectangle<(Bytes > 16 ? Bytes / 2 : sizeof(T)), 1>(to, start, a, b, down, across, first, channels);
  }
}

template <class T>
class DepthwiseRows {
 public:
  explicit DepthwiseRows(const Call& call)
      : call_(call), g_(geometry_of(call)), tensors_(operands_of(call)), channels_(g_.in_channels) {}

  /// The forward pass or the input's gradient. The scratch has the filters, and then the bias or zeros.
  void make_images() const {
    const int64_t weights = g_.filter_taps() * channels_;
    T *const filters = call_.scratch<T>(), *const start = filters + weights;
    const T* const bias = call_.in<T>(2);
    for (int64_t i = 0; i < weights; ++i) filters[i] = weight_at(i);
    for (int64_t c = 0; c < channels_; ++c) start[c] = bias != nullptr ? bias[c * call_.input(2).stride(0)] : 0;

    const Tensor &from = call_.input(0), &to = call_.output();
    const auto rows = sides_along(2, pass_of(call_), g_, tensors_),
               columns = sides_along(3, pass_of(call_), g_, tensors_);
    const int64_t height = std::ssize(rows);
    parallel_for(g_.batch * height, grain_for(g_.out_width * weights / 4), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        sum_row(to.data<T>() + row / height * to.stride(0) + row % height * to.stride(2), to.stride(3), start, 0,
                from.data<T>() + row / height * from.stride(0), filters, rows[row % height], columns);
      }
    });
  }

  /// It takes a few rows and columns of dy at a time, which stay in the cache for all the taps. Each part has totals in
  /// f64 in the scratch, and beside them the sums of the last few hundred terms.
  void make_weight_grad() const {
    constexpr int64_t most_terms = 256, band_elements = 4096;
    const int64_t weights = g_.filter_taps() * channels_, width = std::min(g_.out_width, most_terms);
    const int64_t height = std::clamp<int64_t>(band_elements / channels_ / width, 1, most_terms / width);
    const int64_t bands = ceil_div(g_.out_height, height), stretches = ceil_div(g_.out_width, width);
    const int64_t pieces = g_.batch * bands * stretches, parts = std::min(pieces, depthwise_parts);
    const int64_t pieces_in_a_sum = most_terms / (height * width);
    const auto rows = sides_along(2, ConvPass::weight_grad, g_, tensors_);
    const auto columns = sides_along(3, ConvPass::weight_grad, g_, tensors_);
    auto* const all = call_.scratch<double>();

    parallel_for(parts, grain_for(pieces / parts * height * width * weights / 4), [&](int64_t begin, int64_t end) {
      std::vector<RectangleSide> stretch = columns;
      for (int64_t part = begin; part < end; ++part) {
        double* const totals = all + part * 2 * weights;
        T* const sums = reinterpret_cast<T*>(totals + weights);
        std::fill_n(totals, weights, 0.0);
        std::fill_n(sums, weights, T{0});
        const int64_t last = (part + 1) * pieces / parts - 1;
        for (int64_t piece = part * pieces / parts; piece <= last; ++piece) {
          const int64_t image = piece / stretches / bands, band = piece / stretches % bands;
          for (size_t s = 0; s < columns.size(); ++s) stretch[s] = columns[s].part(piece % stretches * width, width);
          for (int64_t r = 0; r < g_.filter_height; ++r) {
            T* const row = sums + r * g_.filter_width * channels_;
            sum_row(row, channels_, row, channels_, tensors_.x.template data<T>() + image * tensors_.x.stride(0),
                    tensors_.y.template data<T>() + image * tensors_.y.stride(0), rows[r].part(band * height, height),
                    stretch);
          }
          if ((last - piece) % pieces_in_a_sum != 0) continue;
          for (int64_t i = 0; i < weights; ++i) totals[i] += std::exchange(sums[i], 0);
        }
      }
    });
    for (int64_t i = 0; i < weights; ++i) {
      for (int64_t part = 1; part < parts; ++part) all[i] += all[part * 2 * weights + i];
      weight_at(i) = static_cast<T>(all[i]);
    }
  }

 private:
  /// Element i of the weight as [taps, channels].
  T& weight_at(int64_t i) const {
    const Strides& steps = tensors_.weight.strides();
    const int64_t tap = i / channels_;
    return tensors_.weight.template data<T>()[i % channels_ * steps[0] + tap / g_.filter_width * steps[2] +
                                              tap % g_.filter_width * steps[3]];
  }

  void sum_row(T* to, int64_t to_step, const T* start, int64_t start_step, const T* a, const T* b, RectangleSide down,
               std::span<const RectangleSide> columns) const {
    with_vectors_for<T>([=, channels = channels_]<int Bytes>(VectorBytes<Bytes>) {
      for (int64_t j = 0; j < std::ssize(columns); ++j)
        sum_rectangle<Bytes, 8>(to + j * to_step, start + j * start_step, a, b, down, columns[j], 0, channels);
    });
  }

  const Call& call_;
  ConvGeometry g_;
  ConvOperands tensors_;
  int64_t channels_;
};

bool is_depthwise_by_rows(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const ConvOperands tensors = operands_of(call);
  return g.groups == g.in_channels && g.groups == g.out_channels && size_of(tensors.x.dtype()) >= 4 &&
         tensors.x.numel() > 0 && tensors.x.strides()[1] == 1 && tensors.y.strides()[1] == 1;
}

size_t depthwise_rows_scratch(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const int64_t copies = pass_of(call) == ConvPass::weight_grad ? 2 * depthwise_parts : 2;
  return copies * g.filter_taps() * g.in_channels * sizeof(double);
}

template <class T>
void run_depthwise_rows(const Call& call) {
  const DepthwiseRows<T> rows(call);
  pass_of(call) == ConvPass::weight_grad ? rows.make_weight_grad() : rows.make_images();
}

}  // namespace

Kernel cpu_depthwise_conv() {
  return {.name = "depthwise_rows",
          .strided = true,
          .accepts = is_depthwise_by_rows,
          .scratch = depthwise_rows_scratch,
          .run = [](const Call& call) {
            call.output().dtype() == DType::f32 ? run_depthwise_rows<float>(call) : run_depthwise_rows<double>(call);
          }};
}

}  // namespace kiln::detail::conv
