// In a checkpoint, an optimizer's state follows its parameters by name.
#include <kiln/kernel/require.h>

#include <algorithm>
#include <map>
#include <random>

#include "io/files.h"
#include "support/support.h"

namespace kiln::test {
namespace {

/// Parameters of one shape, each named by a letter.
struct Letters : nn::Module {
  explicit Letters(const std::string& letters, Device device = {}) {
    for (const char letter : letters) at[letter] = add_parameter({letter}, zeros({1}, {.device = device}));
  }

  TensorList pick(const std::string& letters) const {
    TensorList picked;
    for (const char letter : letters) picked.push_back(at.at(letter));
    return picked;
  }

  /// A gradient that tells each from the others.
  void set_gradients() const {
    for (const auto& [letter, weight] : at) weight.set_grad(full_like(weight, letter - 'a' + 1));
  }

  std::map<char, Tensor> at;
};

const optim::SGDOptions with_momentum = {.lr = 1, .momentum = 0.5};

KILN_DEVICE_SUITE(OptimizerNames);

TEST_P(OptimizerNames, ARunResumesInAnyOrderOfParametersAndGroups) {
  const Folder folder;
  for (int seed = 0; seed < case_count(12, 200); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto shuffled = [&](auto list) {
      std::shuffle(list.begin(), list.end(), random);
      return list;
    };
    // Two models, a tensor of its own, and two optimizers that both reach across the models.
    const auto run = [&](bool resumes) {
      Letters first(shuffled(std::string("abcd")), device()), second(shuffled(std::string("efg")), device());
      const Letters loose("h", device());
      optim::Adam adam(shuffled(std::vector<optim::AdamGroup>{
          {.params = shuffled(TensorList{first.at['a'], second.at['e'], loose.at.at('h')}), .lr = 0.5},
          {.params = shuffled(first.pick("bc")), .lr = 0.25},
          {.params = second.pick("f"), .lr = 2}}));
      optim::SGD sgd(shuffled(TensorList{first.at['d'], second.at['g']}), with_momentum);
      optim::Scheduler scheduler(adam, optim::cosine(8));
      const Checkpoint checkpoint(
          first,
          shuffled(std::vector<Checkpoint::Part>{
              {"adam", adam}, {"sgd", sgd}, {"scheduler", scheduler}, {"second", second}, {"h", loose.at.at('h')}}));
      const auto train = [&](int steps) {
        for (int i = 0; i < steps; ++i) {
          for (const Letters* model : std::array<const Letters*, 3>{&first, &second, &loose}) model->set_gradients();
          adam.step();
          sgd.step();
          scheduler.step();
        }
      };
      if (!resumes) train(seed % 3);
      resumes ? checkpoint.load(folder / "run") : checkpoint.save(folder / "run");
      train(2);
      return cat({cat(first.pick("abcd")), cat(second.pick("efg")), loose.at.at('h')}).detach();
    };
    const Tensor wanted = run(false);
    EXPECT_TRUE(has_same_bits(run(true), wanted));
  }
}

TEST(OptimizerName, ATiedParameterIsFoundUnderAnyOfItsNames) {
  const Folder folder;
  Letters saved("ab");
  optim::SGD first(saved.pick("b"), with_momentum);
  first.parameters()[0].set_grad(ones({1}));
  first.step();
  saved.at['a'].detach().fill_(-1);
  Checkpoint(saved, {{"sgd", first}}).save(folder / "run");

  nn::Module tied;
  const Tensor weight = tied.add_parameter("b", zeros({1}));
  tied.add_parameter("a", weight);
  optim::SGD second(tied.parameters(), with_momentum);
  Checkpoint(tied, {{"sgd", second}}).load(folder / "run");
  EXPECT_TRUE(has_values(second.state_dict().at("state.0.momentum_buffer"), {1}));
}

TEST(OptimizerName, ThoseWithNoNameKeepTheirOrderAmongThemselves) {
  const Folder folder;
  Letters model("ab"), outside("cd");
  optim::SGD first({model.at['a'], outside.at['c'], outside.at['d'], model.at['b']}, with_momentum);
  optim::SGD second({outside.at['c'], model.at['b'], model.at['a'], outside.at['d']}, with_momentum);
  model.set_gradients();
  outside.set_gradients();
  first.step();
  Checkpoint(model, {{"sgd", first}}).save(folder / "run");
  Checkpoint(model, {{"sgd", second}}).load(folder / "run");
  TensorList momenta;
  for (int i = 0; i < 4; ++i)
    momenta.push_back(second.state_dict().at(detail::concat("state.", i, ".momentum_buffer")));
  EXPECT_TRUE(has_values(cat(momenta), {3, 2, 1, 4}));
}

TEST(OptimizerName, OtherParametersOrGroupsLoadOnlyWhereNothingIsLost) {
  const Folder folder;
  Letters model("abcd");
  const auto make = [&](const std::string& one, const std::string& other, double lr) {
    return optim::SGD({{.params = model.pick(one)}, {.params = model.pick(other), .lr = lr}}, with_momentum);
  };
  const auto save = [&](double lr) {
    optim::SGD optimizer = make("ab", "cd", lr);
    for (const Tensor& weight : model.pick("abc")) weight.set_grad(ones({1}));
    optimizer.step();
    Checkpoint(model, {{"sgd", optimizer}}).save(folder / "run");
  };
  const auto load = [&](const std::string& one, const std::string& other) {
    optim::SGD optimizer = make(one, other, 7);
    Checkpoint(model, {{"sgd", optimizer}}).load(folder / "run");
    return optimizer.lrs();
  };
  save(2);
  EXPECT_EQ(load("c", "ba"), (std::vector<double>{2, 1}));  // d was never stepped
  EXPECT_TRUE(fails_with([&] { load("a", "cd"); }, {"unexpected: __kiln__.sgd.state.b.momentum_buffer"}));
  EXPECT_TRUE(fails_with([&] { load("a", "bcd"); }, {"state.c.group", "state.b", "another rate"}));
  save(1);
  EXPECT_EQ(load("a", "bcd"), (std::vector<double>{1, 1}));
}

}  // namespace
}  // namespace kiln::test
