// Each request for memory that a training step makes is failed in turn.
#include "heap.h"
#include "trainer.h"

namespace kiln::test {
namespace {

constexpr int step_count = 3;  // the first, a steady one, and the first of a larger batch

/// Runs `call` with a failure. If it throws, `state` must be as it was, and it is run again.
Outcome fail_and_retry(const MemorySource& source, size_t nth, const std::function<void()>& call,
                       const std::function<Snapshot()>& state) {
  const Snapshot before = state();
  const RandomState random = random_state();
  const Outcome outcome = run_with_failure(source, nth, call);
  if (outcome != Outcome::thrown) return outcome;
  EXPECT_TRUE(state().equals(before)) << "after the failure";
  set_random_state(random);
  call();
  return outcome;
}

/// Fails each request of one call of one step, in a new run each time, which must end as one that never failed.
int fail_call_of_step(Device device, Recipe recipe, int step, size_t call, const MemorySource& source,
                      size_t stride = 1) {
  SCOPED_TRACE(::testing::Message() << (recipe.has_adam ? "AdamW" : "SGD") << ", step " << step << ", call " << call);
  Trainer undisturbed(device, recipe);
  for (int number = 0; number <= step + 1; ++number) undisturbed.run_step(number);
  const Snapshot wanted = undisturbed.state();

  const auto trial = [&](size_t nth) {
    Trainer run(device, recipe);
    for (int number = 0; number < step; ++number) run.run_step(number);
    const auto calls = run.calls_of_step(step);
    for (size_t i = 0; i < call; ++i) calls[i]();
    const Outcome outcome = fail_and_retry(source, nth, calls[call], [&] { return run.state(); });
    for (size_t i = call + 1; i < calls.size(); ++i) calls[i]();
    run.run_step(step + 1);
    EXPECT_TRUE(run.state().equals(wanted)) << "a step later";
    return outcome;
  };
  return for_each_request(source, trial, stride);
}

void fail_every_allocation(Device device, Recipe recipe) {
  const size_t calls = Trainer(device, recipe).calls_of_step(0).size();
  Trainer(device, recipe).run_step(0);  // for whatever the process makes once
  const size_t in_use = memory_stats(device).allocated_bytes;
  int thrown = 0;
  for (const MemorySource& source : allocators_of(device)) {
    for (int step = 0; step < step_count; ++step) {
      thrown += fail_call_of_step(device, recipe, step, 0, source);
      for (size_t call = 1; call < calls; ++call)
        EXPECT_EQ(fail_call_of_step(device, recipe, step, call, source), 0) << "it threw once the weights had moved";
    }
  }
  EXPECT_GT(thrown, 15);
  EXPECT_EQ(memory_stats(device).allocated_bytes, in_use);
}

KILN_DEVICE_SUITE(FailedStep);

TEST_P(FailedStep, EagerSgdIsWholeOrNotAtAll) { fail_every_allocation(device(), {}); }

TEST_P(FailedStep, EagerAdamIsWholeOrNotAtAll) { fail_every_allocation(device(), {.has_adam = true}); }

TEST_P(FailedStep, CompiledSgdIsWholeOrNotAtAll) { fail_every_allocation(device(), {.is_compiled = true}); }

TEST_P(FailedStep, CompiledAdamIsWholeOrNotAtAll) {
  fail_every_allocation(device(), {.is_compiled = true, .has_adam = true});
}

// Gradients that are held must move out of the arena, and the smaller plan loses its memory as the arena grows.
TEST_P(FailedStep, ACompiledStepLeavesBuffersHeldGradientsAndItsOtherPlansAlone) {
  const MemorySource source = allocators_of(device())[0];
  const auto run_with = [&](size_t nth, Snapshot& end) {
    Trainer run(device(), {.is_compiled = true});
    run.run_step(0);
    const StateDict held = {{"weight", run.model.linear.weight.grad()}, {"bias", run.model.linear.bias.grad()}};
    const auto state = [&] { return run.buffers().add("held ", held); };
    const Snapshot before = state();
    const RandomState random = random_state();
    const Outcome outcome = nth == 0 ? Outcome::thrown : run_with_failure(source, nth, run.calls_of_step(2)[0]);
    if (outcome != Outcome::thrown) return outcome;
    EXPECT_TRUE(state().equals(before));
    EXPECT_EQ(random_state(), random);
    for (const int number : {1, 2}) run.run_step(number);
    end = run.state().add("", run.model.state_dict()).add("held ", held);
    return outcome;
  };
  Snapshot wanted, actual;
  run_with(0, wanted);
  const auto trial = [&](size_t nth) {
    const Outcome outcome = run_with(nth, actual);
    EXPECT_TRUE(outcome != Outcome::thrown || actual.equals(wanted)) << actual.equals(wanted).message();
    return outcome;
  };
  EXPECT_GE(for_each_request(source, trial), 3);
}

TEST_P(FailedStep, MoreParametersThanOneLaunchTakesAreSteppedTogether) {
  TensorList many;
  for (int i = 0; i < 400; ++i) many.push_back(randn({2}, on_device()));
  const Tensor strided = scattered(randn({2, 3}, on_device()));
  optim::AdamW optimizer({{.params = many}, {.params = {strided}}});
  for (const Tensor& parameter : optimizer.parameters()) parameter.set_grad(ones_like(parameter));
  optimizer.step();
  const auto state = [&] {
    return Snapshot().add_optimizer(optimizer).add("", {{"many", cat(many)}, {"strided", strided}});
  };
  const MemorySource source = allocators_of(device())[0];
  const auto trial = [&](size_t nth) {
    return fail_and_retry(
        source, nth, [&] { optimizer.step(); }, state);
  };
  EXPECT_GE(for_each_request(source, trial), 1);
}

TEST_P(FailedStep, AnIterationInCompiledPartsUnscalesItsNewGradients) {
  const Tensor weight = zeros({2}, on_device()).requires_grad_(), x = floats({1, 2});
  optim::SGD optimizer({weight}, {.lr = 1, .momentum = 0.5});
  optim::GradScaler scaler(device());
  auto find_gradient = compile([&] {
    optimizer.zero_grad();
    scaler.scale(sum(weight * x)).backward();
    scaler.unscale_(optimizer);
  });
  find_gradient();
  ASSERT_EQ(run_with_failure(allocators_of(device())[0], 1, [&] { scaler.step(optimizer); }), Outcome::thrown);
  find_gradient();
  scaler.step(optimizer);
  EXPECT_TRUE(has_values(weight, {-1, -2}));
}

/// Some gradients are added in place, and some are new and must be copied.
int fail_backward(Device device, const MemorySource& source) {
  return for_each_request(source, [&](size_t nth) {
    TensorList leaves;
    for (int i = 0; i < 4; ++i) leaves.push_back(ones({3}, {.device = device}).requires_grad_());
    for (const int i : {0, 3}) leaves[i].set_grad(ones_like(leaves[i]));
    const auto backward = [&] { sum(leaves[0] + leaves[1] + leaves[2] + leaves[3]).backward(); };
    const Outcome outcome = fail_and_retry(source, nth, backward, [&] { return Snapshot().add_gradients(leaves); });
    for (int i = 0; i < 4; ++i) EXPECT_TRUE(has_values(leaves[i].grad(), std::vector<double>(3, i % 3 == 0 ? 2 : 1)));
    return outcome;
  });
}

TEST_P(FailedStep, BackwardChangesEveryGradientOrNone) {
  EXPECT_GE(fail_backward(device(), allocators_of(device())[0]), 6);
}

TEST_P(FailedStep, BatchNormMovesItsMeanAndVarianceTogether) {
  const MemorySource source = allocators_of(device())[0];
  const Tensor x = floats({1, 2, 6}, {3, 1});
  for (const std::optional<double> momentum : {std::optional(0.1), std::optional<double>()}) {
    const auto trial = [&](size_t nth) {
      nn::BatchNorm1d norm(1, {.momentum = momentum});
      norm.to(device());
      const Outcome outcome = run_with_failure(source, nth, [&] { norm(x); });
      EXPECT_EQ(norm.running_mean.item<double>() == 0, norm.running_var.item<double>() == 1);
      return outcome;
    };
    EXPECT_GE(for_each_request(source, trial), 1);
  }
}

class FullHeap : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!heap::is_watched()) GTEST_SKIP() << "operator new cannot be replaced in this build";
  }
};

