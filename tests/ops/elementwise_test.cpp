#include <cmath>
#include <random>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Elementwise);

TEST_P(Elementwise, PromotesAsPyTorchDoes) {
  const auto of = [](DType dtype, const Shape& shape = {2}) { return ones(shape, on_device(dtype)); };
  EXPECT_EQ((of(DType::f16) + of(DType::bf16)).dtype(), DType::f32);
  EXPECT_EQ((of(DType::i64) + of(DType::f16)).dtype(), DType::f16);
  EXPECT_EQ((of(DType::u8) + of(DType::i32)).dtype(), DType::i32);
  EXPECT_EQ((of(DType::f16) * of(DType::f64, {})).dtype(), DType::f16);
  EXPECT_EQ((of(DType::i32) * of(DType::f64, {})).dtype(), DType::f64);
  EXPECT_EQ((of(DType::i32) * of(DType::i64, {})).dtype(), DType::i32);
  EXPECT_EQ((of(DType::u8) * 2).dtype(), DType::u8);
  EXPECT_EQ((of(DType::u8) * 2.0).dtype(), DType::f32);
  EXPECT_EQ((of(DType::f16, {}) * 2.0).dtype(), DType::f16);
  EXPECT_EQ((of(DType::boolean) + 1).dtype(), DType::i64);
  EXPECT_EQ((of(DType::i64) / of(DType::i64)).dtype(), DType::f32);
  EXPECT_EQ(sqrt(of(DType::u8)).dtype(), DType::f32);
  EXPECT_EQ((of(DType::f32) < 2).dtype(), DType::boolean);
}

TEST_P(Elementwise, IntegersStayExactAndWrap) {
  EXPECT_EQ((indices({(1LL << 60) + 1}) + 1).item<int64_t>(), (1LL << 60) + 2);
  EXPECT_TRUE(has_values(indices({200}).to(DType::u8) + 100, {44}));
  EXPECT_TRUE(has_values(pow(indices({-3, 2, 0}), 3), {-27, 8, 0}));
  EXPECT_TRUE(has_values(7 / indices({2}), {3.5}));
}

TEST_P(Elementwise, ComparesAndSelects) {
  const Tensor x = floats({1, 2, 3, NAN});
  EXPECT_TRUE(has_values(x == 2, {0, 1, 0, 0}));
  EXPECT_TRUE(has_values(x != 2, {1, 0, 1, 1}));
  EXPECT_TRUE(has_values(x < 2, {1, 0, 0, 0}));
  EXPECT_TRUE(has_values(x <= 2, {1, 1, 0, 0}));
  EXPECT_TRUE(has_values(x > 2, {0, 0, 1, 0}));
  EXPECT_TRUE(has_values(x >= 2, {0, 1, 1, 0}));
  EXPECT_TRUE(has_values(floats({0.1}, {1}, DType::f16) == 0.1, {1}));
  EXPECT_TRUE(has_values(where(x > 1, x, -1), {-1, 2, 3, -1}));
  EXPECT_TRUE(has_values(relu(floats({-1, 0, 2, NAN})), {0, 0, 2, NAN}));
}

TEST_P(Elementwise, PowersHaveFiniteGradientsAtZero) {
  const Tensor x = floats({0, 0, 2}).requires_grad_(), p = floats({0, 2, 3}).requires_grad_();
  EXPECT_TRUE(has_values(grad(sum(pow(x, 0)), {x})[0], {0, 0, 0}));
  const TensorList grads = grad(sum(pow(x, p)), {x, p});
  EXPECT_TRUE(has_values(grads[0], {0, 0, 12}));
  EXPECT_TRUE(has_values(grads[1], {0, 0, 8 * std::log(2)}));
}

TEST_P(Elementwise, PowerZeroIsConstantInEveryBase) {
  const Tensor x = floats({NAN, INFINITY, -0.0, -2}).requires_grad_();
  EXPECT_TRUE(has_values(grad(sum(pow(x, floats({0}))), {x})[0], {0, 0, 0, 0}));
}

