// The driver, cuBLASLt and cuDNN on a GPU that kiln has filled. They take memory when they first meet a kernel, so each
// suite needs a process of its own, and the GPU to itself.
#include <kiln/kiln.h>

#include "support/support.h"

namespace kiln::test {
namespace {

class FullGpu : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (!large_tests_enabled()) GTEST_SKIP() << "set KILN_LARGE_TESTS";
  }

  /// Small integers, whose sums are exact in any order.
  static Tensor digits(const Shape& shape) { return randint(-2, 3, shape).to(DType::f32); }

  static Tensor model(const Tensor& images, const Tensor& filters, const Tensor& weight) {
    return sum(abs(matmul(clamp(conv2d(images, filters), -3, 3).flatten(1), weight)) * 2 + 1, 1);
  }

  /// Blocks that leave the GPU less than a MiB.
  static TensorList fill() {
    TensorList blocks;
    for (int64_t bytes = int64_t{1} << 34; bytes >= 1 << 20;) {
      try {
        blocks.push_back(empty({bytes}, {DType::u8, Device::cuda()}));
      } catch (const OutOfMemory&) {
        bytes /= 2;
      }
    }
    return blocks;
  }

  TensorList on_gpu() const {
    return {host[0].to(Device::cuda()), host[1].to(Device::cuda()), host[2].to(Device::cuda())};
  }

  const TensorList host = {digits({64, 256, 6, 6}), digits({256, 256, 3, 3}), digits({4096, 512})};
  Tensor wanted() const { return model(host[0], host[1], host[2]); }
};

class GpuFullOfCache : public FullGpu {};

TEST_F(GpuFullOfCache, GivesTheLibrariesRoom) {
  const TensorList in = on_gpu();
  fill();
  EXPECT_TRUE(is_close(model(in[0], in[1], in[2]), wanted(), 1e-3));
  fill();
  auto step = compile([&](const Tensor& images) { return model(images, in[1], in[2]); });
  for (int call = 0; call < 3; ++call) EXPECT_TRUE(is_close(step(in[0]), wanted(), 1e-3));
}

class GpuFullOfTensors : public FullGpu {};

TEST_F(GpuFullOfTensors, ThrowsOutOfMemoryAndKeepsNoTraceOfIt) {
  const TensorList in = on_gpu();
  Tensor room = empty({int64_t{1} << 20}, {.device = Device::cuda()});
  TensorList blocks = fill();
  room = {};  // enough for the result, but not for cuDNN's code
  EXPECT_THROW(conv2d(in[0], in[1]), OutOfMemory);
  blocks.clear();
  empty_cache();

  // A layer that cuDNN was thought to have declined would run on another kernel than a layer of its kind.
  const auto kernel_of = [&](const Tensor& images) {
    Profiler profiler;
    conv2d(images, in[1]);
    return profiler.stop().launches.back().kernel;
  };
  EXPECT_EQ(kernel_of(in[0]), kernel_of(cat({in[0], in[0]})));
  EXPECT_TRUE(is_close(model(in[0], in[1], in[2]), wanted(), 1e-3));
}

}  // namespace
}  // namespace kiln::test
