#include <kiln/kernel.h>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Hooks);

Tensor doubled(const Tensor& gradient) { return gradient * 2; }

/// Two views of its input, its first and second halves.
const Op& halves() {
  static const Op& op = define_op({
      .name = "hooks_test_halves",
      .infer =
          [](Call& call) {
            const int64_t half = call.input(0).numel() / 2;
            call.add_view({half}, {1}, 0);
            call.add_view({half}, {1}, half);
          },
      .backward = [](const Backward& b) -> TensorList {
        const Tensor both = empty({2, b.grad(0).numel()}, b.grad(0).options());
        both[0].copy_(b.grad(0));
        both[1].copy_(b.grad(1));
        return {both.flatten()};
      },
  });
  return op;
}

TEST_P(Hooks, RunInOrderOnTheWholeGradientOfOnePass) {
  const Tensor x = floats({1, 2}).requires_grad_();
  TensorList seen;
  register_hook(x, [&](const Tensor& g) { seen.push_back(g); });
  register_hook(x, doubled);
  register_hook(x, [](const Tensor&) { return Tensor(); });
  register_hook(x, [](const Tensor& g) { return g + 1; });
  for (int pass = 0; pass < 2; ++pass) sum(x * x + x).backward();
  ASSERT_EQ(seen.size(), 2);
  EXPECT_TRUE(has_values(seen[0], {3, 5}));
  EXPECT_TRUE(has_values(seen[1], {3, 5}));
  EXPECT_TRUE(has_values(x.grad(), {14, 22}));
}

TEST_P(Hooks, AKeptGradientIsNotChangedByLaterPasses) {
  const Tensor x = floats({1, 2}).requires_grad_();
  Tensor first;
  register_hook(x, [&](const Tensor& g) { first = first.defined() ? first : g; });
  for (int pass = 0; pass < 2; ++pass) sum(x * 3).backward();
  EXPECT_TRUE(has_values(first, {3, 3}));
}

TEST_P(Hooks, OfAResultOutliveItAndChangeWhatFlowsOn) {
  const Tensor x = floats({1, 2}).requires_grad_();
  const auto loss = [&] {
    const Tensor y = x * 3;
    register_hook(y, doubled);
    return sum(y + y + x);
  };
  loss().backward();
  EXPECT_TRUE(has_values(x.grad(), {13, 13}));
}

TEST_P(Hooks, RunOnTheTensorThatBackwardStartsFrom) {
  const Tensor x = floats({5}).requires_grad_();
  register_hook(x, doubled);
  x.backward();
  EXPECT_TRUE(has_values(x.grad(), {2}));
  const Tensor y = x * 3;
  register_hook(y, doubled);
  EXPECT_TRUE(has_values(grad(y, {x})[0], {12}));
}

TEST_P(Hooks, RunThroughGradForWhatItNeedsAlone) {
  const Tensor x = floats({1, 2}).requires_grad_(), w = floats({3, 4}).requires_grad_();
  const Tensor y = x * w;
  int calls_on_w = 0;
  register_hook(w, [&](const Tensor&) { ++calls_on_w; });
  register_hook(y, doubled);
  register_hook(x, [](const Tensor& g) { return g + 1; });
  const TensorList found = grad(sum(y), {y, x, x}, {.retain_graph = true});
  EXPECT_TRUE(has_values(found[0], {2, 2}));
  EXPECT_TRUE(has_values(found[1], {7, 9}));
  EXPECT_TRUE(has_values(found[2], {7, 9}));
  EXPECT_TRUE(has_values(grad(sum(y), {y})[0], {2, 2}));
  EXPECT_EQ(calls_on_w, 0);
}

TEST_P(Hooks, AreDifferentiatedWithCreateGraph) {
  const Tensor x = floats({3}).requires_grad_();
  const HookHandle handle = register_hook(x, [](const Tensor& g) { return g * g; });
  const Tensor slope = grad(x * x, {x}, {.create_graph = true})[0];
  handle.remove();
  EXPECT_TRUE(has_values(slope, {36}));
  EXPECT_TRUE(has_values(grad(slope, {x})[0], {24}));
}

TEST_P(Hooks, BelongToOneOutputOfSeveral) {
  const Tensor x = floats({1, 2, 3, 4}).requires_grad_();
  const TensorList parts = halves().call({x});
  int calls = 0;
  register_hook(parts[1], [&](const Tensor& g) { return ++calls, g * 10; });
  EXPECT_TRUE(has_values(grad(sum(parts[0] + parts[1]), {x})[0], {1, 1, 10, 10}));
  EXPECT_TRUE(has_values(grad(sum(parts[0]), {x})[0], {1, 1, 0, 0}));
  EXPECT_EQ(calls, 1);
}

TEST_P(Hooks, OfALeafRunAsSoonAsItsGradientIsComplete) {
  const Tensor early = floats({2}).requires_grad_(), late = floats({3}).requires_grad_();
  const Tensor hidden = exp(early);
  const Tensor loss = sum(hidden * late + late);
  const KernelLog log;
  int launches_before_late = 0;
  std::string order;
  register_hook(early, [&](const Tensor&) { order += "early "; });
  register_hook(hidden, [&](const Tensor&) { order += "hidden "; });
  register_hook(late, [&](const Tensor& g) {
    launches_before_late = static_cast<int>(log.entries().size());
    order += "late ";
    EXPECT_TRUE(has_values(g, {std::exp(2.0) + 1}));
  });
  loss.backward();
  EXPECT_EQ(order, "late hidden early ");
  EXPECT_GT(launches_before_late, 0);
}

