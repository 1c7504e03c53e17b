#include <cmath>
#include <random>

#include "support/support.h"

namespace kiln::test {
namespace {

/// One element's history, updated by the formulas of PyTorch's manual.
struct Reference {
  double value, first = 0, second = 0;
  int steps = 0;

  void step(double gradient, const optim::SGDOptions& options) {
    gradient += options.weight_decay * value;
    if (options.momentum != 0) {
      first = steps++ == 0 ? gradient : options.momentum * first + (1 - options.dampening) * gradient;
      gradient = options.nesterov ? gradient + options.momentum * first : first;
    }
    value -= options.lr * gradient;
  }

  void step(double gradient, const optim::AdamOptions& options) {
    step(gradient + options.weight_decay * value, optim::AdamWOptions{options.lr, options.betas, options.eps, 0});
  }

  void step(double gradient, const optim::AdamWOptions& options) {
    const auto [beta1, beta2] = options.betas;
    ++steps;
    value -= options.lr * options.weight_decay * value;
    first = beta1 * first + (1 - beta1) * gradient;
    second = beta2 * second + (1 - beta2) * gradient * gradient;
    value -= options.lr * first / (1 - std::pow(beta1, steps)) /
             (std::sqrt(second / (1 - std::pow(beta2, steps))) + options.eps);
  }
};

/// Steps the parameters with random gradients, of which some are absent, strided or broadcast, at a falling rate.
template <class Optimizer, class Options>
void expect_reference_steps(const TensorList& parameters, Options options, std::mt19937& random) {
  std::vector<std::vector<Reference>> references(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    for (const double value : parameters[i].to_vector<double>()) references[i].push_back({value});
  }
  Optimizer optimizer(parameters, options);
  for (int step = 0; step < 4; ++step) {
    optimizer.zero_grad();
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Tensor& parameter = parameters[i];
      const auto kind = random() % 5;
      if (kind == 0) continue;
      const Tensor gradient = randn(kind == 1 ? Shape{} : parameter.shape(), parameter.options());
      parameter.set_grad(kind == 2 ? scattered(gradient) : gradient.expand(parameter.shape()));
      const std::vector<double> values = parameter.grad().to_vector<double>();
      for (size_t j = 0; j < values.size(); ++j) references[i][j].step(values[j], options);
    }
    optimizer.step();
    optimizer.set_lr(options.lr *= 0.75);
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    std::vector<double> wanted;
    for (const Reference& reference : references[i]) wanted.push_back(reference.value);
    ASSERT_TRUE(has_values(parameters[i], wanted, 2 * tolerance_of(parameters[i].dtype()))) << "parameter " << i;
  }
}

/// Of mixed dtypes and sizes; some start off a 16-byte boundary, and some have gaps.
TensorList random_parameters(Device device, std::mt19937& random) {
  const Shape shapes[] = {{}, {0, 3}, {1}, {7, 5}, {1024}, {3, 683}, {2, 9, 301}};
  TensorList parameters;
  for (auto count = 1 + random() % 6; count > 0; --count) {
    const Shape& shape = shapes[random() % std::size(shapes)];
    const DType dtype = std::array{DType::f64, DType::f32, DType::f32, DType::f16, DType::bf16}[random() % 5];
    const auto offset = static_cast<int64_t>(random() % 2);
    const Tensor values = randn({shape.numel() + offset}, {dtype, device}).slice(0, offset).view(shape);
    parameters.push_back((random() % 5 == 0 ? scattered(values) : values).detach().requires_grad_());
  }
  return parameters;
}

/// Minimises the sum of squares of `weight` times its argument.
std::function<void(const Tensor&)> step_of(optim::Optimizer& optimizer, const Tensor& weight) {
  return [&optimizer, weight](const Tensor& x) {
    optimizer.zero_grad();
    sum(weight * weight * x).backward();
    optimizer.step();
  };
}

KILN_DEVICE_SUITE(Optimizers);

TEST_P(Optimizers, GivePyTorchsNumbersByDefault) {
  const Tensor a = floats({1, -2}, {2}, DType::f64).requires_grad_(), b = a.detach().clone().requires_grad_();
  optim::AdamW adamw({a});
  optim::SGD sgd({b}, {.momentum = 0.9, .dampening = 0.25, .weight_decay = 0.1});
  for (int i = 0; i < 3; ++i) {
    step_of(adamw, a)(floats({1, 3}));
    step_of(sgd, b)(floats({1, 3}));
  }
  EXPECT_TRUE(has_values(a, {0.9969701273303954, -1.9969400794524141}));
  EXPECT_TRUE(has_values(b, {0.9897565439156876, -1.940656702896375}));
}

TEST_P(Optimizers, AdamAddsItsDecayToTheGradientAsPyTorchDoes) {
  const Tensor weight = floats({1, -2}, {2}, DType::f64).requires_grad_();
  optim::Adam adam({weight}, {.lr = 0.1, .eps = 0.5, .weight_decay = 0.5});
  for (int i = 0; i < 3; ++i) step_of(adam, weight)(floats({1, 3}));
  EXPECT_TRUE(has_values(weight, {0.7527892427822765, -1.7119463532328023}));
}

TEST_P(Optimizers, AGroupStepsAsAnOptimizerWithItsOptionsWould) {
  TensorList grouped, apart;
  for (int i = 0; i < 4; ++i) {
    grouped.push_back(randn({5}, on_device()).requires_grad_());
    apart.push_back(grouped.back().detach().clone().requires_grad_());
  }
  optim::AdamW adamw({{.params = {grouped[0]}}, {.params = {grouped[1]}, .betas = {{0.5, 0.75}}, .weight_decay = 0}},
                     {.lr = 0.1, .weight_decay = 0.5});
  optim::SGD sgd({{.params = {grouped[2]}, .lr = 0.25, .momentum = 0}, {.params = {}}, {.params = {grouped[3]}}},
                 {.lr = 0.1, .momentum = 0.9});
  optim::AdamW a({apart[0]}, {.lr = 0.1, .weight_decay = 0.5});
  optim::AdamW b({{.params = {apart[1]}}}, {.lr = 0.1, .betas = {0.5, 0.75}, .weight_decay = 0});
  optim::SGD c({apart[2]}, {.lr = 0.25}), d({apart[3]}, {.lr = 0.1, .momentum = 0.9});
  for (int step = 0; step < 3; ++step) {
    for (size_t i = 0; i < grouped.size(); ++i) {
      grouped[i].set_grad(randn({5}, on_device()));
      apart[i].set_grad(grouped[i].grad());
    }
    for (optim::Optimizer* each : std::array<optim::Optimizer*, 6>{&adamw, &sgd, &a, &b, &c, &d}) each->step();
    adamw.set_lrs({0.1, 0.01});
    b.set_lr(0.01);
  }
  for (size_t i = 0; i < grouped.size(); ++i) EXPECT_TRUE(has_same_bits(grouped[i], apart[i])) << "parameter " << i;
  EXPECT_EQ(sgd.lr(2), 0.1);
  EXPECT_FALSE(sgd.state_dict().contains("state.0.momentum_buffer"));
  EXPECT_TRUE(sgd.state_dict().contains("state.1.momentum_buffer"));
}

TEST_P(Optimizers, ACompiledStepSeesFreezingAndAddedGroups) {
  const Tensor a = floats({0}).requires_grad_(), b = floats({0}).requires_grad_();
  optim::SGD optimizer({a}, {.lr = 1, .weight_decay = 0.5});
  auto step = compile([&] {
    optimizer.zero_grad();
    sum(a + b).backward();
    optimizer.step();
  });
  step();
  step();
  optimizer.add_param_group({.params = {b}, .lr = 2, .weight_decay = 0});
  step();
  EXPECT_TRUE(has_values(a, {-1.75}));
  EXPECT_TRUE(has_values(b, {-2}));
  a.requires_grad_(false);
  optimizer.set_lrs({1, 3});
  step();
  EXPECT_TRUE(has_values(a, {-1.75}));
  EXPECT_TRUE(has_values(b, {-5}));
  a.requires_grad_();
  step();
  EXPECT_TRUE(has_values(a, {-1.875}));
}

TEST_P(Optimizers, TakeAnyDenseLayoutWithNoCopy) {
  for (const Shape& order : {Shape{0, 3, 1, 2}, Shape{3, 2, 1, 0}}) {
    const Tensor weight = randn({4, 3, 2, 5}, on_device()).permute(order).detach().requires_grad_();
    const Tensor plain = weight.detach().clone().requires_grad_(), x = randn(weight.shape(), on_device());
    optim::AdamW optimizer({weight}, {.lr = 0.1}), reference({plain}, {.lr = 0.1});
    for (int i = 0; i < 2; ++i) {
      step_of(optimizer, weight)(x);
      step_of(reference, plain)(x);
    }
    optimizer.load_state_dict(reference.state_dict());
    const KernelLog log;
    clip_grad_norm_({weight}, 1000);
    optimizer.step();
    EXPECT_EQ(log.entries().size(), 3) << "only the norm, the clip and the update should run";
    reference.step();
    EXPECT_TRUE(is_close(weight, plain, 1e-6));
    EXPECT_EQ(optimizer.state_dict().at("state.0.exp_avg").strides(), weight.strides());
  }
}

TEST_P(Optimizers, FollowPlainLoops) {
  for (int seed = 0; seed < case_count(20, 1000); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto either = [&](double a, double b) { return random() % 2 == 0 ? a : b; };
    optim::SGDOptions sgd{0.1, either(0, 0.9), either(0, 0.3), either(0, 0.2)};
    sgd.nesterov = sgd.momentum > 0 && sgd.dampening == 0 && seed % 2 == 0;
    expect_reference_steps<optim::SGD>(random_parameters(device(), random), sgd, random);
    const optim::AdamWOptions adamw{0.1, {either(0.9, 0), either(0.99999, 0.5)}, either(1e-8, 0.1), either(0, 0.3)};
    expect_reference_steps<optim::AdamW>(random_parameters(device(), random), adamw, random);
    const optim::AdamOptions adam{0.1, adamw.betas, 0.1, adamw.weight_decay};
    expect_reference_steps<optim::Adam>(random_parameters(device(), random), adam, random);
  }
}

TEST_P(Optimizers, HandleManyParametersAndLargeOnes) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (const int count : {1, 60, 600}) {
    TensorList parameters;
    for (int i = 0; i < count; ++i)
      parameters.push_back(randn({i == 0 ? 150001 : i % 9}, on_device()).requires_grad_());
    const KernelLog log;
    expect_reference_steps<optim::AdamW>(parameters, optim::AdamWOptions{.lr = 0.1}, random);
    EXPECT_LE(log.count("adam"), 4);
  }
}

