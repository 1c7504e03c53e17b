#include <kiln/detail/gpu.h>
#include <kiln/kernel/op.h>

#include <cfloat>
#include <cmath>
#include <cstring>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(MixedPrecision);

/// Plain SGD at rate 1 on weights whose gradient is the step's argument, clipped to norm 5.
struct Scaled {
  Scaled(Device device, const optim::GradScalerOptions& options)
      : weight(zeros({2}, {.device = device}).requires_grad_()), scaler(device, options) {}

  Tensor find_gradient(const Tensor& x) {
    optimizer.zero_grad();
    scaler.scale(sum(weight * x)).backward();
    scaler.unscale_(optimizer);
    return clip_grad_norm_({weight}, 5);
  }
  void finish() {
    scaler.step(optimizer);
    scaler.update();
  }

  Tensor weight;
  optim::SGD optimizer{{weight}, {.lr = 1}};
  optim::GradScaler scaler;
};

TEST_P(MixedPrecision, TheScaleGrowsAndBacksOffHoweverTheStepIsCompiled) {
  for (const std::string compiled : {"nothing", "all", "the first half"}) {
    SCOPED_TRACE(compiled);
    Scaled run(device(), {.init_scale = 1024, .growth_interval = 2});
    const auto part = [&](const Tensor& x) {
      Tensor norm = run.find_gradient(x);
      if (compiled == "all") run.finish();
      return norm;
    };
    auto compiled_part = compile(part);
    const auto expect_step = [&](double x, double scale, double weight) {
      const Tensor norm = compiled == "nothing" ? part(floats({x, 0})) : compiled_part(floats({x, 0}));
      if (compiled != "all") run.finish();
      EXPECT_TRUE(has_values(norm, {x}));
      EXPECT_EQ(run.scaler.get_scale(), scale) << "after the gradient " << x;
      EXPECT_TRUE(has_values(run.weight, {weight, 0}, 1e-6)) << "after the gradient " << x;
    };
    expect_step(1, 1024, -1);
    expect_step(50, 2048, -6);
    expect_step(2, 2048, -8);
    expect_step(INFINITY, 1024, -8);
    expect_step(NAN, 512, -8);
    expect_step(3, 512, -11);
    expect_step(4, 1024, -15);
  }
}

TEST_P(MixedPrecision, AnOverflowInF16SkipsOnlyItsOwnOptimizerAndNothingWaits) {
  const Tensor a = ones({9000}, on_device()).requires_grad_(), wide = floats({1}, {}, DType::f64).requires_grad_();
  const Tensor b = floats({1}).requires_grad_(), x = ones({9000}, on_device(DType::f16));
  optim::AdamW first({wide, a}, {.lr = 0.1});
  optim::SGD second({b}, {.lr = 1});
  optim::GradScaler scaler(device(), {.init_scale = 1024});
  auto step = compile([&] {
    first.zero_grad();
    second.zero_grad();
    scaler.scale(sum((a.to(DType::f16) * x).to(DType::f32)) + wide + sum(b)).backward();
    scaler.step(first);
    scaler.step(second);
    scaler.update();
  });
  step();
  StateDict before = first.state_dict();
  before.insert({{"a", a}, {"wide", wide}});
  StateDict live = before;
  for (auto& entry : before) entry.second = entry.second.detach().clone();

  const int64_t waits = detail::gpu::synchronization_count();
  x[8999].fill_(100);  // times 1024 is too large for f16, but times 512 is not
  step();
  EXPECT_EQ(detail::gpu::synchronization_count(), waits);
  for (const auto& [name, tensor] : live) EXPECT_TRUE(has_same_bits(tensor, before.at(name))) << name;
  EXPECT_TRUE(has_values(b, {-1}));
  step();
  EXPECT_EQ(scaler.get_scale(), 512);
  EXPECT_EQ(live.at("state.1.step").item<int64_t>(), 2);
  EXPECT_TRUE(has_values(a.grad().slice(0, 8998), {1, 100}));
}

TEST_P(MixedPrecision, GradientsAreUnscaledOnceInEachIteration) {
  Scaled run(device(), {});
  run.find_gradient(floats({1, 2}));
  run.scaler.update();  // with no step
  run.find_gradient(floats({1, 2}));
  run.scaler.unscale_(run.optimizer);
  run.scaler.step(run.optimizer);  // with no update
  EXPECT_TRUE(has_values(run.find_gradient(floats({0, 3})), {3}));
  run.finish();
  EXPECT_TRUE(has_values(run.weight, {-1, -5}));
}

TEST_P(MixedPrecision, TheScaleStaysWithinF32) {
  Scaled high(device(), {.init_scale = FLT_MAX, .growth_interval = 1}), low(device(), {.init_scale = FLT_MIN});
  high.find_gradient(floats({0, 0}));
  high.finish();
  low.find_gradient(floats({NAN, 0}));
  low.finish();
  EXPECT_EQ(high.scaler.get_scale(), FLT_MAX);
  EXPECT_EQ(low.scaler.get_scale(), FLT_MIN);
}

/// f16 steps of SGD at rate 1, from 0, whose gradient is the product of their arguments.
struct HalfSteps : Scaled {
  using Scaled::Scaled;