TEST_P(Hooks, CanBeRemovedAtAnyTime) {
  const Tensor x = floats({1}).requires_grad_();
  HookHandle once;
  once = register_hook(x, [&](const Tensor& g) { return once.remove(), g * 10; });
  const HookHandle twice = register_hook(x, doubled);
  EXPECT_TRUE(has_values(grad(x * 1, {x})[0], {20}));
  EXPECT_TRUE(has_values(grad(x * 1, {x})[0], {2}));
  twice.remove();
  twice.remove();
  HookHandle().remove();
  EXPECT_TRUE(has_values(grad(x * 1, {x})[0], {1}));
}

TEST_P(Hooks, AreFreedWithTheirTensorOrByRemove) {
  const auto token = std::make_shared<int>();
  HookHandle of_leaf, of_result, in_cycle;
  {
    const Tensor x = floats({1}).requires_grad_(), y = x * x, z = floats({1}).requires_grad_();
    of_leaf = register_hook(x, [token](const Tensor&) {});
    of_result = register_hook(y, [token](const Tensor&) {});
    in_cycle = register_hook(z, [token, z](const Tensor&) {});
    y.backward();
    EXPECT_EQ(token.use_count(), 4);
  }
  EXPECT_EQ(token.use_count(), 2);
  for (const HookHandle& handle : {of_leaf, of_result, in_cycle}) handle.remove();
  EXPECT_EQ(token.use_count(), 1);
}

TEST_P(Hooks, RefuseWhatTheyCannotUseAndLeaveTheGradient) {
  const Tensor x = floats({1, 2}).requires_grad_();
  const auto backward_with = [&](const GradHook& hook) {
    return [&x, hook] {
      const Tensor y = x * 2;
      register_hook(y, hook);
      sum(y * y).backward();
    };
  };
  EXPECT_TRUE(fails_with(backward_with([](const Tensor& g) { return sum(g); }), {"hook 0", "f32 []", "f32 [2]"}));
  EXPECT_TRUE(fails_with(backward_with([](const Tensor& g) { return g.to(DType::f64); }), {"f64 [2]", "f32 [2]"}));
  EXPECT_TRUE(fails_with(backward_with([](const Tensor& g) { return g.fill_(0); }), {"wrote into the gradient"}));
  EXPECT_TRUE(fails_with(backward_with({}), {"register_hook", "empty function"}));
  EXPECT_TRUE(fails_with([&] { register_hook(x.detach(), doubled); }, {"does not require a gradient"}));
  EXPECT_TRUE(fails_with([&] { register_hook({}, doubled); }, {"register_hook", "undefined"}));
  EXPECT_FALSE(x.grad().defined());
}

TEST_P(Hooks, AddedOrRemovedChooseAnotherPlan) {
  for (const bool fixed : {false, true}) {
    const Tensor w = floats({1, 2}).requires_grad_(), last = floats({0, 0});
    auto step = compile([&](const Tensor& x) { return grad(sum(w * x), {w})[0]; }, {.fixed = fixed});
    EXPECT_TRUE(has_values(step(floats({1, 1})), {1, 1}));
    int host_calls = 0;
    const HookHandle handle = register_hook(w, [&](const Tensor& g) { return ++host_calls, last.copy_(g), g * 2; });
    EXPECT_TRUE(has_values(step(floats({1, 2})), {2, 4}));
    EXPECT_TRUE(has_values(step(floats({3, 4})), {6, 8}));
    EXPECT_TRUE(has_values(last, {3, 4}));
    EXPECT_EQ(host_calls, fixed ? 1 : 2);
    handle.remove();
    EXPECT_TRUE(has_values(step(floats({5, 6})), {5, 6}));
    EXPECT_EQ(step.stats().traces, 2);
    register_hook(w, [](const Tensor& g) { return -g; });
    EXPECT_TRUE(has_values(step(floats({5, 6})), {-5, -6}));
  }
}

TEST_P(Hooks, OfAnArgumentRunInACompiledStep) {
  for (const bool fixed : {false, true}) {
    const Tensor x = floats({1, 2}).requires_grad_(), plain = floats({1, 2}).requires_grad_();
    auto step = compile([](const Tensor& a) { sum(a * a).backward(); }, {.fixed = fixed});
    register_hook(x, doubled);
    step(x);
    step(plain);
    EXPECT_TRUE(has_values(x.grad(), {4, 8}));
    EXPECT_TRUE(has_values(plain.grad(), {2, 4}));
  }
}

TEST_P(Hooks, RegisteredInsideACompiledStepActAsInTheEagerOne) {
  const Tensor w = floats({1}).requires_grad_();
  auto tidy = compile([&] {
    const HookHandle handle = register_hook(w, doubled);
    const Tensor y = w * 3;
    register_hook(y, doubled);
    Tensor slope = grad(y, {w})[0];
    handle.remove();
    return slope;
  });
  for (int call = 0; call < 3; ++call) EXPECT_TRUE(has_values(tidy(), {12}));
  EXPECT_EQ(tidy.stats().traces, 1);

  auto piling_up = compile([&] { return register_hook(w, doubled), grad(w * 3, {w})[0]; });
  for (const double wanted : {6, 12, 24}) EXPECT_TRUE(has_values(piling_up(), {wanted}));
}

}  // namespace
}  // namespace kiln::test