TEST_P(Optimizers, CountOnlyTheStepsThatHadAGradient) {
  const Tensor used = ones({2000000}, on_device(DType::bf16)).requires_grad_(), rare = floats({1}).requires_grad_();
  optim::AdamW optimizer({used, floats({1}).requires_grad_(), rare});
  used.set_grad(ones_like(used));
  for (int i = 0; i < 3; ++i) {
    rare.set_grad(i == 1 ? floats({1}) : Tensor());
    optimizer.step();
  }
  const StateDict state = optimizer.state_dict();
  EXPECT_EQ(state.at("state.0.step").item<int64_t>(), 3);
  EXPECT_EQ(state.at("state.0.exp_avg_sq").dtype(), DType::f32);
  EXPECT_FALSE(state.contains("state.1.step"));
  EXPECT_EQ(state.at("state.2.step").item<int64_t>(), 1);
  EXPECT_TRUE(has_values(state.at("state.2.exp_avg"), {0.1}));
}

TEST_P(Optimizers, StateFollowsAModuleThatMoves) {
  nn::Linear moved(3, 1), still(3, 1);
  still.load_state_dict(moved.state_dict());
  optim::AdamW follower(moved.parameters(), {.lr = 0.1}), reference(still.parameters(), {.lr = 0.1});
  auto step = compile(step_of(follower, moved.weight));
  for (int i = 0; i < 4; ++i) {
    if (i == 1) moved.to(device());
    if (i == 2) moved.to(DType::f64);
    step(full({}, i + 1, moved.weight.options()));
    step_of(reference, still.weight)(full({}, i + 1.0));
  }
  EXPECT_TRUE(is_close(moved.weight, still.weight, 1e-5));
  EXPECT_EQ(follower.state_dict().at("state.0.exp_avg").device(), device());
}

