// One filter for each channel, on channels-last images. Vector lanes run across the channels, and each tap adds its
// products to a whole row of the result, which stays in the L1 cache.
#include <algorithm>

#include "conv2d/kernels.h"
#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/kernel_tools.h"

namespace kiln::detail::conv {
namespace {

/// The weight's gradient is summed in so many parts at most. The cut depends on the shape alone, not on the threads.
constexpr int64_t depthwise_parts = 16;

template <class T>
class DepthwiseRows {
 public:
  explicit DepthwiseRows(const Call& call)
      : call_(call),
        g_(geometry_of(call)),
        tensors_(operands_of(call)),
        channels_(g_.in_channels),
        x_step_(tensors_.x.strides()[3]),
        y_step_(tensors_.y.strides()[3]) {}

  void forward() const {
    const T *const filters = packed_filters(), *const bias = call_.in<T>(2);
    const int64_t bias_step = bias != nullptr ? call_.input(2).strides()[0] : 0;
    for_each_row(g_.out_height, [&](int64_t image, int64_t i) {
      T* const y = row_of(tensors_.y, image, i);
      for (int64_t c = 0; c < channels_; ++c) y[c] = bias != nullptr ? bias[c * bias_step] : 0;
      for (int64_t j = 1; j < g_.out_width; ++j) copy_row(y + j * y_step_, y, channels_);
      for_each_tap(image, i, [&](int64_t tap, T* x, int64_t first, int64_t count) {
        add_products(y + first * y_step_, y_step_, x, x_step_ * g_.stride_width, filters + tap * channels_, 0, count);
      });
    });
  }

  void input_grad() const {
    const T* const filters = packed_filters();
    for_each_row(g_.in_height, [&](int64_t image, int64_t row) {
      T* const dx = row_of(tensors_.x, image, row);
      for (int64_t j = 0; j < g_.in_width; ++j) std::fill_n(dx + j * x_step_, channels_, T{0});
      for (int64_t r = 0; r < g_.filter_height; ++r) {
        const int64_t down = row + g_.pad_top - r * g_.dilation_height, i = down / g_.stride_height;
        if (down < 0 || down % g_.stride_height != 0 || i >= g_.out_height) continue;
        for_each_tap_across(dx, r, [&](int64_t tap, T* x, int64_t first, int64_t count) {
          const T* const dy = row_of(tensors_.y, image, i) + first * y_step_;
          add_products(x, x_step_ * g_.stride_width, dy, y_step_, filters + tap * channels_, 0, count);
        });
      }
    });
  }

  // The scratch has, for each part, totals in f64 for each tap, and then the sums of a short stretch of one row.
  void weight_grad() const {
    constexpr int64_t stretch = 256;
    const int64_t rows = g_.batch * g_.out_height, parts = std::min(rows, depthwise_parts);
    const int64_t weights = g_.filter_taps() * channels_, room = weights + channels_;
    auto* const all = call_.scratch<double>();
    parallel_for(parts, grain_for(rows / parts * g_.out_width * weights), [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        double* const totals = all + part * room;
        T* const sums = reinterpret_cast<T*>(totals + weights);
        std::fill_n(totals, weights, 0.0);
        for (int64_t row = part * rows / parts; row < (part + 1) * rows / parts; ++row) {
          const T* const dy = row_of(tensors_.y, row / g_.out_height, row % g_.out_height);
          for_each_tap(row / g_.out_height, row % g_.out_height, [&](int64_t tap, T* x, int64_t first, int64_t count) {
            const int64_t step = x_step_ * g_.stride_width;
            for (int64_t done = 0; done < count; done += stretch) {
              std::fill_n(sums, channels_, T{0});
              add_products(sums, 0, x + done * step, step, dy + (first + done) * y_step_, y_step_,
                           std::min(stretch, count - done));
              for (int64_t c = 0; c < channels_; ++c) totals[tap * channels_ + c] += sums[c];
            }
          });
        }
      }
    });
    for (int64_t i = 0; i < weights; ++i) {
      for (int64_t part = 1; part < parts; ++part) all[i] += all[part * room + i];
      weight_at(i) = static_cast<T>(all[i]);
    }
  }

 private:
  static T* row_of(const Tensor& images, int64_t image, int64_t row) {
    return images.data<T>() + image * images.strides()[0] + row * images.strides()[2];
  }

