// What check_function finds, and what it has taught check_op and gradcheck.
#include "check/gradcheck_support.h"
#include "check/planted_cpu_ops.h"

namespace kiln::test {
namespace {

using T = const Tensor&;

KILN_DEVICE_SUITE(CheckFunction);

/// Each finding as "fault of operand", in order.
std::vector<std::string> faults_in(const CheckOpReport& report) {
  std::vector<std::string> faults;
  faults.reserve(report.findings.size());
  for (const auto& finding : report.findings) faults.push_back(detail::concat(finding.fault, " of ", finding.operand));
  std::ranges::sort(faults);
  return faults;
}

TEST_P(CheckFunction, PassesARightFunctionInEachDtypeAndLeavesAllAsItWas) {
  const auto function = [](T x, T weight) { return softmax(x * weight, -1); };
  const auto reference = [](T x, T weight) { return softmax_of(x * weight); };
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16}) {
    const TensorList inputs = random_inputs({{3, 5}, {5}}, on_device(dtype));
    const RandomState state = random_state();
    const CheckFunctionReport report = check_function(function, inputs, {.reference = reference});
    EXPECT_TRUE(report);
    EXPECT_EQ(report.gradient_entries, 15 * 20) << report;
    EXPECT_GT(report.harder_samples, 10) << report;
    EXPECT_TRUE(report.skipped.empty()) << report;
    EXPECT_EQ(random_state(), state);
    EXPECT_FALSE(inputs[0].grad().defined());
  }
}

TEST_P(CheckFunction, ChecksAModuleAndLeavesItsBuffers) {
  nn::BatchNorm1d norm(3);
  norm.to(device());
  const CheckFunctionReport report = check_function(norm, randn({6, 3}, on_device()), {.harder_samples = false});
  EXPECT_TRUE(report);
  EXPECT_EQ(report.gradient_entries, 6 * 18);
  EXPECT_TRUE(has_values(norm.running_mean, {0, 0, 0}));
}

TEST_P(CheckFunction, FailsWhereItCouldNotHave) {
  const Tensor x = (rand({2, 3}, on_device()) + 1).requires_grad_();
  EXPECT_TRUE(finds(check_function([](T t) { return t.slice(0, 0, 0); }, x), Fault::could_not_fail, "no output has"));
  EXPECT_TRUE(finds(check_function([](T t) { return relu(-t); }, x), Fault::could_not_fail, "the same for other"));
  EXPECT_TRUE(check_function([](T t) { return sum(softmax(t, 1), 1); }, x).has(Fault::could_not_fail));
  EXPECT_TRUE(finds(check_function([](T t) { return sqrt(-t); }, x.detach()), Fault::not_finite));
  EXPECT_TRUE(check_function([](T t) { return argmax(t); }, x.detach()));
}

TEST_P(CheckFunction, FindsAnUnclearedBufferAndAWrittenInput) {
  const Tensor x = randn({5}, on_device());
  const auto uncleared = [](T t) {
    Tensor total = empty_like(t);
    total += t;
    return total;
  };
  EXPECT_TRUE(finds(check_function(uncleared, x), Fault::reads_uninitialized, "output 0 is not cleared"));
  const auto writing = [](T t) { return t.copy_(t * 2) + 1; };
  EXPECT_TRUE(finds(check_function(writing, x, {.input_names = {"state"}}), Fault::modified_input, "state changed"));
  EXPECT_TRUE(check_function(writing, x, {.mutates_args = {0}}));
}

TEST(CheckFunctionOnCpu, RefusesBadArgumentsAndPassesOnTheFunctionsError) {
  const Tensor x = ones({2});
  EXPECT_TRUE(fails_with([&] { check_function({}, x); }, {"check_function", "empty"}));
  EXPECT_TRUE(fails_with([&] { check_function(sigmoid_of, x, {.mutates_args = {1}}); }, {"mutates_args", "input 1"}));
  EXPECT_TRUE(fails_with([&] { check_function(sigmoid_of, x, {.gradient_order = -1}); }, {"gradient_order is -1"}));
  EXPECT_TRUE(fails_with([&] { check_function([](T t) { return t.view({3}); }, x); }, {"[3]"}));
}

