#include <kiln/kernel/dtypes.h>
#include <kiln/kernel/layout.h>
#include <kiln/kernel/op.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <sstream>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Conv2d);

enum class Layout : uint8_t { contiguous, channels_last, scattered };

Tensor laid_out(const Tensor& tensor, Layout layout) {
  if (layout == Layout::scattered) return scattered(tensor);
  if (layout == Layout::contiguous || tensor.rank() != 4) return tensor;
  return tensor.permute({0, 2, 3, 1}).contiguous().permute({0, 3, 1, 2});
}

struct Case {
  Shape x, weight;
  Conv2dOptions options = {};
  bool bias = true;
  DType dtype = DType::f32;
  std::array<Layout, 3> layouts = {};  // of x, the weight with the bias, and dy

  Size2d reach() const { return {(weight[2] - 1) * options.dilation.height, (weight[3] - 1) * options.dilation.width}; }
  Size2d pad() const {
    return options.padding.is_same() ? Size2d(reach().height / 2, reach().width / 2) : options.padding.size();
  }
  Shape y() const {
    if (options.padding.is_same()) return {x[0], weight[0], x[2], x[3]};
    return {x[0], weight[0], (x[2] + 2 * pad().height - reach().height - 1) / options.stride.height + 1,
            (x[3] + 2 * pad().width - reach().width - 1) / options.stride.width + 1};
  }
};

std::string describe(const Case& c) {
  std::ostringstream out;
  out << c.dtype << " x " << c.x << ", weight " << c.weight << (c.bias ? ", bias" : "") << ", stride "
      << c.options.stride << ", padding " << c.pad() << (c.options.padding.is_same() ? " (same)" : "") << ", dilation "
      << c.options.dilation << ", groups " << c.options.groups << ", layouts";
  for (const Layout layout : c.layouts) {
    out << ' ' << std::array{"contiguous", "channels-last", "scattered"}[static_cast<size_t>(layout)];
  }
  return out.str();
}

Case random_case(std::mt19937& engine) {
  const auto pick = [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(engine); };
  const auto mostly_one = [&](int64_t high) { return pick(0, 1) == 0 ? 1 : pick(1, high); };
  Case c;
  const bool depthwise = pick(0, 4) == 0;
  c.options.groups = depthwise ? pick(2, 9) : mostly_one(3);
  const int64_t channels = c.options.groups == 1 && pick(0, 2) == 0 ? 18 : 5;
  c.weight = {c.options.groups * (depthwise ? mostly_one(3) : pick(1, channels)), depthwise ? 1 : pick(1, channels),
              pick(1, 7), pick(1, 7)};
  if (pick(0, 1) == 0) c.weight[3] = c.weight[2];
  c.options.dilation = {mostly_one(3), mostly_one(3)};
  if (pick(0, 4) == 0) {
    c.options.padding = Padding::same;
  } else {
    c.options.stride = {mostly_one(4), mostly_one(4)};
    c.options.padding = {mostly_one(5) - 1, mostly_one(5) - 1};
  }
  const Size2d room{c.reach().height + 1 - 2 * c.pad().height, c.reach().width + 1 - 2 * c.pad().width};
  c.x = {pick(1, 3), c.weight[1] * c.options.groups, std::max<int64_t>(room.height, 1) + pick(0, 9),
         std::max<int64_t>(room.width, 1) + pick(0, pick(0, 1) == 0 ? 9 : 66)};
  c.bias = pick(0, 1) == 0;
  c.dtype = std::array{DType::f32, DType::f32, DType::f64, DType::f16, DType::bf16}[pick(0, 4)];
  for (Layout& layout : c.layouts) layout = static_cast<Layout>(pick(0, 3) % 3);
  return c;
}

/// The values of x, the weight, the bias and y, or of their gradients.
struct Values {
  std::vector<double> x, weight, bias, y;
};

