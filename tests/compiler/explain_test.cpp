#include <algorithm>
#include <sstream>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Explain);

void expect_mentions(const std::string& text, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) EXPECT_NE(text.find(part), std::string::npos) << part << " in\n" << text;
}

/// Trains for three steps, and gives all that they left. `between` runs after each.
template <class Between>
TensorList train(Device device, const Between& between) {
  manual_seed(2);
  nn::Sequential net(nn::Linear(6, 16), nn::ReLU(), nn::Dropout(0.5), nn::Linear(16, 3));
  const Tensor table = randn({9, 6}, {.device = device}), mean = zeros({6}, {.device = device}), variance = mean + 1;
  net.to(device);
  optim::AdamW optimizer(net.parameters());
  auto step = compile([&](const Tensor& x, const Tensor& y) {
    Tensor loss = cross_entropy(net(batch_norm(embedding(x, table), mean, variance, {}, {}, {.training = true})), y);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    return loss;
  });
  TensorList seen = {mean, variance};
  for (int i = 0; i < 3; ++i) {
    seen.push_back(step(randint(0, 9, {8}, {.device = device}), randint(0, 3, {8}, {.device = device})));
    between(step);
    for (const Tensor& weight : net.parameters()) seen.push_back(weight.grad().clone());
  }
  for (const StateDict& state : {net.state_dict(), optimizer.state_dict()}) {
    for (const auto& [name, tensor] : state) seen.push_back(tensor);
  }
  return seen;
}

TEST_P(Explain, ListsEachCallWithItsShapesAndOrigin) {
  train(device(), [](const auto& step) {
    const std::string text = step.explain();
    EXPECT_EQ(std::ranges::count(text, '\n'), step.stats().calls + 2) << text;
    expect_mentions(text, {device().is_cuda() ? "CUDA graph" : "list on 1 lane,", "planned memory", "lane  op",
                           "f32 [8, 16]", "module 3, backward of linear", "adam", "update"});
  });
}

TEST_P(Explain, SaysWhatWasFusedIntoEachKernel) {
  auto step = compile([](const Tensor& x) {
    Tensor y = cumsum(relu(x * 2 + 1), 0);
    for (int i = 0; i < 14; ++i) y = y * 2;
    return y;
  });
  step(floats({1, 2}));
  std::istringstream text(step.explain());
  std::vector<std::string> fused;  // for each line
  for (std::string line; std::getline(text, line);)
    fused.push_back(line.substr(std::min(line.find("; fuses"), line.size())));
  const std::string many = "; fuses mul, mul, mul, mul, mul, mul, mul, mul, mul, mul, mul, mul and 2 more";
  EXPECT_EQ(fused, (std::vector<std::string>{"", "", "; fuses mul, add, relu", "", many})) << text.str();
}

TEST_P(Explain, MeasuringChangesNothing) {
  const TensorList wanted = train(device(), [](const auto&) {});
  const TensorList actual = train(device(), [](const auto& step) {
    expect_mentions(step.explain({.measure = true}), {"us   op", "*  ", "step: ", "critical path (*): ", "floor: "});
    EXPECT_EQ(step.stats().traces, 1);
  });
  for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(has_same_bits(actual[i], wanted[i])) << "tensor " << i;
}

TEST_P(Explain, MeasuringRaisesNoVersionAndWritesNoArgument) {
  const Tensor total = floats({1}), x = floats({1}), w = floats({1}).requires_grad_();
  auto step = compile([&](const Tensor& v) {
    v += 1;
    total += v;
  });
  step(x);
  const Tensor product = sum(w * total);
  step.explain({.measure = true});
  product.backward();
  EXPECT_TRUE(has_values(w.grad(), {3}));
  EXPECT_TRUE(has_values(x, {2}));
}

TEST_P(Explain, SaysWhyItCannot) {
  Tensor offset = floats({1});
  auto step = compile([&](const Tensor& x) { return x + offset; });
  EXPECT_TRUE(fails_with([&] { step.explain(); }, {"explain", "first call"}));
  step(floats({1}));
  EXPECT_TRUE(fails_with([&] { compile([&] { step.explain(); })(); }, {"explain", "compiled step"}));
  offset = {};
  expect_mentions(step.explain(), {"1 call "});
  EXPECT_TRUE(fails_with([&] { step.explain({.measure = true}); }, {"explain", "changed"}));
}

TEST_P(Explain, TakesAStepWithNoCalls) {
  auto step = compile([](const Tensor& x) { return x; });
  step(floats({1}));
  expect_mentions(step.explain({.measure = true}), {"0 calls", "in 0 calls"});
}

}  // namespace
}  // namespace kiln::test
