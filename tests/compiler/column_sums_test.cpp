// The passes that save a large tensor from being read twice.
#include <cmath>

#include "launches.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(ColumnSums);

/// Holds the compiled step to the eager one, and lists its launches. Results of rank 1 are sums, whose order differs.
std::string launches_of(const std::function<TensorList()>& step, double rows) {
  const TensorList wanted = step();
  auto compiled = compile(step);
  const TensorList actual = compiled();
  for (size_t i = 0; i < wanted.size(); ++i) {
    const Tensor error = amax(abs(actual[i].to(DType::f64) - wanted[i].to(DType::f64)));
    const double scale = wanted[i].rank() == 1 ? std::sqrt(rows) : 1;
    EXPECT_EQ(actual[i].dtype(), wanted[i].dtype());
    EXPECT_LE(error.item<double>(), 0.03 * scale) << "result " << i << " of\n" << compiled.explain();
  }
  return Launches::of(compiled);
}

TEST_P(ColumnSums, AFormulaAddsUpMostOfThem) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    for (const Shape& shape : {Shape{1999, 1064}, Shape{33, 65544}}) {
      SCOPED_TRACE(::testing::Message() << dtype << shape);
      const Tensor x = randn(shape, on_device()).to(dtype);
      const auto step = [&]() -> TensorList {
        const Tensor y = tanh(x);
        return {y, sum(y, 0).to(DType::f32)};
      };
      EXPECT_TRUE(launches_of(step, static_cast<double>(shape[0])).starts_with("tanh+sum"));
    }
  }
}

TEST_P(ColumnSums, OtherSumsStay) {
  const Tensor x = randn({1100, 1001}, on_device()), even = randn({1100, 1000}, on_device());
  EXPECT_EQ(launches_of([&]() -> TensorList { return {sum(tanh(x), 0)}; }, 1100), "tanh sum");
  EXPECT_EQ(launches_of([&]() -> TensorList { return {sum(tanh(even), 1)}; }, 1000), "tanh sum");
  EXPECT_EQ(launches_of([&]() -> TensorList { return {sum(tanh(even).transpose(0, 1), 0)}; }, 1000), "tanh sum");
  const auto written_between = [&]() -> TensorList {
    const Tensor y = tanh(even);
    y.select(0, 3).fill_(100);
    return {sum(y, 0)};
  };
  EXPECT_EQ(launches_of(written_between, 1100), "tanh fill sum");
}

TEST_P(ColumnSums, TwoReadersOfALargeTensorAreOneCall) {
  const Tensor large = randn({1100, 1000}, on_device()), small = randn({11, 10}, on_device());
  EXPECT_EQ(launches_of([&]() -> TensorList { return {tanh(large), abs(large)}; }, 1), "tanh+abs");
  EXPECT_EQ(launches_of([&]() -> TensorList { return {tanh(small), abs(small)}; }, 1), "tanh abs");
}

TEST_P(ColumnSums, ANormsGradientGivesThoseOfItsResult) {
  for (const int64_t width : {7, 384, 8200}) {
    for (const DType branch : {DType::f32, DType::bf16, DType::f16}) {
      SCOPED_TRACE(::testing::Message() << width << ' ' << branch);
      const Tensor x = randn({70, width}, on_device()).requires_grad_(), dy = randn({70, width}, on_device());
      const Tensor weight = rand({width}, on_device()).requires_grad_();
      const auto step = [&]() -> TensorList {
        const TensorList grads = grad({layer_norm(x, {width}, weight)}, {x, weight}, {.grad_outputs = {dy}});
        const Tensor dx = grads[0].to(branch);
        return {dx, grads[1], sum(dx, 0).to(DType::f32)};
      };
      const std::string launches = launches_of(step, 70) + " ";
      EXPECT_EQ(launches.find(" sum "), std::string::npos) << launches;
    }
  }
}

}  // namespace
}  // namespace kiln::test
