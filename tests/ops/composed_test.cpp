// The functions that are made of other ops. tests/python/parity/ compares them with PyTorch on random cases.
#include <cmath>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Composed);

TEST_P(Composed, AnyAndAllCountWhatIsNotZero) {
  const Tensor x = floats({1, NAN, 0, -2, 0, 0}, {3, 2});
  EXPECT_TRUE(has_values(any(x, 1), {1, 1, 0}));
  EXPECT_TRUE(has_values(all(x, 1), {1, 0, 0}));
  EXPECT_EQ(all(x, 0, {.keepdim = true}).shape(), (Shape{1, 2}));
  EXPECT_EQ(any(x).dtype(), DType::boolean);
  EXPECT_FALSE(any(floats({})).item<bool>());
  EXPECT_TRUE(all(floats({})).item<bool>());
}

TEST_P(Composed, LogicalFunctionsTakeAnyDtypeAndOperatorsNoFloats) {
  const Tensor x = floats({0, 0, 0.5, -3}), y = indices({0, 7, 0, 256}), a = x != 0, b = y != 0;
  for (const Tensor& both : {logical_and(x, y), a & b}) EXPECT_TRUE(has_values(both, {0, 0, 0, 1}));
  for (const Tensor& either : {logical_or(x, y), a | b}) EXPECT_TRUE(has_values(either, {0, 1, 1, 1}));
  for (const Tensor& one : {logical_xor(x, y), a ^ b}) EXPECT_TRUE(has_values(one, {0, 1, 1, 0}));
  for (const Tensor& other : {logical_not(x), ~a, a ^ true}) EXPECT_TRUE(has_same_bits(other, x == 0));
  EXPECT_TRUE(fails_with([&] { (void)(a & x); }, {"bitwise_and", "f32"}));
  EXPECT_TRUE(fails_with([&] { (void)~x; }, {"bitwise_not", "f32"}));
}

TEST_P(Composed, EqualAndAllcloseCompareWholeTensors) {
  const Tensor x = floats({1, 100, INFINITY}), odd = floats({NAN});
  EXPECT_TRUE(equal(x, x.to(DType::f64)));
  EXPECT_FALSE(equal(x, x.unsqueeze(0)));
  EXPECT_FALSE(equal(odd, odd));
  EXPECT_TRUE(allclose(x, (x * 1.000001).expand({2, 3})));
  EXPECT_FALSE(allclose(x, x * 1.001));
  EXPECT_TRUE(allclose(x, x + 0.5, {.atol = 0.5}));
  EXPECT_TRUE(allclose(floats({1}), floats({2}), {.rtol = 0.5}));
  EXPECT_FALSE(allclose(floats({2}), floats({1}), {.rtol = 0.5}));
  EXPECT_FALSE(allclose(floats({1}), floats({INFINITY})));
  EXPECT_FALSE(allclose(odd, odd));
  EXPECT_TRUE(allclose(odd, odd, {.equal_nan = true}));
}

TEST_P(Composed, StdNeitherOverflowsNorVanishes) {
  EXPECT_TRUE(has_values(kiln::std(floats({1, 3, 5, 5}, {2, 2}), 1, {.correction = 0}), {1, 0}));
  for (const double size : {1e30, 1e-30})
    EXPECT_TRUE(has_values(kiln::std(floats({-size, 0, size})).to(DType::f64) / size, {1}, 1e-6));
  const Tensor level = floats({2, 2}).requires_grad_();
  EXPECT_TRUE(has_values(grad(kiln::std(level), {level})[0], {0, 0}));
}

TEST_P(Composed, ViewsShareTheElements) {
  const Tensor x = arange(10, on_device());
  const TensorList parts = chunk(x, 4);
  ASSERT_EQ(parts.size(), 4U);
  parts[3].fill_(-1);
  EXPECT_TRUE(has_values(narrow(x, 0, -3, 3), {7, 8, -1}));
  EXPECT_EQ(chunk(x, 6).size(), 5U);
  EXPECT_EQ(chunk(floats({}), 3).size(), 3U);
  EXPECT_EQ(unflatten(x, -1, {-1, 1, 5}).shape(), (Shape{2, 1, 5}));
  EXPECT_EQ(unflatten(zeros({0, 6}, on_device()), 1, {2, -1}).shape(), (Shape{0, 2, 3}));
  EXPECT_EQ(squeeze(x.view({1, 10, 1})).shape(), Shape{10});
  EXPECT_EQ(squeeze(x.view({1, 10, 1}), {1, -1}).shape(), (Shape{1, 10}));
  EXPECT_TRUE(fails_with([&] { narrow(x, 0, 8, INT64_MAX); }, {"narrow", "from 8", "size 10"}));
  EXPECT_TRUE(fails_with([&] { chunk(x, 0); }, {"chunk", "positive"}));
  EXPECT_TRUE(fails_with([&] { unflatten(x, 0, {3, -1}); }, {"unflatten", "[3, -1]", "10"}));
  EXPECT_THROW(narrow(x, 1, 0, 0), IndexingError);
}

TEST_P(Composed, FactoriesTakeWhatIsLeftOutFromTheirInput) {
  EXPECT_TRUE(has_same_bits(eye(2, 3, on_device()), floats({1, 0, 0, 0, 1, 0}, {2, 3})));
  EXPECT_EQ(eye(3).shape(), (Shape{3, 3}));
  const Tensor like = floats({1, 2}, {1, 2}, DType::f64);
  EXPECT_TRUE(has_same_bits(ones_like(like, {.dtype = DType::f32}), floats({1, 1}, {1, 2})));
  EXPECT_EQ(zeros_like(like, {.dtype = DType::f32}).device(), device());
  EXPECT_EQ(empty_like(like, {.device = Device()}).dtype(), DType::f64);
  manual_seed(3);
  const Tensor normal = randn_like(like), uniform = rand_like(like);
  manual_seed(3);
  EXPECT_TRUE(has_same_bits(normal, randn({1, 2}, like.options())));
  EXPECT_TRUE(has_same_bits(uniform, rand({1, 2}, like.options())));
}

}  // namespace
}  // namespace kiln::test
