// A compiled function whose results the tape goes on from, and the limits of a fixed one.
#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(CompileTracked);

nn::Sequential make_block() {
  return nn::Sequential{nn::Linear(4, 4), nn::Tanh(), nn::Dropout(0.25), nn::Linear(4, 4)};
}

TEST_P(CompileTracked, ACompiledBlockTrainsAsPartOfAModel) {
  const auto train = [&](const auto& wrap) {
    manual_seed(4);
    nn::Sequential net{nn::Linear(3, 4), wrap(make_block()), nn::Linear(4, 1)};
    net.to(device());
    EXPECT_EQ(net.named_parameters()[2].name, "1.0.weight");
    optim::SGD optimizer(net.parameters(), {.lr = 0.1});
    for (int i = 0; i < 6; ++i) {
      net.train(i != 3);
      optimizer.zero_grad();
      mean(pow(net(randn({5, 3}, on_device())), 2)).backward();
      optimizer.step();
    }
    return net.parameters();
  };
  const TensorList actual = train([](auto block) { return compile(std::move(block)); });
  const TensorList wanted = train([](auto block) { return block; });
  ASSERT_EQ(actual.size(), 8U);
  for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(is_close(actual[i], wanted[i], 1e-3)) << i;
}

TEST_P(CompileTracked, CallsThatWaitForOneBackwardPassKeepTheirOwnValuesAndDraws) {
  const auto unroll = [&](const auto& wrap) {
    manual_seed(5);
    const Tensor w = randn({64}, on_device()).requires_grad_();
    auto cell = wrap([&](const Tensor& h) { return dropout(tanh(h * w + 1), 0.25); });
    for (int round = 0; round < 3; ++round) {
      Tensor h = ones({64}, on_device());
      for (int t = 0; t < 5; ++t) h = cell(h);
      sum(h).backward();
    }
    return w.grad();
  };
  EXPECT_TRUE(is_close(unroll([](auto cell) { return compile(cell); }), unroll([](auto cell) { return cell; }), 1e-4));
}

TEST_P(CompileTracked, ItsBackwardPassIsFusedToo) {
  const Tensor x = randn({32}, on_device()).requires_grad_();
  auto chain = compile([](const Tensor& v) { return tanh(sigmoid(v * 2) * 3); });
  const Tensor upstream = ones_like(x);
  const Tensor y = chain(x);
  const KernelLog log;
  const Tensor gradient = grad(y, {x}, {.grad_outputs = {upstream}})[0];
  EXPECT_EQ(log.entries().size(), 1U);
  EXPECT_TRUE(is_close(gradient, grad(sum(tanh(sigmoid(x * 2) * 3)), {x})[0]));
}

TEST_P(CompileTracked, PassesGradcheckToTheSecondOrder) {
  auto function = compile([](const Tensor& a, const Tensor& b) { return softmax(tanh(matmul(a, b)) * a, -1); });
  const auto call = [&](const TensorList& in) { return function(in[0], in[1]); };
  const TensorList inputs = {randn({3, 3}, on_device(DType::f64)).requires_grad_(),
                             randn({3, 3}, on_device(DType::f64)).requires_grad_()};
  EXPECT_TRUE(gradcheck(call, inputs));
  EXPECT_TRUE(gradgradcheck(call, inputs));
}

TEST_P(CompileTracked, HooksInsideItMayReadValuesWhenBackwardRunsOutside) {
  const Tensor x = floats({1, 2}).requires_grad_();
  std::vector<float> seen;
  auto block = compile([&](const Tensor& v) {
    const Tensor hidden = v * v;
    register_hook(hidden, [&](const Tensor& gradient) { seen = gradient.to_vector<float>(); });
    return hidden * 3 * 2;
  });
  sum(block(x)).backward();
  EXPECT_EQ(seen, (std::vector<float>{6, 6}));
  EXPECT_TRUE(has_values(x.grad(), {12, 24}));
}

TEST_P(CompileTracked, OnlyResultsWhoseBackwardPassHasRunAreDetached) {
  const Tensor w = floats({3}).requires_grad_();
  auto step = compile([&] {
    const Tensor shifted = w + 1, square = shifted * shifted, loss = sum(square);
    loss.backward();
    return std::tuple{loss, square + 1, shifted * 2};
  });
  const auto [loss, spent, tracked] = step();
  EXPECT_FALSE(loss.requires_grad() || spent.requires_grad());
  sum(tracked).backward();
  EXPECT_TRUE(has_values(w.grad(), {8 + 2}));
}

TEST_P(CompileTracked, AWriteBeforeItsBackwardPassIsStillAnError) {
  const Tensor w = floats({3}).requires_grad_(), x = floats({2});
  const Tensor y = compile([&](const Tensor& v) { return sum(w * v); })(x);
  x += 1;
  EXPECT_TRUE(fails_with([&] { y.backward(); }, {"mul", "written in place"}));
  EXPECT_FALSE(w.grad().defined());
}

KILN_DEVICE_SUITE(CompileFixed);

TEST_P(CompileFixed, SkipsTheHostCode) {
  int runs = 0;
  auto step = compile([&](const Tensor& x) { return x * ++runs; }, {.fixed = true});
  for (const double value : {1, 2, 3}) EXPECT_TRUE(has_values(step(floats({value})), {value}));
  EXPECT_EQ(runs, 1);
}

TEST_P(CompileFixed, WhatItCannotHonourIsAnError) {
  Tensor h = floats({0});
  const Tensor view = h.detach(), w = floats({1}).requires_grad_();
  nn::Dropout layer(0.5);
  optim::SGD optimizer({w}, {.lr = 1});
  const auto run = [](auto step, auto... arguments) { compile(step, {.fixed = true})(arguments...); };
  EXPECT_TRUE(fails_with([&] { run([&] { h = h + 1; }); }, {"assigned", "fixed"}));
  EXPECT_TRUE(fails_with([&] { run([&] { return w * 2; }); }, {"tape tracks", "fixed"}));
  EXPECT_TRUE(fails_with([&] { run([&] { layer.eval(); }); }, {"Module::eval", "fixed"}));
  EXPECT_TRUE(fails_with([&] { run([&] { optimizer.set_lr(2); }); }, {"set_lr", "fixed"}));
  EXPECT_TRUE(fails_with([&] { run([&](double factor) { return h * factor; }, 2.0); }, {"takes tensors", "fixed"}));
}

TEST_P(CompileFixed, ACapturedTensorThatIsGoneLeadsToANewTrace) {
  Tensor offset = floats({5});
  auto step = compile([&](const Tensor& x) { return x + offset; }, {.fixed = true});
  step(floats({1}));
  offset = floats({0});
  EXPECT_TRUE(has_values(step(floats({1})), {1}));
  EXPECT_EQ(step.stats().plans, 1);
}

TEST_P(CompileFixed, ALeafThatIsPassedTwiceGetsBothGradients) {
  auto step = compile([](const Tensor& a, const Tensor& b) { sum(a * 2 + b).backward(); }, {.fixed = true});
  const Tensor a = floats({1}).requires_grad_(), b = floats({1}).requires_grad_(), c = floats({1}).requires_grad_();
  step(a, b);
  step(c, c);
  EXPECT_TRUE(has_values(cat({a.grad(), b.grad(), c.grad()}), {2, 1, 3}));
}

}  // namespace
}  // namespace kiln::test
