// Mistakes that people make in backward rules. Each must be caught in both modes, and named only if its pattern is
// plain.
#include "check/gradcheck_support.h"

namespace kiln::test {
namespace {

using Diagnosis = GradcheckReport::Diagnosis;
using Fault = GradcheckReport::Fault;
using In = const TensorList&;
using T = const Tensor&;

struct Mistake {
  const char* name;
  std::vector<Shape> shapes;
  GradcheckFunction forward;
  Rule rule;
  Diagnosis diagnosis = Diagnosis::none;
  double factor = 1;
  int input = 0;
  Fault fault = Fault::wrong_gradient;
};

Tensor square_of(T x) { return x * x; }
Tensor product(T a, T b) { return matmul(a, b); }
Tensor picks(T x) { return index_select(x, 0, tensor<int64_t>({2, 0, 2, 1, 0}).to(x.device())); }

/// What a kernel sees that takes a raw pointer to `g` and ignores its strides.
Tensor as_if_contiguous(T g) {
  static const Op& op = define_op({
      .name = "gradcheck_raw_pointer",
      .infer = [](Call& call) { call.add_view(call.input(0).shape(), contiguous_strides(call.input(0).shape())); },
  });
  return op({g});
}

TEST(GradcheckOfTinyOutputs, StillBlamesAWrongRule) {
  const GradcheckFunction tail = [](T x) { return log(1 + exp(-abs(x))); };
  const auto too_steep =
      with_rule(tail, [](In x, T, T g) { return TensorList{g * sigmoid(-abs(x[0])) * where(x[0] > 0, -1.01, 1.01)}; });
  const GradcheckFunction faint = [](T x) { return x * x * 1e-15; };
  const auto halved = with_rule(faint, [](In x, T, T g) { return TensorList{g * x[0] * 1e-15}; });
  for (const bool fast_mode : {false, true}) {
    const Tensor x = tensor<double>({45, -33, 12, 27, -60, 38}).requires_grad_();
    EXPECT_FALSE(gradcheck(too_steep, x, {.fast_mode = fast_mode}).mismatches.empty());
    EXPECT_FALSE(gradcheck(halved, x, {.fast_mode = fast_mode}).mismatches.empty());
  }
}

std::vector<Mistake> patterned_mistakes() {
  return {
      {"square lacks its 2",
       {{7}},
       square_of,
       [](In x, T, T g) { return TensorList{g * x[0]}; },
       Diagnosis::constant_factor,
       0.5},
      {"mean divides by the wrong size",
       {{3, 4}},
       [](T x) { return mean(x, 1, {.keepdim = true}); },
       [](In x, T, T g) { return TensorList{(g / 3).expand(x[0].shape())}; },
       Diagnosis::constant_factor,
       4.0 / 3},
      {"a divisor's gradient lacks its minus",
       {{6}, {6}},
       [](T a, T b) { return a / exp(b); },
       [](In x, T y, T g) {
         return TensorList{g / exp(x[1]), g * y};
       },
       Diagnosis::sign_flipped,
       -1,
       1},
      {"matmul lacks a transpose",
       {{2, 3}, {3, 3}},
       product,
       [](In x, T, T g) {
         return TensorList{matmul(g, x[1]), matmul(x[0].transpose(0, 1), g)};
       },
       Diagnosis::transposed},
      {"a weight's gradient is transposed",
       {{4, 3}, {3, 3}},
       product,
       [](In x, T, T g) {
         return TensorList{matmul(g, x[1].transpose(0, 1)), matmul(g.transpose(0, 1), x[0])};
       },
       Diagnosis::transposed,
       1,
       1},
      {"transpose is undone by reshape",
       {{2, 5}},
       [](T x) { return x.transpose(0, 1); },
       [](In x, T, T g) { return TensorList{g.reshape(x[0].shape())}; },
       Diagnosis::transposed},
      {"the bias is forgotten",
       {{3, 4}, {4}},
       [](T x, T bias) { return x + bias; },
       [](In, T, T g) {
         return TensorList{g, Tensor()};
       },
       Diagnosis::zero,
       1,
       1},
      {"tanh ignores the upstream gradient",
       {{7}},
       [](T x) { return tanh(x); },
       [](In, T y, T) { return TensorList{1 - y * y}; },
       Diagnosis::upstream_ignored},
      {"a loss takes its upstream gradient for 1",
       {{7}},
       [](T x) { return sum(x * x); },
       [](In x, T, T) { return TensorList{2 * x[0]}; },
       Diagnosis::upstream_ignored},
      {"an embedding assigns to repeated rows",
       {{4, 2}},
       picks,
       [](In x, T, T g) {
         const Tensor table = zeros_like(x[0]);
         int64_t row = 0;
         for (const int64_t index : {2, 0, 2, 1, 0}) table[index].copy_(g[row++]);
         return TensorList{table};
       },
       Diagnosis::overwritten},
      {"overlapping windows assign",
       {{7}},
       [](T x) { return x.slice(0, 0, 6) + 3 * x.slice(0, 1); },
       [](In x, T, T g) {
         const Tensor dx = zeros_like(x[0]);
         dx.slice(0, 0, 6).copy_(g);
         dx.slice(0, 1).copy_(3 * g);
         return TensorList{dx};
       },
       Diagnosis::overwritten},
  };
}

std::vector<Mistake> plain_mistakes() {
  return {
      {"sigmoid's rule reads the input for the output",
       {{7}},
       sigmoid_of,
       [](In x, T, T g) { return TensorList{g * x[0] * (1 - x[0])}; }},
      {"softmax keeps only its diagonal",
       {{2, 4}},
       softmax_of,
       [](In, T y, T g) { return TensorList{g * y * (1 - y)}; }},
      {"softmax sums the wrong dimension",
       {{3, 3}},
       softmax_of,
       [](In, T y, T g) { return TensorList{y * (g - sum(g * y, 0, {.keepdim = true}))}; }},
      {"the product rule lacks a term",
       {{7}},
       [](T x) { return x * sigmoid_of(x); },
       [](In x, T, T g) { return TensorList{g * sigmoid_of(x[0])}; }},
      {"relu masks by the upstream gradient's sign too",
       {{24}},
       [](T x) { return relu(x); },
       [](In x, T, T g) { return TensorList{where(x[0] > 0, relu(g), 0)}; }},
      {"the last element is left out",
       {{33}},
       [](T x) { return exp(x / 4); },
       [](In, T y, T g) {
         const Tensor dx = g * y / 4;
         dx[-1].fill_(0);
         return TensorList{dx};
       }},
      {"the upstream gradient is added", {{7}}, square_of, [](In x, T, T g) { return TensorList{g + 2 * x[0]}; }},
      {"dropout draws a new mask",
       {{40}},
       [](T x) { return dropout(x); },
       [](In, T, T g) { return TensorList{dropout(g)}; },
       Diagnosis::none,
       1,
       0,
       Fault::not_repeatable},
      {"a buffer is never cleared",
       {{7}},
       square_of,
       [total = Tensor()](In x, T, T g) mutable {
         total = total.defined() ? total.to(g.dtype()) + 2 * x[0] * g : 2 * x[0] * g;
         return TensorList{total};
       },
       Diagnosis::none,
       1,
       0,
       Fault::not_repeatable},
      {"a mask is applied by multiplying a NaN",
       {{24}},
       [](T x) { return sqrt(relu(x)); },
       [](In x, T, T g) { return TensorList{(x[0] > 0) * g / (2 * sqrt(x[0]))}; },
       Diagnosis::none,
       1,
       0,
       Fault::not_finite},
      {"a kernel ignores the upstream gradient's strides",
       {{3, 4}},
       square_of,
       [](In x, T, T g) { return TensorList{2 * x[0] * as_if_contiguous(g)}; },
       Diagnosis::none,
       1,
       0,
       Fault::upstream_layout},
      {"a broadcast is not summed",
       {{3, 4}, {4}},
       [](T x, T bias) { return x + bias; },
       [](In, T, T g) {
         return TensorList{g, g};
       },
       Diagnosis::none,
       1,
       -1,
       Fault::backward_threw},
  };
}

class GradcheckMistakes : public OnDevice {
 protected:
  /// With `may_be_unsure`, the diagnosis may be missing, though never wrong.
  static void expect_caught(const std::vector<Mistake>& mistakes, DType dtype, bool is_only_dtype, bool may_be_unsure) {
    for (const Mistake& mistake : mistakes) {
      GradcheckFunction function = with_rule(mistake.forward, mistake.rule);
      if (is_only_dtype) function = only_in(dtype, function);
      const int runs = device().type() == DeviceType::cpu ? case_count(6, 200) : 2;
      for (int run = 0; run < runs; ++run) {
        manual_seed(run);
        const GradcheckReport report = gradcheck(function, random_inputs(mistake.shapes, on_device(dtype)),
                                                 {.fast_mode = run % 2 == 1, .seed = static_cast<uint64_t>(run)});
        SCOPED_TRACE(detail::concat(mistake.name, ", run ", run, '\n', report));
        EXPECT_EQ(report.mismatches.size(), 1);
        if (!report.mismatches.empty()) expect_found(mistake, report.mismatches[0], may_be_unsure);
      }
    }
  }