/// y and the other three's gradients by the definition, where `in.y` is y's gradient.
Values reference(const Case& c, const Values& in) {
  const Shape y = c.y();
  const auto [stride, padding, dilation, groups] = c.options;
  const auto [pad_top, pad_left] = c.pad();
  const int64_t height = c.x[2], width = c.x[3], channels = c.weight[1], rows = c.weight[2], columns = c.weight[3];
  Values out{std::vector<double>(in.x.size()), std::vector<double>(in.weight.size()), std::vector<double>(y[1]),
             std::vector<double>(in.y.size())};
  const double* x = in.x.data();
  double* dx = out.x.data();
  for (int64_t i = 0; i < std::ssize(in.y); ++i) {
    const int64_t left = i % y[3] * stride.width - pad_left, top = i / y[3] % y[2] * stride.height - pad_top;
    const int64_t k = i / (y[3] * y[2]) % y[1], image = i / (y[3] * y[2] * y[1]);
    const int64_t first_plane = (image * groups + k / (y[1] / groups)) * channels;
    const double* weight = in.weight.data() + k * channels * rows * columns;
    double* dweight = out.weight.data() + k * channels * rows * columns;
    const double dy = in.y[i];
    double total = c.bias ? in.bias[k] : 0;
    for (int64_t line = 0; line < channels * rows; ++line) {
      const int64_t row = top + line % rows * dilation.height;
      for (int64_t s = 0; s < columns && row >= 0 && row < height; ++s) {
        const int64_t column = left + s * dilation.width;
        if (column < 0 || column >= width) continue;
        const int64_t at = ((first_plane + line / rows) * height + row) * width + column;
        total += x[at] * weight[line * columns + s];
        dx[at] += dy * weight[line * columns + s];
        dweight[line * columns + s] += dy * x[at];
      }
    }
    out.y[i] = total;
    out.bias[k] += dy;
  }
  return out;
}

/// Runs `compute` with each kernel that the op has on the device, bar those that decline the call.
void expect_of_each_kernel(const char* op, Device device, const std::function<Tensor()>& compute,
                           const std::vector<double>& wanted) {
  // Where terms cancel, a sum keeps the roundings of its larger neighbours.
  double largest = 1;
  for (const double value : wanted) largest = std::max(largest, std::abs(value));
  int ran = 0;
  for (const Kernel& kernel : find_op(op).kernels()) {
    if (kernel.device != device.type()) continue;
    SCOPED_TRACE(std::string(op) + " by " + kernel.name);
    const ForceKernel force(op, kernel.name);
    try {
      const Tensor result = compute();
      EXPECT_TRUE(has_values(result, wanted,
                             tolerance_of(result.dtype()) + tolerance_of(compute_dtype(result.dtype())) * largest));
      EXPECT_TRUE(has_same_bits(result, compute()));
      ++ran;
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find("does not accept"), std::string::npos) << error.what();
    }
  }
  EXPECT_GT(ran, 0) << op;
}

void check_case(const Case& c, Device device) {
  SCOPED_TRACE(describe(c));
  const auto random = [&](const Shape& shape, Layout layout, double scale = 1) {
    return laid_out((randn(shape, {.dtype = DType::f64}) * scale).to(c.dtype).to(device), layout).detach();
  };
  const Tensor x = random(c.x, c.layouts[0]).requires_grad_();
  const Tensor weight = random(c.weight, c.layouts[1], 0.25).requires_grad_();
  const Tensor bias = random({c.weight[0]}, c.layouts[1], 0.25).requires_grad_();
  const Tensor dy = random(c.y(), c.layouts[2]);
  const Values wanted = reference(
      c, {x.to_vector<double>(), weight.to_vector<double>(), bias.to_vector<double>(), dy.to_vector<double>()});

  const auto forward = [&] { return conv2d(x, weight, c.bias ? bias : Tensor(), c.options); };
  const auto gradient_of = [&](const Tensor& leaf) {
    return [&, leaf] {
      for (const Tensor& input : {x, weight, bias}) input.requires_grad_(input.is_same(leaf));
      leaf.set_grad({});
      forward().backward(dy);
      return leaf.grad();
    };
  };
  ASSERT_EQ(forward().shape(), c.y());
  expect_of_each_kernel("conv2d", device, forward, wanted.y);
  expect_of_each_kernel("conv2d_input_grad", device, gradient_of(x), wanted.x);
  expect_of_each_kernel("conv2d_weight_grad", device, gradient_of(weight), wanted.weight);
  if (c.bias) expect_of_each_kernel("conv2d", device, gradient_of(bias), wanted.bias);
}

TEST_P(Conv2d, CrossCorrelates) {
  const Tensor image = floats({1, 2, 3, 4, 5, 6, 7, 8, 9}, {1, 1, 3, 3});
  const Tensor filter = floats({1, 0, 0, -2}, {1, 1, 2, 2}).requires_grad_();
  const Tensor y = conv2d(image, filter);
  sum(y).backward();
  EXPECT_TRUE(has_values(y, {-9, -10, -12, -13}));
  EXPECT_TRUE(has_values(filter.grad(), {12, 16, 24, 28}));
  EXPECT_TRUE(has_values(conv2d(image, filter, floats({1}), {.stride = 2, .padding = 1}), {-1, -5, -13, -12}));
}

