// Elementwise ops with no backward rule.
#include <kiln/detail/functor_source.h>
#include <kiln/kernel.h>

#include <cmath>
#include <thread>

#include "compiler/generated.h"
#include "compiler/launches.h"

namespace kiln::test {
namespace derived_ops {
namespace {

KILN_FUNCTOR(Isru, floating, (T x), { return x / math::sqrt(1 + x * x); });
KILN_FUNCTOR(SineOfProduct, floating, (T x, T rate), { return math::sin(rate * x); });
KILN_FUNCTOR(OfFour, numeric, (T a, T b, T c, T d), { return a * b * c + d * d * a; });

KILN_FUNCTOR(Branches, floating, (T x, T limit), {
  T y = x * x;
  if (x < -limit) return -y * x;
  if (x > limit && !(x > 1.5)) {
    const T y2 = math::exp(x);
    y *= y2;
  } else if (x >= 1.5) {
    return math::log(x) / limit;
  } else {
    y -= T(x > 0) * limit * x;
  }
  return x != 7 ? y + T(5 / 2 % 3 == 2) * x : T{};
});

KILN_FUNCTOR(Loops, floating, (const T x, T count), {
  const T weights[] = {0.5, -0x1p-2, 1e-1F};
  T total = 0, power(1);
  for (const auto weight : weights) total = total * x + weight;
  for (int i = 0; i < 6 && i < count; ++i) {
    if (i % 2 == 1) continue;
    power *= x + weights[i / 2];
    if (power > 3) break;
    total += power / static_cast<T>(i + 1);
  }
  int rounds = 3;
  while (rounds > 0) {
    if (total < -1) return total * total;
    total = total / 2 - x * x / rounds;
    rounds--;
  }
  return total + (int)x * x;
});

KILN_FUNCTOR(OwnMaths, floating, (T a, T b), {
  return math::exp(a) * math::expm1(b) + math::log(a) * math::log1p(b) + math::log2(a * b) + math::pow(a, b) +
         math::sin(a) * math::cos(b) + math::tan(a * b) + math::asin(a) * math::acos(b) + math::atan(a) +
         math::atan2(a, b) + math::tanh(a) * math::sigmoid(b) + math::erf(a) * math::erfc(b) + math::lgamma(a + b) +
         math::abs(a - b) * math::min(a, b) + math::max<T>(a, 0.5) * math::fmod(5 * a, b) +
         a * (math::floor(3 * b) + math::ceil(3 * b) + math::round(3 * b));
});

KILN_FUNCTOR(StandardMaths, floating, (T a, T b), {
  using std::sinh;
  return sinh(a) * std::cosh(b) + std::asinh(a) * std::acosh(1 + b) + std::atanh(a) * std::cbrt(b) + std::hypot(a, b) +
         std::exp2(a) * std::log10(b) + std::tgamma(a) + std::fma(a, b, a) + std::fmax(a, b) * std::fmin(a, T(M_PI)) +
         std::copysign(a, b - T(0.5)) + std::remainder(5 * a, b) + b * (std::trunc(-4 * a) + std::round(4 * a)) +
         (std::isfinite(a) && b < INFINITY ? std::fabs(a - b) : T(NAN));
});

KILN_FUNCTOR(SafeRoot, floating, (T x), { return x > 0 ? math::sqrt(x) : T(0); });
KILN_FUNCTOR(RootOfClamped, floating, (T x), { return math::sqrt(math::max(x, T(0)) + (x > 9 ? x : 0)); });
KILN_FUNCTOR(Swish, floating, (T x), { return x / (1 + math::exp(-x)); });
KILN_FUNCTOR(Softplus, floating, (T x), { return math::max(x, T(0)) + math::log1p(math::exp(-math::abs(x))); });
KILN_FUNCTOR(Power, floating, (T x, T y), { return math::pow(x, y); });

constexpr double rate_in_file = 3;
template <class T>
T sigmoid(T x) {
  return x;
}
KILN_FUNCTOR(UsesConstant, floating, (T x), { return x * T(rate_in_file); });
KILN_FUNCTOR(UsesFunction, floating, (T x), { return sigmoid(x); });
KILN_FUNCTOR(UsesBits, floating, (T x), { return T(int64_t(x) & 3) * x; });
KILN_FUNCTOR(UsesLambda, floating, (T x), { return [x] { return x; }(); });
KILN_FUNCTOR(Halves, floating, (T x), {
  while (x > 1) x /= 2;
  return x;
});
KILN_FUNCTOR(LooksUp, floating, (T x), {
  const T table[2] = {1, 2};
  return x * table[x > 0];
});

template <class Functor>
const Op& op_of() {
  static const Op& op = define_elementwise<Functor>({.name = detail::concat("user_", typeid(Functor).name())});
  return op;
}

/// Of an elementwise function of x.
Tensor derivative(Tensor y, const Tensor& x, int order) {
  for (int i = 0; i < order; ++i) y = grad(sum(y), {x}, {.create_graph = true})[0];
  return y;
}

KILN_DEVICE_SUITE(DerivedGradient);

TEST_P(DerivedGradient, HasEveryOrder) {
  const Tensor x = randn({700}, on_device(DType::f64)).requires_grad_();
  for (int order = 1; order <= (device().is_cpu() ? 7 : 4); ++order) {
    const Tensor y = apply_elementwise(op_of<SineOfProduct>(), {x, 1.5});
    EXPECT_TRUE(is_close(derivative(y, x, order), std::pow(1.5, order) * sin(1.5 * x + order * M_PI / 2), 1e-12));
  }
  const Tensor wanted = derivative(x / sqrt(1 + x * x), x, 4);
  EXPECT_TRUE(is_close(derivative(op_of<Isru>()({x}), x, 4), wanted, 1e-11));
}

TEST_P(DerivedGradient, AgreesWithDifferences) {
  const auto check = [](const Op& op, const TensorList& inputs) {
    const auto function = [&](const TensorList& in) { return op(in); };
    EXPECT_TRUE(gradcheck(function, inputs, {.fast_mode = device().is_cuda()})) << op.name();
    if (device().is_cuda()) return;  // each derivative is one more kernel to compile
    EXPECT_TRUE(gradgradcheck(function, inputs)) << op.name();
  };
  const auto between = [](double low, double high, const Shape& shape) {
    return (rand(shape, on_device(DType::f64)) * (high - low) + low).requires_grad_();
  };
  check(op_of<Branches>(), {between(-2, 2, {4, 8}), between(0.5, 1, {8})});
  check(op_of<Loops>(), {between(-2.5, 2.5, {40}), between(0, 7, {40}).detach()});
  check(op_of<OwnMaths>(), {between(0.2, 0.8, {12}), between(0.2, 0.8, {12})});
  check(op_of<StandardMaths>(), {between(0.2, 0.8, {12}), between(0.2, 0.8, {12})});
  check(op_of<OfFour>(), {between(-1, 1, {2, 3}), between(-1, 1, {3}), between(-1, 1, {}), between(-1, 1, {2, 1})});
}

TEST_P(DerivedGradient, RunsAsOneKernelInEachDtypeAndLayout) {
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    const Tensor all = randn({300, 251}, on_device(dtype));
    for (const Tensor& view : {all, all.slice(1, 0, 3), scattered(all[0]), all[0][0], all.slice(0, 0, 0)}) {
      const Tensor x = view.detach().requires_grad_(), y = op_of<Isru>()({x}), upstream = randn_like(y);
      const Tensor wide = view.to(DType::f64), wanted = upstream * pow(1 + wide * wide, -1.5);
      const KernelLog log;
      const Tensor found = grad(y, {x}, {.grad_outputs = {upstream}})[0];
      EXPECT_EQ(log.entries().size(), view.numel() > 0 ? 1U : 0U);
      EXPECT_TRUE(is_close(found, wanted)) << dtype << view.shape();
    }
  }
}

TEST_P(DerivedGradient, IgnoresTheBranchThatIsNotTaken) {
  const auto slopes = [](const Op& op, const std::vector<double>& values, int order) {
    const Tensor x = floats(values).requires_grad_();
    return derivative(op({x}), x, order);
  };
  EXPECT_TRUE(has_values(slopes(op_of<SafeRoot>(), {-1, 0, 4}, 1), {0, 0, 0.25}));
  EXPECT_TRUE(has_values(slopes(op_of<SafeRoot>(), {-1, 0, 4}, 2), {0, 0, -1.0 / 32}));
  EXPECT_TRUE(has_values(slopes(op_of<RootOfClamped>(), {-1, 4}, 2), {0, -1.0 / 32}));
  EXPECT_TRUE(has_values(slopes(op_of<Swish>(), {-1000, -88, 0, 1000}, 2), {0, 0, 0.5, 0}));
  EXPECT_TRUE(has_values(slopes(op_of<Softplus>(), {-1000, 0, 1000}, 1), {0, 0.5, 1}));

  const Tensor x = floats({0, 0, 0, 2}).requires_grad_(), y = floats({0, 1, 2, 0}).requires_grad_();
  const TensorList first = grad(sum(op_of<Power>()({x, y})), {x, y}, {.create_graph = true});
  EXPECT_TRUE(has_values(first[0], {0, 1, 0, 0}));
  EXPECT_TRUE(has_values(first[1], {0, 0, 0, std::log(2)}));
  EXPECT_TRUE(has_values(derivative(first[0], y, 1)[3], {0.5}));
}

TEST_P(DerivedGradient, FusesAndFollowsItsNumbersInACompiledStep) {
  double rate = 1;
  auto step = compile([&](const Tensor& given) {
    const Tensor x = given.detach().requires_grad_();
    return derivative(apply_elementwise(op_of<SineOfProduct>(), {x, rate}), x, 2).detach() + 1;
  });
  const Tensor x = randn({1500}, on_device());
  for (const double next : {1.0, 1.25, 1.5, 1.75}) {
    rate = next;
    EXPECT_TRUE(is_close(step(x), 1 - rate * rate * sin(rate * x), 1e-5));
  }
  EXPECT_EQ(step.stats().calls, 1) << step.explain();
}

TEST(DerivedGradientErrors, NameTheOpAndWhatStoodInTheWay) {
  const auto fails = [](const Op& op, std::string_view reason) {
    const Tensor y = op({ones({2}).requires_grad_()});
    return fails_with([&] { sum(y).backward(); }, {op.name(), "has no backward rule", "from its functor", reason});
  };
  EXPECT_TRUE(fails(op_of<UsesConstant>(), "`rate_in_file` is not a variable"));
  EXPECT_TRUE(fails(op_of<UsesFunction>(), "`sigmoid` is not"));
  EXPECT_TRUE(fails(op_of<UsesBits>(), "`&` works on the bits"));
  EXPECT_TRUE(fails(op_of<UsesLambda>(), "a lambda"));
  EXPECT_TRUE(fails(op_of<Halves>(), "at `while (x > 1) x /= 2`"));
  EXPECT_TRUE(fails(op_of<LooksUp>(), "an index depends on the operands"));
}

TEST(DerivedGradientThreads, MakeTheSameOpAtOnce) {
  const Op& op = define_elementwise<Isru>({.name = "user_isru_in_threads"});
  const auto differentiate = [&] {
    const Tensor x = zeros({3}).requires_grad_();
    EXPECT_TRUE(has_values(derivative(op({x}), x, 3), {-3, -3, -3}));
  };
  const std::jthread first(differentiate), second(differentiate);
}

class DerivedSource : public WithNvrtc {};

TEST_F(DerivedSource, CompilesForAGpu) {
  auto step = compile([](const Tensor& given) {
    const Tensor x = given.detach().requires_grad_();
    const Tensor y = op_of<OwnMaths>()({x, x}) + op_of<StandardMaths>()({x, x}) + op_of<Loops>()({x, x});
    return grad(sum(y), {x})[0];
  });
  KernelCompiler compiler({90});
  step(rand({64}));
  EXPECT_GT(compiler.count, 0);
}

}  // namespace
}  // namespace derived_ops
}  // namespace kiln::test