TEST(CheckFunctionOnCpu, NamesTheOpThatDidTheDamage) {
  const auto one_more = [](const Call& call, auto* x, auto* y, int64_t n) { square_all(call, x, y, n + 1); };
  const Op& op = plant({.name = {}, .kernels = {kernel_of(one_more)}});
  EXPECT_TRUE(finds(check_function([&](T t) { return op({t + 1}) * 2; }, randn({5})), Fault::writes_outside,
                    "past the end of output 0 of " + op.name()));
}

TEST(CheckFunctionOnCpu, KeepsFixedSizesAndIndicesValid) {
  const auto function = [](T table, T index) {
    EXPECT_EQ(table.size(1), 3);
    for (const int64_t row : index.to_vector<int64_t>()) EXPECT_LT(row, table.size(0));
    return index_select(table, 0, index);
  };
  const auto report = check_function(function, {randn({5, 3}), tensor<int64_t>({4, 1})}, {.fixed_sizes = {3}});
  EXPECT_TRUE(report);
  EXPECT_GE(report.harder_samples, 3);
}

TEST(CheckFunctionOnCpu, FindsAnOffsetOf32BitsOnRequest) {
  if (!large_tests_enabled()) GTEST_SKIP() << "needs KILN_LARGE_TESTS";
  const auto copying = [](bool wraps) {
    const auto run = [wraps](const Call& call) {
      const int64_t n = call.output().numel(), row = call.output().size(-1);
      for (int64_t i = 0; i < n; i += row)
        std::copy_n(call.in<uint8_t>(0) + (wraps ? static_cast<int32_t>(i) : i), row, call.out<uint8_t>() + i);
    };
    const auto samples = [] { return std::vector<Sample>{{{randint(1, 200, {3, 512}).to(DType::u8)}}}; };
    return &plant({.name = {}, .kernels = {{.name = "rows", .run = run}}, .samples = samples});
  };
  EXPECT_TRUE(finds(check_op(*copying(true), {.huge_sample = true}), Fault::wrong_values, "overflowed 32 bits"));
  const Op& right = *copying(false);
  const auto report = check_function([&](T x) { return right({x}); }, right.record().samples()[0].inputs,
                                     {.harder_samples = false, .huge_sample = true});
  EXPECT_TRUE(report);
  EXPECT_EQ(report.harder_samples, 1);
}

TEST(CheckOpDerives, TailsLongRowsAndExtremeValues) {
  const auto check = [](const Kernel& kernel, bool is_harder) {
    return check_on_cpu({.name = {}, .kernels = {kernel}, .samples = samples_shaped({{8}}), .reference = squared},
                        {.dtypes = {DType::f32}, .harder_samples = is_harder});
  };
  const auto fours = [](const Call& call, auto* x, auto* y, int64_t n) { square_all(call, x, y, n / 4 * 4); };
  const auto one_block = [](const Call& call, auto* x, auto* y, int64_t n) {
    std::copy_n(x, n, y);
    square_all(call, x, y, std::min<int64_t>(n, 1024));
  };
  const auto clamped = []<class E>(const Call&, E* x, E* y, int64_t n) {
    for (int64_t i = 0; i < n; ++i) y[i] = convert<E>(std::fmax(convert<double>(square(x[i])), 0));
  };
  const std::tuple<Kernel, Fault, const char*> cases[] = {
      {kernel_of(fours), Fault::unwritten_output, "with size 8 made 37"},
      {kernel_of(one_block), Fault::wrong_values, "with size 8 made 4099"},
      {kernel_of(clamped), Fault::wrong_values, "with a NaN in input 0"}};
  for (const auto& [kernel, fault, words] : cases) {
    EXPECT_TRUE(check(kernel, false));
    EXPECT_TRUE(finds(check(kernel, true), fault, words));
  }
}

