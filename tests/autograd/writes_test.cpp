// Writes in place on the tape. tests/python/parity/test_writes.py compares random programs of them with PyTorch.
#include <kiln/kernel/custom_gradient.h>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Writes);

TEST_P(Writes, ViewsFromBeforeAndAfterFollowAWrite) {
  const Tensor x = floats({1, 2}).requires_grad_(), buffer = zeros({2, 2}, on_device());
  const Tensor column = buffer.select(1, 0), repeated = buffer[1].expand({3, 2});
  EXPECT_FALSE(column.requires_grad());
  buffer[0] = x;
  buffer[1] = x * 10;
  buffer.t()[0] *= 2;
  EXPECT_TRUE(column.requires_grad());
  EXPECT_TRUE(has_values(grad(sum(column), {x}, {.retain_graph = true})[0], {22, 0}));
  EXPECT_TRUE(has_values(grad(sum(repeated), {x}, {.retain_graph = true})[0], {60, 30}));
  EXPECT_TRUE(has_values(grad(sum(buffer[0]), {x})[0], {2, 1}));
}

TEST_P(Writes, HaveGradientsOfBothOrders) {
  const auto function = [](const TensorList& in) -> TensorList {
    const Tensor y = in[0] * 1, row = y[1];
    y *= in[1];
    y[0] += sin(in[1]);
    index_put_(y, {indices({2, 0, 2}), indices({1, 1, 1})}, in[1] * in[1]);
    y[1][0] = 3;
    return {y * y, exp(row)};
  };
  const TensorList inputs = {randn({3, 3}, on_device(DType::f64)).requires_grad_(),
                             randn({3}, on_device(DType::f64)).requires_grad_()};
  EXPECT_TRUE(gradcheck(function, inputs));
  EXPECT_TRUE(gradgradcheck(function, inputs));
}

TEST_P(Writes, AHookSeesTheValueThatItWasGiven) {
  const Tensor x = floats({1}).requires_grad_(), y = x * 1;
  std::vector<float> seen;
  const auto look = [&](const Tensor& gradient) { seen.push_back(gradient.item<float>()); };
  register_hook(y, look);
  y *= 3;
  register_hook(y, look);
  y.backward();
  EXPECT_EQ(seen, (std::vector<float>{1, 3}));
}

TEST_P(Writes, LeaveAnUpstreamGradientAsItWas) {
  const Tensor x = floats({1, 2}).requires_grad_(), y = x * 1, upstream = floats({5, 7});
  y[0] = 0;
  y.backward(upstream);
  EXPECT_TRUE(has_values(x.grad(), {0, 7}));
  EXPECT_TRUE(has_values(upstream, {5, 7}));
}

TEST_P(Writes, ToWhatTheTapeKeptFailInBackwardAndLeakNothing) {
  const Tensor x = ones({1000}, on_device()).requires_grad_();
  const size_t before = memory_stats(device()).allocated_bytes;
  {
    const Tensor y = x * 1, buffer = zeros({2, 1000}, on_device());
    y += sin(y);
    buffer[1] = buffer[0] * x;
    EXPECT_TRUE(fails_with([&] { sum(y).backward(); }, {"sin", "written in place"}));
    EXPECT_TRUE(fails_with([&] { sum(buffer).backward(); }, {"mul", "written in place"}));
  }
  EXPECT_EQ(memory_stats(device()).allocated_bytes, before);
}

TEST_P(Writes, ThatCannotBeRecordedChangeNothing) {
  const Tensor x = floats({1, 2}).requires_grad_(), y = x * 1, buffer = floats({0, 0});
  TensorList cut;
  {
    const NoGrad no_grad;
    cut = {y[0], buffer[0], floats({0, 0})[0]};
  }
  EXPECT_TRUE(fails_with([&] { x[0] = y[0]; }, {"leaf", "NoGrad"}));
  EXPECT_TRUE(fails_with([&] { cut[0] *= 2; }, {"taken inside NoGrad"}));
  EXPECT_TRUE(fails_with([&] { cut[1] += x[0]; }, {"taken inside NoGrad"}));
  EXPECT_TRUE(fails_with([&] { y += zeros({2, 2}, on_device()); }, {"[2, 2]"}));
  const Tensor repeating = buffer.expand({2, 2}).detach();
  EXPECT_TRUE(fails_with([&] { repeating[0] = x; }, {"repeat elements"}));
  EXPECT_TRUE(has_values(cat({y, buffer}), {1, 2, 0, 0}));
  EXPECT_FALSE(buffer.requires_grad());

  cut[2] += y[1];  // nothing else shows its elements
  EXPECT_TRUE(has_values(grad(cut[2], {x})[0], {0, 1}));
}

TEST_P(Writes, NeverBypassACustomGradient) {
  const CustomGradient reverse{.name = "reverse",
                               .forward = [](const TensorList& in) { return in; },
                               .backward = [](const Backward& b) -> TensorList { return {-b.grad()}; }};
  const Tensor x = floats({1, 2}).requires_grad_(), y = x * 1, reversed = reverse({y});
  EXPECT_TRUE(fails_with([&] { reversed[0] *= 2; }, {"custom"}));
  y *= 2;
  EXPECT_TRUE(fails_with([&] { sum(reversed).backward(); }, {"custom", "written in place"}));
}

TEST_P(Writes, InAStepThatFailsLeaveNoHistory) {
  const Tensor x = floats({1, 2}).requires_grad_(), buffer = zeros({2, 2}, on_device()), row = buffer[0];
  auto step = compile([&] {
    buffer[0] = x;
    sum(row).item<float>();
  });
  EXPECT_TRUE(fails_with([&] { step(); }, {"item"}));
  EXPECT_FALSE(buffer.requires_grad() || row.requires_grad());
}

TEST_P(Writes, InAFixedStepCannotTrackATensorThatOutlivesIt) {
  const Tensor x = floats({1, 2}).requires_grad_(), buffer = zeros({2, 2}, on_device());
  auto captures = compile([&] { buffer[0] = x; }, {.fixed = true});
  EXPECT_TRUE(fails_with([&] { captures(); }, {"fixed", "tracks"}));
  auto takes = compile([&](const Tensor& given) { given += x; }, {.fixed = true});
  EXPECT_TRUE(fails_with([&] { takes(buffer); }, {"fixed", "tracks"}));

  auto step = compile(
      [&](const Tensor& place) {
        const Tensor rows = buffer.detach();
        index_put_(rows, {place}, x * 3);
        sum(rows).backward();
      },
      {.fixed = true});
  for (const int place : {1, 0}) step(full({}, place, on_device(DType::i64)));
  EXPECT_TRUE(has_values(buffer, {3, 6, 3, 6}));
  EXPECT_TRUE(has_values(x.grad(), {6, 6}));
}

TEST_P(Writes, AViewDoesNotHideAnAssignmentFromAFixedStep) {
  Tensor rest = floats({1, 2, 3});
  const auto take = [&] {
    Tensor total = sum(rest);
    rest = rest.slice(0, 1);
    return total;
  };
  auto step = compile(take, {.fixed = true});
  EXPECT_TRUE(fails_with([&] { step(); }, {"assigned another"}));
}

}  // namespace
}  // namespace kiln::test