  /// Element i of the weight as [taps, channels].
  T& weight_at(int64_t i) const {
    const Strides& steps = tensors_.weight.strides();
    const int64_t tap = i / channels_;
    return tensors_.weight.template data<T>()[i % channels_ * steps[0] + tap / g_.filter_width * steps[2] +
                                              tap % g_.filter_width * steps[3]];
  }

  const T* packed_filters() const {
    T* const filters = call_.scratch<T>();
    for (int64_t i = 0; i < g_.filter_taps() * channels_; ++i) filters[i] = weight_at(i);
    return filters;
  }

  template <class Body>
  void for_each_row(int64_t height, const Body& body) const {
    const int64_t work = g_.out_width * g_.filter_taps() * channels_ / 4;
    parallel_for(g_.batch * height, grain_for(work), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) body(row / height, row % height);
    });
  }

  /// Calls `body(tap, x, first, count)` for the taps of filter row r: `count` outputs from column `first` on meet this
  /// row of x, the first of them at `x`.
  template <class Body>
  void for_each_tap_across(T* row, int64_t r, const Body& body) const {
    for (int64_t s = 0; s < g_.filter_width; ++s) {
      const int64_t shift = s * g_.dilation_width - g_.pad_left;
      const int64_t first = ceil_div(std::max<int64_t>(-shift, 0), g_.stride_width);
      const int64_t end = std::min(ceil_div(std::max<int64_t>(g_.in_width - shift, 0), g_.stride_width), g_.out_width);
      if (first < end)
        body(r * g_.filter_width + s, row + (first * g_.stride_width + shift) * x_step_, first, end - first);
    }
  }

  /// The same for all taps of output row i.
  template <class Body>
  void for_each_tap(int64_t image, int64_t i, const Body& body) const {
    for (int64_t r = 0; r < g_.filter_height; ++r) {
      const int64_t row = i * g_.stride_height + r * g_.dilation_height - g_.pad_top;
      if (row >= 0 && row < g_.in_height) for_each_tap_across(row_of(tensors_.x, image, row), r, body);
    }
  }

  /// to += a * b, for the channels of `count` pixels that are these steps apart.
  void add_products(T* to, int64_t to_step, const T* a, int64_t a_step, const T* b, int64_t b_step,
                    int64_t count) const {
    with_vectors_for<T>([=, channels = channels_]<int Bytes>(VectorBytes<Bytes>) {
      constexpr int64_t lanes = Bytes / sizeof(T);
      for (int64_t j = 0; j < count; ++j) {
        int64_t c = 0;
        for (; c + lanes <= channels; c += lanes) {
          Lanes<T, Bytes> sum, left, right;
          load_lanes(sum, to + j * to_step + c);
          load_lanes(left, a + j * a_step + c);
          load_lanes(right, b + j * b_step + c);
          store_lanes(to + j * to_step + c, sum + left * right);
        }
        for (; c < channels; ++c) to[j * to_step + c] += a[j * a_step + c] * b[j * b_step + c];
      }
    });
  }

  const Call& call_;
  ConvGeometry g_;
  ConvOperands tensors_;
  int64_t channels_, x_step_, y_step_;
};

bool is_depthwise_by_rows(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const ConvOperands tensors = operands_of(call);
  return g.groups == g.in_channels && g.groups == g.out_channels && size_of(tensors.x.dtype()) >= 4 &&
         tensors.x.numel() > 0 && tensors.x.strides()[1] == 1 && tensors.y.strides()[1] == 1;
}

template <class T>
void run_depthwise_rows(const Call& call) {
  const DepthwiseRows<T> rows(call);
  if (pass_of(call) == ConvPass::forward) return rows.forward();
  pass_of(call) == ConvPass::input_grad ? rows.input_grad() : rows.weight_grad();
}

}  // namespace

Kernel cpu_depthwise_conv() {
  return {.name = "depthwise_rows",
          .strided = true,
          .accepts = is_depthwise_by_rows,
          .scratch =
              [](const Call& call) {
                const ConvGeometry g = geometry_of(call);
                return static_cast<size_t>(depthwise_parts * (g.filter_taps() + 1) * g.in_channels) * sizeof(double);
              },
          .run =
              [](const Call& call) {
                call.output().dtype() == DType::f32 ? run_depthwise_rows<float>(call)
                                                    : run_depthwise_rows<double>(call);
              }};
}

}  // namespace kiln::detail::conv
