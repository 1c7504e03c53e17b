#include <cmath>

#include "support/support.h"

namespace kiln::test {
namespace {

struct Classifier : nn::Module {
  explicit Classifier(int64_t classes = 3, double p = 0.5)
      : drop(add_module("drop", nn::Dropout(p))), head(add_module("head", nn::Linear(4, classes))) {}

  nn::Linear& first = add_module("first", nn::Linear(4, 4));
  nn::Linear& second = add_module("second", nn::Linear(4, 4));
  nn::BatchNorm1d& norm = add_module("norm", nn::BatchNorm1d(4));
  nn::Dropout& drop;
  nn::Linear& head;

  Tensor operator()(const Tensor& x) const { return head(drop(norm(second(first(x))))); }
};

KILN_DEVICE_SUITE(ModuleCopies);

TEST_P(ModuleCopies, ACloneIsAlikeAndSharesNothing) {
  Classifier net(5);
  net.second.weight = net.first.weight;
  net.to(device());
  net.to(DType::f64);
  const Tensor x = randn({6, 4}, on_device(DType::f64));
  net(x);
  net.head.requires_grad_(false);
  net.eval();
  net.first.train();

  const Classifier twin = nn::clone(net, 5);
  const Tensor before = net(x);
  for (const auto& [name, tensor] : net.state_dict()) tensor.fill_(1);
  EXPECT_TRUE(has_same_bits(twin(x), before));
  EXPECT_TRUE(twin.first.weight.is_same(twin.second.weight));
  EXPECT_TRUE(twin.first.weight.requires_grad() && !twin.head.weight.requires_grad());
  EXPECT_TRUE(twin.first.is_training() && !twin.is_training());
  EXPECT_TRUE(has_values(twin.norm.num_batches_tracked, {1}));
}

TEST(ModuleCopy, ACloneKeepsLayoutsAndNeedsTheSameBuild) {
  const auto make = [] { return nn::Sequential{nn::Conv2d(3, 2, 2), nn::ReLU()}; };
  nn::Sequential net = make();
  net.to_channels_last();
  EXPECT_EQ(nn::clone(net, make()).parameters()[0].strides(), net.parameters()[0].strides());
  EXPECT_TRUE(fails_with([&] { nn::clone(net); }, {"clone", "other members", "same build"}));
  EXPECT_TRUE(fails_with([&] { nn::clone(net, nn::Conv2d(3, 2, 2), nn::Tanh()); }, {"1 has another type"}));
  EXPECT_TRUE(fails_with([] { nn::clone(Classifier(5)); }, {"weight of head", "another shape"}));
  EXPECT_TRUE(fails_with([] { nn::clone(Classifier(3, 0.25)); }, {"drop has the options (p=0.25)", "(p=0.5)"}));
}

TEST(ModuleCopy, AReplacedHeadKeepsItsPlaceAndNeedsAnOptimizer) {
  Classifier net;
  optim::SGD old(net.parameters(), {.lr = 0.1});
  nn::replace(net.head, nn::Linear(4, 7));
  EXPECT_EQ(net.head.path(), "head");
  EXPECT_EQ(net.state_dict().at("head.weight").shape(), (Shape{7, 4}));
  sum(net(randn({2, 4}))).backward();
  EXPECT_THROW(old.step(), Error);

  const Tensor before = net.head.bias.detach().clone();
  optim::SGD(net.parameters(), {.lr = 0.5}).step();
  EXPECT_TRUE(is_close(net.head.bias, before - 1));
}

TEST(ModuleCopy, ContainersReplaceWithAnotherType) {
  nn::Sequential net{nn::Linear(2, 3), nn::Linear(3, 4)};
  EXPECT_TRUE(fails_with([&] { nn::replace(net.at(1), nn::Module()); }, {"\"1\"", "derived"}));
  EXPECT_EQ(net.replace(1, nn::Identity()).path(), "1");
  nn::replace(net.at<nn::Linear>(0), nn::Linear(2, 5));
  EXPECT_EQ(net(ones({2})).shape(), Shape{5});
  EXPECT_EQ(net.parameter_count(), 15);
  EXPECT_TRUE(fails_with([&] { net.replace(2, nn::ReLU()); }, {"no layer 2"}));

  nn::ModuleList<> list(2, [] { return nn::ReLU(); });
  const nn::Module& added = list.replace(0, nn::Linear(1, 1));
  EXPECT_EQ(&list[0], &added);
  EXPECT_EQ(list.named_parameters().at(0).name, "0.weight");
}

TEST(ModuleCopy, AnAverageOfAnotherModelIsRefusedWhole) {
  Classifier average(2);
  const Tensor before = average.first.weight.detach().clone();
  EXPECT_TRUE(
      fails_with([&] { nn::update_moving_average(average, Classifier(3), 0.5); }, {"head.weight [2, 4]", "[3, 4]"}));
  EXPECT_TRUE(fails_with([&] { nn::update_moving_average(average, average, 2); }, {"decay", "2"}));
  EXPECT_TRUE(has_same_bits(average.first.weight, before));
}

TEST_P(ModuleCopies, CheckpointTakesModulesAndFunctions) {
  Classifier net;
  net.to(device());
  const Tensor x = randn({6, 4}, on_device()).requires_grad_();
  const auto both = [](const Tensor& a, const Tensor& b) { return TensorList{sin(a * b), exp(a)}; };
  const auto gradients = [&](bool saves_memory) {
    manual_seed(1);
    const Tensor y = saves_memory ? nn::checkpoint(net, x) : net(x);
    const TensorList results = saves_memory ? nn::checkpoint(both, y, y) : both(y, y);
    return cat(grad(sum(results[0] * results[1]), {x, net.first.weight}));
  };
  EXPECT_TRUE(has_same_bits(gradients(true), gradients(false)));
  EXPECT_TRUE(has_values(net.norm.num_batches_tracked, {2}));
}

TEST(ModuleCopy, ALongChainOfCheckpointsIsFreedWithoutRecursion) {
  Tensor x = ones({3}).requires_grad_();
  for (int i = 0; i < 50000; ++i) x = nn::checkpoint([](const Tensor& y) { return sin(y); }, x);
  EXPECT_NEAR(x[0].item<double>(), std::sqrt(3.0 / 50000), 1e-4);
}

}  // namespace
}  // namespace kiln::test
