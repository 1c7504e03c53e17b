// The passes at either end of a channels-last network's convolutions: its first layer, and the dropout before its head.
#include <kiln/kernel.h>

#include <algorithm>

#include "compiler/launches.h"

namespace kiln::test {
namespace {

/// While it is set, a kernel that declares an epilogue runs the CPU's convolutions of few channels.
bool stands_in = false;

const Kernel& add_stand_in(const char* op) {
  const auto real = [op]() -> const Kernel& {
    return *std::ranges::find_if(find_op(op).kernels(), [](const Kernel& kernel) {
      return kernel.device == DeviceType::cpu && !kernel.accepts;
    });
  };
  return add_kernel(op, {.name = "stand_in",
                         .priority = 100,
                         .strided = true,
                         .accepts = [](const Call& call) { return stands_in && call.input(0).size(1) <= 4; },
                         .scratch = [real](const Call& call) { return real().scratch(call); },
                         .run = [real](const Call& call) { real().run(call); },
                         .has_epilogue = true});
}

const Kernel &forward = add_stand_in("conv2d"), &weight_grad = add_stand_in("conv2d_weight_grad");

/// Gives an output to differentiate, and then any other results, from leaves.
using Net = std::function<TensorList(const TensorList&)>;

class ImagePasses : public OnDevice {
 public:
  ImagePasses() { stands_in = true; }
  ~ImagePasses() override { stands_in = false; }

 protected:
  /// Channels-last, if they are images. Their sums are exact.
  static Tensor integers(const Shape& shape, DType dtype = DType::f32) {
    const Tensor values = randint(-2, 3, shape).to(dtype).to(device());
    return shape.rank() == 4 ? to_channels_last(values) : values;
  }

  /// Compares a net's results and gradients with eager's, and returns the compiled step's calls, each between spaces.
  static std::string calls_of(const Net& net, TensorList leaves, double tolerance = 0) {
    const Tensor like = net(leaves)[0], upstream = integers(like.shape(), like.dtype());
    for (Tensor& leaf : leaves) leaf = leaf.detach().requires_grad_();
    const auto step = [&] {
      TensorList results = net(leaves);
      std::ranges::copy(grad(results[0], leaves, {.grad_outputs = {upstream}}), std::back_inserter(results));
      return results;
    };
    auto compiled = compile(step);
    const std::string calls = " " + Launches::of(compiled) + " ";
    manual_seed(5);
    const TensorList wanted = step();
    manual_seed(5);
    const TensorList actual = compiled();
    for (size_t i = 0; i < wanted.size(); ++i)
      EXPECT_TRUE(is_close(actual.at(i), wanted[i].detach(), tolerance)) << "result " << i << " of" << calls;
    return calls;
  }
};
INSTANTIATE_TEST_SUITE_P(, ImagePasses, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

bool has(const std::string& calls, const std::string& op) { return calls.find(" " + op + " ") != std::string::npos; }

TEST_P(ImagePasses, TheFirstLayerTakesInItsReluAndItsBiasGradient) {
  const Tensor x = integers({3, 1, 7, 6});
  const Net net = [&](const TensorList& in) { return TensorList{relu(conv2d(x, in[0], in[1]))}; };
  const std::string calls = calls_of(net, {integers({16, 1, 3, 3}), integers({16})});
  EXPECT_TRUE(has(calls, "conv2d_relu") && has(calls, "conv2d_parameter_grads")) << calls;
  EXPECT_FALSE(has(calls, "relu") || has(calls, "relu_grad") || has(calls, "sum")) << calls;
}

TEST_P(ImagePasses, TheFirstLayerLeavesWhatOthersNeed) {
  const Net net = [&](const TensorList& in) {
    const Tensor y = conv2d(in[0], in[1], in[2]);
    return TensorList{relu(y), y};
  };
  const std::string calls = calls_of(net, {integers({3, 2, 7, 6}), integers({16, 2, 3, 3}), integers({16})});
  EXPECT_TRUE(has(calls, "conv2d") && has(calls, "conv2d_parameter_grads")) << calls;
  EXPECT_NE(calls.find("relu_grad"), std::string::npos) << calls;  // the input's gradient reads it too
}

TEST_P(ImagePasses, ASmallNetworkCopiesNoImages) {
  const Tensor x = integers({4, 1, 12, 12});
  const Net net = [&](const TensorList& in) {
    const Tensor features = relu(conv2d(relu(conv2d(x, in[0], in[1])), in[2], in[3]));
    return TensorList{dropout(max_pool2d(features, 2), 0.5).flatten(1)};
  };
  const std::string calls =
      calls_of(net, {integers({32, 1, 3, 3}), integers({32}), integers({64, 32, 3, 3}), integers({64})}, 1e-3);
  // On the CPU, the plain kernels that stand in for the first layer's take contiguous images.
  EXPECT_TRUE(device().is_cpu() || !has(calls, "copy")) << calls;
  EXPECT_TRUE(has(calls, "conv2d_relu") && has(calls, "conv2d_parameter_grads") && !has(calls, "relu")) << calls;
}

}  // namespace
}  // namespace kiln::test
