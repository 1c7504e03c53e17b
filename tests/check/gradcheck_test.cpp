#include <gtest/gtest-spi.h>

#include "check/gradcheck_support.h"

namespace kiln::test {
namespace {

using Fault = GradcheckReport::Fault;
using Method = GradcheckReport::Method;
using T = const Tensor&;

KILN_DEVICE_SUITE(Gradcheck);

Tensor half_a_gradient(T x) { return x * x.detach(); }

TEST_P(Gradcheck, PassesATrueGradientAndLeavesTheInputAlone) {
  const Tensor x = floats({0.5, 1.5}, {2}, DType::f64).requires_grad_();
  const NoGrad no_grad;
  const GradcheckReport report = gradcheck([](T t) { return sqrt(t); }, x);
  EXPECT_TRUE(report);
  EXPECT_EQ(report.checked_entries, 4);
  EXPECT_EQ(report.method, Method::f64);
  EXPECT_FALSE(x.grad().defined());
  EXPECT_TRUE(has_values(x, {0.5, 1.5}, 0));
}

TEST_P(Gradcheck, TakesSeveralInputsAndOutputsOfAnyKind) {
  const Tensor a = scattered(randn({2, 3}, on_device(DType::f64))).requires_grad_();
  const Tensor unused = randn({2}, on_device(DType::f64)).requires_grad_(), counter = indices({0});
  const auto function = [](const TensorList& x) {
    x[3] += 1;
    return TensorList{x[0] * x[2], argmax(x[0]), Tensor(), sum(exp(x[0])).to(Device::cpu()), x[0].slice(0, 0, 0)};
  };
  const GradcheckReport report = gradcheck(function, {a, Tensor(), floats({2}), counter, unused});
  EXPECT_TRUE(report);
  EXPECT_EQ(report.checked_entries, 6 * 7);
  EXPECT_TRUE(mentions(report, "no output depends on input 4")) << report;
  EXPECT_TRUE(has_values(counter, {0}));
}

TEST_P(Gradcheck, ReportsTheWorstEntryInWords) {
  const Tensor a = floats({0.5, 1.5}, {2}, DType::f64).requires_grad_(),
               b = floats({2, 3}, {2}, DType::f64).requires_grad_();
  EXPECT_EQ(gradcheck([](T x, T y) { return x + half_a_gradient(y); }, {a, b}, {.eps = 1e-4, .atol = 1e-6}).text(),
            "gradcheck failed\n"
            "  d output 0[1] / d input 1[1]: backward gives 3, finite differences 6 (the worst of 2)\n"
            "    off by a constant factor: backward gives the true gradient times 0.5 (1/2)\n"
            "  to blame: mul: its input 1 depends on the checked tensors, but was detached, read as a number, or "
            "computed with gradients off\n"
            "  full Jacobian in f64, against differences in f64 (eps 0.0001, atol 1e-06, rtol 1e-05)");
}

TEST(GradcheckReport, PrintsItselfInAnAssertion) {
  EXPECT_NONFATAL_FAILURE(EXPECT_TRUE(gradcheck(half_a_gradient, tensor<double>({1, 2}).requires_grad_())),
                          "backward gives 2, finite differences 4");
}

TEST_P(Gradcheck, FailsOnNanAndOnAFunctionThatChanges) {
  const Tensor x = floats({4, -1}, {2}, DType::f64).requires_grad_();
  const GradcheckReport nan = gradcheck([](T t) { return sqrt(t); }, x);
  EXPECT_EQ(nan.mismatches.at(0).fault, Fault::not_finite);
  EXPECT_TRUE(mentions(nan, "output 0[1]: the function gives NaN")) << nan;

  int calls = 0;
  const auto drifting = [&](T t) { return t * (1 + 1e-13 * (++calls % 2)); };
  EXPECT_EQ(gradcheck(drifting, x).mismatches.at(0).fault, Fault::not_repeatable);
  EXPECT_TRUE(gradcheck(drifting, x, {.nondet_tol = 1e-11}));
}

TEST_P(Gradcheck, FailsWhenThereIsNothingToCheck) {
  const Tensor x = floats({1, 2}, {2}, DType::f64).requires_grad_();
  const auto identity = [](T t) { return t; };
  for (const GradcheckReport& report :
       {gradcheck(identity, x.detach()), gradcheck(identity, x.slice(0, 0, 0)), gradcheck([](T t) { return t > 0; }, x),
        gradcheck([&](T) { return x * 2; }, x), gradgradcheck(identity, x.detach())}) {
    EXPECT_FALSE(report);
    EXPECT_TRUE(mentions(report, "failed: nothing to check\n  no ")) << report;
  }
}

TEST_P(Gradcheck, ReportsAKinkAndDoesNotBlameTheRule) {
  const auto absolute = [](T t) { return relu(t) + relu(-t); };
  for (const bool fast_mode : {false, true}) {
    const Tensor x = floats({1, -2, 3, 0, 5, 6}, {6}, DType::f64).requires_grad_();
    const GradcheckReport report = gradcheck(absolute, x, {.fast_mode = fast_mode});
    EXPECT_TRUE(report);
    ASSERT_EQ(report.kink_count, 1) << report;
    EXPECT_EQ(report.kinks.at(0).input_index, Shape{3});
    EXPECT_TRUE(mentions(report, "the slope is -1 on the left and 1 on the right; backward gives 0")) << report;

    const GradcheckReport ties =
        gradcheck([](T t) { return max_pool2d(t, 2); }, ones({1, 1, 2, 4}, on_device(DType::f64)).requires_grad_(),
                  {.fast_mode = fast_mode});
    EXPECT_EQ(ties.kink_count, 8);
    EXPECT_TRUE(mentions(ties, "failed: nothing to check")) << ties;
  }
}

TEST_P(Gradcheck, RepeatsRandomDrawsAndGivesThemBack) {
  const TensorList x = random_inputs({{8}}, on_device(DType::f64));
  const auto noisy = [](T t) { return dropout(t * t) * randn(t.shape(), t.options()); };
  const RandomState before = random_state();
  set_allow_tf32(true);
  EXPECT_TRUE(gradcheck(noisy, x));
  EXPECT_TRUE(gradgradcheck(noisy, x));
  EXPECT_EQ(random_state(), before);
  EXPECT_TRUE(allow_tf32());
}

TEST_P(Gradcheck, SaysHowItTreatedACoarseDtype) {
  const auto function = [](T t) { return exp(t); };
  const TensorList x = random_inputs({{5}}, on_device(DType::bf16));
  const GradcheckFunction kernel = only_in(DType::bf16, function);
  const auto casting = [](T t) { return exp(t.to(DType::bf16)).to(t.dtype()); };
  const std::tuple<GradcheckReport, Method, const char*> cases[] = {
      {gradcheck(function, x), Method::widened, "in bf16, against differences of the same function in f64"},
      {gradcheck(kernel, x), Method::low_precision, "no kernel for f64"},
      {gradcheck(casting, x), Method::low_precision, "in bf16 with a step and tolerances to suit"},
      {gradcheck(casting, x[0].to(DType::f64), {.precision = DType::bf16}), Method::low_precision, "in bf16"},
      {gradcheck(kernel, x, {.reference = function}), Method::reference, "of the reference in f64"},
      {gradgradcheck(kernel, x, {.reference = function}), Method::reference, "gradgradcheck passed"},
  };
  for (const auto& [report, method, words] : cases) {
    EXPECT_TRUE(report);
    EXPECT_EQ(report.method, method);
    EXPECT_TRUE(mentions(report, words)) << report;
  }
  EXPECT_EQ(gradcheck(kernel, x, {.reference = sigmoid_of}).mismatches.at(0).fault, Fault::reference_differs);
}

TEST_P(Gradcheck, PointsAtTheKernelsOfOneDtype) {
  const auto function = [](T t) { return t.dtype() == DType::f32 ? half_a_gradient(t) : t * t; };
  const GradcheckReport report = gradcheck(function, random_inputs({{5}}, on_device()));
  EXPECT_FALSE(report);
  EXPECT_TRUE(mentions(report, "look at the f32 kernels")) << report;
}

TEST_P(Gradcheck, InFastModeCallsTheFunctionAsOftenAtAnySize) {
  const auto calls_at = [](int64_t size) {
    int calls = 0;
    const auto function = [&](T t) { return ++calls, tanh(t); };
    EXPECT_TRUE(gradcheck(function, random_inputs({{size}}, on_device(DType::f64)), {.fast_mode = true}));
    return calls;
  };
  EXPECT_EQ(calls_at(20000), calls_at(20));
}

TEST_P(Gradcheck, RefusesBadArguments) {
  const Tensor x = floats({1, 2}, {2}, DType::f64).requires_grad_();
  EXPECT_TRUE(fails_with([&] { gradcheck(sigmoid_of, x, {.eps = 0}); }, {"gradcheck", "eps", "0"}));
  EXPECT_TRUE(fails_with([&] { gradgradcheck(sigmoid_of, x, {.rtol = -1}); }, {"gradgradcheck", "rtol", "-1"}));
  EXPECT_TRUE(fails_with([&] { gradcheck(sigmoid_of, x, {.precision = DType::i32}); }, {"precision", "i32"}));
  EXPECT_TRUE(fails_with([&] { gradcheck(sigmoid_of, {x, x}); }, {"2 tensors"}));
  EXPECT_TRUE(fails_with([&] { gradcheck({}, x); }, {"empty"}));
  EXPECT_TRUE(fails_with([&] { gradcheck(sigmoid_of, x, {.reference = row_sums}); }, {"reference", "[2]", "[1]"}));
  EXPECT_TRUE(
      fails_with([&] { gradcheck(sigmoid_of, random_inputs({{10000}}, on_device())); }, {"10000", "fast_mode"}));
}

/// It writes one buffer in place and replaces another, and both affect its output.
struct Net : nn::Module {
  nn::Linear& first = add_module("first", nn::Linear(3, 3));
  nn::Linear& tied = add_module("tied", nn::Linear(3, 3));
  nn::Dropout& drop = add_module("drop", nn::Dropout(0.25));
  Tensor& calls = add_buffer("calls", zeros({}));
  Tensor& running = add_buffer("running", zeros({3}));
  int calls_until_failure = -1;

