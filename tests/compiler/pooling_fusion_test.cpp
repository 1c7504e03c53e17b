// Pooling takes in the elementwise work on its large side, and gives eager's results.
#include <kiln/kernel.h>

#include <limits>
#include <random>

#include "compiler/image_nets.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(PoolingFusion);

TEST_P(PoolingFusion, AnyFunctionBecomesTheLoadOfAMaxPoolingAndFollowsItsGradient) {
  const ImageNet net = [](const TensorList& in) { return TensorList{max_pool2d(leaky_relu(in[0] + 1, 0.5), 2)}; };
  const std::string calls = calls_like_eager(net, {few_integers({4, 32, 8, 8}, on_device())});
  EXPECT_FALSE(has_call(calls, "max_pool2d") || has_call(calls, "max_pool2d_grad")) << calls;
  EXPECT_LE(std::ranges::count(calls, ' '), 4) << calls;  // forward, the taps' numbers, backward
}

TEST_P(PoolingFusion, AnAverageAndItsGradientJoinTheirNeighbours) {
  const ImageNet net = [](const TensorList& in) { return TensorList{avg_pool2d(in[0] * in[0], 2)}; };
  const std::string calls = calls_like_eager(net, {few_integers({4, 32, 8, 8}, on_device())});
  EXPECT_FALSE(has_call(calls, "avg_pool2d") || has_call(calls, "avg_pool2d_grad")) << calls;
  EXPECT_LE(std::ranges::count(calls, ' '), 3) << calls;
}

TEST_P(PoolingFusion, RandomWindowsKeepTheirTiesAndNans) {
  std::mt19937 random(1);
  const auto pick = [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random); };
  for (int i = 0; i < case_count(device().is_cuda() ? 6 : 30, 300); ++i) {
    const Size2d size(pick(1, 3), pick(1, 3));
    const bool tiles = i % 2 == 0;
    const Size2d stride = tiles ? size : Size2d(pick(1, 3), pick(1, 2));
    const Size2d image = tiles ? Size2d(size.height * pick(1, 4), size.width * pick(1, 4)) : Size2d(pick(5, 8), 7);
    Tensor x =
        few_integers({2, pick(1, 9), image.height, image.width}, on_device(i % 3 == 0 ? DType::bf16 : DType::f32));
    x[1][0][0][0].fill_(std::numeric_limits<double>::quiet_NaN());
    if (i % 5 == 4) x = x.contiguous();
    const MaxPool2dOptions options{.stride = stride, .dilation = tiles ? 1 : pick(1, 2), .ceil_mode = i % 7 == 3};
    const ImageNet net = [&](const TensorList& in) {
      const Tensor y = clamp(in[0] * 2, -3, 3);
      return TensorList{i % 4 == 0 ? avg_pool2d(y, size) : max_pool2d(y, size, options)};
    };
    SCOPED_TRACE(testing::Message() << "case " << i);
    calls_like_eager(net, {x}, i % 4 == 0 ? 2 * tolerance_of(x.dtype()) : 0);
  }
}

TEST_P(PoolingFusion, FunctionsThatNeverFallMoveAfterThePoolingUnlessRoundingMakesTies) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const std::string name : {"tanh", "sigmoid"}) {
      const ImageNet net = [&](const TensorList& in) { return TensorList{max_pool2d(find_op(name)({in[0]}), 2)}; };
      const std::string calls = calls_like_eager(net, {randn({2, 8, 6, 8}, on_device(dtype))}, 1e-6);
      EXPECT_EQ(calls.starts_with(" max_pool2d "), dtype == DType::f32) << calls;
    }
  }
}

TEST_P(PoolingFusion, ASumOfAnAveragesGradientComesFromThePooledSideUnlessPaddingTakesAShare) {
  const Tensor x = few_integers({4, 4, 5, 5}, on_device());
  for (const bool counts_padding : {false, true}) {
    const ImageNet net = [&](const TensorList& in) {
      return TensorList{avg_pool2d(x + in[0], 3, {.padding = 1, .count_include_pad = counts_padding})};
    };
    const std::string calls = calls_like_eager(net, {few_integers({4, 1, 1}, on_device())}, 1e-5);
    EXPECT_EQ(has_call(calls, "avg_pool2d_grad"), counts_padding) << calls;
  }
}

}  // namespace
}  // namespace kiln::test
