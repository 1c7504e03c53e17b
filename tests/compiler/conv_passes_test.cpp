// The passes for convolutional networks: each rewrites what it should, and leaves the values as eager gives them.
#include <kiln/kernel.h>

#include <algorithm>
#include <limits>

#include "compiler/launches.h"
#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(ConvPasses);

/// Gives an output to differentiate, and then any other results, from leaves.
using Net = std::function<TensorList(const TensorList&)>;

/// Runs a net and its backward pass both ways, and compares. Returns the compiled step's ops, each between spaces.
std::string compare(const Net& net, const TensorList& values, double tolerance = 0) {
  TensorList leaves;
  for (const Tensor& value : values) leaves.push_back(value.detach().requires_grad_());
  const Tensor like = net(values)[0];
  const Tensor upstream = (-like).copy_(randint(-3, 4, like.shape()));  // in its layout
  const auto step = [&] {
    TensorList results = net(leaves);
    for (const Tensor& gradient : grad({results[0]}, leaves, {.grad_outputs = {upstream}})) results.push_back(gradient);
    return results;
  };
  const TensorList wanted = step();
  auto compiled = compile(step);
  const TensorList actual = compiled();
  for (size_t i = 0; i < wanted.size(); ++i) {
    EXPECT_TRUE(is_close(actual.at(i), wanted[i].detach(), tolerance)) << "result " << i << " in " << like.dtype();
  }
  Profiler profiler;
  compiled();
  std::string ops = " ";
  for (const Profile::Launch& launch : profiler.stop().launches) ops += launch.op + " ";
  return ops;
}

bool has(const std::string& ops, const std::string& run) { return ops.find(" " + run + " ") != std::string::npos; }

/// Few distinct values, so that most windows have ties.
Tensor whole_numbers(const Shape& shape, const TensorOptions& options) {
  return randint(-3, 3, shape).to(options.dtype.value()).to(options.device);
}

TEST_P(ConvPasses, AGpuEmbedsPatchesByAProduct) {
  const auto embeds_by_product = [](const Shape& x, const Shape& weight, const Conv2dOptions& options, int variant) {
    const TensorOptions kind = on_device(variant < 4 ? DType::f32 : DType::bf16);
    const auto drawn = [&](const Shape& shape, bool channels_last) {
      return channels_last ? to_channels_last(whole_numbers(shape, kind)) : whole_numbers(shape, kind);
    };
    const TensorList values{drawn(x, (variant & 1) != 0), drawn(weight, (variant & 2) != 0), drawn({weight[0]}, false)};
    // One path rounds before it adds the bias.
    const std::string ops =
        compare([&](const TensorList& in) { return TensorList{conv2d(in[0], in[1], in[2], options)}; }, values,
                variant < 4 ? 0 : 1e-2);
    return ops.find("conv2d ") == std::string::npos && ops.find("conv2d_weight_grad") == std::string::npos;
  };
  for (int variant = 0; variant < 8; ++variant) {
    EXPECT_EQ(embeds_by_product({3, 3, 16, 12}, {24, 3, 4, 4}, {.stride = 4}, variant), device().is_cuda());
    EXPECT_EQ(embeds_by_product({2, 1, 23, 20}, {5, 1, 7, 9}, {.stride = {7, 9}}, variant), device().is_cuda());
  }
  EXPECT_FALSE(embeds_by_product({3, 3, 16, 12}, {24, 3, 4, 4}, {.stride = 4, .padding = 1}, 0));
  EXPECT_FALSE(embeds_by_product({3, 3, 16, 12}, {24, 3, 4, 4}, {.stride = 4, .dilation = 2}, 0));
  EXPECT_FALSE(embeds_by_product({3, 3, 16, 12}, {24, 3, 4, 4}, {.stride = {4, 3}}, 0));
  EXPECT_FALSE(embeds_by_product({3, 6, 16, 12}, {24, 3, 4, 4}, {.stride = 4, .groups = 2}, 0));
}

TEST_P(ConvPasses, ReluMovesAfterPoolingWithTiesAndNan) {
  constexpr double nan = std::numeric_limits<double>::quiet_NaN(), infinity = std::numeric_limits<double>::infinity();
  const MaxPool2dOptions cases[] = {{}, {.stride = 1}, {.stride = 2, .padding = 1, .dilation = 2, .ceil_mode = true}};
  for (const MaxPool2dOptions& options : cases) {
    for (const bool channels_last : {false, true}) {
      const Tensor plain = whole_numbers({2, 8, 6, 8}, on_device()), place = rand(plain.shape(), on_device());
      const Tensor x = where(place < 0.05, plain * nan, where(place > 0.9, plain * infinity, plain));
      const std::string ops =
          compare([&](const TensorList& in) { return TensorList{max_pool2d(relu(in[0]), 2, options)}; },
                  {channels_last ? to_channels_last(x) : x});
      EXPECT_TRUE(ops.starts_with(" max_pool2d ") && !has(ops, "max_pool2d_grad relu_grad")) << ops;
    }
  }
}

TEST_P(ConvPasses, ReluStaysWhereItsOutputIsNeededOrAWindowIsEmpty) {
  const Net nets[] = {
      [](const TensorList& in) {
        const Tensor active = relu(in[0]);
        return TensorList{max_pool2d(active, 2), active};
      },
      [](const TensorList& in) {
        const Tensor active = relu(in[0]);
        return TensorList{max_pool2d(active, 2) + mean(active)};
      },
      [](const TensorList& in) { return TensorList{max_pool2d(relu(in[0]).transpose(2, 3), 2)}; },
      [](const TensorList& in) { return TensorList{max_pool2d(relu(in[0]), 2, {.padding = 1, .dilation = 5})}; },
  };
  for (const Net& net : nets) {
    const std::string ops = compare(net, {whole_numbers({2, 3, 4, 4}, on_device())}, 1e-6);
    EXPECT_FALSE(ops.starts_with(" max_pool2d ")) << ops;
  }
}