TEST_F(FullHeap, BackwardChangesEveryGradientOrNone) { EXPECT_GE(fail_backward(Device::cpu(), host_heap()), 10); }

TEST_F(FullHeap, EachCallOfAnEagerStepIsWholeOrNotAtAll) {
  for (const bool has_adam : {false, true}) {
    for (const int step : {0, 1}) {
      const auto fail_call = [&](size_t call, size_t stride) {
        return fail_call_of_step(Device::cpu(), {.has_adam = has_adam}, step, call, host_heap(), stride);
      };
      EXPECT_GT(fail_call(0, case_count(7, 1)) + fail_call(1, 1) + fail_call(2, 1), 30);
    }
  }
}

// A replay on the CPU runs kernels that use the heap, and hands out its results last.
TEST_F(FullHeap, ACompiledStepIsBeforeOrAfter) {
  const Recipe recipe = {.is_compiled = true, .has_adam = true};
  for (const int step : {0, 1}) {
    const auto run_to_step = [&](Trainer& run) {
      for (int number = 0; number < step; ++number) run.run_step(number);
      return run.calls_of_step(step)[0];
    };
    Trainer undisturbed(Device::cpu(), recipe);
    run_to_step(undisturbed)();
    const Snapshot after = undisturbed.state();
    const auto trial = [&](size_t nth) {
      Trainer run(Device::cpu(), recipe);
      const std::function<void()> call = run_to_step(run);
      const Snapshot before = run.state();
      const RandomState random = random_state();
      const Outcome outcome = run_with_failure(host_heap(), nth, call);
      if (run.state().equals(before)) {
        set_random_state(random);
        call();
      }
      EXPECT_TRUE(run.state().equals(after)) << "step " << step;
      return outcome;
    };
    EXPECT_GT(for_each_request(host_heap(), trial, step == 0 ? case_count(101, 1) : 1), 10);
  }
}

}  // namespace
}  // namespace kiln::test
