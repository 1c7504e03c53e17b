#include "attention/composed.h"

#include "attention/dropout_bits.h"
#include "elementwise/widened.h"
#include "kiln/autocast.h"
#include "kiln/ops.h"

namespace kiln::attention {
namespace {

constexpr double hidden = -HUGE_VAL;

/// All that is added to the scores: minus infinity where a key is hidden. Undefined if there is nothing.
Tensor bias_of(const TensorList& inputs, const Attributes& attributes) {
  const Tensor &query = inputs[Slot::query], &mask = inputs[Slot::mask], &given = inputs[Slot::bias];
  const bool mask_hides = mask.defined() && attributes.fill == hidden;
  if (!mask_hides && !given.defined() && !attributes.is_causal && attributes.window == 0) return {};
  const TensorOptions options{compute_dtype(query.dtype()), query.device()};
  Tensor bias = given.defined() ? given.to(*options.dtype) : zeros({}, options);
  if (mask_hides) bias = where(mask, bias, hidden);
  if (!attributes.is_causal && attributes.window == 0) return bias;
  const auto places = [](const Tensor& x) { return arange(x.size(-2), {.device = x.device()}); };
  const Tensor of_queries = places(query).unsqueeze(1), of_keys = places(inputs[Slot::key]);
  if (attributes.is_causal) bias = where(of_keys <= of_queries, bias, hidden);
  return attributes.window > 0 ? where(abs(of_queries - of_keys) < attributes.window, bias, hidden) : bias;
}

/// Key or value in f32 at least, with a head for each of query's.
Tensor wide_operand(const TensorList& inputs, size_t slot) {
  return with_heads_of(inputs[Slot::query], widened(inputs[slot]));
}

/// `x`, but `value` where a mask with a finite `fill` replaces the score.
Tensor filled(const Tensor& x, double value, const TensorList& inputs, const Attributes& attributes) {
  return inputs[Slot::mask].defined() && attributes.fill != hidden ? where(inputs[Slot::mask], x, value) : x;
}

Tensor scores_of(const TensorList& inputs, const Tensor& bias, const Attributes& attributes) {
  const Tensor query = widened(inputs[Slot::query]) * attributes.scale, key = wide_operand(inputs, Slot::key);
  const Tensor scores = filled(matmul(query, key.transpose(-1, -2)), attributes.fill, inputs, attributes);
  return bias.defined() ? scores + bias : scores;
}

/// The weights, or their gradient, after the dropout that the inputs hold.
Tensor dropped(const Tensor& x, const TensorList& inputs, const Attributes& attributes) {
  const Tensor& kept = inputs[Slot::kept];
  return kept.defined() ? where(unpacked(kept, x.size(-1)), x * kept_scale(attributes), 0) : x;
}

}  // namespace

Tensor with_heads_of(const Tensor& query, const Tensor& x) {
  if (x.rank() < 3 || x.size(-3) == query.size(-3)) return x;
  Shape shape = x.shape();
  shape.insert(x.rank() - 2, query.size(-3) / x.size(-3));
  return x.unsqueeze(-3).expand(shape).flatten(-4, -3);
}

Tensor composed(const TensorList& inputs, const Attributes& attributes) {
  const Autocast keep_wide(std::nullopt);
  Tensor bias = bias_of(inputs, attributes), sees_any;
  // A query that sees no key is shown all, so that its softmax is finite, and its result is then cleared. That works
  // on the mask and the result, which are mostly much smaller than the scores.
  if (inputs[Slot::mask].defined() || inputs[Slot::bias].defined() || attributes.window > 0) {
    sees_any = sum(bias != hidden, -1, {.keepdim = true}) > 0;
    bias = where(sees_any, bias, 0);
  }
  const Tensor weights = softmax(scores_of(inputs, bias, attributes), -1);
  const Tensor out = matmul(dropout(weights, attributes.dropout_p), wide_operand(inputs, Slot::value));
  return (sees_any.defined() ? where(sees_any, out, 0) : out).to(inputs[Slot::query].dtype());
}

TensorList composed_reference(const TensorList& inputs, const Attributes& attributes) {
  const Tensor powers = exp(scores_of(inputs, bias_of(inputs, attributes), attributes));
  Tensor total = sum(powers, -1, {.keepdim = true});
  total = where(total > 0, total, 1);
  return {matmul(dropped(powers / total, inputs, attributes), wide_operand(inputs, Slot::value)),
          cat({log(total), zeros_like(total)}, -1)};
}

TensorList composed_grad(const TensorList& inputs, const Attributes& attributes, const Tensor& dlog_sum) {
  const Tensor &log_sum = inputs[Slot::log_sum], dout = widened(inputs[Slot::dout]);
  Tensor scores = scores_of(inputs, bias_of(inputs, attributes), attributes);
  if (inputs[Slot::mask].defined() || inputs[Slot::bias].defined()) scores = scores - log_sum.slice(-1, 1, 2);
  const Tensor weights = exp(scores - log_sum.slice(-1, 0, 1));

  Tensor out_dots = sum(dout * widened(inputs[Slot::out]), -1, {.keepdim = true});
  if (dlog_sum.defined()) out_dots = out_dots - dlog_sum.slice(-1, 0, 1);
  const Tensor dweights = matmul(dout, wide_operand(inputs, Slot::value).transpose(-1, -2));
  const Tensor dscores = weights * (dropped(dweights, inputs, attributes) - out_dots);
  const Tensor slopes = filled(dscores, 0, inputs, attributes) * attributes.scale;
  TensorList grads = {matmul(slopes, wide_operand(inputs, Slot::key)),
                      matmul(slopes.transpose(-1, -2), widened(inputs[Slot::query])),
                      matmul(dropped(weights, inputs, attributes).transpose(-1, -2), dout)};
  if (attributes.gives_dscores) grads.push_back(dscores);
  return grads;
}

}  // namespace kiln::attention
