// The context of the fragments and recipes in docs/guide.md, held to what the page says of them.
#include <kiln/kiln.h>

#include <filesystem>

#include "guide/net.h"
#include "printed.h"

namespace {

#include "guide/10.inc"
#include "guide/7.inc"
#include "guide/8.inc"
#include "guide/9.inc"

float accuracy(Net& net, const Tensor& x, const Tensor& labels) {
  net.eval();
  return mean((argmax(net(x), -1) == labels).to(DType::f32)).item<float>();
}

/// circle.cpp with both fragments. It throws if its loop gets as far as step `stop_at`.
Net train_on_circle(int stop_at) {
  manual_seed(1);
  const Tensor points = randn({1000, 2}), labels = (sum(points * points, 1) > 1.4).to(DType::i64);
  auto batches = io::batches(points, labels, {.size = 64, .shuffle = true});
  Net net(64);
  optim::AdamW optimizer(net.parameters(), {.lr = 0.02});
  const Printed printed;
#include "guide/5.inc"
  printed.require({"fused_linear", "adam"});
  register_hook(net.scale, [&](const Tensor& /*gradient*/) { require(--stop_at > 0, "stopped"); });
#include "guide/6.inc"
  require(accuracy(net, points, labels) > 0.95, "the compiled step has not learnt the circle");
  return net;
}

void resume_to_the_same_bits() {
  std::filesystem::remove("run.safetensors");
  const Net whole = train_on_circle(400);
  std::filesystem::remove("run.safetensors");
  try {
    train_on_circle(100);
  } catch (const Error& error) {
    require(std::string_view(error.what()).ends_with("stopped"), error.what());
  }
  const Net resumed = train_on_circle(250);  // too few for a run from the start
  require(equal(resumed.body.weight, whole.body.weight), "the resumed run has other weights");
}

void fine_tune() {
  const Tensor x = randn({200, 2}), radius = norm(x, 1);
  const Tensor rings = (radius > 0.9).to(DType::i64) + (radius > 1.5);
  Net net = fine_tuned(x, rings, 3);
  const StateDict before = io::load("net.safetensors");
  require(equal(net.scale, before.at("scale")), "a frozen parameter has moved");
  require(!equal(net.body.weight, before.at("body.weight")), "the body has not moved");
  require(accuracy(net, x, rings) > 0.9, "the new head has not learnt");
}

void forecast() {
  const Tensor series = sin(0.5 * arange(1001).view({-1, 1, 1}) + arange(4).view({-1, 1}));
  Forecaster model;
  learn_next_value(model, series);
  const Tensor forecasts = model.head(model.gru(series.slice(0, 0, 50)).output);
  const auto error = mse_loss(forecasts.slice(0, 10), series.slice(0, 11, 51)).item<float>();
  require(error < 0.02, "the forecasts' error is ", error, ", where repeating the last value has 0.12");
}

void ignore_padding() {
  const Tagger tagger;
  const TensorList words = {randint(0, 100, {3}), randint(0, 100, {10})};
  const TensorList tags = {randint(0, 5, {3}), randint(0, 5, {10})};
  const auto alone = [&](size_t i) { return tagger.loss(words[i].unsqueeze(0), tags[i].unsqueeze(0)); };
  require(padded(words, 0).shape() == Shape{2, 16}, "the length is not rounded up");
  require(allclose(tagger.loss(padded(words, 0), padded(tags, -100)), (3 * alone(0) + 10 * alone(1)) / 13),
          "padding has changed the loss");
}

void step_by_signs() {
  const Tensor weight = tensor({2., -3.}).requires_grad_();
  Lion lion({weight}, 0.5);
  sum(weight * weight).backward();
  lion.step();
  require(equal(weight, tensor({1.5, -2.5})), "Lion has left ", weight);
}

}  // namespace

int main() {
  resume_to_the_same_bits();
  fine_tune();
  forecast();
  ignore_padding();
  step_by_signs();
}
