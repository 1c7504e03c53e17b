// A GPU's narrow convolutions do the elementwise work before them, with eager's results.
#include <kiln/detail/gpu.h>
#include <kiln/kernel.h>

#include <random>

#include "compiler/image_nets.h"

namespace kiln::test {
namespace {

KILN_FUNCTOR(SquarePlusOne, floating, (T x), { return x * x + T(1); });

class ConvLoads : public OnDevice {
  void SetUp() override {
    OnDevice::SetUp();
    if (IsSkipped()) return;
    if (detail::gpu::properties(device()).compute_capability < 80) GTEST_SKIP() << "no TF32";
    set_allow_tf32(true);
  }

 protected:
  Tensor integers(const Shape& shape, DType dtype = DType::bf16) { return few_integers(shape, on_device(dtype)); }

  /// Expects eager's bits, in the results and in the argument, which the net may write. Returns the calls.
  static std::string calls_of(const std::function<TensorList(const Tensor&)>& net, const Tensor& x) {
    auto compiled = compile(net);
    std::string calls = Launches::of(compiled, x * 1);
    const Tensor eager_x = x * 1, compiled_x = x * 1;  // copies in its layout
    manual_seed(3);
    const TensorList wanted = net(eager_x);
    manual_seed(3);
    const TensorList actual = compiled(compiled_x);
    for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(is_close(actual.at(i), wanted[i], 0)) << i << ": " << calls;
    EXPECT_TRUE(is_close(compiled_x, eager_x, 0)) << calls;
    return calls;
  }
};
INSTANTIATE_TEST_SUITE_P(, ConvLoads, ::testing::Values(DeviceType::cuda), device_suffix);

TEST_P(ConvLoads, AFunctorACastOrDropoutNeedsNoLaunchAndLeavesThePaddingZero) {
  static const Op& own = define_elementwise<SquarePlusOne>({.name = "square_plus_one_before_conv"});
  const Tensor weight = integers({16, 16, 3, 3});
  const auto calls_with = [&](const std::function<Tensor(const Tensor&)>& before, DType dtype) {
    const auto net = [&](const Tensor& x) { return TensorList{conv2d(before(x), weight, {}, {.padding = 1})}; };
    return calls_of(net, integers({2, 16, 19, 23}, dtype));
  };
  EXPECT_EQ(calls_with([](const Tensor& x) { return own({x}); }, DType::bf16), "fused_conv2d");
  EXPECT_EQ(calls_with([](const Tensor& x) { return x.to(DType::bf16); }, DType::f32), "fused_conv2d");
  EXPECT_EQ(calls_with([](const Tensor& x) { return dropout(x + 1, 0.5); }, DType::bf16), "fused_conv2d");
}

TEST_P(ConvLoads, AnInputThatOthersNeedIsStillWritten) {
  const Tensor weight = integers({24, 16, 3, 3});
  for (const int64_t padding : {0, 1, 2}) {
    const auto net = [&](const Tensor& x) {
      const Tensor y = relu(x) + 1;
      return TensorList{conv2d(y, weight, {}, {.padding = padding}), y};
    };
    EXPECT_EQ(calls_of(net, integers({3, 16, 37, 21})), "fused_conv2d");
  }
}

TEST_P(ConvLoads, WritesInPlaceKeepTheirOrder) {
  const Tensor weight = integers({16, 16, 3, 3});
  const auto conv = [&](const Tensor& x) { return conv2d(x, weight, {}, {.padding = 1}); };
  const std::function<TensorList(const Tensor&)> nets[] = {
      [&](const Tensor& x) {
        x += 1;
        return TensorList{conv(x)};
      },
      [&](const Tensor& x) {
        x += conv(relu(x));
        return TensorList{x};
      },
      [&](const Tensor& x) {
        const Tensor y = relu(x);
        x[1].fill_(2);
        return TensorList{conv(y)};
      },
      [&](const Tensor& x) {
        const Tensor y = relu(x);
        y[1].fill_(2);
        return TensorList{conv(y)};
      },
      [&](const Tensor& x) {
        const Tensor y = relu(x);
        return TensorList{conv(y) + y};
      },
  };
  for (const auto& net : nets) calls_of(net, integers({4, 16, 40, 40}));
}

TEST_P(ConvLoads, RandomLayersInBothLayouts) {
  std::mt19937 random(2);
  const auto pick = [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random); };
  int loads = 0;
  for (int i = 0; i < case_count(6, 60); ++i) {
    SCOPED_TRACE(testing::Message() << "case " << i);
    const int64_t groups = i % 5 == 4 ? 2 : 1, in = groups * (i % 3 == 0 ? pick(9, 20) : 8 * pick(1, 3));
    const Conv2dOptions options{
        .stride = {pick(1, 2), pick(1, 2)}, .padding = pick(0, 2), .dilation = i % 7 == 5 ? 2 : 1, .groups = groups};
    const DType dtype = i % 4 < 2 ? DType::f32 : DType::bf16;
    const auto images = [&](const Shape& shape) {
      return i % 2 == 0 ? integers(shape, dtype) : integers(shape, dtype).contiguous();
    };
    const Tensor input = images({pick(1, 3), in, pick(7, 40), pick(7, 30)}), shift = integers({in, 1, 1}, dtype);
    const Tensor weight = images({groups * pick(9, 40), in / groups, pick(1, 4), pick(2, 3)});
    const auto net = [&](const Tensor& x) {
      const Tensor y = relu(x + shift), result = conv2d(y, weight, {}, options);
      return i % 8 < 3 ? TensorList{result} : TensorList{result, y};
    };
    loads += calls_of(net, input) == "fused_conv2d" ? 1 : 0;
  }
  RecordProperty("loads", loads);
  EXPECT_GT(loads, 0);
}

}  // namespace
}  // namespace kiln::test
