#include <kiln/kernel.h>

#include <thread>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Tape);

TEST_P(Tape, GradientsOfAWeightUsedTwiceAdd) {
  const Tensor w = floats({2, 3}).requires_grad_();
  sum(w * w + w).backward();
  EXPECT_TRUE(has_values(w.grad(), {5, 7}));
  sum(w).backward();
  EXPECT_TRUE(has_values(w.grad(), {6, 8}));
}

TEST_P(Tape, LeavesNeverShareAGradient) {
  const Tensor a = floats({1, 2}).requires_grad_(), b = floats({3, 4}).requires_grad_(), upstream = floats({1, 1});
  (a + b).backward(upstream);
  a.grad() *= 5;
  EXPECT_TRUE(has_values(b.grad(), {1, 1}));
  EXPECT_TRUE(has_values(upstream, {1, 1}));
}

TEST_P(Tape, GradTakesIntermediatesAndChangesNoLeaf) {
  const Tensor x = floats({2}).requires_grad_(), unused = floats({1}).requires_grad_();
  const Tensor square = x * x, y = square * 3;
  const TensorList grads = grad(y, {square, x, unused}, {.retain_graph = true, .allow_unused = true});
  EXPECT_TRUE(has_values(grads[0], {3}));
  EXPECT_TRUE(has_values(grads[1], {12}));
  EXPECT_FALSE(grads[2].defined() || x.grad().defined());
  EXPECT_TRUE(fails_with([&] { grad(y, {unused}); }, {"input 0", "allow_unused"}));
}

TEST_P(Tape, DifferentiatesThreeTimes) {
  const Tensor x = floats({2}).requires_grad_();
  Tensor y = pow(x, 4);
  for (const double derivative : {32, 48, 48}) {
    y = grad(y, {x}, {.create_graph = true})[0];
    EXPECT_TRUE(has_values(y, {derivative}));
  }
}

TEST_P(Tape, NoGradAndDetachStopIt) {
  const Tensor x = floats({2}).requires_grad_();
  EXPECT_FALSE(x.detach().requires_grad());
  const NoGrad no_grad;
  EXPECT_FALSE((x * 2).requires_grad());
  std::thread([] { EXPECT_TRUE(is_grad_enabled()); }).join();
}

TEST_P(Tape, AWriteToASavedTensorOrItsViewNamesTheOp) {
  const Tensor x = floats({1, 2}).requires_grad_(), factor = floats({3, 4});
  const Tensor product = sum(x * factor + x);
  factor[1].fill_(0);
  EXPECT_TRUE(fails_with([&] { product.backward(); }, {"mul", "input 1", "written in place"}));
  EXPECT_FALSE(x.grad().defined());

  const Tensor root = sqrt(x);
  root.detach() += 1;
  EXPECT_TRUE(fails_with([&] { sum(root).backward(); }, {"sqrt", "output 0"}));
}

TEST_P(Tape, KeepsOnlyWhatARuleNeeds) {
  const Tensor x = floats({1, 2}).requires_grad_();
  const Tensor product = sum(x * floats({3, 4}));
  x.detach().fill_(0);  // only the other factor is needed for x's gradient
  product.backward();
  EXPECT_TRUE(has_values(x.grad(), {3, 4}));
}

TEST_P(Tape, WritingATrackedLeafNeedsNoGrad) {
  const Tensor x = floats({1, 2}).requires_grad_(), buffer = floats({0, 0});
  EXPECT_TRUE(fails_with([&] { x += 1; }, {"add", "NoGrad"}));
  EXPECT_TRUE(fails_with([&] { x[0].fill_(1); }, {"fill", "NoGrad"}));
  EXPECT_TRUE(fails_with([&] { sqrt_grad_out(buffer, x, x); }, {"sqrt_grad", "lose the gradient"}));
  const NoGrad no_grad;
  x += 1;
  EXPECT_TRUE(has_values(x, {2, 3}));
}

TEST_P(Tape, BackwardFreesWhatWasSaved) {
  const Tensor x = ones({1000}, on_device()).requires_grad_();
  const size_t before = memory_stats(device()).allocated_bytes;
  const Tensor loss = sum(exp(exp(x)));
  loss.backward({}, {.retain_graph = true});
  loss.backward();
  x.set_grad({});
  EXPECT_LT(memory_stats(device()).allocated_bytes - before, x.nbytes());
  EXPECT_TRUE(fails_with([&] { loss.backward(); }, {"exp", "retain_graph"}));
}

TEST_P(Tape, MisuseIsNamed) {
  const Tensor x = floats({1, 2}).requires_grad_();
  EXPECT_TRUE(fails_with([&] { (x * 2).backward(); }, {"backward", "[2]"}));
  EXPECT_TRUE(fails_with([&] { (x * 2).backward(floats({1})); }, {"[2]", "[1]"}));
  EXPECT_TRUE(fails_with([] { floats({1}).backward(); }, {"does not require a gradient"}));
  EXPECT_TRUE(fails_with([] { indices({1}).requires_grad_(); }, {"i64"}));
  EXPECT_TRUE(fails_with([&] { x.set_grad(floats({1})); }, {"set_grad", "[1]"}));
}

TEST(LongTape, NeitherBackwardNorDroppingRecurses) {
  const Tensor x = ones({}).requires_grad_();
  const size_t before = memory_stats(Device::cpu()).allocated_bytes;
  for (const bool with_backward : {false, true}) {
    Tensor y = x;
    for (int i = 0; i < 200'000; ++i) y = i % 2 == 0 ? y + x : y * x.detach().requires_grad_() + x;
    if (!with_backward) continue;
    y.backward();
    EXPECT_TRUE(has_values(x.grad(), {200'001}, 0));
  }
  x.set_grad({});
  EXPECT_EQ(memory_stats(Device::cpu()).allocated_bytes, before);
}

TEST(BackwardRule, AMisshapenGradientOrAnUnkeptTensorNamesTheOp) {
  const auto define = [](const char* name, TensorList (*rule)(const Backward&)) -> const Op& {
    return define_op({.name = name, .infer = [](Call& call) { call.add_view({}, {}); }, .backward = rule});
  };
  const Op& misshapen = define("misshapen", [](const Backward& b) -> TensorList { return {b.grad().expand({2, 3})}; });
  const Op& forgetful = define("forgetful", [](const Backward& b) -> TensorList { return {b.input(0)}; });
  const Tensor x = ones({3}).requires_grad_();
  EXPECT_TRUE(fails_with([&] { misshapen({x}).backward(); }, {"misshapen", "[2, 3]", "[3]"}));
  EXPECT_TRUE(fails_with([&] { forgetful({x}).backward(); }, {"forgetful", "input 0", "keeps"}));
}

}  // namespace
}  // namespace kiln::test
