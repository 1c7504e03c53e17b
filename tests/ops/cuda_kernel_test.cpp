#include <kiln/cuda_kernel.h>
#include <kiln/kernel.h>

#include "support/nvrtc.h"

namespace kiln::test {
namespace {

constexpr const char* axpy_source = R"(
template <class T>
__global__ void axpy(const T* __restrict__ x, const T* y, T* out, float a, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a * float(x[i]) + (y != nullptr ? float(y[i]) : 0);
})";

Tensor axpy_on_gpu(const Tensor& x, const Tensor& y, double a) {
  const CudaKernel kernel(axpy_source, "axpy<float>");
  Tensor out = empty(x.shape(), x.options());
  kernel({.grid = ceil_div(x.numel(), 64), .block = 64}, {x, y, out, a, x.numel()});
  return out;
}

class CudaKernelSource : public WithNvrtc {};

TEST_F(CudaKernelSource, FindsTheParametersOfAnyKernel) {
  EXPECT_EQ(CudaKernel(axpy_source, "axpy<double>").signature(),
            "axpy<double>(const double*, const double*, double*, float, int)");
  const std::string source = R"(#include <cuda_runtime.h>
    #include <cuda_fp16.h>
    #include <cuda/std/cstdint>
    #include <kiln/kernel/math.h>
    #include <cfloat>
    #include <stdint.h>
    struct Pair { float a, b; };
    extern "C" __global__ void plain(const __half2* a, volatile int64_t* b, Pair* c, void* d, bool e, size_t f) {
      c->a = FLT_MAX / SCALE + INFINITY;
    })";
  EXPECT_EQ(CudaKernel(source, "plain", {"-DSCALE=2"}).signature(),
            "plain(const __half2*, long long*, Pair*, void*, bool, unsigned long)");
}

TEST_F(CudaKernelSource, GivesNvrtcsMessagesWithTheUsersLines) {
  const std::string source = "__global__ void f(float* x) {\n  x[0] = 1;\n  x[1] = oops;\n}\n";
  EXPECT_TRUE(fails_with([&] { CudaKernel(source, "f"); }, {"CudaKernel(f): ", "source(3): error", "\"oops\""}));
  const std::string path = cache().file("\xEF\xBB\xBF// saved on Windows\r\n" + source, "a \"b\".cu");
  EXPECT_TRUE(fails_with([&] { CudaKernel::from_file(path, "f"); }, {"a \"b\".cu(4): error"}));
  EXPECT_TRUE(fails_with([] { CudaKernel(axpy_source, "saxpy"); }, {"\"saxpy\" is undefined"}));
  EXPECT_TRUE(fails_with([&] { CudaKernel::from_file(cache() / "none.cu", "f"); }, {"cannot read", "none.cu"}));
  EXPECT_TRUE(fails_with([] { CudaKernel(std::string("_\0_\0", 4), "f"); }, {"UTF-16"}));
}

TEST_F(CudaKernelSource, RefusesParametersThatCannotBeGiven) {
  const auto fails = [](const std::string& parameters, std::string_view message) {
    const std::string source = "template <int, int> struct S {}; __global__ void f(" + parameters + ") {}";
    return fails_with([&] { CudaKernel(source, "f"); }, {message});
  };
  EXPECT_TRUE(fails("float*, S<1, 2>", "parameter 1 is `S<1, 2>`"));
  EXPECT_TRUE(fails("float**", "parameter 0 is `float**`"));
  EXPECT_TRUE(fails("", "can give no result"));
  std::string many = "float*";
  for (int i = 0; i < 17; ++i) many += ", double";
  EXPECT_TRUE(fails(many, "its numbers take 136 bytes"));
}

TEST_F(CudaKernelSource, CompilesAgainOnlyWhenAnIncludedFileChanges) {
  const std::string path = cache().file("#include \"outer.cuh\"\n__global__ void f(Real* x) {}", "main.cu");
  cache().file("#pragma once\n#include \"inner.cuh\"\n#include \"outer.cuh\"", "outer.cuh");
  cache().file("using Real = float;", "inner.cuh");
  EXPECT_EQ(CudaKernel::from_file(path, "f").signature(), "f(float*)");
  const int64_t before = detail::rtc::compilation_count();
  CudaKernel::from_file(path, "f");
  EXPECT_EQ(detail::rtc::compilation_count(), before);
  cache().file("using Real = double;", "inner.cuh");
  EXPECT_EQ(CudaKernel::from_file(path, "f").signature(), "f(double*)");
}

