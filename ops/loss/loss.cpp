#include <cmath>

#include "kiln/autocast.h"
#include "kiln/detail/expands_to.h"
#include "kiln/kernel.h"
#include "loss/functors.h"

namespace kiln {
namespace {

/// What the losses that compare two tensors element by element share. They work in the compute dtype and round once:
/// in f16, a square overflows and a mean's gradient underflows long before the loss does.
class PairedLoss {
 public:
  PairedLoss(const char* name, const Tensor& x, const Tensor& target)
      : name_(name), shape_(x.shape()), dtype_(promote_types(x.dtype(), target.dtype())) {
    require_in(name, x.shape() == target.shape(), "the input is ", x.shape(), " but the target is ", target.shape(),
               ": their shapes must be equal");
    require_in(name, is_floating(dtype_), "needs a floating dtype but got ", x.dtype(), " and ", target.dtype());
    if (autocast_dtype()) dtype_ = compute_dtype(dtype_);
  }

  Tensor widened(const Tensor& x) const { return x.to(compute_dtype(dtype_)); }

  /// A weight, widened; an error unless it broadcasts to the input.
  Tensor weight(const char* what, const Tensor& given) const {
    require_in(name_, detail::expands_to(given.shape(), shape_), what, ' ', given.shape(),
               " does not broadcast to the input's shape ", shape_);
    return widened(given);
  }

  Tensor reduced(const Tensor& losses, Reduction reduction) const {
    if (reduction == Reduction::none) return losses.to(dtype_);
    return (reduction == Reduction::mean ? mean(losses) : sum(losses)).to(dtype_);
  }

 private:
  const char* name_;
  Shape shape_;
  DType dtype_;
};

/// weight * loss, where a weight of 0 silences even an infinite loss.
Tensor weighted(const Operand& weight, const Tensor& loss) {
  if (!weight.is_tensor()) return weight.number().as<double>() == 0 ? zeros_like(loss) : weight * loss;
  return weight * where(eq(weight, 0) * (abs(loss) == HUGE_VAL), 0, loss);
}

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

}  // namespace

Tensor mse_loss(const Tensor& input, const Tensor& target, const LossOptions& options) {
  const PairedLoss loss("mse_loss", input, target);
  return loss.reduced(pow(loss.widened(input) - loss.widened(target), 2), options.reduction);
}

Tensor l1_loss(const Tensor& input, const Tensor& target, const LossOptions& options) {
  const PairedLoss loss("l1_loss", input, target);
  return loss.reduced(abs(loss.widened(input) - loss.widened(target)), options.reduction);
}

Tensor binary_cross_entropy_with_logits(const Tensor& input, const Tensor& target,
                                        const BinaryCrossEntropyOptions& options) {
  const PairedLoss loss("binary_cross_entropy_with_logits", input, target);
  const Operand pos_weight = options.pos_weight.defined() ? Operand(loss.weight("pos_weight", options.pos_weight)) : 1;
  const Tensor losses = apply_elementwise(binary_op, {loss.widened(input), loss.widened(target), pos_weight});
  return loss.reduced(options.weight.defined() ? weighted(loss.weight("weight", options.weight), losses) : losses,
                      options.reduction);
}

}  // namespace kiln
