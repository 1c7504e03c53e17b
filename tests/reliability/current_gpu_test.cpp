#include <dlfcn.h>
#include <kiln/kiln.h>

#include "support/support.h"

namespace kiln::test {
namespace {

class CurrentGpu : public OnGpu {
 protected:
  /// Calls a function of the driver's, as another library in the process would.
  template <class... Arguments>
  static void call(const char* name, Arguments... arguments) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    ASSERT_EQ(reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...), 0) << name;
  }

  static void* current() {
    void* context = nullptr;
    call("cuCtxGetCurrent", &context);
    return context;
  }
};

// A thread's current GPU is its current context, so a second context on the one GPU stands for another GPU.
TEST_F(CurrentGpu, IsLeftAsOtherCodeSetIt) {
  void* foreign = nullptr;
  call("cuCtxCreate_v2", &foreign, 0U, 0);
  ASSERT_EQ(current(), foreign);
  const Tensor images = randn({4, 64, 6, 6}), filters = randn({64, 64, 3, 3}) / 24, weight = randn({1024, 300}) / 32;
  const auto model = [](const Tensor& x, const Tensor& f, const Tensor& w) {
    return sum(tanh(matmul(relu(conv2d(x, f)).flatten(1), w)) * 2, 1);
  };
  {
    const Tensor x = images.to(Device::cuda()), f = filters.to(Device::cuda()), w = weight.to(Device::cuda());
    EXPECT_EQ(current(), foreign) << "after copies";
    EXPECT_TRUE(is_close(model(x, f, w), model(images, filters, weight), 0.05));
    EXPECT_EQ(current(), foreign) << "after ops";
    auto step = compile(model);
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(is_close(step(x, f, w), model(images, filters, weight), 0.05));
    EXPECT_EQ(current(), foreign) << "after a compiled step";
  }
  synchronize();
  empty_cache();
  EXPECT_EQ(current(), foreign);
  call("cuCtxDestroy_v2", foreign);
}

}  // namespace
}  // namespace kiln::test
