// What `=` does to a view, a gradient and a parameter.
#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Assignment);

TEST_P(Assignment, ToAViewWritesItsElements) {
  const Tensor x = zeros({3, 2}, on_device());
  x[0] = floats({1, 2});
  x[1][1] = 7;
  x.slice(0, 2).transpose(0, 1) = tensor<double>({5});  // broadcast, from another dtype and device
  x[1][0] = x[0][1];
  EXPECT_TRUE(has_values(x, {1, 2, 2, 7, 5, 5}));
  EXPECT_TRUE(fails_with([&] { x[0] = floats({1, 2, 3}); }, {"[3]", "broadcast"}));
  EXPECT_TRUE(fails_with([&] { x[0] = Tensor(); }, {"undefined"}));
  x[0] = floats({1, 2}).requires_grad_();
  EXPECT_TRUE(x.requires_grad());
}

TEST_P(Assignment, ToAVariableOnlyNamesAnotherTensor) {
  const Tensor x = floats({1, 2});
  Tensor row = x[0];
  TensorList list = {x};
  row = floats({9});
  list[0] = floats({9, 9});
  EXPECT_TRUE(has_values(x, {1, 2}));
}

TEST_P(Assignment, ToAGradientWritesOrMakesIt) {
  const Tensor w = floats({1, 2}).requires_grad_(), given = floats({3, 4});
  Tensor absent = w.grad();
  absent = given;
  EXPECT_FALSE(w.grad().defined());
  w.grad() = given;
  const Tensor first = w.grad();
  EXPECT_TRUE(has_values(first, {3, 4}));
  w.grad() = w.grad() * 2;
  EXPECT_TRUE(has_values(first, {6, 8}));
  EXPECT_TRUE(has_values(given, {3, 4}));
  w.grad() = 0;
  EXPECT_TRUE(has_values(w.grad(), {0, 0}));
}

nn::Linear make_layer(Device device) {
  nn::Linear layer(1, 1, {.bias = false});
  layer.to(device);
  return layer;
}

TEST_P(Assignment, ToAParameterGivesOneThatTrains) {
  nn::Linear layer = make_layer(device());
  layer.weight = floats({0}, {1, 1});
  layer.bias = floats({0});
  optim::SGD optimizer(layer.parameters(), {.lr = 1});
  sum(layer(floats({2}, {1, 1}))).backward();
  optimizer.step();
  EXPECT_TRUE(has_values(layer.weight, {-2}));
  EXPECT_TRUE(has_values(layer.bias, {-1}));
}

TEST_P(Assignment, ToAParameterLeavesFrozenWhatWasFrozen) {
  nn::Linear frozen = make_layer(device()), layer = make_layer(device());
  frozen.requires_grad_(false);
  frozen.weight = floats({0}, {1, 1});
  layer.weight = frozen.weight;
  EXPECT_TRUE(layer.weight.is_same(frozen.weight));
  EXPECT_FALSE(frozen.weight.requires_grad());
}

TEST_P(Assignment, AnOptimizerRefusesToStepAWeightThatWasReplaced) {
  nn::Linear layer = make_layer(device());
  optim::SGD optimizer(layer.parameters(), {.lr = 1});
  const Tensor old = layer.weight;
  for (int i = 0; i < 2; ++i) layer.weight = floats({0}, {1, 1});
  sum(layer(floats({2}, {1, 1}))).backward();
  EXPECT_TRUE(fails_with([&] { optimizer.step(); }, {"SGD", "parameter 0", "replaced", "copy_"}));
  EXPECT_TRUE(fails_with([&] { compile([&] { optimizer.step(); })(); }, {"replaced"}));

  Tensor other = old;
  std::swap(layer.weight, other);
  optimizer.step();
  std::swap(layer.weight, other);
  optimizer.add_param_group({layer.parameters()});
  optimizer.step();
  EXPECT_TRUE(has_values(layer.weight, {-2}));
}

TEST_P(Assignment, AnOptimizerGoesOnWithATieOrAWeightComputedFromItsOwn) {
  nn::Linear first = make_layer(device()), second = make_layer(device());
  first.weight = floats({1}, {1, 1});
  optim::SGD optimizer({first.weight, second.weight}, {.lr = 1});
  const Tensor raw = first.weight;
  second.weight = first.weight;
  first.weight = raw * 3;
  sum(second(first(floats({1}, {1, 1})))).backward();
  optimizer.step();
  EXPECT_TRUE(has_values(raw, {1 - 6}));
}

TEST(Overlap, BetweenBorrowedBuffersIsSafeOrRefused) {
  std::vector<float> values(2000, 1);
  const Tensor later = from_blob(values.data() + 1, {1999});
  later += from_blob(values.data(), {1999});
  EXPECT_TRUE(has_same_bits(later, full({1999}, 2.0)));

  const Tensor own = arange(2000).to(DType::f32);
  from_blob(own.data<float>() + 1, {1999}).copy_(own.slice(0, 0, 1999));
  EXPECT_TRUE(has_same_bits(own.slice(0, 1), arange(1999).to(DType::f32)));

  const Tensor windows = from_blob(values.data(), {4, 3}, {.strides = Strides{1, 1}});
  EXPECT_TRUE(fails_with([&] { windows += 1; }, {"overlap", "[4, 3]", "[1, 1]"}));
}

}  // namespace
}  // namespace kiln::test
