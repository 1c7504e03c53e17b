#include "trainer.h"

namespace kiln::test {
namespace {

Device seeded(Device device) {
  manual_seed(1);
  return device;
}

/// The strided parameter is in the last group, so that its copies are made when the others could have been stepped.
std::unique_ptr<optim::Optimizer> make_optimizer(const MixedModel& model, bool has_adam) {
  const TensorList first = {model.linear.weight, model.linear.bias, model.precise};
  const TensorList second = {model.norm.weight, model.narrow}, third = {model.norm.bias, model.strided};
  if (has_adam) {
    return std::make_unique<optim::AdamW>(
        std::vector<optim::AdamGroup>{{first}, {.params = second, .lr = 0.02}, {.params = third, .weight_decay = 0}},
        optim::AdamWOptions{.lr = 0.05});
  }
  return std::make_unique<optim::SGD>(
      std::vector<optim::SGDGroup>{{first}, {.params = second, .lr = 0.2}, {.params = third, .dampening = 0.5}},
      optim::SGDOptions{.lr = 0.1, .momentum = 0.9});
}

}  // namespace

MixedModel::MixedModel(Device device) {
  to(device);
  precise = add_parameter("precise", randn({6}, {DType::f64, device}));
  narrow = add_parameter("narrow", randn({6}, {DType::bf16, device}));
  strided = add_parameter("strided", randn({12}, {DType::f32, device}).slice(0, 0, 12, 2));
}

Tensor MixedModel::loss(const Tensor& x) const {
  const Tensor hidden = dropout(norm(linear(x).to(DType::f32)), 0.25, true);
  const Tensor y = hidden * strided + narrow.to(DType::f32) * precise.to(DType::f32);
  return mean(y * y);
}

Trainer::Trainer(Device device, Recipe recipe)
    : model(seeded(device)),
      optimizer(make_optimizer(model, recipe.has_adam)),
      scheduler(*optimizer, optim::warmup(10)),
      scaler(device, {.init_scale = 64, .growth_interval = 2, .enabled = recipe.has_adam}),
      device_(device),
      recipe_(recipe),
      compiled_([this](const Tensor& x) {
        step_weights(x);
        scaler.update();
      }) {}

void Trainer::step_weights(const Tensor& x) {
  const Autocast autocast(recipe_.has_adam ? std::optional(DType::f16) : std::nullopt);
  optimizer->zero_grad();
  scaler.scale(model.loss(x)).backward();
  scaler.unscale_(*optimizer);
  clip_grad_norm_(model.parameters(), 0.5);
  scaler.step(*optimizer);
}

std::vector<std::function<void()>> Trainer::calls_of_step(int number) {
  const int64_t rows = number < 2 ? 3 : 40;
  const Tensor x = sin(arange(rows * 4, {DType::f32, device_}) * (number + 1)).view({rows, 4});
  const auto step_schedule = [this] { scheduler.step(); };
  if (recipe_.is_compiled) return {[this, x] { compiled_(x); }, step_schedule};
  return {[this, x] { step_weights(x); }, [this] { scaler.update(); }, step_schedule};
}

void Trainer::run_step(int number) {
  for (const auto& call : calls_of_step(number)) call();
}

Snapshot Trainer::state() const {
  Snapshot state;
  for (const auto& [name, weight] : model.named_parameters()) state.add("", {{name, weight}});
  state.add_optimizer(*optimizer).add("scheduler.", scheduler.state_dict()).add("scaler.", scaler.state_dict());
  return state;
}

Snapshot Trainer::buffers() const {
  Snapshot state;
  for (const auto& [name, buffer] : model.named_buffers()) state.add("", {{name, buffer}});
  return state;
}

}  // namespace kiln::test
