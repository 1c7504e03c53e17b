#include "cross_entropy/cross_entropy.h"

#include "kiln/autocast.h"
#include "kiln/kernel.h"
#include "kiln/ops/cross_entropy.h"
#include "loss/paired_loss.h"

namespace kiln {
namespace entropy {
namespace {

Shape normalisers_shape(const Shape& logits) {
  const AroundDim extent = extent_of(logits);
  return {extent.outer, 1, extent.inner, 2};
}

/// Checks what both ops take, and returns the shape of the loss.
Shape check_arguments(const Call& call, const Tensor& logits) {
  const auto& [loss, smoothing, wide_loss] = call.attrs<Attributes>();
  require(is_floating(logits.dtype()), "logits is ", logits.dtype(), " but must be floating");
  require(smoothing >= 0 && smoothing <= 1, "label_smoothing is ", smoothing, " but must be from 0 to 1");
  nll::check_labels(call, "logits", logits.shape(), logits.dtype());
  return nll::loss_shape(call, loss);
}

void infer(Call& call) {
  const Tensor& logits = call.input(0);
  const DType wide = compute_dtype(logits.dtype());
  call.add_output(check_arguments(call, logits), call.attrs<Attributes>().wide_loss ? wide : logits.dtype());
  call.add_output({2}, wide);
  call.add_output(normalisers_shape(logits.shape()), wide);
}

void infer_grad(Call& call) {
  const Tensor& dy = call.input(0);
  const Tensor& logits = call.input(3);
  const Shape loss = check_arguments(call, logits);
  const DType wide = compute_dtype(logits.dtype());
  require(dy.shape() == loss && (dy.dtype() == logits.dtype() || dy.dtype() == wide), "dy is ", dy.dtype(), " ",
          dy.shape(), " but the loss is ", logits.dtype(), " ", loss);
  const auto check_saved = [wide](const char* name, const Tensor& saved, const Shape& shape) {
    require(saved.shape() == shape && (saved.dtype() == wide || saved.dtype() == DType::f32), name, " is ",
            saved.dtype(), " ", saved.shape(), " but must be ", wide, " ", shape);
  };
  check_saved("totals", call.input(4), {2});
  check_saved("normalisers", call.input(5), normalisers_shape(logits.shape()));
  call.add_output(logits.shape(), logits.dtype());
}

std::vector<Sample> samples() {
  const auto sample = [](const Shape& shape, Reduction reduction, bool weighted, double smoothing) {
    const int64_t classes = extent_of(shape).size;
    Shape target_shape = shape;
    target_shape.erase(nll::class_dim(shape));
    const Tensor weight = weighted ? rand({classes}, {DType::f64}) + 0.5 : Tensor();
    return Sample{{randn(shape, {DType::f64}), randint(0, classes, target_shape), weight},
                  Attributes{{weighted ? 1 : -100, reduction}, smoothing}};
  };
  return {sample({4}, Reduction::mean, false, 0),       sample({6, 3}, Reduction::mean, true, 0),
          sample({5, 3}, Reduction::none, true, 0.25),  sample({2, 37}, Reduction::sum, false, 0.25),
          sample({2, 3, 3}, Reduction::none, false, 0), sample({1, 3, 2, 4}, Reduction::mean, true, 0.25),
          sample({0, 3}, Reduction::mean, false, 0.25)};
}

std::vector<Sample> grad_samples();
TensorList backward(const Backward& b);
TensorList grad_backward(const Backward& b);

const Op& cross_entropy_op = define_op({
    .name = "cross_entropy",
    .infer = infer,
    .kernels = {{.name = "rows", .scratch = cpu_scratch, .run = run_on_cpu}},
    .keeps = {keep_input(0), keep_input(1), keep_input(2), keep_output(1), keep_output(2)},
    .backward = backward,
    .constant_inputs = {2},
    .samples = samples,
});

const Op& cross_entropy_grad_op = define_op({
    .name = "cross_entropy_grad",
    .infer = infer_grad,
    .kernels = {{.name = "rows", .run = run_grad_on_cpu, .may_fuse = true}},
    .keeps = {keep_input(0), keep_input(1), keep_input(2), keep_input(3), keep_input(4), keep_input(5)},
    .backward = grad_backward,
    .constant_inputs = {2, 4},
    .samples = grad_samples,
    .has_fixed_samples = true,
});

std::vector<Sample> grad_samples() {
  std::vector<Sample> all = samples();
  for (auto& [inputs, attrs] : all) {
    const TensorList outputs = cross_entropy_op.call(inputs, attrs);
    inputs = {randn(outputs[0].shape(), {DType::f64}),
              inputs[1],
              inputs[2],
              inputs[0],
              outputs[1].to(DType::f32),
              outputs[2].to(DType::f32)};
  }
  return all;
}

// Only derivatives of the second order and above use the unfused forms below.

/// A tensor of the logits' shape as [outer, classes, inner], in the compute dtype.
Tensor as_rows(const Tensor& x) {
  const auto [outer, classes, inner] = extent_of(x.shape());
  return x.to(compute_dtype(x.dtype())).reshape({outer, classes, inner});
}

Tensor row_sum(const Tensor& rows) { return sum(rows, 1, {.keepdim = true}); }

struct Softmax {
  Tensor shifted;  // logits less their maximum; -inf in a row that is ignored
  Tensor probabilities;
};

Softmax softmax_of(const Backward& b, const Tensor& logits, const Tensor& normalisers) {
  const Tensor max = normalisers.select(-1, 0);
  const Tensor counts = b.input(1).reshape(max.shape()) != b.attrs<Attributes>().loss.ignore_index;
  const Tensor shifted = where(counts, as_rows(logits) - max, -HUGE_VAL);
  return {shifted, exp(shifted - normalisers.select(-1, 1))};
}

TensorList backward(const Backward& b) {
  const Tensor logits = b.input(0);
  const Tensor through_loss = cross_entropy_grad_op(
      {b.grad(), b.input(1), b.input(2), logits, b.output(1).detach(), b.output(2)}, b.raw_attrs());
  if (!b.has_grad(2)) return {through_loss};

  const auto [shifted, probabilities] = softmax_of(b, logits, b.output(2));
  const Tensor of_max = b.grad(2).select(-1, 0);
  const Tensor of_log_sum = b.grad(2).select(-1, 1);
  const Tensor through_normalisers = of_log_sum * probabilities + where(shifted == 0, of_max - of_log_sum, 0);
  return {through_loss + through_normalisers.reshape(logits.shape()).to(logits.dtype())};
}

/// The op is linear in dy. Given logits of -inf it yields -q alone, whose row sums are the factors of p.
TensorList grad_backward(const Backward& b) {
  const Tensor dy = b.input(0);
  const Tensor logits = b.input(3);
  const Tensor normalisers = b.input(5);
  const auto gradient = [&](const Tensor& upstream, const Tensor& x, const Tensor& by) {
    return as_rows(cross_entropy_grad_op({upstream, b.input(1), b.input(2), x, b.input(4), by}, b.raw_attrs()));
  };
  const Tensor v = as_rows(b.grad());
  TensorList grads(6);
  if (b.needs(0)) {
    const Tensor of_rows = row_sum(v * gradient(ones_like(dy), logits, normalisers));
    grads[0] = (dy.rank() == 0 ? sum(of_rows) : of_rows.reshape(dy.shape())).to(dy.dtype());
  }
  if (b.needs(3) || b.needs(5)) {
    const Tensor mass = -row_sum(gradient(dy, full_like(logits, -HUGE_VAL), normalisers.detach()));
    const Tensor of_logits = v * mass * softmax_of(b, logits, normalisers).probabilities;
    grads[3] = of_logits.reshape(logits.shape()).to(logits.dtype());
    grads[5] = (-row_sum(of_logits)).to(normalisers.dtype()).unsqueeze(-1).expand(normalisers.shape());
  }
  return grads;
}

}  // namespace
}  // namespace entropy

Tensor cross_entropy(const Tensor& input, const Tensor& target, const CrossEntropyOptions& options) {
  if (is_floating(target.dtype())) return losses::soft_cross_entropy(input, target, options);
  const entropy::Attributes attributes{
      {options.ignore_index, options.reduction}, options.label_smoothing, autocast_dtype().has_value()};
  // The kernels compute in f32 anyway, so under autocast the logits are copied only to match class weights.
  const Tensor scores = options.weight.defined() ? autocast_up(input) : input;
  return nll::without_copying(scores, target, [&](const Tensor& logits, const Tensor& labels) {
    return entropy::cross_entropy_op.call({logits, labels, autocast_up(options.weight)}, attributes)[0];
  });
}

}  // namespace kiln
