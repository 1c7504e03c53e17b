#include <unistd.h>

#include <cstdio>

#include "support/support.h"

namespace kiln::test {
namespace {

using Names = std::vector<std::string>;

struct Block : nn::Module {
  nn::Linear& inner = add_module("inner", nn::Linear(3, 3, {.bias = false}));
  Tensor& scale = add_parameter("scale", ones({3}));
  Tensor& seen = add_buffer("seen", zeros({}, {DType::i64}));
  Tensor& shift = add_buffer("shift", rand({3}));

  Tensor operator()(const Tensor& x) const { return inner(x) * scale + shift; }
};

struct Net : nn::Module {
  Block& block = add_module("block", Block());
  nn::Dropout& drop = add_module("drop", nn::Dropout(1));
  nn::Linear& head = add_module("head", nn::Linear(3, 3));

  Tensor operator()(const Tensor& x) const { return head(block(x)); }
};

Names parameter_names(const nn::Module& module) {
  Names names;
  for (const auto& [name, tensor] : module.named_parameters()) names.push_back(name);
  return names;
}

StateDict copy_of(StateDict state) {
  for (auto& entry : state) entry.second = entry.second.clone();
  return state;
}

void expect_state(const nn::Module& module, const StateDict& wanted) {
  for (const auto& [name, tensor] : module.state_dict()) EXPECT_TRUE(has_same_bits(tensor, wanted.at(name))) << name;
}

KILN_DEVICE_SUITE(Modules);

TEST(Module, ListsItsOwnParametersBeforeItsChildrens) {
  const Net net;
  EXPECT_EQ(parameter_names(net), (Names{"block.scale", "block.inner.weight", "head.weight", "head.bias"}));
  EXPECT_TRUE(net.parameters()[2].is_same(net.head.weight));
  Names keys;
  for (const auto& [name, tensor] : net.state_dict()) {
    keys.push_back(name);
    EXPECT_FALSE(tensor.requires_grad());
  }
  EXPECT_EQ(keys,
            (Names{"block.inner.weight", "block.scale", "block.seen", "block.shift", "head.bias", "head.weight"}));
}

TEST(Module, StaysValidWhenMoved) {
  auto first = std::make_unique<Net>();
  const Tensor x = randn({2, 3}), before = (*first)(x);
  Net moved = std::move(*first);
  first.reset();
  EXPECT_TRUE(has_same_bits(moved(x), before));
  EXPECT_TRUE(moved.parameters()[0].is_same(moved.block.scale));
  moved.eval();
  EXPECT_FALSE(moved.block.inner.is_training());
}

TEST(Module, AnAssignedChildKeepsItsPlace) {
  nn::Module root;
  nn::Sequential& body = root.add_module("body", nn::Sequential());
  body = nn::Sequential(nn::ReLU(), nn::Linear(2, 2));
  EXPECT_EQ(body.at(1).path(), "body.1");
  EXPECT_EQ(parameter_names(root), (Names{"body.1.weight", "body.1.bias"}));
}

TEST(Module, RefusesBadRegistrations) {
  Block block;
  EXPECT_TRUE(fails_with([&] { block.add_buffer("inner", ones({1})); }, {"add_buffer", "\"inner\" is taken"}));
  EXPECT_TRUE(fails_with([&] { block.add_module("scale", nn::ReLU()); }, {"add_module", "\"scale\" is taken"}));
  EXPECT_TRUE(fails_with([&] { block.add_parameter("a.b", ones({1})); }, {"dot", "a.b"}));
  EXPECT_TRUE(fails_with([&] { block.add_parameter("", ones({1})); }, {"empty"}));
  EXPECT_TRUE(fails_with([&] { block.add_parameter("n", arange(3)); }, {"n must be floating", "i64"}));
  EXPECT_TRUE(fails_with([&] { block.add_parameter("twice", block.scale * 2); }, {"twice", "detach"}));
  EXPECT_TRUE(fails_with([&] { block.add_buffer("b", block.scale); }, {"requires a gradient"}));
  EXPECT_TRUE(fails_with([&] { block.to(DType::i32); }, {"floating", "i32"}));
  EXPECT_EQ(block.state_dict().size(), 4);
}

TEST(Module, ErrorsNameTheLayer) {
  const Net net;
  EXPECT_TRUE(fails_with([&] { net(ones({2, 5})); }, {"linear (in block.inner): ", "[2, 5]"}));
  EXPECT_TRUE(fails_with([&] { net.head(ones({2, 5})); }, {"linear (in head): "}));
  EXPECT_TRUE(fails_with([] { nn::Linear(3, 3)(ones({2, 5})); }, {"linear: "}));
}

TEST(Module, FreezesAndDropsGradients) {
  Net net;
  net.block.requires_grad_(false);
  sum(net(ones({2, 3}))).backward();
  EXPECT_FALSE(net.block.inner.weight.grad().defined());
  EXPECT_TRUE(has_values(net.head.bias.grad(), {2, 2, 2}));
  net.zero_grad();
  EXPECT_FALSE(net.head.bias.grad().defined());
  net.requires_grad_();
  EXPECT_TRUE(net.block.scale.requires_grad());
  EXPECT_FALSE(net.block.shift.requires_grad());
}

TEST_P(Modules, MovingKeepsIdentityGradientsAndFreezing) {
  Net net;
  net.block.scale.requires_grad_(false);
  sum(net(ones({2, 3}))).backward();
  const Tensor bias = net.head.bias;
  const std::vector<double> values = bias.to_vector<double>();
  net.to(device());
  net.to(DType::f64);

  EXPECT_TRUE(bias.is_same(net.head.bias));
  EXPECT_TRUE(bias.requires_grad() && bias.is_leaf());
  EXPECT_FALSE(net.block.scale.requires_grad());
  EXPECT_TRUE(has_values(bias, values));
  for (const Tensor& tensor : {bias, bias.grad(), net.block.shift}) {
    EXPECT_EQ(tensor.dtype(), DType::f64);
    EXPECT_EQ(tensor.device(), device());
  }
  EXPECT_EQ(net.block.seen.dtype(), DType::i64);
  sum(net(ones({2, 3}, on_device(DType::f64)))).backward();
  EXPECT_TRUE(has_values(bias.grad(), {4, 4, 4}));
}

TEST_P(Modules, LoadsFromAnyDeviceDtypeAndStrides) {
  Net source, net;
  net.to(device());
  StateDict state = source.state_dict();
  state["head.weight"] = scattered(state["head.weight"].to(DType::f64));
  net.load_state_dict(state);
  expect_state(net, source.state_dict());
  EXPECT_EQ(net.head.weight.device(), device());
}

TEST_P(Modules, LoadsItsOwnTensorsUnderOtherNames) {
  Net net;
  net.to(device());
  StateDict state = net.state_dict();
  std::swap(state["head.weight"], state["block.inner.weight"]);
  const StateDict wanted = copy_of(state);
  net.load_state_dict(state);
  expect_state(net, wanted);
}

TEST_P(Modules, AFailedLoadListsEveryFaultAndChangesNothing) {
  Net net;
  net.to(device());
  const StateDict before = copy_of(net.state_dict());
  StateDict state = Net().state_dict();
  state.erase("block.scale");
  state["block.seen"] = {};
  state["tail.weight"] = ones({1});
  state["head.bias"] = ones({1});
  EXPECT_TRUE(fails_with([&] { net.load_state_dict(state); },
                         {"load_state_dict", "missing: block.scale, block.seen", "unexpected: tail.weight",
                          "misshapen: head.bias is [1] but must be [3]"}));
  expect_state(net, before);
}

TEST_P(Modules, ATiedWeightIsSteppedOnceAndStaysTied) {
  Net net, restored;
  for (Net* each : {&net, &restored}) {
    each->head.weight = each->block.inner.weight;
    each->to(device());
  }
  EXPECT_EQ(parameter_names(net), (Names{"block.scale", "block.inner.weight", "head.bias"}));

  const Tensor before = net.head.weight.detach().clone();
  optim::SGD optimizer({net.head.weight, net.block.inner.weight}, {.lr = 0.5});
  (sum(net.head.weight) + 2 * sum(net.block.inner.weight)).backward();
  optimizer.step();
  EXPECT_TRUE(is_close(net.head.weight, before - 1.5));

  const std::string path = ::testing::TempDir() + "kiln_tied_" + std::to_string(getpid()) + ".safetensors";
  io::save(path, net.state_dict());
  restored.load_state_dict(io::load(path));
  EXPECT_EQ(std::remove(path.c_str()), 0);
  EXPECT_TRUE(restored.head.weight.is_same(restored.block.inner.weight));
  expect_state(restored, net.state_dict());
}

TEST_P(Modules, TrainingModePicksACompiledStepsPlan) {
  Net net;
  auto step = compile([&](const Tensor& x) { return net.drop(x) + 1; });
  for (int round = 0; round < 2; ++round) {
    net.train();
    EXPECT_TRUE(has_values(step(floats({5})), {1}));
    net.eval();
    EXPECT_TRUE(has_values(step(floats({5})), {6}));
  }
  EXPECT_EQ(step.stats().traces, 2);
}

TEST_P(Modules, AFixedStepCannotChangeWhatPicksItsPlan) {
  Net net;
  const auto compiled = [](const std::function<void()>& action) {
    return [=] { compile([&](const Tensor& /*x*/) { action(); }, {.fixed = true})(floats({1})); };
  };
  EXPECT_TRUE(fails_with(compiled([&] { net.eval(); }), {"Module::eval"}));
  EXPECT_TRUE(fails_with(compiled([&] { net.to(DType::f64); }), {"Module::to"}));
  EXPECT_TRUE(net.is_training());
}

}  // namespace
}  // namespace kiln::test
