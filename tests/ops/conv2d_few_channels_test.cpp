// Convolutions of few input channels that write channels-last: their layout, and their kernels against the CPU in f64.
#include <kiln/kernel.h>

#include <random>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(FewChannels);

TEST_P(FewChannels, OneChannelPassesOnTheLayoutThatItWasGiven) {
  const Tensor x = randn({2, 1, 6, 5}, on_device()), weight = randn({16, 1, 3, 3}, on_device());
  const Tensor planar = conv2d(x, weight);
  EXPECT_TRUE(planar.is_contiguous());
  EXPECT_EQ(to_channels_last(x).raw_data(), x.raw_data());
  EXPECT_EQ(to_channels_last(weight).strides(), (Strides{9, 1, 3, 1}));
  for (const Tensor& y : {conv2d(to_channels_last(x), weight), conv2d(x, to_channels_last(weight))}) {
    EXPECT_TRUE(is_channels_last(y)) << y.strides();
    EXPECT_TRUE(is_close(y, planar, 1e-5));
  }
  const Tensor planes = randn({2, 16, 6, 5}, on_device());
  EXPECT_TRUE(conv2d(planes, to_channels_last(weight), {}, {.groups = 16}).is_contiguous());
}

TEST_P(FewChannels, AModuleStaysChannelsLastWhenItIsConverted) {
  nn::Conv2d conv(1, 16, 3);
  conv.to_channels_last();
  conv.to(DType::bf16);
  conv.to(device());
  EXPECT_TRUE(is_channels_last(conv(randn({2, 1, 6, 5}, on_device(DType::bf16)))));
}

class FewChannelsKernel : public OnGpu {};

/// Sums of these are exact in any order, so one lost or doubled product shows in any dtype's result.
Tensor small_integers(const Shape& shape) { return randint(-2, 3, shape).to(DType::f64); }

/// The two kernels alone, and then with all that `compile` folds into them.
void expect_as_on_cpu(const Shape& x_shape, const Shape& weight_shape, const Conv2dOptions& options, DType dtype,
                      bool has_bias = true, bool is_scattered = false) {
  SCOPED_TRACE(testing::Message() << dtype << " x " << x_shape << ", weight " << weight_shape << ", stride "
                                  << options.stride << ", padding " << options.padding.size() << ", dilation "
                                  << options.dilation << ", bias " << has_bias << ", scattered " << is_scattered);
  TensorList leaves{small_integers(weight_shape).requires_grad_()};
  if (has_bias) leaves.push_back(small_integers({weight_shape[0]}).requires_grad_());
  const auto run = [&](const Tensor& images, const TensorList& parameters, const Tensor& upstream, bool has_relu) {
    const Tensor linear = conv2d(images, parameters[0], has_bias ? parameters[1] : Tensor(), options);
    const Tensor y = has_relu ? relu(linear) : linear;
    TensorList results = grad(y, parameters, {.grad_outputs = {upstream}});
    results.push_back(y.detach());
    return results;
  };
  const Tensor x = small_integers(x_shape), dy = small_integers(conv2d(x, leaves[0], {}, options).shape());

  const auto place = [&](const Tensor& tensor) {
    const Tensor moved = tensor.detach().to(dtype).to(Device::cuda());
    return tensor.rank() == 4 ? to_channels_last(moved) : moved;
  };
  TensorList parameters;
  for (const Tensor& leaf : leaves) parameters.push_back(place(leaf).detach().requires_grad_());
  const Tensor images = is_scattered ? scattered(place(x)) : place(x), upstream = place(dy);
  for (const bool has_relu : {false, true}) {
    const TensorList wanted = run(x, leaves, dy, has_relu);
    const auto step = [&] { return run(images, parameters, upstream, has_relu); };
    const auto forced = [&] {
      const ForceKernel forward("conv2d", "few_channels"), weight_grad("conv2d_weight_grad", "few_channels");
      return step();
    };
    const KernelLog log;
    const TensorList actual = has_relu ? compile(step)() : forced();
    for (size_t i = 0; i < wanted.size(); ++i)
      EXPECT_TRUE(is_close(actual.at(i), wanted[i].to(dtype), 0)) << "result " << i << " with relu " << has_relu;
    // Where cuDNN makes the weight's gradient, the relu joins the sum that is the bias's.
    const bool has_window_kernel = weight_shape[0] <= 64 && Device::cuda().compute_capability() >= 80;
    const bool is_fused = has_relu && (dtype == DType::f32 || has_window_kernel || !has_bias);
    EXPECT_EQ(log.count("fused_conv2d", "few_channels") + (is_fused ? 0 : log.count("conv2d", "few_channels")), 1);
  }
}

TEST_F(FewChannelsKernel, SeededShapes) {
  std::mt19937 random(11);
  const auto between = [&](int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random() % (high - low + 1));
  };
  for (int i = 0; i < case_count(24, 500); ++i) {
    const DType dtype = std::array{DType::f32, DType::bf16, DType::f16}[i % 3];
    const int64_t channels = between(1, 4), height = between(2, 3), width = between(1, channels == 1 ? 7 : 3);
    const int64_t filters = dtype == DType::f32 ? 4 * between(4, 16) : 8 * between(2, 8);
    const Conv2dOptions options{.stride = {between(1, 3), between(1, 2)},
                                .padding = {between(0, 3), between(0, 2)},
                                .dilation = {between(1, 2), 1}};
    expect_as_on_cpu({between(1, 4), channels, between(8, 20), between(9, 20)}, {filters, channels, height, width},
                     options, dtype, i % 4 != 0, i % 5 == 0);
  }
}

// Past 64 filters it is chosen only for many pixels.
TEST_F(FewChannelsKernel, WideLayersAndUnevenPadding) {
  expect_as_on_cpu({203, 4, 9, 9}, {256, 4, 3, 3}, {.padding = 1}, DType::f32);
  expect_as_on_cpu({203, 2, 9, 9}, {256, 2, 2, 4}, {.padding = Padding::same}, DType::bf16);
  expect_as_on_cpu({150, 3, 12, 13}, {76, 3, 3, 3}, {}, DType::f32);
}

TEST_F(FewChannelsKernel, BlocksTakeSeveralTiles) {
  expect_as_on_cpu({160, 1, 28, 28}, {16, 1, 3, 3}, {}, DType::f32);
  expect_as_on_cpu({71, 3, 32, 32}, {16, 3, 3, 3}, {.padding = 1}, DType::bf16);
}

}  // namespace
}  // namespace kiln::test