TEST_P(Optimizers, ACompiledStepSeesTheRateTheCountAndLoadedState) {
  const Tensor x = floats({1, 3}), a = floats({1, -2}).requires_grad_(), b = floats({1, -2}).requires_grad_();
  optim::AdamW eager({a}), traced({b});
  const StateDict fresh = traced.state_dict();
  auto step = compile(step_of(traced, b));
  const auto expect_alike = [&](int steps) {
    for (int i = 0; i < steps; ++i) {
      step_of(eager, a)(x);
      step(x);
    }
    EXPECT_TRUE(is_close(b, a, 1e-6));
  };
  expect_alike(3);
  const int traces = step.stats().traces;

  eager.set_lr(0.25);
  traced.set_lr(0.25);
  expect_alike(2);
  traced.load_state_dict(fresh);
  EXPECT_EQ(traced.lr(), 1e-3);
  eager = optim::AdamW({a});
  expect_alike(2);
  traced.load_state_dict(eager.state_dict());
  expect_alike(2);
  EXPECT_EQ(step.stats().traces, traces);
  EXPECT_TRUE(
      fails_with([&] { compile([&](const Tensor& /*x*/) { traced.set_lr(1); }, {.fixed = true})(x); }, {"set_lr"}));
}

TEST_P(Optimizers, ResumeBitForBit) {
  const Tensor x = floats({1, 3}), weight = floats({1, -2}).requires_grad_();
  optim::SGD first({weight}, {.lr = 0.1, .momentum = 0.9, .dampening = 0.5});
  for (int i = 0; i < 2; ++i) step_of(first, weight)(x);

  const Tensor copy = weight.detach().clone().requires_grad_();
  optim::SGD second({copy}, {.momentum = 0.9, .dampening = 0.5});
  second.load_state_dict(first.state_dict());
  for (int i = 0; i < 2; ++i) {
    step_of(first, weight)(x);
    step_of(second, copy)(x);
  }
  EXPECT_TRUE(has_same_bits(copy, weight));
}

