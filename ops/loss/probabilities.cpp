// The losses between two sets of probabilities.
#include "elementwise/widened.h"
#include "loss/functors.h"
#include "loss/paired_loss.h"

namespace kiln {
namespace {

TensorList probability_backward(const Backward& b);

const Op& probability_op = define_elementwise<functors::ProbabilityCrossEntropy>({
    .name = "binary_cross_entropy",
    .keeps = {keep_input(0), keep_input(1)},
    .backward = probability_backward,
    .samples = [] { return elementwise_samples(2, 0.1, 0.9); },
});

// As in PyTorch, an input of 0 or 1 gets a large gradient, and not the bound's gradient of 0.
TensorList probability_backward(const Backward& b) {
  const Operand x = operand(b, 0);
  TensorList grads(2);
  if (b.needs(0)) {
    const Tensor probability = widened(x.tensor());
    grads[0] = b.grad() * (probability - operand(b, 1)) / clamp((1 - probability) * probability, 1e-12);
  }
  if (b.needs(1)) {
    const Tensor one = ones_like(widened(b.input(1)));
    grads[1] =
        b.grad() * (apply_elementwise(probability_op, {x, one}) - apply_elementwise(probability_op, {x, 1 - one}));
  }
  return grads;
}

}  // namespace

Tensor binary_cross_entropy(const Tensor& input, const Tensor& target, const WeightedLossOptions& options) {
  const losses::PairedLoss loss("binary_cross_entropy", input, target);
  const Tensor terms = apply_elementwise(probability_op, {loss.widened(input), loss.widened(target)});
  return loss.reduced(options.weight.defined() ? loss.weight("weight", options.weight) * terms : terms,
                      options.reduction);
}

Tensor kl_div(const Tensor& input, const Tensor& target, const KlDivOptions& options) {
  const losses::PairedLoss loss("kl_div", input, target);
  const Tensor given = loss.widened(target);
  const Tensor share = options.log_target ? exp(given) : given;
  const Tensor log_share = options.log_target ? where(share == 0, 0, given) : log(where(share == 0, 1, given));
  const Tensor terms = losses::weighted(share, log_share - loss.widened(input));
  if (options.reduction != KlReduction::batchmean)
    return loss.reduced(terms, static_cast<Reduction>(options.reduction));
  return loss.reduced(terms.rank() > 1 ? sum(terms.flatten(1), 1) : terms, Reduction::mean);
}

Tensor losses::soft_cross_entropy(const Tensor& input, const Tensor& target, const CrossEntropyOptions& options) {
  constexpr const char* name = "cross_entropy";
  require_in(name, input.shape() == target.shape(), "the target is ", target.dtype(), ' ', target.shape(),
             ", but must be i64 classes, or probabilities in the logits' shape ", input.shape());
  require_in(name, is_floating(input.dtype()) && input.rank() > 0, "logits is ", input.dtype(), ' ', input.shape(),
             " but must be floating, and [C], [N, C] or [N, C, d1, ...]");
  require_in(name, options.ignore_index < 0, "ignore_index is ", options.ignore_index,
             ", but a target of probabilities names no class to ignore");
  const double smoothing = options.label_smoothing;
  require_in(name, smoothing >= 0 && smoothing <= 1, "label_smoothing is ", smoothing, " but must be from 0 to 1");

  const PairedLoss loss(name, input, target);
  const int dim = input.rank() == 1 ? 0 : 1;
  const int64_t classes = input.size(dim);
  Tensor shares = loss.widened(target);
  if (smoothing > 0) shares = shares * (1 - smoothing) + smoothing / static_cast<double>(classes);
  if (options.weight.defined()) {
    require_in(name, options.weight.shape() == Shape{classes}, "weight is ", options.weight.shape(), " but must be [",
               classes, ']');
    Shape along = Shape::filled(input.rank(), 1);
    along[dim] = classes;
    shares = shares * loss.widened(options.weight).view(along);
  }
  return loss.reduced(-sum(weighted(shares, log_softmax(loss.widened(input), dim)), dim), options.reduction);
}

}  // namespace kiln
