#include "attention/composed.h"

#include "elementwise/widened.h"
#include "kiln/autocast.h"
#include "kiln/ops.h"

namespace kiln::attention {
namespace {

constexpr double hidden = -HUGE_VAL;

/// What is added to the scores: minus infinity where a key is hidden. Undefined if there is nothing.
Tensor bias_of(const Tensor& query, const Tensor& key, const Tensor& mask, bool is_causal) {
  if (!mask.defined() && !is_causal) return {};
  const TensorOptions options{compute_dtype(query.dtype()), query.device()};
  const bool is_additive = mask.defined() && is_floating(mask.dtype());
  Tensor bias = is_additive ? mask.to(*options.dtype) : zeros({}, options);
  if (mask.defined() && !is_additive) bias = where(mask, bias, hidden);
  if (!is_causal) return bias;
  const auto places = [](const Tensor& x) { return arange(x.size(-2), {.device = x.device()}); };
  return where(places(key) <= places(query).unsqueeze(1), bias, hidden);
}

Tensor scores_of(const Tensor& query, const Tensor& key, const Tensor& bias, double scale) {
  const Tensor scores = matmul(widened(query) * scale, widened(key).transpose(-1, -2));
  return bias.defined() ? scores + bias : scores;
}

}  // namespace

Tensor composed(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                const Attributes& attributes, double dropout_p) {
  const Autocast keep_wide(std::nullopt);
  Tensor bias = bias_of(query, key, mask, attributes.is_causal), sees_any;
  // A query that sees no key is shown all, so that its softmax is finite, and its result is then cleared. That works
  // on the mask and the result, which are mostly much smaller than the scores.
  if (mask.defined()) {
    sees_any = sum(bias != hidden, -1, {.keepdim = true}) > 0;
    bias = where(sees_any, bias, 0);
  }
  const Tensor weights = softmax(scores_of(query, key, bias, attributes.scale), -1);
  const Tensor out = matmul(dropout(weights, dropout_p), widened(value));
  return (mask.defined() ? where(sees_any, out, 0) : out).to(query.dtype());
}

Tensor composed_log_sum(const Tensor& query, const Tensor& key, const Tensor& mask, const Attributes& attributes) {
  const Tensor scores = scores_of(query, key, bias_of(query, key, mask, attributes.is_causal), attributes.scale);
  const Tensor total = sum(exp(scores), -1, {.keepdim = true});
  return log(where(total > 0, total, 1));
}

TensorList composed_grad(const TensorList& inputs, const Attributes& attributes, const Tensor& dlog_sum) {
  const Tensor query = widened(inputs[0]), key = widened(inputs[1]), value = widened(inputs[2]);
  const Tensor out = widened(inputs[4]), dout = widened(inputs[6]);
  const Tensor bias = bias_of(query, key, inputs[3], attributes.is_causal);
  const Tensor weights = exp(scores_of(query, key, bias, attributes.scale) - inputs[5]);
  Tensor out_dots = sum(dout * out, -1, {.keepdim = true});
  if (dlog_sum.defined()) out_dots = out_dots - dlog_sum;
  const Tensor slopes = weights * (matmul(dout, value.transpose(-1, -2)) - out_dots) * attributes.scale;
  return {matmul(slopes, key), matmul(slopes.transpose(-1, -2), query), matmul(weights.transpose(-1, -2), dout)};
}

}  // namespace kiln::attention