  static void expect_found(const Mistake& mistake, const GradcheckReport::Mismatch& found, bool may_be_unsure) {
    EXPECT_EQ(found.fault, mistake.fault);
    EXPECT_EQ(found.input, mistake.input);
    if (may_be_unsure && found.diagnosis == Diagnosis::none) return;
    EXPECT_EQ(found.diagnosis, mistake.diagnosis);
    EXPECT_NEAR(found.factor, mistake.factor, may_be_unsure ? 0.05 : 1e-3);
  }
};
INSTANTIATE_TEST_SUITE_P(, GradcheckMistakes, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

TEST_P(GradcheckMistakes, WithAPatternAreNamed) {
  expect_caught(patterned_mistakes(), DType::f64, false, false);
  expect_caught(patterned_mistakes(), DType::f32, false, false);
  expect_caught(patterned_mistakes(), DType::f32, true, false);
}

TEST_P(GradcheckMistakes, WithoutOneAreCaughtAndNotNamed) {
  expect_caught(plain_mistakes(), DType::f64, false, false);
  expect_caught(plain_mistakes(), DType::f32, true, false);
}

TEST_P(GradcheckMistakes, AreCaughtInBf16) {
  expect_caught(patterned_mistakes(), DType::bf16, false, true);
  expect_caught(plain_mistakes(), DType::bf16, false, true);
  expect_caught(patterned_mistakes(), DType::bf16, true, true);
}

TEST_P(GradcheckMistakes, InOneEntryOfManyAreLocatedByFastMode) {
  const auto function = with_rule(square_of, [](In x, T, T g) {
    const Tensor dx = 2 * x[0] * g;
    dx[37][11] += 0.25 * g[5][60];
    return TensorList{dx};
  });
  const GradcheckReport report =
      gradcheck(function, random_inputs({{50, 70}}, on_device(DType::f64)), {.fast_mode = true});
  ASSERT_EQ(report.mismatches.size(), 1) << report;
  const GradcheckReport::Mismatch& found = report.mismatches[0];
  EXPECT_EQ(found.input_index, Shape({37, 11}));
  EXPECT_EQ(found.output_index, Shape({5, 60}));
  EXPECT_EQ(found.analytic, 0.25);
  EXPECT_EQ(found.numeric, 0);
  EXPECT_EQ(found.diagnosis, Diagnosis::none);
}

TEST_P(GradcheckMistakes, AreNotHiddenByScaleOrByKinks) {
  const Tensor x = randn({40}, on_device(DType::f64));
  const auto halved = [](T t) { return (t + t.detach()) / 2; };
  const std::pair<GradcheckFunction, Tensor> cases[] = {
      {[&](T t) { return halved(t) * 1e-12; }, x.clone()},
      {[&](T t) { return halved(t) + 1e8; }, x.clone()},
      {[&](T t) { return tanh(halved(t) * 1e7); }, x * 1e-7},
      {[&](T t) { return sum(relu(halved(t))); }, relu(x)},
  };
  for (const auto& [function, input] : cases) {
    for (const bool fast_mode : {false, true}) {
      const GradcheckReport report = gradcheck(function, input.requires_grad_(), {.fast_mode = fast_mode});
      ASSERT_EQ(report.mismatches.size(), 1) << report;
      EXPECT_NEAR(report.mismatches[0].factor, 0.5, 1e-3) << report;
    }
  }
}

TEST_P(GradcheckMistakes, OneValueIsNotEnoughForAFactor) {
  const GradcheckReport report = gradcheck(with_rule(square_of, [](In x, T, T g) { return TensorList{g * exp(x[0])}; }),
                                           floats({0.3}, {}, DType::f64).requires_grad_());
  ASSERT_EQ(report.mismatches.size(), 1);
  EXPECT_EQ(report.mismatches[0].diagnosis, Diagnosis::none) << report;
}

TEST_P(GradcheckMistakes, OneOutputsGradientOverwritesAnothers) {
  static const Op& twice = define_op({
      .name = "gradcheck_twice",
      .infer =
          [](Call& call) {
            for (int i = 0; i < 2; ++i) call.add_view(call.input(0).shape(), call.input(0).strides());
          },
      .backward = [](const Backward& b) { return TensorList{b.grad(b.has_grad(1) ? 1 : 0)}; },
  });
  const GradcheckReport report =
      gradcheck([](In x) { return twice.call(x); }, random_inputs({{5}}, on_device(DType::f64)));
  ASSERT_EQ(report.mismatches.size(), 1) << report;
  EXPECT_EQ(report.mismatches[0].diagnosis, Diagnosis::overwritten);
  EXPECT_TRUE(mentions(report, "all outputs at once")) << report;
}

TEST_P(GradcheckMistakes, OfSecondOrderPassGradcheckAndFailGradgradcheck) {
  static const Op& without_rule = define_op({
      .name = "gradcheck_square_grad",
      .infer = [](Call& call) { call.add_view(call.input(0).shape(), call.input(0).strides()); },
  });
  const auto cube = [](T x) { return x * x * x; };
  const std::pair<GradcheckFunction, const char*> cases[] = {
      {with_rule(sigmoid_of, [](In, T y, T g) { return TensorList{g * y * (1 - y.detach())}; }), "d grad of input 0["},
      {with_rule(cube, [](In x, T, T g) { return TensorList{3 * g * x[0] * x[0].detach()}; }), "times 0.5 (1/2)"},
      {with_rule(cube, [](In x, T, T g) { return TensorList{3 * g.detach() * x[0] * x[0]}; }),
       "d upstream of output 0["},
      {with_rule(square_of, [](In x, T, T g) { return TensorList{(2 * g * x[0]).detach()}; }),
       "cannot be differentiated again"},
      {with_rule(square_of, [](In x, T, T g) { return TensorList{(is_grad_enabled() ? 1 : 2) * g * x[0]}; }),
       "times 0.5"},
      {with_rule(square_of, [](In x, T, T g) { return TensorList{without_rule({2 * g * x[0]})}; }),
       "differentiating twice failed: gradcheck_square_grad: has no backward rule"},
  };
  const TensorList x = random_inputs({{6}}, on_device(DType::f64));
  for (const auto& [function, words] : cases) {
    for (const bool fast_mode : {false, true}) {
      EXPECT_TRUE(gradcheck(function, x, {.fast_mode = fast_mode}));
      const GradcheckReport report = gradgradcheck(function, x, {.fast_mode = fast_mode});
      EXPECT_FALSE(report.mismatches.empty()) << report;
      EXPECT_TRUE(mentions(report, words)) << words << '\n' << report;
    }
  }
}

}  // namespace
}  // namespace kiln::test