TEST_P(Elementwise, GradientsHaveTheInputsShapeAndDtype) {
  const Tensor a = floats({1, 2}, {2, 1}, DType::bf16).requires_grad_(), b = floats({1, 2, 3}).requires_grad_();
  sum(a * b).backward();
  EXPECT_EQ(a.grad().dtype(), DType::bf16);
  EXPECT_TRUE(is_close(a.grad(), floats({6, 6}, {2, 1})));
  EXPECT_TRUE(has_values(b.grad(), {3, 3, 3}));
}

TEST_P(Elementwise, BadOperandsAreNamed) {
  EXPECT_TRUE(fails_with([] { floats({1, 2}) + floats({1, 2, 3}); }, {"add: ", "[2]", "[3]"}));
  EXPECT_TRUE(fails_with([] { floats({1}) * Tensor(); }, {"mul", "undefined"}));
  EXPECT_TRUE(fails_with([] { floats({1}) += floats({1, 2}); }, {"add", "[2]", "[1]"}));
  EXPECT_TRUE(fails_with([] { indices({1}) /= 2; }, {"div", "f32", "i64"}));
  EXPECT_TRUE(fails_with([] { -(floats({1}) > 0); }, {"neg", "bool"}));
  EXPECT_TRUE(fails_with([] { pow(indices({2}), -1); }, {"pow", "-1"}));
  EXPECT_TRUE(fails_with([] { where(floats({1}), 1, 2); }, {"where", "bool"}));
}

/// Element `flat` of `values`, of shape `own`, broadcast to `shape`.
double broadcast_at(const std::vector<double>& values, const Shape& own, const Shape& shape, int64_t flat) {
  int64_t offset = 0, stride = 1;
  for (int dim = -1; dim >= -own.rank(); flat /= shape[dim], stride *= own[dim], --dim)
    offset += flat % shape[dim] % own[dim] * stride;
  return values[offset];
}

TEST_P(Elementwise, RandomBroadcastsAgreeWithPlainLoops) {
  struct Function {
    Tensor (*op)(const Operand&, const Operand&);
    double (*plain)(double, double);
  };
  const std::vector<Function> functions{
      {add, [](double a, double b) { return a + b; }},
      {sub, [](double a, double b) { return a - b; }},
      {mul, [](double a, double b) { return a * b; }},
      {div, [](double a, double b) { return a / b; }},
      {pow, [](double a, double b) { return std::pow(a, b); }},
      {lt, [](double a, double b) { return a < b ? 1.0 : 0.0; }},
      {[](const Operand& a, const Operand& b) { return exp(a.tensor()) * log(b.tensor()); },
       [](double a, double b) { return std::exp(a) * std::log(b); }}};
  std::mt19937 random(2);
  const auto pick = [&](const auto& choices) { return choices[random() % choices.size()]; };
  for (int trial = 0; trial < case_count(140, 2000); ++trial) {
    Shape whole;
    for (size_t rank = random() % 4; rank > 0; --rank) whole.push_back(pick(std::vector<int64_t>{1, 3, 8, 16, 45}));
    const DType dtype = pick(std::vector{DType::f64, DType::f32, DType::f16, DType::bf16});
    const auto operand = [&] {
      Shape shape = whole.slice(random() % 4 == 0 ? whole.rank() / 2 : 0, whole.rank());
      for (int64_t& size : shape) size = random() % 4 == 0 ? 1 : size;
      const Tensor values = rand(shape, on_device(dtype)) + 0.5;
      return random() % 4 == 0 ? scattered(values) : values;
    };
    const Tensor a = operand(), b = operand();
    const Function& function = functions[trial % functions.size()];
    const Shape shape = broadcast_shapes(a.shape(), b.shape());
    const std::vector<double> left = a.to_vector<double>(), right = b.to_vector<double>();
    std::vector<double> wanted(shape.numel());
    for (int64_t i = 0; i < shape.numel(); ++i)
      wanted[i] = function.plain(broadcast_at(left, a.shape(), shape, i), broadcast_at(right, b.shape(), shape, i));
    EXPECT_TRUE(has_values(function.op(a, b), wanted))
        << "trial " << trial << ": " << a.shape() << a.strides() << b.shape() << b.strides();
  }
}

}  // namespace
}  // namespace kiln::test
