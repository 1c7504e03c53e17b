// A NaN or an infinity reaches just those results of a convolution that the definition gives it to.
#include <cmath>
#include <random>

#include "support/support.h"

namespace kiln::test {
namespace {

/// y, dx and dweight of one image without padding, by plain loops.
TensorList by_definition(const Tensor& x, const Tensor& weight, const Tensor& dy, const Conv2dOptions& options) {
  const auto pixels = x.to_vector<double>(), weights = weight.to_vector<double>(), upstream = dy.to_vector<double>();
  std::vector<double> y(upstream.size()), dx(pixels.size()), dweight(weights.size());
  const int64_t channels = x.size(1), rows = weight.size(2), columns = weight.size(3);
  const int64_t patch = channels * rows * columns, width = dy.size(3), plane = dy.size(2) * width;
  for (int64_t out = 0; out < dy.numel(); ++out) {
    for (int64_t tap = 0; tap < patch; ++tap) {
      const int64_t row = out % plane / width * options.stride.height + tap / columns % rows * options.dilation.height;
      const int64_t column = out % width * options.stride.width + tap % columns * options.dilation.width;
      const int64_t pixel = (tap / columns / rows * x.size(2) + row) * x.size(3) + column;
      const int64_t factor = out / plane * patch + tap;
      y[out] += pixels[pixel] * weights[factor];
      dx[pixel] += upstream[out] * weights[factor];
      dweight[factor] += upstream[out] * pixels[pixel];
    }
  }
  return {tensor(y, dy.shape()), tensor(dx, x.shape()), tensor(dweight, weight.shape())};
}

KILN_DEVICE_SUITE(Conv2dNotFinite);

TEST_P(Conv2dNotFinite, PixelsThatNoFilterCoversCountForNothing) {
  const Tensor image = ones({1, 1, 8, 8}, on_device()), weight = ones({1, 1, 3, 3}, on_device()).requires_grad_();
  image.select(3, 7).fill_(NAN);
  image.select(2, 7).fill_(HUGE_VAL);
  const Tensor y = conv2d(image, weight, {}, {.stride = 2});
  EXPECT_TRUE(is_close(y, full({1, 1, 3, 3}, 9), 0));
  EXPECT_TRUE(is_close(grad(sum(y), {weight})[0], full({1, 1, 3, 3}, 9), 0));
}

TEST(CpuConv2d, NonFiniteValuesInAnyOperandGoOnlyWhereTheDefinitionSays) {
  std::mt19937 random(1);
  manual_seed(1);
  const auto between = [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random); };
  const auto numbers = [](const Shape& shape) { return randint(-3, 4, shape).to(DType::f64); };
  for (int i = 0; i < case_count(300, 5000); ++i) {
    const Conv2dOptions options{.stride = {between(1, 3), between(1, 3)}, .dilation = {between(1, 2), between(1, 2)}};
    const int64_t channels = between(1, 3), filters = i % 7 == 0 ? 32 : between(1, 5);
    TensorList in{numbers({1, channels, between(5, 9), between(5, 20)}),
                  numbers({filters, channels, between(1, 3), between(1, 3)})};
    in.push_back(numbers(conv2d(in[0], in[1], {}, options).shape()));
    in[i % 3].flatten()[between(0, in[i % 3].numel() - 1)].fill_(i % 2 == 0 ? HUGE_VAL : NAN);
    const TensorList wanted = by_definition(in[0], in[1], in[2], options);

    const DType dtype = i % 5 == 0 ? DType::f64 : i % 5 == 1 ? DType::f16 : DType::f32;
    const Tensor x = in[0].to(dtype).requires_grad_(), weight = in[1].to(dtype).requires_grad_();
    const Tensor y = conv2d(x, weight, {}, options);
    const TensorList gradients = grad(y, {x, weight}, {.grad_outputs = {in[2].to(dtype)}});
    EXPECT_TRUE(is_close(y, wanted[0], 0)) << "case " << i;
    EXPECT_TRUE(is_close(gradients[0], wanted[1], 0)) << "case " << i;
    EXPECT_TRUE(is_close(gradients[1], wanted[2], 0)) << "case " << i;
  }
}

}  // namespace
}  // namespace kiln::test
