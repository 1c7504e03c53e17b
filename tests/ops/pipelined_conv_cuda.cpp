// The convolution for compute capability 9.0. In compiled steps its operands are small whole numbers, so that every
// order of summing gives the same values.
#include "conv2d/kernels.h"
#include "support/nvrtc.h"
#include "support/plain_plan.h"
#include "support/random_cases.h"

namespace kiln::test {
namespace {

class PipelinedConvSource : public WithNvrtc {};

TEST_F(PipelinedConvSource, CompilesWithoutAGpu) {
  const auto body = [](const char* arguments, unsigned threads) {
    return detail::KernelBody{detail::concat("conv::pipelined::convolve<", arguments, '>'),
                              "conv::pipelined::Arguments", threads};
  };
  const std::vector<detail::KernelBody> bodies = {
      body("Half, void, product::Pipeline{1, 32, false, false, false, 1, true}", 384),
      body("Half, float, product::Pipeline{1, 64, true, true, true, 1}", 160),
      {"product::merge_moments", "product::Arguments", 256}};
  EXPECT_TRUE(detail::rtc::compile(plain_source("conv2d/pipelined/convolve.cuh", bodies, DType::f16), 90)
                  .starts_with("\177ELF"));
}

class PipelinedConv : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (!IsSkipped() && Device::cuda().compute_capability() != 90) GTEST_SKIP() << "it needs compute capability 9.0";
  }

  /// Mostly zeros, so that bf16 holds every sum.
  static Tensor whole(const Shape& shape, DType dtype, double share = 0.2) {
    const Tensor values = (randint(-1, 2, shape) * (rand(shape) < share)).to(dtype).to(Device::cuda());
    return shape.rank() == 4 ? to_channels_last(values) : values;
  }
};

// Ragged tiles in each direction, channels that are padded, strides, dilations, and terms that are split.
TEST_F(PipelinedConv, PassesCheckOp) {
  using detail::conv::ConvAttrs;
  using detail::conv::ConvGeometry;
  for (const std::string op : {"conv2d", "conv2d_input_grad", "conv2d_weight_grad"}) {
    const auto samples = [&] {
      std::vector<Sample> all;
      for (const ConvGeometry& g : {ConvGeometry{3, 64, 72, 1, 7, 9, 3, 3, 7, 9, 1, 1, 1, 1, 1, 1},
                                    ConvGeometry{2, 72, 8, 1, 5, 11, 2, 3, 4, 9, 1, 1, 3, 2, 1, 1},
                                    ConvGeometry{5, 128, 40, 1, 14, 13, 3, 2, 7, 4, 2, 3, 1, 1, 1, 0},
                                    ConvGeometry{1, 64, 136, 1, 1, 300, 1, 5, 1, 300, 1, 1, 1, 4, 0, 8}}) {
        const auto normal = [](const Shape& shape) { return to_channels_last(randn(shape, {DType::f64})); };
        const Tensor x = normal({g.batch, g.in_channels, g.in_height, g.in_width});
        const Tensor weight = normal({g.out_channels, g.in_channels, g.filter_height, g.filter_width});
        const Tensor dy = normal({g.batch, g.out_channels, g.out_height, g.out_width});
        const TensorList inputs = op == "conv2d" ? TensorList{x, weight, randn({g.out_channels}, {DType::f64})}
                                  : op == "conv2d_input_grad" ? TensorList{dy, weight}
                                                              : TensorList{x, dy};
        all.push_back({inputs, ConvAttrs{g, true, true}});
      }
      return all;
    };
    add_kernel(op, plain_kernel([](const Call& call) { return detail::conv::plan_pipelined_epilogue(call, {}); }));
    EXPECT_TRUE(check_op(find_op(op), {.device = Device::cuda(),
                                       .kernel = "pipelined",
                                       .dtypes = {DType::bf16, DType::f16},
                                       .samples = samples,
                                       .harder_samples = false}));
  }
}

