// What check_op says of correct ops, its options, and its report.
#include <gtest/gtest-spi.h>

#include "check/planted_cpu_ops.h"

namespace kiln::test {
namespace {

using What = CheckOpReport::Skipped::What;

KILN_DEVICE_SUITE(CheckOpOnDevice);

TensorList square_rule(const Backward& b) { return {b.grad() * b.input(0) * 2}; }

OpRecord square_record(const Kernel& kernel = kernel_of(square_all)) {
  return {.name = {}, .kernels = {kernel}, .keeps = {keep_input(0)}, .backward = square_rule, .reference = squared};
}

constexpr auto copy_all = [](const Call& /*call*/, auto* x, auto* y, int64_t n) { std::copy_n(x, n, y); };

TEST(CheckOp, CountsWhatItChecked) {
  const CheckOpReport report = check_on_cpu(square_record());
  ASSERT_TRUE(report);
  EXPECT_EQ(report.samples, 2);
  EXPECT_EQ(report.empty_samples, 3);
  ASSERT_EQ(report.kernels.size(), 1U);
  EXPECT_EQ(report.kernels[0].dtypes, (std::vector{DType::f64, DType::f32, DType::f16, DType::bf16}));
  EXPECT_GE(report.kernels[0].cases, 2 * 4 * 2);
  EXPECT_EQ(report.kernels[0].verified_cases, report.kernels[0].cases);
  EXPECT_EQ(report.kernels[0].replays, 2);
  EXPECT_EQ(report.gradient_entries, 21 * 21 + 8 * 8);
  EXPECT_EQ(report.second_gradient_entries, 2 * report.gradient_entries);
  EXPECT_TRUE(report.skipped.empty()) << report;
}

TEST(CheckOp, DoesNotClaimThatAKernelVerifiesItself) {
  const CheckOpReport alone = check_on_cpu({.name = {}, .kernels = {kernel_of(copy_all)}});
  ASSERT_TRUE(alone);
  EXPECT_EQ(alone.kernels[0].verified_cases, 0);
  EXPECT_EQ(alone.kernels[0].reference, "itself in f64");
  EXPECT_TRUE(skips(alone, What::values));

  const auto op = std::make_shared<const Op*>();
  const auto circular = [op](const TensorList& x, const Attrs&) { return (*op)->call(x); };
  *op = &plant({.name = {}, .kernels = {kernel_of(copy_all)}, .reference = circular});
  EXPECT_TRUE(skips(check_op(**op), What::values));
}

TEST(CheckOp, ChecksAnOpThatExistsOnlyInF32) {
  OpRecord record = square_record();
  record.infer = [](Call& call) {
    require(takes_f32(call), "needs f32");
    infer_like_input(call);
  };
  record.samples = [] { return std::vector<Sample>{{{rand({5}) + 1}}}; };
  for (const bool has_reference : {true, false}) {
    if (!has_reference) record.reference = nullptr;
    record.backward = square_rule;
    const CheckOpReport report = check_on_cpu(record);
    ASSERT_TRUE(report);
    EXPECT_EQ(report.kernels[0].dtypes, std::vector{DType::f32});
    EXPECT_EQ(report.kernels[0].verified_cases > 0, has_reference);
    EXPECT_EQ(report.gradient_entries, 25);
    EXPECT_NE(report.text().find("f64, which inference refuses"), std::string::npos) << report;
    EXPECT_EQ(report.text().find("taken in f32") == std::string::npos, has_reference) << report;

    record.backward = [](const Backward& b) { return TensorList{b.grad() * b.input(0) * 2.5}; };
    EXPECT_TRUE(finds(check_on_cpu(record), Fault::wrong_gradient));
  }
}

TEST(CheckOp, HoldsOneAddedKernelToTheOpsOwn) {
  const Op& op = plant({.name = {}, .kernels = {kernel_of(square_all)}});
  add_kernel(op.name(), kernel_of(square_all, {.name = "lesson_1", .priority = 5}));
  add_kernel(op.name(), kernel_of(copy_all, {.name = "lesson_2", .priority = 9}));

  const CheckOpReport right = check_op(op.name(), {.kernel = "lesson_1"});
  ASSERT_TRUE(right);
  ASSERT_EQ(right.kernels.size(), 1U);
  EXPECT_EQ(right.kernels[0].reference, "\"loop\" on cpu in f64");
  EXPECT_TRUE(finds(check_op(op, {.kernel = "lesson_2"}), Fault::wrong_values, "kernel \"lesson_2\""));
  EXPECT_TRUE(finds(check_op(op), Fault::wrong_values, "kernel \"lesson_2\""));
}

TEST(CheckOp, TakesOtherSamplesDtypesAndTolerances) {
  const auto rough = []<class T>(const Call&, T* x, T* y, int64_t n) {
    for (int64_t i = 0; i < n; ++i) y[i] = convert<T>(1.001 * convert<double>(square(x[i])));
  };
  const OpRecord record{.name = {}, .kernels = {kernel_of(rough)}, .reference = squared};
  EXPECT_TRUE(finds(check_on_cpu(record, {.dtypes = {DType::f32}}), Fault::wrong_values));
  EXPECT_TRUE(check_on_cpu(record, {.dtypes = {DType::f32}, .tolerance_scale = 100}));
  const CheckOpReport report = check_on_cpu(record, {.dtypes = {DType::bf16}, .samples = samples_shaped({{2}})});
  ASSERT_TRUE(report);
  EXPECT_EQ(report.samples, 1);
}

TEST(CheckOp, SaysWhyItSkipsADerivative) {
  const Op& copy = plant({.name = {}, .kernels = {kernel_of(copy_all)}});
  OpRecord record = square_record();
  record.backward = [&copy](const Backward& b) { return TensorList{copy(square_rule(b))}; };
  const CheckOpReport once = check_on_cpu(record);
  ASSERT_TRUE(once);
  EXPECT_TRUE(skips(once, What::second_gradient)) << once;
  EXPECT_NE(once.text().find(copy.name()), std::string::npos) << once;

  EXPECT_EQ(check_on_cpu(square_record(), {.gradient_order = 1}).second_gradient_entries, 0);
  EXPECT_TRUE(skips(check_on_cpu(square_record(), {.gradient_order = 0}), What::gradient));
}

TEST(CheckOp, FailsWhereNothingCouldRun) {
  if (cuda_device_count() > 0) GTEST_SKIP() << "there is a GPU";
  const CheckOpReport report =
      check_op(plant({.name = {}, .kernels = {kernel_of(square_all, {.name = "gpu", .device = DeviceType::cuda})}}));
  EXPECT_FALSE(report.ok());
  EXPECT_TRUE(report.findings.empty());
  EXPECT_NE(report.text().find("there is no GPU"), std::string::npos) << report;
}

TEST(CheckOp, ReportsOneFaultOnceAndPrintsItInAnAssertion) {
  static const CheckOpReport report =
      check_on_cpu({.name = {}, .kernels = {kernel_of(copy_all)}, .reference = squared}, {.harder_samples = false});
  ASSERT_EQ(report.findings.size(), 1U);
  const CheckOpReport::Finding& finding = report.findings[0];
  EXPECT_EQ(finding.kernel, "loop");
  EXPECT_EQ(finding.device, Device::cpu());
  EXPECT_EQ(finding.sample, 0);
  EXPECT_EQ(finding.cases, 2 * 4);
  EXPECT_NONFATAL_FAILURE(EXPECT_TRUE(report),
                          "wrong_values in kernel \"loop\" on cpu, f32, sample 0 (and 7 more cases)");
}

TEST(CheckOp, RefusesBadOptions) {
  EXPECT_TRUE(fails_with([] { check_op("sqr"); }, {"no op named \"sqr\""}));
  EXPECT_TRUE(fails_with([] { check_op("sqrt", {.kernel = "fast"}); }, {"\"fast\"", "elementwise"}));
  EXPECT_TRUE(fails_with([] { check_op("sqrt", {.dtypes = {DType::i32}}); }, {"floating", "i32"}));
  EXPECT_TRUE(fails_with([] { check_op("sqrt", {.gradient_order = 3}); }, {"gradient_order is 3"}));
  EXPECT_TRUE(fails_with([] { check_op("sqrt", {.tolerance_scale = NAN}); }, {"tolerance_scale"}));
  EXPECT_TRUE(fails_with([] { compile([](const Tensor&) { check_op("sqrt"); })(ones({1})); }, {"check_op"}));
}

TEST_P(CheckOpOnDevice, LeavesTheProcessAsItWas) {
  set_allow_tf32(true);
  rand({1});
  const RandomState state = random_state();
  const NoGrad no_grad;
  const CheckOpReport report = check_op("sqrt", {.device = device()});
  EXPECT_TRUE(report);
  EXPECT_GT(report.second_gradient_entries, 0);
  EXPECT_EQ(random_state(), state);
  EXPECT_TRUE(allow_tf32());
  EXPECT_FALSE(is_grad_enabled());
}

TEST_P(CheckOpOnDevice, GivesATimeAndTheFloorOfTheRecordsCost) {
  const CheckOpReport report =
      check_op("sqrt", {.device = device(), .kernel = "elementwise", .timed_samples = samples_shaped({{1 << 12}})});
  ASSERT_TRUE(report);
  ASSERT_EQ(report.timings.size(), 1U);
  EXPECT_EQ(report.timings[0].inputs, "f64 [4096]");
  EXPECT_GT(report.timings[0].microseconds, 0);
  EXPECT_DOUBLE_EQ(report.timings[0].floor_microseconds,
                   1e6 * std::max(2 * 8 * 4096 / memory_bandwidth(device()), 4096 / peak_flops(device())));
}

TEST(CheckOp, GivesNoTimeToAKernelThatIsWrongOnTheTimedSample) {
  const auto one_block = [](const Call& call, auto* x, auto* y, int64_t n) {
    copy_all(call, x, y, n);
    square_all(call, x, y, std::min<int64_t>(n, 256));
  };
  const CheckOpReport report = check_on_cpu(square_record(kernel_of(one_block)),
                                            {.timed_samples = samples_shaped({{1000}}), .harder_samples = false});
  EXPECT_TRUE(finds(report, Fault::wrong_values, "timed sample 0"));
  EXPECT_TRUE(report.timings.empty());
}

}  // namespace
}  // namespace kiln::test
