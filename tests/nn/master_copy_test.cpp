// 16-bit parameters, whose steps add up in an f32 master copy.
#include <kiln/kernel/require.h>

#include <memory>
#include <random>

#include "io/files.h"
#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(MasterCopies);

/// A rule that is written in ops, with one moment.
class SignSgd : public optim::Optimizer {
 public:
  explicit SignSgd(const TensorList& parameters) : Optimizer("SignSgd") { add_group(parameters, 1e-4, {"total"}); }

 private:
  void update(optim::Update& given) const override {
    given.state[0] += given.gradient;
    given.parameter -= where(given.state[0] > 0, given.lr, -given.lr);
  }
};

struct DerivedSgd : optim::SGD {
  using SGD::SGD;
};

constexpr int rule_count = 6;

std::unique_ptr<optim::Optimizer> optimizer_for(int rule, const TensorList& weights) {
  switch (rule) {
    case 0: return std::make_unique<optim::SGD>(weights, optim::SGDOptions{.lr = 1e-4});
    case 1: return std::make_unique<optim::SGD>(weights, optim::SGDOptions{.lr = 1e-4, .momentum = 0.5});
    case 2: return std::make_unique<optim::Adam>(weights, optim::AdamOptions{.lr = 1e-4, .weight_decay = 0.1});
    case 3: return std::make_unique<optim::AdamW>(weights, optim::AdamWOptions{.lr = 1e-4, .weight_decay = 1});
    case 4: return std::make_unique<DerivedSgd>(weights, optim::SGDOptions{.lr = 1e-4, .momentum = 0.5});
    default: return std::make_unique<SignSgd>(weights);
  }
}

void push(optim::Optimizer& optimizer, int steps) {
  for (const Tensor& weight : optimizer.parameters()) weight.set_grad(ones_like(weight));
  for (int i = 0; i < steps; ++i) optimizer.step();
}

TEST_P(MasterCopies, SmallStepsAddUp) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Tensor weight = ones({300}, on_device(dtype)).requires_grad_();
    optim::AdamW optimizer({weight}, {.lr = 0x1p-13, .weight_decay = 0});
    push(optimizer, 512);
    EXPECT_TRUE(has_values(weight, std::vector(300, 0.9375), 0)) << dtype;
  }
}

TEST_P(MasterCopies, EveryRuleFollowsItsRunInF32) {
  for (int seed = 0; seed < case_count(4 * rule_count, 600); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const DType dtype = seed / rule_count % 2 == 0 ? DType::bf16 : DType::f16;
    const bool is_compiled = seed / rule_count / 2 % 2 == 1;
    TensorList narrow, wide, slopes;
    for (const Shape& shape : {Shape{}, Shape{0, 2}, Shape{3, 7}, Shape{4500}}) {
      const auto offset = static_cast<int64_t>(random() % 2);
      const Tensor values = randn({shape.numel() + offset}, on_device(dtype)).slice(0, offset).view(shape);
      narrow.push_back((random() % 4 == 0 ? scattered(values) : values).detach().requires_grad_());
      wide.push_back(values.to(DType::f32).requires_grad_());
      slopes.push_back(randn(shape, on_device(dtype)));
    }
    const auto actual = optimizer_for(seed % rule_count, narrow), wanted = optimizer_for(seed % rule_count, wide);
    const Tensor skip = full({}, false, {.device = device()});
    const auto eager_step = [&] { actual->step_unless(skip); };
    auto compiled_step = compile(eager_step);
    for (size_t i = 0; i < narrow.size(); ++i) {
      narrow[i].set_grad(slopes[i]);
      wide[i].set_grad(slopes[i].to(DType::f32));
    }
    for (int step = 0; step < 20; ++step) {
      skip.fill_(step % 7 == 0);
      is_compiled ? compiled_step() : eager_step();
      wanted->step_unless(skip);
    }
    const StateDict state = actual->state_dict();
    for (size_t i = 0; i < narrow.size(); ++i) {
      const Tensor& master = state.at(detail::concat("state.", i, ".master_copy"));
      EXPECT_TRUE(is_close(master, wide[i], 2e-6)) << "parameter " << i;
      EXPECT_TRUE(has_same_bits(narrow[i].detach(), master.to(dtype))) << "parameter " << i;
    }
  }
}

TEST_P(MasterCopies, AWeightThatIsWrittenBetweenStepsStartsFromWhatWasWritten) {
  for (const int rule : {0, 5}) {
    for (const bool is_compiled : {false, true}) {
      const Tensor weight = ones({3}, on_device(DType::bf16)).requires_grad_();
      const auto optimizer = optimizer_for(rule, {weight});
      auto step = compile([&] { optimizer->step(); });
      push(*optimizer, 10);
      step();
      weight.detach()[0].fill_(0);
      weight.detach()[1].fill_(1.5);
      is_compiled ? step() : optimizer->step();
      EXPECT_TRUE(has_values(optimizer->state_dict().at("state.0.master_copy"), {-1e-4, 1.4999, 0.9988}, 1e-6));
      EXPECT_TRUE(has_values(weight, {-1e-4, 1.5, 1}, 1e-6));
    }
  }
}

TEST_P(MasterCopies, ResumeBitForBit) {
  const Folder folder;
  for (int rule = 0; rule < rule_count; ++rule) {
    nn::Linear whole(9, 9), resumed(9, 9);
    for (nn::Linear* model : {&whole, &resumed}) {
      model->to(device());
      model->to(DType::bf16);
    }
    const auto first = optimizer_for(rule, whole.parameters()), second = optimizer_for(rule, resumed.parameters());
    push(*first, 7);
    Checkpoint(whole, {{"optimizer", *first}}).save(folder / "run");
    Checkpoint(resumed, {{"optimizer", *second}}).load(folder / "run");
    push(*first, 7);
    push(*second, 7);
    EXPECT_TRUE(has_same_bits(resumed.weight, whole.weight)) << "rule " << rule;
  }
}

TEST_P(MasterCopies, ComeAndGoWithTheDType) {
  nn::Module model;
  const Tensor weight = model.add_parameter("weight", ones({1}, on_device()));
  optim::SGD optimizer({weight}, {.lr = 0x1p-10});
  push(optimizer, 8);
  const StateDict without = {{"param_groups.0.lr", full({}, 0x1p-10)}, {"state.0.step", full({}, 8)}};
  model.to(DType::bf16);
  push(optimizer, 1);
  optimizer.load_state_dict(without);
  push(optimizer, 8);
  const StateDict with = optimizer.state_dict();
  EXPECT_TRUE(has_values(with.at("state.0.master_copy"), {1 - 0x1p-6}, 0));
  model.to(DType::f32);
  optimizer.load_state_dict(with);
  push(optimizer, 1);
  EXPECT_TRUE(has_values(weight, {1 - 0x1p-6 - 0x1p-10}, 0));
  EXPECT_FALSE(optimizer.state_dict().contains("state.0.master_copy"));
}

}  // namespace
}  // namespace kiln::test