TEST_P(Conv2d, SamePaddingPutsTheOddRowAndColumnLast) {
  const Tensor y =
      conv2d(floats({1, 2, 3, 4}, {1, 2, 2}), ones({1, 1, 2, 2}, on_device()), {}, {.padding = Padding::same});
  EXPECT_EQ(y.shape(), (Shape{1, 2, 2}));
  EXPECT_TRUE(has_values(y, {10, 6, 7, 4}));
}

TEST_P(Conv2d, AgreesWithTheDefinitionOnRandomCases) {
  std::mt19937 engine(1);
  for (int i = 0; i < case_count(40, 2000) && !HasFailure(); ++i) check_case(random_case(engine), device());
}

TEST_P(Conv2d, AgreesWithTheDefinitionOnWideLayers) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const Layout layout : {Layout::contiguous, Layout::channels_last}) {
      check_case({{2, 32, 6, 8}, {32, 32, 3, 3}, {.padding = 1}, true, dtype, {layout, layout, layout}}, device());
    }
  }
}

TEST_P(Conv2d, AgreesWithTheDefinitionAtTheEdgesOfTilesAndPanels) {
  std::mt19937 engine(2);
  const auto pick = [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(engine); };
  const auto layout = [&] { return pick(0, 1) == 0 ? Layout::contiguous : Layout::channels_last; };
  for (const int64_t filters : {7, 13, 16, 27, 32, 61, 64, 90}) {
    const int64_t groups = pick(1, 2), channels = pick(1, 11);
    check_case({{pick(1, 2), groups * channels, pick(3, 20), pick(3, 11)},
                {groups * filters, channels, pick(1, 3), pick(1, 3)},
                {.stride = pick(1, 2), .padding = pick(0, 3), .groups = groups},
                true,
                DType::f32,
                {layout(), layout(), layout()}},
               device());
  }
}

TEST_P(Conv2d, AgreesWithTheDefinitionOnImagesLargerThanTheCache) {
  check_case({{1, 2, 150, 301}, {2, 2, 3, 2}, {.padding = {4, 1}, .dilation = {2, 1}}, true, DType::f64}, device());
  check_case({{2, 2, 211, 200}, {2, 1, 5, 1}, {.stride = {3, 1}, .padding = 2, .groups = 2}, true, DType::f64},
             device());
  check_case({{1, 1, 400, 260}, {1, 1, 1, 2}, {.stride = {3, 1}}, true, DType::f64}, device());
}

TEST_P(Conv2d, TakesAnEmptyBatchAndEmptyChannels) {
  check_case({{0, 2, 4, 4}, {3, 2, 3, 3}}, device());
  check_case({{2, 0, 4, 4}, {3, 0, 3, 3}}, device());
  check_case({{2, 2, 4, 4}, {0, 2, 3, 3}}, device());
  check_case({{2, 2, 0, 4}, {3, 2, 1, 3}, {.padding = 1}}, device());
}

TEST_P(Conv2d, TakesABatchOf65536) {
  if (!large_tests_enabled()) GTEST_SKIP() << "set KILN_LARGE_TESTS";
  check_case({{65536, 2, 6, 6}, {3, 2, 3, 3}, {.padding = 1}}, device());
}

TEST_P(Conv2d, TakesAnImageWhosePatchesFillHundredsOfMegabytes) {
  if (!large_tests_enabled()) GTEST_SKIP() << "set KILN_LARGE_TESTS";
  check_case({{2, 4, 1001, 700}, {2, 4, 5, 3}, {.stride = {2, 1}, .padding = 2}, true, DType::f64}, device());
}

TEST_P(Conv2d, KeepsChannelsLast) {
  const Tensor x = laid_out(randn({2, 3, 5, 5}, on_device()), Layout::channels_last).requires_grad_();
  const Tensor weight = laid_out(randn({4, 3, 3, 3}, on_device()), Layout::channels_last).requires_grad_();
  const Tensor y = conv2d(x, weight);
  y.backward(y.detach());
  for (const Tensor& result : {y, x.grad(), weight.grad()}) EXPECT_TRUE(is_channels_last(result));
  EXPECT_TRUE(conv2d(x.contiguous(), weight.contiguous()).is_contiguous());

  const Tensor planar = x.detach().contiguous().requires_grad_();
  const Tensor by_weight = conv2d(planar, weight);
  EXPECT_TRUE(is_channels_last(by_weight));
  const Tensor gradient = grad(by_weight, {planar}, {.grad_outputs = {y.detach()}})[0];
  EXPECT_TRUE(gradient.is_contiguous());
  EXPECT_TRUE(is_close(gradient, x.grad()));
}