  void run(int steps, double x, double factor = 1) {
    for (int i = 0; i < steps; ++i) {
      optimizer.zero_grad();
      const Tensor anchored = weight - weight.detach();
      scaler.scale(sum((anchored.to(DType::f16) * x).to(DType::f32)) * factor).backward();
      finish();
    }
  }
};

TEST_P(MixedPrecision, BadBatchesTakeTheScaleNoLowerThanOne) {
  for (const int good_between : {0, 2}) {
    HalfSteps steps(device(), {});
    for (int i = 0; i < 60; ++i) {
      steps.run(1, NAN);
      steps.run(good_between, 0);
    }
    EXPECT_EQ(steps.scaler.get_scale(), 1);
    steps.run(4, 0x1p-20);
    EXPECT_TRUE(has_values(steps.weight, {-0x1p-18, -0x1p-18}, 0));
  }
}

TEST_P(MixedPrecision, GradientsTooLargeForF16TakeItLowerForAWhile) {
  HalfSteps steps(device(), {.init_scale = 1});
  steps.run(100, 1, 0x1p20);
  EXPECT_LT(steps.weight[0].item<double>() / 0x1p20, -88);
  steps.run(100, 1, 1e30);
  EXPECT_EQ(steps.scaler.get_scale(), 0x1p-14);
  steps.run(30, 1);
  EXPECT_EQ(steps.scaler.get_scale(), 1);
}

TEST_P(MixedPrecision, ZeroGradientsDoNotGrowItWithoutEnd) {
  HalfSteps steps(device(), {.growth_interval = 1});
  steps.run(150, 1, 0);
  EXPECT_EQ(steps.scaler.get_scale(), 0x1p32);
}

TEST_P(MixedPrecision, ASavedScaleThatHadFallenComesBack) {
  HalfSteps steps(device(), {});
  steps.scaler.load_state_dict({{"scale", full({}, FLT_MIN)}, {"growth_tracker", full({}, 0)}});
  steps.run(31, 1);
  EXPECT_EQ(steps.scaler.get_scale(), 1);
}

TEST_P(MixedPrecision, ADisabledScalerOnlySteps) {
  Scaled run(device(), {.enabled = false});
  const KernelLog log;
  run.find_gradient(floats({1, 2}));
  run.finish();
  EXPECT_EQ(log.count("unscale") + log.count("update_loss_scale"), 0);
  EXPECT_TRUE(has_values(run.weight, {-1, -2}));
  EXPECT_EQ(run.scaler.get_scale(), 1);
}

TEST_P(MixedPrecision, ACompiledStepHasAPlanForEachAutocast) {
  auto step = compile([](const Tensor& x) { return autocast_down(x) * 2; });
  for (int round = 0; round < 2; ++round) {
    for (const std::optional<DType> dtype : {std::optional<DType>(), {DType::bf16}, {DType::f16}}) {
      const Autocast autocast(dtype);
      EXPECT_EQ(step(floats({1})).dtype(), dtype.value_or(DType::f32));
    }
  }
  EXPECT_EQ(step.stats().traces, 3);
}

TEST_P(MixedPrecision, BackwardAndTheChecksRunWithAutocastOff) {
  const Tensor x = randn({3, 3}, on_device()).requires_grad_(), loss = sum(matmul(x, x));
  const Tensor wanted = grad({loss}, {x}, {.retain_graph = true})[0];
  const Autocast autocast(DType::bf16);
  loss.backward();
  EXPECT_TRUE(has_same_bits(x.grad(), wanted));
  const auto square = [](const Tensor& input) {
    EXPECT_FALSE(autocast_dtype());
    return matmul(input, input);
  };
  EXPECT_TRUE(gradcheck(square, {x}));
  const auto write_zero = [](const Call& call) {
    EXPECT_FALSE(autocast_dtype());
    std::memset(call.output().raw_data(), 0, call.output().nbytes());
  };
  static const Op& probe = define_op({.name = "test_sees_no_autocast",
                                      .infer = [](Call& call) { call.add_output({}, call.input(0).dtype()); },
                                      .kernels = {{.name = "zero", .run = write_zero}},
                                      .samples = [] { return std::vector<Sample>{{{ones({1})}}}; }});
  EXPECT_TRUE(check_op(probe, {.device = Device::cpu()}));
  EXPECT_EQ(autocast_dtype(), DType::bf16);
}

TEST(GradScaler, RefusesBadOptionsAndF16Parameters) {
  const auto make = [](optim::GradScalerOptions options) { return [=] { return optim::GradScaler({}, options); }; };
  EXPECT_TRUE(fails_with(make({.init_scale = 1e39}), {"GradScaler", "init_scale", "1e+39"}));
  EXPECT_TRUE(fails_with(make({.growth_factor = 1}), {"growth_factor"}));
  EXPECT_TRUE(fails_with(make({.backoff_factor = 1}), {"backoff_factor"}));
  EXPECT_TRUE(fails_with(make({.growth_interval = 0}), {"growth_interval"}));

  const Tensor weight = ones({1}, {DType::f16}).requires_grad_();
  weight.set_grad(ones_like(weight));
  optim::SGD optimizer({weight});
  EXPECT_TRUE(fails_with([&] { optim::GradScaler(Device::cpu()).step(optimizer); }, {"f16", "Autocast"}));
}

}  // namespace
}  // namespace kiln::test
