#include <kiln/detail/gpu.h>

#include <cmath>

#include "io/files.h"
#include "support/support.h"

namespace kiln::test {
namespace {

/// Whether an optimizer that starts at 0.5 gets these rates.
::testing::AssertionResult gives(const optim::Schedule& schedule, const std::vector<double>& wanted) {
  optim::SGD optimizer({ones({1})}, {.lr = 0.5});
  optim::Scheduler scheduler(optimizer, schedule);
  std::vector<double> rates;
  for (; rates.size() < wanted.size(); scheduler.step()) rates.push_back(optimizer.lr());
  return has_values(tensor(rates), wanted, 1e-11);
}

TEST(Schedule, GivesPyTorchsRates) {
  EXPECT_TRUE(gives(optim::warmup(3, 0.25).then(optim::cosine(5, 0.1)),
                    {0.125, 0.25, 0.375, 0.5, 0.457028823734, 0.344528823734, 0.205471176266, 0.0929711762656, 0.05}));
  EXPECT_TRUE(gives(optim::step_decay(2, 0.3), {0.5, 0.5, 0.15, 0.15, 0.045}));
  EXPECT_TRUE(gives(optim::one_cycle(9), {0.02, 0.325679117617, 0.497207717725, 0.449283329673, 0.352822364496,
                                          0.231318551333, 0.11436497658, 0.030446484879, 2e-06}));
  EXPECT_TRUE(gives(optim::one_cycle(3), {0.497207717725, 0.231318551333, 2e-06}));
  EXPECT_TRUE(gives(optim::one_cycle(6, {.pct_start = 0.5, .div_factor = 10, .final_div_factor = 5, .linear = true}),
                    {0.05, 0.275, 0.5, 0.336666666667, 0.173333333333, 0.01}));
}

TEST(Schedule, StaysAtItsEndAndMayBeEmpty) {
  EXPECT_TRUE(gives(optim::warmup(1), {0.25, 0.5, 0.5}));
  EXPECT_TRUE(gives(optim::warmup(0).then(optim::cosine(2)), {0.5, 0.25, 0, 0}));
  EXPECT_TRUE(gives(optim::one_cycle(2, {.pct_start = 0.5}), {0.5, 2e-6, 2e-6}));
  const optim::Schedule decay(optim::step_decay(1, 0.5), 2), own([](int64_t step) { return 3 + step; });
  EXPECT_TRUE(gives(optim::warmup(1).then(decay).then(own), {0.25, 0.5, 0.25, 1.5, 2}));
}

TEST(Schedule, RefusesBadArguments) {
  EXPECT_TRUE(fails_with([] { optim::warmup(-1); }, {"warmup", "-1"}));
  EXPECT_TRUE(fails_with([] { optim::cosine(5, NAN); }, {"cosine", "end_factor"}));
  EXPECT_TRUE(fails_with([] { optim::step_decay(0); }, {"step_size", "at least 1"}));
  EXPECT_TRUE(fails_with([] { optim::one_cycle(5, {.pct_start = 30}); }, {"pct_start", "30"}));
  EXPECT_TRUE(fails_with([] { optim::step_decay(1).then(optim::cosine(5)); }, {"no end"}));

  optim::SGD optimizer({ones({1})}, {.lr = 0.5});
  optim::Scheduler scheduler(optimizer, optim::Schedule([](int64_t step) { return 1 - 2 * step; }));
  EXPECT_TRUE(fails_with([&] { scheduler.step(); }, {"step 1 is -1"}));
  EXPECT_TRUE(
      fails_with([&] { compile([&] { scheduler.step(); }, {.fixed = true})(); }, {"Scheduler::step", "outside"}));
  EXPECT_EQ(scheduler.step_count(), 0);
}

TEST(Scheduler, StartsFromTheRateThatTheCallerLastGave) {
  const auto make = [] { return optim::SGD({{.params = {ones({1})}}, {.params = {ones({1})}, .lr = 8}}, {.lr = 1}); };
  const auto base_rates_of = [](optim::Optimizer& optimizer) {
    return optim::Scheduler(optimizer, optim::warmup(3)).state_dict().at("base_lrs");
  };
  optim::SGD optimizer = make();
  EXPECT_TRUE(has_values(base_rates_of(optimizer), {1, 8}));
  EXPECT_TRUE(has_values(base_rates_of(optimizer), {1, 8}));
  EXPECT_EQ(optimizer.lrs(), (std::vector<double>{0.25, 2}));
  optimizer.set_group_lr(1, 2);
  EXPECT_TRUE(has_values(base_rates_of(optimizer), {1, 2}));

  optim::SGD resumed = make();
  resumed.load_state_dict(optimizer.state_dict());
  EXPECT_TRUE(has_values(base_rates_of(resumed), {1, 2}));
  resumed.set_lr(4);
  EXPECT_TRUE(has_values(base_rates_of(resumed), {4, 4}));
  EXPECT_TRUE(fails_with([&] { resumed.set_group_lr(2, 1); }, {"no group 2"}));
}

KILN_DEVICE_SUITE(Schedulers);

TEST_P(Schedulers, ALoadSetsTheRateUnlessTheOptimizerIsLoadedToo) {
  const Folder folder;
  nn::Module model;
  const Tensor weight = model.add_parameter("weight", floats({0}));
  weight.set_grad(floats({1}));
  optim::SGD optimizer({weight}, {.lr = 8});
  optim::Scheduler scheduler(optimizer, optim::step_decay(1, 0.5));
  auto step = compile([&] { optimizer.step(); });
  step();
  scheduler.load_state_dict({{"step", full({}, 2)}, {"base_lrs", tensor<double>({4})}});
  step();
  EXPECT_TRUE(has_values(weight, {-9}));

  const Checkpoint alone(model, {{"scheduler", scheduler}});
  const Checkpoint both(model, {{"scheduler", scheduler}, {"optimizer", optimizer}});
  optimizer.set_lr(3);
  alone.save(folder / "alone");
  both.save(folder / "both");
  scheduler.step();
  alone.load(folder / "alone");
  EXPECT_EQ(optimizer.lr(), 1);
  both.load(folder / "both");
  EXPECT_EQ(optimizer.lr(), 3);
}

TEST_P(Schedulers, ScaleEveryGroupOfACompiledStepWithNoWait) {
  const Tensor a = floats({0}).requires_grad_(), b = floats({0}).requires_grad_();
  optim::SGD optimizer({{.params = {a}}, {.params = {b}, .lr = 8}}, {.lr = 1});
  optim::Scheduler scheduler(optimizer, optim::step_decay(1, 0.5));
  auto step = compile([&] {
    optimizer.zero_grad();
    sum(a + b).backward();
    optimizer.step();
  });
  step();
  const int64_t waits = detail::gpu::synchronization_count();
  for (int i = 0; i < 2; ++i) {
    scheduler.step();
    step();
  }
  EXPECT_EQ(detail::gpu::synchronization_count(), waits);
  EXPECT_EQ(step.stats().traces, 1);
  EXPECT_TRUE(has_values(a, {-1.75}));
  EXPECT_TRUE(has_values(b, {-14}));

  optimizer.add_param_group({.params = {}, .lr = 16});
  scheduler.step();
  EXPECT_EQ(optimizer.lrs(), (std::vector<double>{0.125, 1, 2}));
}

}  // namespace
}  // namespace kiln::test