TEST_F(PipelinedConv, AgreesWithEagerAtRandomSizes) {
  RandomCases random(1);
  const int cases = case_count(8, 200);
  int pipelined = 0;
  for (int i = 0; i < cases && !HasFailure(); ++i) {
    const DType dtype = i % 3 == 0 ? DType::f16 : DType::bf16;
    const int64_t in = i % 2 == 0 ? 64 + 64 * random.below(3) : 64 + 8 * random.below(20),
                  out = 64 + 8 * random.below(30);
    const int64_t rows = 1 + random.below(4), columns = 2 + random.below(3);
    Conv2dOptions options{.padding = {random.below(4), random.below(4)}};
    if (i % 4 == 1) options.stride = Size2d(1 + random.below(3), 1 + random.below(3));
    if (i % 4 == 2) options.dilation = Size2d(1 + random.below(3), 1 + random.below(3));
    const Shape images{1 + random.below(i % 2 == 0 ? 200 : 5), in, 3 * rows + random.below(12),
                       3 * columns + random.below(12)};
    const TensorList leaves = {whole(images, dtype).requires_grad_(),
                               whole({out, in, rows, columns}, dtype).requires_grad_(),
                               whole({out}, dtype).requires_grad_()};
    const Tensor dy = whole(conv2d(leaves[0], leaves[1], {}, options).shape(), dtype, 0.02);
    const auto step = [&] {
      const Tensor y = conv2d(leaves[0], leaves[1], leaves[2], options);
      const TensorList grads = grad(y, leaves, {.grad_outputs = {dy}});
      return TensorList{relu(y.detach()), grads[0] + leaves[0].detach(), grads[1], grads[2]};
    };
    const TensorList wanted = step();
    const KernelLog log;
    const TensorList actual = compile(step)();
    for (size_t which = 0; which < wanted.size(); ++which)
      EXPECT_TRUE(all(actual[which] == wanted[which]).item<bool>()) << "case " << i << ", result " << which;
    pipelined += log.count("fused_conv2d", "pipelined") + log.count("fused_conv2d_input_grad", "pipelined");
  }
  EXPECT_GE(pipelined, cases);
}

// The bias takes each mean to some 300 deviations, where plain sums of squares would leave the variance no digits.
TEST_F(PipelinedConv, FindsABatchNormsStatisticsOnTheWay) {
  for (const auto& [batch, channels] : {std::pair{3, 72}, {150, 64}, {70, 200}}) {
    const Tensor x = whole({batch, 64, 15, 13}, DType::f16), weight = whole({channels, 64, 3, 3}, DType::f16, 0.1);
    const Tensor bias = whole({channels}, DType::f16, 1) * 800;
    const Tensor running_mean = zeros({channels}, {.device = Device::cuda()}), running_var = ones_like(running_mean);
    auto step = compile([&] {
      return batch_norm(conv2d(x, weight, bias), running_mean, running_var, {}, {},
                        {.training = true, .momentum = 0.25});
    });
    const KernelLog log;
    const Tensor actual = step();
    EXPECT_EQ(log.count("fused_conv2d", "pipelined"), 1);
    EXPECT_EQ(log.count("batch_statistics"), 0);

    const Tensor y = conv2d(x, weight, bias).to(DType::f64), center = mean(y, {0, 2, 3}, {.keepdim = true});
    const Tensor variance = mean((y - center) * (y - center), {0, 2, 3}, {.keepdim = true});
    const double count = batch * 13 * 11;
    EXPECT_TRUE(is_close(actual, (y - center) / sqrt(variance + 1e-5)));
    EXPECT_TRUE(is_close(running_mean, 0.25 * center.flatten(), 1e-5));
    EXPECT_TRUE(is_close(running_var, 0.75 + 0.25 * count / (count - 1) * variance.flatten(), 1e-4));
  }
}

}  // namespace
}  // namespace kiln::test