TEST_P(Optimizers, AFailedLoadChangesNothing) {
  const Tensor weight = floats({1, -2}).requires_grad_();
  optim::AdamW optimizer({weight});
  step_of(optimizer, weight)(floats({1, 1}));
  const auto load_with = [&](const StateDict& changes) {
    StateDict state = optimizer.state_dict();
    state["state.0.exp_avg"] = ones({2});
    for (const auto& [name, tensor] : changes) state[name] = tensor;
    return [&optimizer, state] { optimizer.load_state_dict(state); };
  };
  EXPECT_TRUE(
      fails_with(load_with({{"state.0.step", {}}, {"state.1.step", ones({})}, {"state.0.exp_avg_sq", ones({3})}}),
                 {"missing: state.0.step", "unexpected: state.1.step", "state.0.exp_avg_sq is [3]"}));
  EXPECT_TRUE(fails_with(load_with({{"param_groups.0.lr", full({}, -1.0)}}), {"lr", "-1"}));
  EXPECT_TRUE(fails_with(load_with({{"state.0.step", full({}, -4)}}), {"state.0.step", "-4"}));
  EXPECT_EQ(optimizer.lr(), 1e-3);
  EXPECT_TRUE(has_values(optimizer.state_dict().at("state.0.exp_avg"), {0.2, -0.4}));
}

TEST_P(Optimizers, AStepBeforeBackwardIsCaught) {
  const Tensor weight = floats({1, -2}).requires_grad_(), loss = sum(weight * weight);
  weight.set_grad(ones_like(weight));
  optim::SGD({weight}).step();
  EXPECT_TRUE(fails_with([&] { loss.backward(); }, {"mul"}));
}

TEST(Optimizer, RefusesBadOptionsAndParameters) {
  const TensorList list = {ones({2}).requires_grad_()};
  EXPECT_TRUE(fails_with([&] { return optim::SGD(list, {.lr = -1}); }, {"SGD", "lr", "-1"}));
  EXPECT_TRUE(fails_with([&] { return optim::SGD(list, {.momentum = -0.5}); }, {"momentum", "-0.5"}));
  EXPECT_TRUE(fails_with([&] { return optim::SGD(list, {.nesterov = true}); }, {"nesterov needs momentum"}));
  EXPECT_TRUE(fails_with([&] { return optim::AdamW(list, {.betas = {0.9, 1}}); }, {"AdamW", "betas", "[0, 1)"}));
  EXPECT_TRUE(fails_with([&] { return optim::AdamW(list, {.eps = NAN}); }, {"eps", "nan"}));
  EXPECT_TRUE(fails_with([&] { optim::AdamW(list).set_lr(INFINITY); }, {"set_lr", "inf"}));
  EXPECT_TRUE(fails_with([&] { return optim::AdamW(TensorList{}); }, {"no parameters"}));
  EXPECT_TRUE(fails_with([&] { return optim::AdamW({list[0], Tensor()}); }, {"parameter 1 is undefined"}));
  EXPECT_TRUE(fails_with([&] { return optim::AdamW({list[0] * 2}); }, {"parameter 0", "result of an op"}));
  EXPECT_TRUE(fails_with([&] { return optim::AdamW({arange(2)}); }, {"floating", "i64"}));

  optim::Adam adam(list);
  EXPECT_TRUE(fails_with([&] { adam.add_param_group({.params = list}); }, {"Adam", "0 of group 1 is in group 0"}));
  EXPECT_TRUE(fails_with([&] { adam.add_param_group({.params = {ones({1})}, .eps = -1}); }, {"eps", "-1"}));
  EXPECT_TRUE(fails_with([&] { adam.set_lrs({1, 2}); }, {"2 rates for 1 groups"}));
  EXPECT_TRUE(fails_with([&] { return adam.lr(1); }, {"no group 1"}));
}

}  // namespace
}  // namespace kiln::test
