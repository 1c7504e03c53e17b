#pragma once

#include <cmath>

#include "kiln/detail/op_attrs.h"
#include "kiln/tensor.h"

/// Attention that never stores its weights, as two ops on tensors of [batch, heads, length, size]:
///
///   attention       (query, key, value, mask, bias, kept) -> (out, log_sum)
///   attention_grad  (the same six, out, log_sum, dout)    -> (dquery, dkey, dvalue, and if asked for dscores)
///
///   scores = where(mask, scale query key^T, fill) + bias      out = dropout(softmax(scores)) value
///
/// `mask`, `bias` and `kept` are optional. The first two broadcast to the scores, and `kept` is from `dropout_bits`.
/// Key and value may have fewer heads than query; `dkey` and `dvalue` still have a head for each of query's.
///
/// `log_sum` is log(sum(exp(scores))) of each query, as two numbers that add up to it. The second, the offset, is 0
/// unless a mask or a bias takes a whole row far from 0, as one of -1e9 does: a single number would then have no digits
/// left. From them the gradient finds any weight again, P = exp(score - log_sum). Without dropout:
///
///   dscores = P (dout . value - dout . out)
///   dquery = scale dscores key      dkey = scale dscores^T query      dvalue = P^T dout
namespace kiln::detail {

struct AttentionAttrs {
  double scale = 1;
  bool is_causal = false;
  double dropout_p = 0;
  double fill = -HUGE_VAL;
  double blind_result = 0;  ///< The `out` and `log_sum` of a query that sees no key: 0, or NaN as from `softmax`.
  bool gives_dscores = false;
  int64_t window = 0;  ///< If positive, a query sees only the keys that lie fewer places than this from it.
};

/// The places of the two ops' operands.
struct AttentionSlot {
  static constexpr size_t query = 0, key = 1, value = 2, mask = 3, bias = 4, kept = 5, out = 6, log_sum = 7, dout = 8;
  static constexpr size_t dquery = 0, dkey = 1, dvalue = 2, dscores = 3;  // outputs
};

/// Whether the op is faster than attention in other ops, for this device, dtype and these sizes.
bool suits_fused_attention(const Tensor& query, const Tensor& value);

/// The inputs of `attention`, from the first five in any rank. All but the heads of query, key and value must agree.
/// The dropout, with the `base` of its draw, is the one that the op `dropout` would apply to the weights.
TensorList attention_inputs(TensorList operands, bool is_causal, const DropoutAttrs& dropout, const Tensor& base);

/// Calls `attention`.
TensorList attention_outputs(const TensorList& inputs, const AttentionAttrs& attrs);

/// Calls `attention_grad`, given the inputs and the outputs of `attention`.
TensorList attention_gradients(TensorList inputs, const TensorList& outputs, const Tensor& dout,
                               const AttentionAttrs& attrs);

}  // namespace kiln::detail