  Net() { tied.weight = first.weight; }

  Tensor operator()(T x) {
    calls += 1;
    running = running + mean(x.detach(), 0);
    if (calls_until_failure-- == 0) throw std::logic_error("planned");
    return tied(drop(tanh(first(x)))) * calls;
  }
};

TEST_P(Gradcheck, ChecksAModuleAndLeavesItAsItWas) {
  Net net;
  net.to(device());
  const Tensor x = randn({2, 3}, on_device());
  const Tensor loss = sum(net(x));
  loss.backward({}, {.retain_graph = true});
  const StateDict state = net.state_dict();
  StateDict values;
  for (const auto& [name, tensor] : state) values.emplace(name, tensor.clone());
  const Tensor gradient = net.first.weight.grad().clone();

  const GradcheckReport report = gradcheck(net, x);
  EXPECT_TRUE(report);
  EXPECT_EQ(report.method, Method::widened);
  EXPECT_EQ(report.checked_entries, (9 + 3 + 3) * 6);
  EXPECT_TRUE(gradgradcheck(net, x, {.fast_mode = true}));
  for (const int call : {0, 30}) {
    net.calls_until_failure = call;
    EXPECT_THROW(gradcheck(net, x), std::logic_error);
  }

  for (const auto& [name, tensor] : net.state_dict()) {
    EXPECT_TRUE(has_same_bits(tensor, values.at(name))) << name;
    EXPECT_EQ(tensor.raw_data(), state.at(name).raw_data()) << name;
  }
  EXPECT_TRUE(has_same_bits(net.first.weight.grad(), gradient));
  EXPECT_TRUE(has_same_bits(grad(loss, {net.first.weight})[0], gradient)) << "an earlier tape must stay usable";
}

TEST_P(Gradcheck, NamesAParameterAndCopesWithCapturedInputs) {
  nn::Linear layer(3, 2);
  layer.to(device());
  const Tensor x = randn({2, 3}, on_device());
  const GradcheckReport report = gradcheck([&] { return layer(x) + layer.bias.detach(); }, {}, {.module = &layer});
  EXPECT_EQ(report.method, Method::low_precision);
  ASSERT_EQ(report.mismatches.size(), 1) << report;
  EXPECT_EQ(report.mismatches[0].input, 1);
  EXPECT_EQ(report.mismatches[0].input_name, "bias");

  layer.bias.requires_grad_(false);
  EXPECT_TRUE(gradcheck([&](T t) { return layer(t) + layer.bias.detach(); }, x, {.module = &layer}));
}

}  // namespace
}  // namespace kiln::test
