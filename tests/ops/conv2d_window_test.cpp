// The window kernels against the CPU in f64, on whole numbers, so that one lost or doubled product shows.
#include <kiln/detail/gpu.h>

#include <cmath>
#include <random>

#include "support/support.h"

namespace kiln::test {
namespace {

class WindowConv2d : public OnGpu {
  void SetUp() override {
    OnGpu::SetUp();
    if (!IsSkipped() && detail::gpu::properties(Device::cuda()).compute_capability < 80) GTEST_SKIP() << "no TF32";
    set_allow_tf32(true);
  }

 protected:
  /// y, dx and dweight, from x, the weight, the bias and dy.
  static TensorList passes(const TensorList& in, const Conv2dOptions& options) {
    const Tensor x = in[0].detach().requires_grad_(), weight = in[1].detach().requires_grad_();
    const Tensor y = conv2d(x, weight, in[2], options);
    const TensorList gradients = grad(y, {x, weight}, {.grad_outputs = {in[3]}});
    return {y.detach(), gradients[0], gradients[1]};
  }

  static void expect_as_on_cpu(const Tensor& x, const Shape& weight, const Conv2dOptions& options, DType dtype,
                               bool channels_last) {
    SCOPED_TRACE(testing::Message() << dtype << " x " << x.shape() << ", weight " << weight << ", stride "
                                    << options.stride << ", dilation " << options.dilation << ", channels-last "
                                    << channels_last);
    TensorList in{x, integers(weight), integers({weight[0]})};
    in.push_back(integers(conv2d(x, in[1], {}, options).shape()));
    const TensorList wanted = passes(in, options);
    for (Tensor& tensor : in) {
      tensor = tensor.to(dtype).to(Device::cuda());
      if (channels_last && tensor.rank() == 4) tensor = to_channels_last(tensor);
    }
    const ForceKernel forward("conv2d", "window"), input_grad("conv2d_input_grad", "window"),
        weight_grad("conv2d_weight_grad", "window");
    const TensorList actual = passes(in, options);
    for (size_t i = 0; i < wanted.size(); ++i)
      EXPECT_TRUE(is_close(actual[i], wanted[i].to(dtype), 0)) << "result " << i;
  }

  static Tensor integers(const Shape& shape) { return randint(-2, 3, shape).to(DType::f64); }
};

TEST_F(WindowConv2d, SeededShapes) {
  std::mt19937 random(1);
  const auto pick = [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random); };
  for (int i = 0; i < case_count(40, 1000); ++i) {
    const int64_t groups = i % 4 == 0 ? pick(1, 3) : 1, rows = pick(1, 4), columns = pick(1, 8);
    const auto channels = [&] { return pick(0, 1) == 0 ? 8 * pick(1, 9) : pick(1, 40); };
    Conv2dOptions options{.padding = {pick(0, 3), pick(0, 3)}, .groups = groups};
    if (i % 2 == 0) options.stride = Size2d(pick(1, 3), pick(1, 4));
    if (i % 2 == 1) options.dilation = Size2d(pick(1, 3), pick(1, 20));
    const int64_t in = channels();
    const Shape x{pick(1, 3), groups * in, (rows - 1) * options.dilation.height + pick(1, 12),
                  (columns - 1) * options.dilation.width + pick(1, 30)};
    expect_as_on_cpu(integers(x), {groups * channels(), in, rows, columns}, options,
                     std::array{DType::f32, DType::bf16, DType::f16}[i % 3], pick(0, 1) == 0);
  }
}

TEST_F(WindowConv2d, FewChannelsOnEitherSideUnderWideFilters) {
  std::mt19937 random(2);
  const auto pick = [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random); };
  for (int i = 0; i < case_count(180, 2000); ++i) {
    const int64_t groups = i % 7 == 0 ? 3 : 1, rows = pick(1, 5), columns = pick(1, i % 10 == 5 ? 90 : 11);
    const int64_t in = pick(1, i % 2 == 0     ? 70
                               : columns > 11 ? 2
                                              : 7),
                  out = pick(1, i % 4 == 0   ? 4
                                : i % 2 == 0 ? 16
                                             : 70);
    Conv2dOptions options{.padding = {pick(0, 3), pick(0, columns)}, .groups = groups};
    if (i % 11 < 5) options.stride = Size2d(pick(1, 4), pick(1, 8));
    if (i % 11 > 8) options.dilation = Size2d(pick(1, 3), pick(1, 5));
    const Shape x{pick(1, 3), groups * in, (rows - 1) * options.dilation.height + pick(1, 20),
                  (columns - 1) * options.dilation.width + pick(1, 60)};
    expect_as_on_cpu(integers(x), {groups * out, in, rows, columns}, options,
                     std::array{DType::f32, DType::bf16, DType::f16}[i % 3], pick(0, 1) == 0);
  }
}

TEST_F(WindowConv2d, LargeTilesAndBlocksThatTakeSeveral) {
  expect_as_on_cpu(integers({70, 8, 32, 32}), {32, 8, 3, 3}, {.padding = 1}, DType::bf16, true);
  expect_as_on_cpu(integers({40, 5, 1, 2000}), {64, 5, 1, 3}, {.dilation = {1, 200}}, DType::f32, false);
}

TEST_F(WindowConv2d, APixelThatIsNotFiniteReachesOnlyTheTapsThatCoverIt) {
  const Tensor x = ones({2, 3, 10, 11}, {.dtype = DType::f64});
  x[0][1][0][10].fill_(NAN);
  x[1][2][9][4].fill_(HUGE_VAL);
  for (const int64_t stride : {1, 2}) expect_as_on_cpu(x, {16, 3, 3, 3}, {.stride = stride}, DType::f32, true);
  const Tensor wide = ones({2, 32, 5, 5}, {.dtype = DType::f64});
  wide[0][0][0][0].fill_(HUGE_VAL);
  wide[1][19][1][1].fill_(NAN);
  for (const int64_t dilation : {1, 2})
    expect_as_on_cpu(wide, {4, 16, 3, 3}, {.dilation = dilation, .groups = 2}, DType::f16, dilation == 1);
}

}  // namespace
}  // namespace kiln::test