TEST_P(ConvPasses, MaximaThatChangeInPlaceAreNoMask) {
  const Net net = [](const TensorList& in) {
    const Tensor maxima = max_pool2d(relu(in[0]), 2);
    const NoGrad no_grad;
    maxima -= 1;
    return TensorList{maxima};
  };
  EXPECT_FALSE(compare(net, {whole_numbers({2, 3, 4, 4}, on_device())}).starts_with(" max_pool2d "));
}

/// While it is set, a kernel that declares what cuDNN's does runs the CPU's convolutions.
bool stands_in_for_cudnn = false;

const Kernel& cpu_convolution() {
  return *std::ranges::find_if(find_op("conv2d").kernels(), [](const Kernel& kernel) {
    return kernel.device == DeviceType::cpu && !kernel.accepts;
  });
}

const Kernel& stand_in =
    add_kernel("conv2d", {.name = "bias_apart",
                          .priority = 100,
                          .strided = true,
                          .accepts = [](const Call& /*call*/) { return stands_in_for_cudnn; },
                          .scratch = [](const Call& call) { return cpu_convolution().scratch(call); },
                          .run = [](const Call& call) { cpu_convolution().run(call); },
                          .adds_bias_apart = true});

TEST_P(ConvPasses, PoolingAddsTheBiasOfCudnn) {
  stands_in_for_cudnn = true;
  const Net net = [](const TensorList& in) { return TensorList{max_pool2d(relu(conv2d(in[0], in[1], in[2])), 2)}; };
  const TensorList in = {to_channels_last(whole_numbers({2, 96, 6, 10}, on_device())),
                         whole_numbers({96, 96, 3, 3}, on_device()), whole_numbers({96}, on_device()) * 20 - 60};
  const KernelLog log;
  net(in);
  const bool is_cudnn = log.count("conv2d", device().is_cuda() ? "cudnn" : "bias_apart") > 0;
  const std::string ops = compare(net, in, 1e-3);
  EXPECT_EQ(has(ops, "max_pool2d"), !is_cudnn) << ops;
  stands_in_for_cudnn = false;
}

TEST_P(ConvPasses, ABatchNormFindsItsStatisticsBeforeAShiftOfEachChannel) {
  const Tensor x = randn({4, 6, 1, 50}, on_device()), shift = randn({6, 1, 1}, on_device()) * 5;
  const auto body = [&]() -> TensorList {
    const Tensor mean = ones({6}, on_device()), variance = ones({6}, on_device());
    return {batch_norm((x + shift).squeeze(2), mean, variance, {}, {}, {.training = true}), mean, variance};
  };
  auto step = compile(body);
  const TensorList actual = step(), wanted = body();
  for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(is_close(actual[i], wanted[i], 1e-4)) << i;
  const std::string ops = ' ' + Launches::of(step) + ' ';
  EXPECT_EQ(ops.find(" add "), std::string::npos) << ops;
}

TEST_P(ConvPasses, ABatchNormMakesZerosOfAConstantChannelAfterAShift) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    const Tensor x = full({4, 3, 8, 8}, 0.3, on_device(dtype)), shift = floats({1, 2, 5}, {3, 1, 1}).to(dtype);
    auto step = compile([&] { return batch_norm(x + shift, {}, {}, {}, {}, {.training = true}); });
    EXPECT_TRUE(is_close(step(), zeros_like(x), 1e-3)) << dtype;
  }
}

TEST_P(ConvPasses, SumsOfWholeImagesComeFromThePooledGradient) {
  const Tensor x = whole_numbers({4, 4, 4, 4}, on_device());
  const Net net = [&](const TensorList& in) { return TensorList{max_pool2d(x + in[0], 2)}; };
  for (const Shape& shape : {Shape{4, 1, 1}, Shape{4, 4, 1}}) {
    const std::string ops = compare(net, {whole_numbers(shape, on_device())});
    EXPECT_EQ(has(ops, "max_pool2d_grad"), shape[1] > 1) << ops;
  }
}

TEST_P(ConvPasses, AMixedPrecisionNetworkTrainsAsEager) {
  const Tensor x = to_channels_last(randn({4, 8, 4, 4}, on_device()));
  const auto train = [&](bool is_compiled) {
    manual_seed(3);
    nn::Sequential net{nn::Conv2d(8, 8, 3, {.padding = 1, .bias = false}), nn::BatchNorm2d(8), nn::ReLU(),
                       nn::MaxPool2d(2)};
    net.to(device());
    optim::SGD optimizer(net.parameters(), {.lr = 0.1});
    const auto step = [&] {
      const Autocast autocast(DType::bf16);
      optimizer.zero_grad();
      mean(net(x).to(DType::f32)).backward();
      optimizer.step();
    };
    auto compiled = compile(step);
    for (int i = 0; i < 3; ++i) is_compiled ? compiled() : step();
    if (is_compiled) {
      EXPECT_NE(compiled.explain().find("batch_statistics"), std::string::npos) << compiled.explain();
    }
    net.eval();
    return net(x).detach();
  };
  EXPECT_TRUE(is_close(train(true), train(false), 1e-4));
}

}  // namespace
}  // namespace kiln::test
