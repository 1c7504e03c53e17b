// The GPU's kernels for depthwise and 1 by 1 convolutions, against the CPU in f64.
#include <kiln/kernel.h>

#include <limits>
#include <random>

#include "support/support.h"

namespace kiln::test {
namespace {

class SeparableKernels : public OnGpu {
 protected:
  int64_t between(int64_t low, int64_t high) { return std::uniform_int_distribution<int64_t>(low, high)(random_); }

 private:
  std::mt19937 random_{5};
};

constexpr std::array dtypes{DType::f32, DType::bf16, DType::f16};
constexpr std::array passes{"conv2d", "conv2d_input_grad", "conv2d_weight_grad"};

/// Sums of these are exact in any order, in TF32 too, so one lost or doubled product shows.
Tensor whole_numbers(const Shape& shape) { return randint(-2, 3, shape).to(DType::f64); }

/// y, dx and dweight.
TensorList all_passes(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& dy,
                      const Conv2dOptions& options) {
  const TensorList leaves{x.detach().requires_grad_(), weight.detach().requires_grad_()};
  const Tensor y = conv2d(leaves[0], leaves[1], bias, options);
  const TensorList gradients = grad(y, leaves, {.grad_outputs = {dy}});
  return {y.detach(), gradients[0], gradients[1]};
}

struct Layer {
  Shape x, weight;
  Conv2dOptions options = {};
  DType dtype = DType::f32;
  bool has_bias = true, has_scattered_weight = false;
  Tensor (*lay_out)(const Tensor&) = to_channels_last;
};

void expect_exact(const char* kernel, const Layer& layer) {
  const Conv2dOptions& options = layer.options;
  SCOPED_TRACE(testing::Message() << layer.dtype << " x " << layer.x << ", weight " << layer.weight << ", stride "
                                  << options.stride << ", padding " << options.padding.size() << ", dilation "
                                  << options.dilation << ", bias " << layer.has_bias << ", scattered "
                                  << layer.has_scattered_weight);
  const Tensor x = whole_numbers(layer.x), weight = whole_numbers(layer.weight);
  const Tensor bias = layer.has_bias ? whole_numbers({layer.weight[0]}) : Tensor();
  const Tensor dy = whole_numbers(conv2d(x, weight, {}, options).shape());
  const TensorList wanted = all_passes(x, weight, bias, dy, options);

  const auto moved = [&](const Tensor& tensor) { return tensor.to(layer.dtype).to(Device::cuda()); };
  const ForceKernel forward(passes[0], kernel), input_grad(passes[1], kernel), weight_grad(passes[2], kernel);
  const TensorList actual =
      all_passes(layer.lay_out(moved(x)), layer.has_scattered_weight ? scattered(moved(weight)) : moved(weight),
                 layer.has_bias ? moved(bias) : Tensor(), layer.lay_out(moved(dy)), options);
  for (size_t i = 0; i < passes.size(); ++i)
    EXPECT_TRUE(is_close(actual[i], wanted[i].to(layer.dtype), 0)) << passes[i];
}

TEST_F(SeparableKernels, DepthwiseOnSeededShapes) {
  for (int i = 0; i < case_count(84, 630); ++i) {
    const auto [width, stride] = std::array<std::array<int64_t, 2>, 7>{{{3, 1},
                                                                        {3, 2},
                                                                        {5, 2},
                                                                        {5, 1},
                                                                        {7, 1},
                                                                        {between(1, 6), between(1, 3)},
                                                                        {between(1, 4), between(1, 3)}}}[i % 7];
    const int64_t channels = 4 * between(1, 20), height = i % 2 == 0 ? width : between(1, 7);
    const Conv2dOptions options{.stride = {between(1, 3), stride},
                                .padding = {between(0, 4), between(0, 4)},
                                .dilation = {between(1, 2), i % 7 == 6 ? 2 : 1},
                                .groups = channels};
    const Shape x{between(1, 3), channels, between(16, 20), between(8, 21)};
    expect_exact("depthwise", {x, {channels, 1, height, width}, options, dtypes.at(i % 3), i % 4 != 0, i % 5 == 0});
  }
}

TEST_F(SeparableKernels, DepthwiseWithUnevenPaddingAndTheLargestFilter) {
  expect_exact("depthwise", {{2, 8, 5, 6}, {8, 1, 2, 4}, {.padding = Padding::same, .groups = 8}});
  expect_exact("depthwise", {{2, 64, 3, 2}, {64, 1, 12, 16}, {.padding = 8, .groups = 64}, DType::bf16});
}

TEST_F(SeparableKernels, DepthwiseBlocksTakeSeveralTurns) {
  for (const int64_t stride : {1, 2})
    expect_exact("depthwise", {{700, 4, 32, 32}, {4, 1, 3, 3}, {.stride = stride, .padding = 1, .groups = 4}});
}

TEST_F(SeparableKernels, DepthwiseKeepsAnInfinityAtTheEndOfARow) {
  const TensorOptions gpu{.device = Device::cuda()};
  const double infinity = std::numeric_limits<double>::infinity();
  const TensorList results = all_passes(to_channels_last(full({1, 4, 4, 5}, infinity, gpu)), ones({4, 1, 3, 3}, gpu),
                                        {}, ones({1, 4, 2, 3}, gpu), {.groups = 4});
  EXPECT_TRUE(has_same_bits(results[2], full({4, 1, 3, 3}, infinity, gpu)));
}

constexpr std::array<Tensor (*)(const Tensor&), 4> layouts{to_channels_last, [](const Tensor& x) { return x; },
                                                           [](const Tensor& x) { return scattered(x); },
                                                           [](const Tensor& x) {
                                                             return chunk(to_channels_last(cat({x, x}, 1)), 2, 1)[1];
                                                           }};

TEST_F(SeparableKernels, DepthwiseTilesOnSeededSequencesInEachLayout) {
  for (int i = 0; i < case_count(60, 600); ++i) {
    const int64_t channels = between(1, 70), dilation = i % 5 < 3 ? 1 : between(2, 9), taps = between(1, 36);
    const int64_t reach = (taps - 1) * dilation, stride = i % 5 == 0 ? between(2, 9) : 1;
    const Conv2dOptions options{{1, stride}, {0, between(0, reach + 2)}, {1, dilation}, channels};
    const Shape x{between(1, 3), channels, 1, reach + between(1, 300)};
    expect_exact("depthwise_tiles",
                 {x, {channels, 1, 1, taps}, options, dtypes.at(i % 3), i % 7 != 0, i % 11 == 0, layouts.at(i % 4)});
  }
}

TEST_F(SeparableKernels, DepthwiseTilesOnSeededImagesInEachLayout) {
  for (int i = 0; i < case_count(120, 1200); ++i) {
    const int64_t channels = between(1, 70), most_taps = i % 5 == 0 ? 13 : 5;
    const int64_t rows = between(1, most_taps), columns = between(1, most_taps);
    Conv2dOptions options{.padding = {between(0, rows + 1), between(0, columns + 1)}, .groups = channels};
    if (i % 5 < 3) options.stride = Size2d(between(1, 3), between(1, 4));
    if (i % 5 == 3) options.dilation = Size2d(between(1, 4), between(1, 4));
    const Shape x{between(1, 9), channels, (rows - 1) * options.dilation.height + between(1, 20),
                  (columns - 1) * options.dilation.width + between(1, 40)};
    expect_exact(
        "depthwise_tiles",
        {x, {channels, 1, rows, columns}, options, dtypes.at(i % 3), i % 7 != 0, i % 11 == 0, layouts.at(i % 4)});
  }
}

TEST_F(SeparableKernels, DepthwiseTilesWithUnevenPaddingAndSeveralTurns) {
  expect_exact("depthwise_tiles", {{900, 5, 1, 200}, {5, 1, 1, 4}, {.padding = Padding::same, .groups = 5}});
  expect_exact("depthwise_tiles", {{1501, 33, 7, 7}, {33, 1, 2, 4}, {.padding = Padding::same, .groups = 33}});
}

TEST_F(SeparableKernels, DepthwiseTilesKeepAnInfinityInItsPlaces) {
  const TensorOptions gpu{.device = Device::cuda()};
  const double infinity = std::numeric_limits<double>::infinity();
  const Tensor x = ones({1, 4, 1, 9}, gpu);
  x.slice(3, 8).fill_(infinity);
  const ForceKernel forward(passes[0], "depthwise_tiles"), weight_grad(passes[2], "depthwise_tiles");
  const TensorList results = all_passes(x, ones({4, 1, 1, 3}, gpu), {}, ones({1, 4, 1, 7}, gpu), {.groups = 4});
  EXPECT_EQ(results[0][0][3][0].to_vector<double>(), (std::vector<double>{3, 3, 3, 3, 3, 3, infinity}));
  EXPECT_EQ(results[2][3][0][0].to_vector<double>(), (std::vector<double>{7, 7, infinity}));
}

TEST_F(SeparableKernels, PointwiseTakesPatchesThatFollowOneAnother) {
  for (int i = 0; i < case_count(12, 200); ++i) {
    const int64_t in = between(1, 20), out = between(1, 20), rows = between(1, 4), columns = between(1, 4);
    const DType dtype = dtypes.at(i % 3);
    expect_exact(
        "pointwise",
        {{between(1, 9), in, rows, columns}, {out, in, rows, columns}, {}, dtype, i % 2 == 0, false, layouts[1]});
    expect_exact("pointwise", {{3, 1, rows, 5 * columns}, {1, 1, 1, columns}, {.stride = {1, columns}}, dtype});
  }
}

TEST_F(SeparableKernels, PointwiseOnSeededShapes) {
  for (int i = 0; i < case_count(12, 200); ++i) {
    const int64_t unit = i % 2 == 0 ? 8 : 1, in = unit * between(2, 17), out = unit * between(2, 17);
    const Shape x{between(1, 4), in, between(2, 9), between(1, 9)};
    expect_exact("pointwise", {x, {out, in, 1, 1}, {}, dtypes.at(i % 3), i % 4 < 2});
  }
  expect_exact("pointwise", {{32, 16, 32, 32}, {16, 16, 1, 1}});
}

TEST_F(SeparableKernels, AreChosenForASeparableLayer) {
  nn::Sequential layer{nn::Conv2d(16, 16, 3, {.stride = 2, .padding = 1, .groups = 16}), nn::Conv2d(16, 32, 1)};
  layer.to(Device::cuda());
  layer.to_channels_last();
  const Tensor x = to_channels_last(randn({2, 16, 8, 8}, {.device = Device::cuda()})).requires_grad_();
  const KernelLog log;
  sum(layer(x)).backward();
  for (const char* pass : passes) {
    for (const char* kernel : {"depthwise", "pointwise"})
      EXPECT_EQ(log.count(pass, kernel), 1) << pass << ' ' << kernel;
  }
}

}  // namespace
}  // namespace kiln::test
