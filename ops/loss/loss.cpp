#include "loss/functors.h"
#include "loss/paired_loss.h"

namespace kiln {
namespace {

using losses::PairedLoss;
using losses::weighted;

TensorList binary_backward(const Backward& b);

std::vector<Sample> binary_samples() {
  const auto logits = [](const Shape& shape) { return randn(shape, {DType::f64}) * 2; };
  const auto shares = [](const Shape& shape) { return rand(shape, {DType::f64}); };
  return {{{logits({3, 7}), shares({3, 7}), {}}, Numbers{{0, 0, 1}}},
          {{logits({3, 8}), shares({3, 8}), shares({8}) + 0.5}},
          {{logits({}), shares({}), {}}, Numbers{{0, 0, 2}}}};
}

TensorList binary_reference(const TensorList& in, const Attrs& attrs) {
  const Operand pos_weight = in[2].defined() ? Operand(in[2]) : attrs.as<Numbers>().values[2];
  return {-(pos_weight * in[1] * log(sigmoid(in[0])) + (1 - in[1]) * log(sigmoid(-in[0])))};
}

const Op& binary_op = define_elementwise<functors::BinaryCrossEntropy>({
    .name = "binary_cross_entropy_with_logits",
    .keeps = {keep_input(0), keep_input(1), keep_input(2)},
    .backward = binary_backward,
    .samples = binary_samples,
    .reference = binary_reference,
});

TensorList binary_backward(const Backward& b) {
  const Tensor x = b.input(0);
  const Operand target = operand(b, 1), pos_weight = operand(b, 2);
  const bool is_plain = !pos_weight.is_tensor() && pos_weight.number().as<double>() == 1;
  const auto loss_if = [&](int label) { return apply_elementwise(binary_op, {x, label, 1}); };
  TensorList grads(3);
  if (b.needs(0)) {
    const Tensor probability = sigmoid(x);
    grads[0] = b.grad() *
               (is_plain ? probability - target : (1 - target) * probability - pos_weight * target * (1 - probability));
  }
  if (b.needs(1)) grads[1] = weighted(b.grad(), is_plain ? -x : weighted(pos_weight, loss_if(1)) - loss_if(0));
  if (b.needs(2)) grads[2] = weighted(b.grad() * target, loss_if(1));
  return grads;
}

TensorList huber_backward(const Backward& b) {
  const auto delta = operand(b, 2).number().as<double>();
  const Tensor slope = clamp(b.input(0) - b.input(1), -delta, delta) * b.grad() / operand(b, 3);
  return {slope, b.needs(1) ? -slope : Tensor()};
}

const Op& huber_op = define_elementwise<functors::Huber>({
    .name = "huber",
    .keeps = {keep_input(0), keep_input(1)},
    .backward = huber_backward,
    .constant_inputs = {2, 3},
    .samples = []() -> std::vector<Sample> {
      const Tensor x = randint(-4, 4, {3, 7}, {DType::f64}), target = rand({3, 7}, {DType::f64}) * 0.25;
      return {{{x, target, {}, {}}, Numbers{{0, 0, 1.5, 2}}}};  // no difference is near 1.5
    },
});

TensorList weighted_backward(const Backward& b) {
  const Operand weight = operand(b, 0);
  TensorList grads = {{}, b.needs(1) ? b.grad() * weight : Tensor()};
  if (b.needs(0)) grads[0] = b.grad() * where(eq(weight, 0) & isinf(b.input(1)), 0, b.input(1));
  return grads;
}

const Op& weighted_op = define_elementwise<functors::WeightedLoss>({
    .name = "weighted_loss",
    .infer = [](Call& call) { require(call.has_input(1), "the loss must be a tensor"); },
    .keeps = {keep_input(0), keep_input(1, 0)},
    .backward = weighted_backward,
    .samples = []() -> std::vector<Sample> {
      return {{{randn({3, 8}, {DType::f64}), randn({8}, {DType::f64})}},
              {{{}, randn({5}, {DType::f64})}, Numbers{{2}}}};
    },
});

}  // namespace

Tensor losses::weighted(const Operand& weight, const Tensor& loss) {
  return apply_elementwise(weighted_op, {weight, loss});
}

Tensor mse_loss(const Tensor& input, const Tensor& target, const LossOptions& options) {
  const PairedLoss loss("mse_loss", input, target);
  return loss.reduced(pow(loss.widened(input) - loss.widened(target), 2), options.reduction);
}

Tensor l1_loss(const Tensor& input, const Tensor& target, const LossOptions& options) {
  const PairedLoss loss("l1_loss", input, target);
  return loss.reduced(abs(loss.widened(input) - loss.widened(target)), options.reduction);
}

Tensor huber_loss(const Tensor& input, const Tensor& target, const HuberLossOptions& options) {
  require_in("huber_loss", options.delta > 0, "delta must be positive but is ", options.delta);
  const PairedLoss loss("huber_loss", input, target);
  return loss.reduced(apply_elementwise(huber_op, {loss.widened(input), loss.widened(target), options.delta, 1}),
                      options.reduction);
}

Tensor smooth_l1_loss(const Tensor& input, const Tensor& target, const SmoothL1LossOptions& options) {
  require_in("smooth_l1_loss", options.beta >= 0, "beta must not be negative but is ", options.beta);
  const PairedLoss loss("smooth_l1_loss", input, target);
  const Tensor x = loss.widened(input), y = loss.widened(target);
  return loss.reduced(options.beta == 0 ? abs(x - y) : apply_elementwise(huber_op, {x, y, options.beta, options.beta}),
                      options.reduction);
}

Tensor binary_cross_entropy_with_logits(const Tensor& input, const Tensor& target,
                                        const BinaryCrossEntropyOptions& options) {
  const PairedLoss loss("binary_cross_entropy_with_logits", input, target);
  const Operand pos_weight = options.pos_weight.defined() ? Operand(loss.weight("pos_weight", options.pos_weight)) : 1;
  const Tensor terms = apply_elementwise(binary_op, {loss.widened(input), loss.widened(target), pos_weight});
  return loss.reduced(options.weight.defined() ? weighted(loss.weight("weight", options.weight), terms) : terms,
                      options.reduction);
}

}  // namespace kiln