TEST_P(Conv2d, FewChannelsAndDepthwiseFiltersRunDirectly) {
  const KernelLog log;
  conv2d(zeros({1, 3, 32, 32}, on_device()), zeros({3, 3, 3, 3}, on_device()));
  conv2d(zeros({2, 64, 16, 16}, on_device()), zeros({64, 1, 3, 3}, on_device()), {}, {.groups = 64});
  EXPECT_EQ(log.count("conv2d", "direct"), 2);
}

TEST_P(Conv2d, WideLayersOnAGpuRunAsMatrixProducts) {
  if (device().is_cpu()) GTEST_SKIP() << "the CPU has one kernel";
  for (const bool tf32 : {false, true}) {
    set_allow_tf32(tf32);
    const KernelLog log;
    const Tensor x = ones({8, 256, 16, 16}, on_device()).requires_grad_();
    const Tensor weight = ones({256, 256, 3, 3}, on_device()).requires_grad_();
    sum(conv2d(x, weight)).backward();
    EXPECT_TRUE(is_close(weight.grad(), full_like(weight, 8 * 14 * 14), 1e-3));
    for (const char* op : {"conv2d", "conv2d_input_grad", "conv2d_weight_grad"})
      EXPECT_EQ(log.count(op, "cudnn") + log.count(op, "window") + log.count(op, "matmul"), 1)
          << op << ", TF32 " << tf32;
  }
}

// cuDNN's heuristics offer Winograd's method for these.
TEST_P(Conv2d, TheGradientOfAFiveByFiveFilterKeepsItsDigits) {
  if (device().is_cpu()) GTEST_SKIP() << "the CPU has one kernel";
  const Tensor x = randn({32, 48, 35, 35}, on_device()), dy = randn({32, 64, 35, 35}, on_device());
  const auto gradient = [&](DType dtype) {
    const Tensor weight = zeros({64, 48, 5, 5}, on_device(dtype)).requires_grad_();
    return grad(conv2d(x.to(dtype), weight, {}, {.padding = 2}), {weight}, {.grad_outputs = {dy.to(dtype)}})[0];
  };
  const Tensor wanted = gradient(DType::f64);
  for (const bool tf32 : {false, true}) {
    set_allow_tf32(tf32);
    EXPECT_LT((norm(gradient(DType::f32) - wanted) / norm(wanted)).item<double>(), tf32 ? 1.5e-3 : 1e-5) << tf32;
  }
}

TEST_P(Conv2d, SaysWhatIsWrong) {
  const Tensor x = zeros({2, 4, 5, 5}, on_device());
  const Tensor weight = zeros({6, 4, 3, 3}, on_device());
  const auto with = [&](const Conv2dOptions& options) { return [&, options] { conv2d(x, weight, {}, options); }; };
  EXPECT_TRUE(fails_with([&] { conv2d(x[0][0], weight); }, {"conv2d: ", "[N, C, H, W]", "[5, 5]"}));
  EXPECT_TRUE(fails_with([&] { conv2d(x, weight[0]); }, {"weight", "[4, 3, 3]"}));
  EXPECT_TRUE(fails_with([&] { conv2d(x, weight, zeros({5}, on_device())); }, {"bias is [5]", "[6]"}));
  EXPECT_TRUE(fails_with([&] { conv2d(x, weight.to(DType::f16)); }, {"input is f32", "weight is f16"}));
  EXPECT_TRUE(fails_with([&] { conv2d(x.to(DType::u8), weight.to(DType::u8)); }, {"floating", "u8"}));
  EXPECT_TRUE(fails_with(with({.groups = 2}), {"[2, 4, 5, 5]", "needs 8 channels"}));
  EXPECT_TRUE(fails_with(with({.groups = 4}), {"6 filters", "4 groups"}));
  EXPECT_TRUE(fails_with(with({.groups = 0}), {"groups must be at least 1"}));
  EXPECT_TRUE(fails_with(with({.stride = {1, 0}}), {"stride", "[1, 0]"}));
  EXPECT_TRUE(fails_with(with({.padding = -1}), {"padding", "[-1, -1]"}));
  EXPECT_TRUE(fails_with(with({.dilation = 3}), {"does not fit", "[5, 5]"}));
  EXPECT_TRUE(fails_with(with({.stride = 2, .padding = Padding::same}), {"same", "stride 1"}));
}

}  // namespace
}  // namespace kiln::test
