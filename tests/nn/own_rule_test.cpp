// The optimizers whose rule is written in ops, and L-BFGS: in checkpoints, compiled steps and skipped ones.
#include <cmath>
#include <memory>

#include "io/files.h"
#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(OwnRules);

/// It exchanges its two states, which must not overwrite one another.
class TwoBack : public optim::Optimizer {
 public:
  explicit TwoBack(const TensorList& parameters) : Optimizer("TwoBack") { add_group(parameters, 0.1, {"new", "old"}); }

 private:
  void update(optim::Update& given) const override {
    given.parameter = given.parameter - given.lr * given.state[1] / given.step;
    given.state = {given.gradient, given.state[0]};
  }
};

struct SmallFit {
  SmallFit(int rule, Device device) {
    manual_seed(1);
    model = std::make_unique<nn::Sequential>(nn::Linear(4, 8, {.bias = false}), nn::Tanh(),
                                             nn::Linear(8, 2, {.bias = false}));
    model->to(device);
    x = randn({16, 4}).to(device);
    const TensorList weights = model->parameters();
    if (rule == 0)
      optimizer = std::make_unique<optim::RMSprop>(weights, optim::RMSpropOptions{.momentum = 0.5, .centered = true});
    if (rule == 1) optimizer = std::make_unique<optim::Muon>(weights);
    if (rule == 2) optimizer = std::make_unique<TwoBack>(weights);
    if (rule == 3) optimizer = std::make_unique<optim::LBFGS>(weights, search_options);
  }

  Tensor find_gradients() const {
    optimizer->zero_grad();
    const Tensor loss = mse_loss((*model)(x), sin(x.slice(1, 0, 2)));
    loss.backward();
    return loss.detach();
  }

  void step() const {
    if (auto* const lbfgs = dynamic_cast<optim::LBFGS*>(optimizer.get())) {
      lbfgs->step([&] { return find_gradients(); });
    } else {
      find_gradients();
      optimizer->step();
    }
  }

  static constexpr optim::LBFGSOptions search_options{
      .max_iter = 3, .history_size = 4, .line_search_fn = optim::LineSearch::strong_wolfe};
  std::unique_ptr<nn::Sequential> model;
  Tensor x;
  std::unique_ptr<optim::Optimizer> optimizer;
};

void expect_same_weights(const SmallFit& a, const SmallFit& b, double tolerance) {
  const TensorList actual = a.model->parameters(), wanted = b.model->parameters();
  for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(is_close(actual[i], wanted[i], tolerance)) << i;
}

TEST_P(OwnRules, ARuleGetsItsStateAndItsCount) {
  const Tensor weight = floats({0}).requires_grad_();
  TwoBack optimizer({weight});
  for (const double gradient : {30, 80, 1, 1}) {
    weight.set_grad(floats({gradient}));
    optimizer.step();
  }
  EXPECT_TRUE(has_values(weight, {-0.1 * 30 / 3 - 0.1 * 80 / 4}));
  EXPECT_TRUE(has_values(optimizer.state_dict().at("state.0.step"), {4}));
}

TEST_P(OwnRules, ResumeFromACheckpoint) {
  for (int rule = 0; rule < 4; ++rule) {
    SCOPED_TRACE(rule);
    const Folder folder;
    const SmallFit whole(rule, device()), resumed(rule, device());
    for (int i = 0; i < 3; ++i) whole.step();
    Checkpoint(*whole.model, {{"optimizer", *whole.optimizer}}).save(folder / "run.safetensors");
    resumed.step();
    Checkpoint(*resumed.model, {{"optimizer", *resumed.optimizer}}).load(folder / "run.safetensors");
    for (int i = 0; i < 2; ++i) {
      whole.step();
      resumed.step();
    }
    expect_same_weights(resumed, whole, 0);
  }
}

TEST_P(OwnRules, CompileAndSkip) {
  for (int rule = 0; rule < 3; ++rule) {
    SCOPED_TRACE(rule);
    const SmallFit eager(rule, device()), fit(rule, device());
    auto step = compile([&](const Tensor& skip) {
      fit.find_gradients();
      for (const Tensor& weight : fit.model->parameters()) weight.set_grad(where(skip, NAN, weight.grad()));
      fit.optimizer->step_unless(skip);
    });
    for (const bool skips : {true, false, false, true, false}) {
      step(full({}, skips, {.device = device()}));
      if (!skips) eager.step();
    }
    expect_same_weights(fit, eager, 1e-4);
    EXPECT_TRUE(has_values(fit.optimizer->state_dict().at("state.1.step"), {3}));
  }
}

TEST_P(OwnRules, LbfgsTakesACompiledClosureButNoCompiledStep) {
  const SmallFit fit(3, device());
  auto& lbfgs = dynamic_cast<optim::LBFGS&>(*fit.optimizer);
  auto closure = compile([&] { return fit.find_gradients(); });
  const auto first = closure().item<double>();
  for (int i = 0; i < 10; ++i) lbfgs.step([&] { return closure(); });
  EXPECT_LT(closure().item<double>(), first / 20);
  EXPECT_TRUE(fails_with([&] { compile([&] { fit.step(); })(); }, {"LBFGS", "Compile its closure"}));
  EXPECT_TRUE(fails_with([&] { fit.optimizer->step(); }, {"LBFGS", "needs a closure"}));
}

TEST_P(OwnRules, LbfgsUnscalesInItsClosure) {
  const Tensor x = floats({3, -2}).requires_grad_();
  optim::LBFGS optimizer({x}, SmallFit::search_options);
  optim::GradScaler scaler(device());
  for (int i = 0; i < 4; ++i) {
    optimizer.step([&] {
      optimizer.zero_grad();
      Tensor loss = sum(pow(x - 1, 2) * floats({1, 5}));
      scaler.scale(loss).backward();
      scaler.unscale_(optimizer);
      scaler.update();
      return loss;
    });
  }
  EXPECT_TRUE(has_values(x, {1, 1}, 1e-4));
}

TEST_P(OwnRules, LbfgsRefusesAStateOfOtherShapes) {
  const SmallFit fit(3, device());
  fit.step();
  StateDict state = fit.optimizer->state_dict();
  state.at("state.1.gradients") = zeros({1, 3});
  EXPECT_TRUE(fails_with([&] { fit.optimizer->load_state_dict(state); }, {"state.1.gradients", "[1, 3]"}));
}

}  // namespace
}  // namespace kiln::test
