// The tensor-core convolution against the CPU in f64.

#include <kiln/detail/gpu.h>

#include <cmath>
#include <random>

#include "support/support.h"

namespace kiln::test {
namespace {

class MmaConv2d : public OnGpu {
  void SetUp() override {
    OnGpu::SetUp();
    if (!IsSkipped() && detail::gpu::properties(Device::cuda()).compute_capability < 80) GTEST_SKIP() << "no TF32";
  }
};

struct Case {
  Shape x, weight;
  Conv2dOptions options = {};
  bool channels_last_weight = true;
};

Tensor channels_last(const Tensor& images) { return images.permute({0, 2, 3, 1}).contiguous().permute({0, 3, 1, 2}); }

/// Sums of these are exact in TF32 and in any order, so one lost or doubled product shows.
Tensor small_integers(const Shape& shape) { return randint(-3, 4, shape).to(DType::f64); }
Tensor normal(const Shape& shape) { return randn(shape).to(DType::f64); }

/// y, dx and dweight.
TensorList run(const Case& c, const TensorList& x_weight_bias_dy, Device device, DType dtype) {
  const auto place = [&](size_t i) { return x_weight_bias_dy[i].to(dtype).to(device); };
  const Tensor x = channels_last(place(0)).detach().requires_grad_();
  const Tensor weight = (c.channels_last_weight ? channels_last(place(1)) : place(1)).detach().requires_grad_();
  const Tensor y = conv2d(x, weight, place(2), c.options);
  const TensorList gradients = grad(y, {x, weight}, {.grad_outputs = {channels_last(place(3))}});
  return {y.detach(), gradients[0], gradients[1]};
}

/// The actual and the wanted results.
std::pair<TensorList, TensorList> run_both(const Case& c, Tensor (*values)(const Shape&)) {
  TensorList inputs{values(c.x), values(c.weight), values({c.weight[0]})};
  inputs.push_back(values(conv2d(inputs[0], inputs[1], {}, c.options).shape()));
  const TensorList wanted = run(c, inputs, Device::cpu(), DType::f64);
  const ForceKernel forward("conv2d", "mma"), input_grad("conv2d_input_grad", "mma"),
      weight_grad("conv2d_weight_grad", "mma");
  return {run(c, inputs, Device::cuda(), DType::f32), wanted};
}

void expect_exact(const Case& c) {
  SCOPED_TRACE(testing::Message() << "x " << c.x << ", weight " << c.weight << ", padding " << c.options.padding.size()
                                  << ", channels-last weight " << c.channels_last_weight << ", TF32 " << allow_tf32());
  const auto [actual, wanted] = run_both(c, small_integers);
  EXPECT_TRUE(is_close(actual[0], wanted[0], 0)) << "y";
  EXPECT_TRUE(is_close(actual[1], wanted[1], 0)) << "dx";
  EXPECT_TRUE(is_close(actual[2], wanted[2], 0)) << "dweight";
}

TEST_F(MmaConv2d, RandomShapes) {
  std::mt19937 random(1);
  const auto between = [&](int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random() % (high - low + 1));
  };
  for (int i = 0; i < case_count(30, 500); ++i) {
    set_allow_tf32(i % 7 != 0);
    const int64_t in = 4 * between(1, 32), out = 4 * between(1, i % 2 == 0 ? 12 : 32);
    const int64_t rows = i % 5 == 0 ? between(1, 3) : 3, columns = i % 5 == 0 ? between(1, 3) : 3;
    expect_exact({.x = {between(1, 4), in, between(4, 12), between(4, 20)},
                  .weight = {out, in, rows, columns},
                  .options = {.padding = {between(0, 3), between(0, 3)}},
                  .channels_last_weight = i % 3 != 0});
  }
}

TEST_F(MmaConv2d, LongRunsWholeStripsAndUnevenPadding) {
  set_allow_tf32(true);
  expect_exact({{64, 32, 26, 26}, {64, 32, 3, 3}});
  expect_exact({{3, 64, 9, 16}, {64, 64, 3, 3}, {.padding = 1}});
  expect_exact({{2, 8, 5, 8}, {12, 8, 2, 2}, {.padding = Padding::same}});
}

TEST_F(MmaConv2d, APixelThatIsNotFiniteReachesOnlyTheTapsThatCoverIt) {
  set_allow_tf32(true);
  const Case c{{2, 16, 10, 11}, {16, 16, 3, 3}};
  const TensorList inputs{ones(c.x), ones(c.weight), zeros({16}), ones({2, 16, 8, 9})};
  inputs[0][0][3][0][10].fill_(NAN);
  inputs[0][1][5][9][4].fill_(HUGE_VAL);
  const TensorList wanted = run(c, inputs, Device::cpu(), DType::f64);
  const ForceKernel forward("conv2d", "mma"), weight_grad("conv2d_weight_grad", "mma");
  const TensorList actual = run(c, inputs, Device::cuda(), DType::f32);
  EXPECT_TRUE(is_close(actual[0], wanted[0], 0)) << "y";
  EXPECT_TRUE(is_close(actual[2], wanted[2], 0)) << "dweight";
}

TEST_F(MmaConv2d, RoundsToNearestAndOnlyWithTf32) {
  for (const bool tf32 : {true, false}) {
    set_allow_tf32(tf32);
    const auto [actual, wanted] = run_both({{4, 32, 12, 12}, {32, 32, 3, 3}}, normal);
    for (size_t i = 0; i < wanted.size(); ++i) {
      const Tensor error = actual[i].to(Device::cpu()).to(DType::f64) - wanted[i];
      const double relative = sqrt(sum(error * error) / sum(wanted[i] * wanted[i])).item<double>();
      EXPECT_LT(relative, tf32 ? 4e-4 : 2e-6) << "result " << i;  // truncation would give 8e-4
    }
  }
}

}  // namespace
}  // namespace kiln::test
