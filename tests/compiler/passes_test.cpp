#include <kiln/kernel.h>

#include <algorithm>

#include "compiler/launches.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Passes);

// These use cumsum wherever a call must stay what it is: no pass merges or fuses it.

TEST_P(Passes, DropWhatNothingNeedsButKeepItsDraws) {
  const auto body = [](const Tensor& x) {
    cumsum(dropout(x, 0.5), 0);
    return dropout(x, 0.5);
  };
  auto step = compile(body);
  const Tensor x = ones({64}, on_device());
  EXPECT_EQ(Launches::of(step, x), "dropout");
  manual_seed(3);
  const Tensor compiled = step(x);
  manual_seed(3);
  EXPECT_TRUE(has_same_bits(compiled, body(x)));
}

TEST_P(Passes, KeepEveryWriteThatCanBeSeen) {
  const Tensor outer = floats({0, 0});
  Tensor kept;
  auto step = compile([&](const Tensor& x) {
    outer.fill_(7);  // the only one that is dead
    outer.fill_(1);
    outer[0].fill_(2);
    kept = cumsum(x, 0);
    x[1].fill_(3);
  });
  const Tensor x = floats({1, 1});
  EXPECT_EQ(Launches::of(step, x), "fill fill cumsum fill");
  EXPECT_TRUE(has_values(outer, {2, 1}));
  EXPECT_TRUE(has_values(kept, {1, 4}));
}

TEST_P(Passes, CastAWeightOnceUnlessItChanges) {
  const Tensor w = floats({1, 2});
  const auto use = [&] { return cumsum(w.to(DType::f64), 0); };
  auto same = compile([&] { return TensorList{use(), use()}; });
  EXPECT_EQ(Launches::of(same), "copy cumsum cumsum");
  auto changed = compile([&] {
    const Tensor before = use();
    w[0] += 1;
    return TensorList{before, use()};
  });
  const TensorList results = changed();
  EXPECT_TRUE(has_values(results[0], {1, 3}));
  EXPECT_TRUE(has_values(results[1], {2, 4}));
}

TEST_P(Passes, MergeNeitherDrawsNorOtherNumbersNorValuesThatAreOverwritten) {
  auto step = compile([](const Tensor& x) {
    const Tensor first = x * 2, second = x * 2;
    first[0].fill_(0);
    return TensorList{cumsum(first, 0), cumsum(second, 0), cumsum(x * 3, 0), cumsum(dropout(x, 0.5), 0),
                      cumsum(dropout(x, 0.5), 0)};
  });
  const TensorList results = step(ones({256}, on_device()));
  EXPECT_TRUE(has_values(results[0][-1], {510}));
  EXPECT_TRUE(has_values(results[1][-1], {512}));
  EXPECT_TRUE(has_values(results[2][-1], {768}));
  EXPECT_FALSE(has_same_bits(results[3], results[4]));
}

TEST_P(Passes, DropCopiesThatNothingCanTellFromTheirSource) {
  const Tensor x = floats({1, 2, 3, 4}, {2, 2});
  auto needless = compile([](const Tensor& a) { return cumsum(a.clone(), 1).clone(); });
  EXPECT_EQ(Launches::of(needless, x), "cumsum");
  EXPECT_TRUE(has_values(needless(x), {1, 3, 3, 7}));
  auto needed = compile([](const Tensor& a) {
    const Tensor before = a.clone();
    a[0].fill_(0);
    return cumsum(before, 1);
  });
  EXPECT_TRUE(has_values(needed(x), {1, 3, 3, 7}));
}

TEST_P(Passes, DropTheZeroingAndFirstSumOfAGradient) {
  const Tensor w = floats({1, 2}).requires_grad_();
  const auto from = [&](double start) {
    return compile([&w, start](const Tensor& x) {
      w.set_grad(full_like(w, start));
      (w * x).backward(x);
    });
  };
  auto from_zero = from(0), from_one = from(1);
  EXPECT_EQ(Launches::of(from_zero, floats({3, 4})), "mul");
  EXPECT_TRUE(has_values(w.grad(), {9, 16}));
  from_one(floats({3, 4}));
  EXPECT_TRUE(has_values(w.grad(), {10, 17}));
}

TEST_P(Passes, MakeSmallConstantsOnce) {
  const Tensor w = floats({1, 2}).requires_grad_();
  auto step = compile([&](const Tensor& x) {
    w.set_grad({});
    (sum(w * x) * 0.5).backward();
  });
  EXPECT_EQ(Launches::of(step, floats({4, 6})), "mul");
  EXPECT_TRUE(has_values(w.grad(), {2, 3}));

  auto counter = compile([](const Tensor& x) {
    const Tensor total = ones({2}, x.options());
    total[0] += x[0];
    return cumsum(total, 0);
  });
  counter(floats({5}));
  EXPECT_TRUE(has_values(counter(floats({5})), {6, 7}));
}

TEST_P(Passes, LeaveAloneWhatTheUserWantsToSee) {
  const auto body = [](const Tensor& x) { return exp(sqrt(x - 2)); };
  const Tensor x = floats({1, 3});
  auto step = compile(body), plain = compile(body, {.rewrite = false});
  EXPECT_EQ(Launches::of(step, x), "sub+sqrt+exp");
  EXPECT_EQ(Launches::of(plain, x), "sub sqrt exp");
  {
    const AnomalyMode mode;
    EXPECT_TRUE(fails_with([&] { step(x); }, {"sqrt"}));
  }
  {
    const ForceKernel forced("exp", "elementwise");
    EXPECT_EQ(Launches::of(step, x), "sub+sqrt exp");
  }
  EXPECT_EQ(Launches::of(step, x), "sub+sqrt+exp");
}

TEST_P(Passes, APlanDependsOnWhereAForcedKernelEnds) {
  bool forces_both = false;
  auto step = compile([&](const Tensor& x) {
    std::optional<ForceKernel> forced(std::in_place, "exp", "elementwise");
    const Tensor y = exp(x);
    if (!forces_both) forced.reset();
    return exp(y);
  });
  const Tensor x = rand({8}, on_device());
  step(x);
  forces_both = true;
  step(x);
  EXPECT_EQ(step.stats().plans, 2);
}

KILN_FUNCTOR(Halved, floating, (T x), { return x / 2; });

const Op& halved_op = define_elementwise<Halved>({.name = "halved_by_own_kernels"});

/// For tensors of this size, runs the op's usual kernel under another name.
const Kernel& add_halving_kernel(int64_t size, bool may_fuse) {
  Kernel kernel = *std::ranges::find(halved_op.kernels(), "elementwise", &Kernel::name);
  kernel.name = may_fuse ? "plain" : "special";
  kernel.priority = 1;
  kernel.accepts = [size](const Call& call) { return call.input(0).numel() == size; };
  kernel.may_fuse = may_fuse;
  return add_kernel(halved_op.name(), kernel);
}

const Kernel &plain_halving = add_halving_kernel(3, true), &special_halving = add_halving_kernel(5, false);

TEST(KernelDeclarations, OnlyAKernelThatSaysSoIsFused) {
  auto step = compile([](const Tensor& x) { return exp(halved_op({x})); });
  EXPECT_EQ(Launches::of(step, ones({3})), "halved_by_own_kernels+exp");
  EXPECT_EQ(Launches::of(step, ones({5})), "halved_by_own_kernels exp");
}

}  // namespace
}  // namespace kiln::test
