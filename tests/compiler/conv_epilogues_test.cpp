// Convolutions do the elementwise work after them, and sum their bias's gradient, with eager's results.
#include <kiln/detail/gpu.h>
#include <kiln/kernel.h>

#include <cmath>
#include <random>

#include "compiler/image_nets.h"

namespace kiln::test {
namespace {

class ConvEpilogues : public OnDevice {
  void SetUp() override {
    OnDevice::SetUp();
    if (IsSkipped()) return;
    if (device().is_cuda() && detail::gpu::properties(device()).compute_capability < 80) GTEST_SKIP() << "no TF32";
    set_allow_tf32(true);
  }
};
INSTANTIATE_TEST_SUITE_P(, ConvEpilogues, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

TEST_P(ConvEpilogues, ASmallNetworkHasNoPassForItsActivationsOrItsFirstBias) {
  const Tensor x = few_integers({4, 1, 12, 12}, on_device());
  const ImageNet net = [&](const TensorList& in) {
    return TensorList{conv2d(leaky_relu(conv2d(x, in[0], in[1]), 0.5), in[2])};
  };
  const auto integers = [&](const Shape& shape) { return few_integers(shape, on_device()); };
  const std::string calls =
      calls_like_eager(net, {integers({32, 1, 3, 3}), integers({32}), integers({64, 32, 3, 3})}, 1e-3);
  EXPECT_TRUE(has_call(calls, "fused_conv2d") && has_call(calls, "fused_conv2d_input_grad")) << calls;
  EXPECT_TRUE(device().is_cpu() || calls.find("sum") == std::string::npos) << calls;
}

TEST_P(ConvEpilogues, AnOutputThatOthersNeedIsStillWritten) {
  const ImageNet net = [](const TensorList& in) {
    const Tensor y = conv2d(in[0], in[1], in[2], {.padding = 1});
    return TensorList{relu(y) + in[0], y};
  };
  const auto integers = [&](const Shape& shape) { return few_integers(shape, on_device()); };
  const std::string calls = calls_like_eager(net, {integers({3, 16, 7, 6}), integers({16, 16, 3, 3}), integers({16})});
  EXPECT_TRUE(has_call(calls, "fused_conv2d")) << calls;
}

TEST_P(ConvEpilogues, RandomLayersInBothLayouts) {
  std::mt19937 random(1);
  const auto pick = [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random); };
  for (int i = 0; i < case_count(device().is_cuda() ? 6 : 30, 300); ++i) {
    const int64_t groups = i % 5 == 4 ? 2 : 1;
    const auto channels = [&] { return groups * (i % 3 == 0 ? pick(1, 20) : 8 * pick(1, 4)); };
    const int64_t in = channels(), out = channels();
    const Conv2dOptions options{
        .stride = {pick(1, 2), pick(1, 2)}, .padding = pick(0, 2), .dilation = i % 7 == 5 ? 2 : 1, .groups = groups};
    const auto integers = [&](const Shape& shape) {
      const Tensor values = few_integers(shape, on_device(i % 4 < 2 ? DType::f32 : DType::bf16));
      return i % 2 == 0 ? values : values.contiguous();
    };
    const TensorList leaves{integers({pick(1, 3), in, pick(7, 40), pick(7, 20)}),
                            integers({out, in / groups, pick(1, 4), pick(2, 3)}), integers({out})};
    const Tensor scale = integers({out, 1, 1});
    const ImageNet net = [&](const TensorList& at) {
      return TensorList{relu(conv2d(relu(at[0]), at[1], at[2], options)) * scale};
    };
    SCOPED_TRACE(testing::Message() << "case " << i);
    calls_like_eager(net, leaves, leaves[0].dtype() == DType::f32 ? 0 : 2 * tolerance_of(DType::bf16));
  }
}

TEST(CpuConvEpilogues, AWeightThatIsNotFiniteReachesOnlyItsOwnPixels) {
  const TensorOptions f32{.dtype = DType::f32};
  const Tensor weight = few_integers({3, 2, 3, 3}, f32);
  weight[0][0][0][0].fill_(HUGE_VAL);
  const ImageNet net = [&](const TensorList& in) { return TensorList{conv2d(in[0] * 2, weight, {}, {.stride = 2})}; };
  const std::string calls = calls_like_eager(net, {few_integers({2, 2, 8, 9}, f32)});
  EXPECT_TRUE(has_call(calls, "fused_conv2d_input_grad")) << calls;
}

}  // namespace
}  // namespace kiln::test