TEST_F(CudaKernelSource, ChecksTheArguments) {
  const CudaKernel kernel(axpy_source, "axpy<float>");
  const Tensor x = zeros({4});
  const auto fails = [&](const std::vector<Operand>& arguments, std::string_view message, LaunchOptions launch = {}) {
    return fails_with([&] { kernel(launch, arguments); }, {"CudaKernel(axpy<float>): ", message});
  };
  EXPECT_TRUE(fails({x, x, x}, "takes 5 arguments but got 3"));
  EXPECT_TRUE(fails({x, x.to(DType::f64), x, 1, 4}, "parameter 1 is `const float*`, but its tensor is f64 [4]"));
  EXPECT_TRUE(fails({x, 0, x, 1, 4}, "takes a tensor, but got a number"));
  EXPECT_TRUE(fails({x, x, x, x[0], 4}, "takes a number, but got a tensor"));
  EXPECT_TRUE(fails({x, x, x, 1, 4.0}, "parameter 4 is `int`, but got the floating number 4"));
  EXPECT_TRUE(fails({x, x, x, 1, int64_t{1} << 31}, "cannot hold 2147483648"));
  EXPECT_TRUE(fails({x, x, x, 1, 4}, "the grid is 65536 along y", {.grid = {1, 65536}, .block = 1}));
  EXPECT_TRUE(fails({x, x, x, 1, 4}, "the block is 0 along x", {.grid = 1, .block = 0}));
  EXPECT_TRUE(fails({x.clone().requires_grad_(), x, x, 1, 4}, "argument 0 requires a gradient"));
  EXPECT_TRUE(fails({x, Tensor(), x, 1, INT32_MIN}, "must be on a GPU, but are on cpu"));
}

class CudaKernelOnGpu : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (const std::string why = detail::rtc::why_unavailable(); !why.empty()) GTEST_SKIP() << why;
  }
  static TensorOptions gpu(DType dtype = DType::f32) { return {dtype, Device::cuda()}; }
};

TEST_F(CudaKernelOnGpu, ReadsAndWritesAnyLayout) {
  const Tensor x = randn({30, 7}, gpu()), y = randn({7}, gpu()).expand({30, 7}), out = zeros({7, 30}, gpu());
  EXPECT_TRUE(is_close(axpy_on_gpu(scattered(x), y, 2), 2 * x + y));
  EXPECT_TRUE(is_close(axpy_on_gpu(x, {}, 2), 2 * x));
  EXPECT_EQ(axpy_on_gpu(x.slice(0, 0, 0), {}, 2).numel(), 0);
  CudaKernel(axpy_source, "axpy<float>")({.grid = 1, .block = 256}, {x, Tensor(), out.t(), -1, 210});
  EXPECT_TRUE(is_close(out, -x.t()));
}

TEST_F(CudaKernelOnGpu, TakesEachKindOfNumberAndThreeDimensions) {
  const CudaKernel kernel(R"(#include <cuda_fp16.h>
    __global__ void f(bool a, double b, signed char c, __half d, double* out, unsigned e, long long g, float h) {
      const double all[] = {1. * a, b, 1. * c, float(d), 1. * e, 1. * g, h, gridDim.x + 10. * gridDim.y + 100 * gridDim.z,
                            blockDim.x + 10. * blockDim.y + 100 * blockDim.z};
      for (int i = 0; i < 9; ++i) out[i] = all[i];
    })",
                          "f");
  const Tensor out = zeros({9}, gpu(DType::f64));
  kernel({.grid = {1, 2, 3}, .block = {4, 5, 6}}, {true, 0.1, -3, 1.5, out, 4000000000, -(int64_t{1} << 40), 7});
  EXPECT_TRUE(has_values(out, {1, 0.1, -3, 1.5, 4e9, -0x1p40, 7, 321, 654}, 0));
}

TEST_F(CudaKernelOnGpu, TakesAllTheSharedMemoryAndNoMore) {
  const CudaKernel reverse(R"(__global__ void reverse(float4* x, int n) {
      extern __shared__ float4 staged[];
      for (int i = threadIdx.x; i < n; i += blockDim.x) staged[i] = x[i];
      __syncthreads();
      for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = staged[n - 1 - i];
    })",
                           "reverse");
  const Tensor x = randn({4000, 4}, gpu()), wanted = flip(x, 0);
  reverse({.grid = 1, .block = 256, .shared_bytes = 64000}, {x, 4000});
  EXPECT_TRUE(has_same_bits(x, wanted));
  EXPECT_TRUE(fails_with([&] { reverse({1, 256, 1 << 20}, {x, 1}); }, {"shared_bytes is 1048576"}));
  EXPECT_TRUE(fails_with([&] { reverse({1, {64, 64}, 16}, {x, 1}); }, {"4096 threads"}));
  EXPECT_TRUE(fails_with([&] { reverse({1, 1, 16}, {x.flatten().slice(0, 1), 1}); }, {"multiple of 16 bytes"}));
}

TEST_F(CudaKernelOnGpu, RunsOnTheTapeAndInACompiledStep) {
  double a = 0;
  const auto body = [&](const Tensor& given) {
    const CustomGradient scale{
        .name = "scale",
        .forward = [=](const TensorList& in) -> TensorList { return {axpy_on_gpu(in[0], {}, a)}; },
        .backward = [=](const Backward& b) -> TensorList { return {axpy_on_gpu(b.grad(), {}, a)}; },
    };
    const Tensor x = given.detach().requires_grad_(), y = scale({tanh(x).t()});
    return grad(sum(y) + sum(y * y), {x})[0];
  };
  auto step = compile(body);
  for (const double factor : {2, 2, 2, 3, 2}) {
    a = factor;
    const Tensor x = randn({9, 50}, gpu()), wanted = (a + 2 * a * a * tanh(x)) * (1 - tanh(x) * tanh(x));
    EXPECT_TRUE(is_close(body(x), wanted, 1e-5));
    EXPECT_TRUE(is_close(step(x), wanted, 1e-5));
  }
  EXPECT_TRUE(step.stats().is_graph);
}

}  // namespace
}  // namespace kiln::test