/// x * weight, and x's square as a saved state. Its rule passes the first gradient through `last_step`.
OpRecord product_with_state(const Op& last_step, double factor) {
  const auto run = [](const Call& call) {
    with_floating(call.output().dtype(), [&]<class E>() {
      for (int64_t i = 0; i < call.output().numel(); ++i) {
        call.out<E>(0)[i] = convert<E>(convert<double>(call.in<E>(0)[i]) * convert<double>(call.in<E>(1)[i]));
        call.out<E>(1)[i] = square(call.in<E>(0)[i]);
      }
    });
  };
  const auto infer = [](Call& call) {
    for (int i = 0; i < 2; ++i) infer_like_input(call);
  };
  const auto rule = [&last_step, factor](const Backward& b) {
    return TensorList{last_step({b.grad() * b.input(1)}), factor * b.grad() * b.input(0)};
  };
  return {.name = {},
          .infer = infer,
          .kernels = {{.name = "loop", .run = run}},
          .keeps = {keep_input(0), keep_input(1)},
          .backward = rule,
          .samples =
              [] {
                return std::vector<Sample>{{{randn({6}), randn({6})}}};
              },
          .constant_outputs = {1},
          .input_names = {"x", "weight"},
          .output_names = {"y", "state"}};
}

TEST(CheckOpLists, EveryWrongInputBesideASavedState) {
  const auto copy = [](const Call&, auto* x, auto* y, int64_t n) { std::copy_n(x, n, y); };
  const auto add = []<class E>(const Call&, E* x, E* y, int64_t n) {
    for (int64_t i = 0; i < n; ++i) y[i] = convert<E>(convert<double>(y[i]) + convert<double>(x[i]));
  };
  const Op &right = plant({.name = {}, .kernels = {kernel_of(copy)}}),
           &uncleared = plant({.name = {}, .kernels = {kernel_of(add)}});
  const CheckOpOptions quick{.harder_samples = false};
  EXPECT_TRUE(check_on_cpu(product_with_state(right, 1), quick));
  const TensorList outputs = plant(product_with_state(right, 1)).call(random_inputs({{2}, {2}}, {}));
  EXPECT_TRUE(outputs[0].requires_grad() && !outputs[1].requires_grad());

  OpRecord record = product_with_state(uncleared, -1);
  const CheckOpReport report = check_on_cpu(record, quick);
  EXPECT_EQ(faults_in(report), (std::vector<std::string>{"reads_uninitialized of x", "wrong_gradient of weight"}))
      << report;
  EXPECT_NE(report.text().find("the gradient of x is output 0 of " + uncleared.name()), std::string::npos) << report;

  record.constant_outputs.clear();
  const CheckOpReport undeclared = check_on_cpu(record, quick);
  for (const char* words : {"if state needs no gradient", "sign flipped", "is not cleared"})
    EXPECT_NE(undeclared.text().find(words), std::string::npos) << undeclared;
}

TEST(CheckOpLists, AWrongRuleBesideAFaultyKernel) {
  const auto fours = [](const Call& call, auto* x, auto* y, int64_t n) { square_all(call, x, y, n / 4 * 4); };
  const CheckOpReport report =
      check_on_cpu({.name = {},
                    .kernels = {kernel_of(fours)},
                    .keeps = {keep_input(0)},
                    .backward = [](const Backward& b) { return TensorList{b.grad() * b.input(0)}; },
                    .reference = squared},
                   {.harder_samples = false});
  EXPECT_EQ(faults_in(report), (std::vector<std::string>{"unwritten_output of output 0", "wrong_gradient of input 0"}))
      << report;
}

TEST_P(CheckFunction, GradcheckSeesAFlippedSignOnFarSmallerElementsInF32) {
  const Tensor scales = where(arange(40, on_device(DType::i64)) < 4, 1e-5, 1.0).to(DType::f32);
  const auto scaled = [&](T x) { return sin(x) * scales.to(x.dtype()); };
  for (const double sign : {1, -1}) {
    const auto function = with_rule(scaled, [&](const TensorList& x, T, T g) {
      return TensorList{g * cos(x[0]) * where(scales < 1, sign * scales, scales)};
    });
    for (const GradcheckFunction& kernel : {function, only_in(DType::f32, function)}) {
      for (const bool fast_mode : {false, true}) {
        const GradcheckReport report = gradcheck(kernel, random_inputs({{40}}, on_device()), {.fast_mode = fast_mode});
        EXPECT_EQ(report.ok(), sign == 1) << report;
      }
    }
  }
}

}  // namespace
}  // namespace kiln::test
