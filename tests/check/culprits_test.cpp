// gradcheck names the op and the module to blame, and check_op holds a rule to its functor's derivative.
#include <kiln/kernel.h>

#include "support/support.h"

namespace kiln::test {
namespace culprit_tests {
namespace {

using Layer = std::function<Tensor(const Tensor&)>;
using Slope = std::function<Tensor(const Tensor& x, const Tensor& g)>;
using Names = std::vector<std::string>;

/// sin, with this rule.
Layer wave(const Slope& rule) {
  const CustomGradient function{
      .name = "wave",
      .forward = [](const TensorList& in) -> TensorList { return {sin(in[0])}; },
      .keeps = {keep_input(0)},
      .backward = [rule](const Backward& b) -> TensorList { return {rule(b.input(0), b.grad())}; },
  };
  return [function](const Tensor& x) { return function({x}); };
}

Layer wave_times(double factor) {
  return wave([=](const Tensor& x, const Tensor& g) { return g * cos(x) * factor; });
}

/// Sound layers of many kinds round the two given ones, which are "1.1" and "6".
nn::Sequential model_with(const Layer& first, const Layer& second, const TensorOptions& options) {
  const Layer softmax_by_hand = [](const Tensor& x) {
    const Tensor powers = exp(x - amax(x, -1, {.keepdim = true}).detach()), y = x.clone();
    y.slice(1, 0, 2) *= (powers / sum(powers, -1, {.keepdim = true})).slice(1, 1, 3);
    return y;
  };
  nn::Sequential model(nn::Linear(5, 8), nn::Sequential(nn::Linear(8, 8), first, nn::BatchNorm1d(8)), nn::ReLU(),
                       nn::Dropout(0.2), softmax_by_hand, nn::LayerNorm(8), second, nn::Linear(8, 2));
  model.to(*options.dtype);
  model.to(options.device);
  return model;
}

Names names_in(const GradcheckReport& report) {
  Names names;
  for (const GradcheckReport::Culprit& culprit : report.culprits) names.push_back(culprit.op + " in " + culprit.module);
  return names;
}

testing::AssertionResult blames(const GradcheckReport& report, const Names& names, std::string_view words) {
  if (names_in(report) == names && report.text().find(words) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << report.text();
}

class Culprits : public testing::Test {
 protected:
  void SetUp() override { manual_seed(0); }

  static GradcheckReport check(const Layer& first, const Layer& second, DType dtype = DType::f64) {
    nn::Sequential model = model_with(first, second, {dtype});
    return gradcheck(model, randn({6, 5}, {dtype}), {.fast_mode = true});
  }
};

TEST_F(Culprits, AreTheWrongRulesAndNoOthers) {
  EXPECT_TRUE(blames(check(wave_times(1), wave_times(1)), {}, "passed"));
  for (int seed = 0; seed < case_count(2, 100); ++seed) {
    manual_seed(seed);
    EXPECT_TRUE(blames(check(wave_times(1.001), wave_times(1)), {"wave in 1.1"},
                       "to blame: wave in 1.1: its backward rule gives 1.001 times"));
    const Layer wrong = wave([](const Tensor& x, const Tensor& g) { return g * sin(x); });
    EXPECT_TRUE(blames(check(wave_times(-1), wrong, DType::f32), {"wave in 1.1", "wave in 6"}, "does not give"));
  }
}

TEST_F(Culprits, MayBeWrongOnlyInTheirOwnDtype) {
  const Layer wrong =
      wave([](const Tensor& x, const Tensor& g) { return g * cos(x) * (x.dtype() == DType::f32 ? 2 : 1); });
  for (int seed = 0; seed < case_count(2, 100); ++seed) {
    manual_seed(seed);
    EXPECT_TRUE(blames(check(wave_times(1), wrong, DType::f32), {"wave in 6"}, "2 times"));
  }
}

TEST_F(Culprits, MayThrowOrMakeNanOrVary) {
  const Layer throws = wave([](const Tensor& x, const Tensor& /*g*/) { return x[0]; });
  EXPECT_TRUE(blames(check(throws, wave_times(1)), {"wave in 1.1"}, "rule fails"));
  EXPECT_TRUE(blames(check(wave_times(1), [](const Tensor& x) { return log(x); }), {"log in 6"}, "gives NaN"));
  EXPECT_TRUE(blames(check(wave_times(1), wave_times(NAN)), {"wave in 6"}, "gradient is not finite"));
  int calls = 0;
  const Layer varies = wave([&](const Tensor& x, const Tensor& g) { return g * cos(x) * ++calls; });
  EXPECT_TRUE(blames(check(varies, wave_times(1)), {"wave in 1.1"}, "another gradient each time"));
}

TEST_F(Culprits, MayHaveLeftTheTape) {
  const Layer detaches = [](const Tensor& x) { return x * tanh(x).detach(); };
  EXPECT_TRUE(blames(check(wave_times(1), [](const Tensor& x) { return x / norm(x).item<double>(); }),
                     {"sub in 4", "div in 6"}, "a number that it is given depends on the checked tensors"));
  nn::Sequential model(nn::Linear(3, 3), wave([](const Tensor& x, const Tensor& g) { return g * cos(x.detach()); }));
  EXPECT_TRUE(blames(gradgradcheck(model, randn({2, 3})), {"wave in 1"}, "mul, which the backward rule of wave in 1"));
  model.append(detaches);
  EXPECT_TRUE(blames(gradcheck(model, randn({2, 3})), {"mul in 2"}, "its input 1 depends"));
}

struct OwnBlock : nn::Module {
  nn::Linear& up = add_module("up", nn::Linear(3, 4));
  nn::Linear& down = add_module("down", nn::Linear(4, 3));

  Tensor operator()(const Tensor& x, double factor) { return x + down(wave_times(factor)(up(x))); }
};

struct OwnNet : nn::Module {
  OwnBlock& first = add_module("first", OwnBlock());
  OwnBlock& second = add_module("second", OwnBlock());

  Tensor operator()(const Tensor& x) { return second(first(x, 1), 0.5); }
};

TEST_F(Culprits, AreFoundInModulesThatDoNotSayTheirNames) {
  OwnNet net;
  const Tensor x = randn({2, 3}), weight = net.first.up.weight.detach().clone();
  const RandomState random = random_state();
  EXPECT_TRUE(blames(gradcheck(net, x), {"wave in second"}, "wave in second between second.up and second.down"));
  EXPECT_TRUE(has_same_bits(net.first.up.weight, weight));
  EXPECT_EQ(random_state().draw, random.draw);
}

KILN_DEVICE_SUITE(CulpritsOnDevice);

TEST_P(CulpritsOnDevice, AreNamed) {
  nn::Sequential model = model_with(wave_times(1), wave_times(2), on_device());
  EXPECT_TRUE(blames(gradcheck(model, randn({6, 5}, on_device()), {.fast_mode = true}), {"wave in 6"}, "2 times"));
}

KILN_FUNCTOR(CappedSquare, floating, (T x), { return x > 6 ? 6 * x : x * x; });

TEST(DerivedRule, ShowsAWrongBranchThatNoSampleReaches) {
  const auto check = [](const char* name, const std::function<TensorList(const Backward&)>& rule) {
    const Op& op =
        define_elementwise<CappedSquare>({.name = name, .keeps = {keep_input(0)}, .backward = rule, .samples = [] {
                                            return elementwise_samples(1, -2, 2);
                                          }});
    return check_op(op, {.device = Device::cpu()});
  };
  EXPECT_TRUE(check("capped_square_derived", nullptr));
  EXPECT_TRUE(check("capped_square_right", [](const Backward& b) -> TensorList {
    return {b.grad() * where(b.input(0) > 6, 6, 2 * b.input(0))};
  }));
  const CheckOpReport report =
      check("capped_square_wrong", [](const Backward& b) -> TensorList { return {b.grad() * 2 * b.input(0)}; });
  ASSERT_EQ(report.findings.size(), 1U) << report;
  EXPECT_EQ(report.findings[0].fault, CheckOpReport::Fault::wrong_gradient);
  for (const char* words : {"the functor's own is 6 ", "all outside the sample's range"})
    EXPECT_NE(report.text().find(words), std::string::npos) << report;
}

}  // namespace
}  // namespace culprit_tests
}  // namespace kiln::test
