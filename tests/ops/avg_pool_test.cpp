#include <kiln/kernel/layout.h>

#include "support/random_cases.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(AvgPool2d);

/// Along one axis: the inputs that a window covers, and what it divides by.
struct Window {
  int64_t begin, end, divisor;
};
using Windows = std::vector<Window>;

Windows sliding(int64_t Size2d::*axis, int64_t input, Size2d size, const AvgPool2dOptions& options) {
  const int64_t stride = options.stride.value_or(size).*axis, padding = options.padding.*axis;
  const int64_t limit = input + padding + (options.ceil_mode ? stride - 1 : 0);
  Windows windows;
  for (int64_t start = -padding; start + size.*axis <= limit && start < input; start += stride) {
    const int64_t stop = std::min(start + size.*axis, input + padding);
    const int64_t begin = std::max<int64_t>(start, 0), end = std::min(stop, input);
    windows.push_back({begin, end, options.count_include_pad ? stop - start : end - begin});
  }
  return windows;
}

Windows adaptive(int64_t input, int64_t output) {
  Windows windows;
  for (int64_t i = 0; i < output; ++i) {
    const int64_t begin = i * input / output, end = ((i + 1) * input + output - 1) / output;
    windows.push_back({begin, end, end - begin});
  }
  return windows;
}

/// Holds y and its gradient to plain loops.
void check_means(const Tensor& x, const Tensor& y, const Windows& down, const Windows& across) {
  SCOPED_TRACE(::testing::Message() << x.dtype() << " " << x.shape() << ", strides " << x.strides());
  ASSERT_EQ(y.shape(), (Shape{x.size(0), x.size(1), std::ssize(down), std::ssize(across)}));
  const Tensor dy = randn(y.shape(), y.options());
  const std::vector<double> inputs = x.to_vector<double>(), upstream = dy.to_vector<double>();
  std::vector<double> means(upstream.size()), dx(inputs.size());
  for (size_t i = 0; i < means.size(); ++i) {
    const Window &rows = down[i / across.size() % down.size()], &columns = across[i % across.size()];
    const auto plane = static_cast<int64_t>(i / across.size() / down.size());
    const auto divisor = static_cast<double>(rows.divisor * columns.divisor);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t column = columns.begin; column < columns.end; ++column) {
        const int64_t place = (plane * x.size(2) + row) * x.size(3) + column;
        means[i] += inputs[place] / divisor;
        dx[place] += upstream[i] / divisor;
      }
    }
  }
  EXPECT_TRUE(has_values(y, means));
  EXPECT_TRUE(has_values(grad(y, {x}, {.grad_outputs = {dy}})[0], dx));
}

TEST_P(AvgPool2d, MatchesPlainLoops) {
  RandomCases cases(1);
  const auto up_to = [&](int64_t most) { return 1 + cases.below(most); };
  for (int i = 0; i < case_count(60, 2000); ++i) {
    const Size2d size{up_to(4), up_to(4)}, output{up_to(9), up_to(3)};
    const AvgPool2dOptions options{.stride = Size2d{up_to(3), up_to(5)},
                                   .padding = {cases.below(size.height / 2 + 1), cases.below(size.width / 2 + 1)},
                                   .ceil_mode = cases.below(2) == 0,
                                   .count_include_pad = cases.below(2) == 0};
    const int64_t height = size.height + cases.below(6), width = size.width + cases.below(9);
    const Tensor stored = randn({up_to(2), height, width, i % 4 < 2 ? 16 : 3}, on_device(cases.floating_dtype()));
    const Tensor images = stored.permute({0, 3, 1, 2});
    const Tensor x = (i % 2 == 0 ? images : cases.layout_of(images.contiguous())).requires_grad_();
    SCOPED_TRACE(::testing::Message() << "case " << i << ": window " << size << ", stride " << *options.stride
                                      << ", padding " << options.padding << "; adaptive to " << output);
    const Tensor y = avg_pool2d(x, size, options), stretched = adaptive_avg_pool2d(x, output);
    check_means(x, y, sliding(&Size2d::height, height, size, options), sliding(&Size2d::width, width, size, options));
    check_means(x, stretched, adaptive(height, output.height), adaptive(width, output.width));
    EXPECT_TRUE(i % 2 != 0 || (is_channels_last(y) && is_channels_last(stretched)));
  }
}

TEST_P(AvgPool2d, TakesOneImageAndEmptyOutputs) {
  const Tensor x = floats({1, 2, 3, 4, 5, 6}, {1, 2, 3}).requires_grad_();
  EXPECT_TRUE(is_close(avg_pool2d(x, 2, {.ceil_mode = true}), floats({3, 4.5}, {1, 1, 2})));
  EXPECT_TRUE(is_close(adaptive_avg_pool2d(x, 1), floats({3.5}, {1, 1, 1})));
  const Tensor nothing = adaptive_avg_pool2d(x, {0, 2});
  EXPECT_EQ(nothing.shape(), (Shape{1, 0, 2}));
  EXPECT_TRUE(is_close(grad(sum(nothing), {x})[0], zeros_like(x), 0));
}

TEST(AvgPool2dErrors, NameTheCause) {
  const Tensor x = ones({1, 2, 3, 3});
  EXPECT_TRUE(fails_with([&] { avg_pool2d(x, 4); }, {"avg_pool2d", "[1, 2, 3, 3]", "kernel_size [4, 4]"}));
  EXPECT_TRUE(fails_with([&] { avg_pool2d(x, 2, {.padding = 2}); }, {"avg_pool2d", "half of kernel_size"}));
  EXPECT_TRUE(fails_with([&] { adaptive_avg_pool2d(x, -1); }, {"adaptive_avg_pool2d", "output_size", "[-1, -1]"}));
  EXPECT_TRUE(fails_with([&] { adaptive_avg_pool2d(x.to(DType::i32), 2); }, {"adaptive_avg_pool2d", "i32"}));
  EXPECT_TRUE(fails_with([&] { adaptive_avg_pool2d(ones({3, 3}), 2); }, {"adaptive_avg_pool2d", "[C, H, W]"}));
}

}  // namespace
}  // namespace kiln::test
