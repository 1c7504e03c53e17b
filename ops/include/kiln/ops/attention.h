#pragma once

#include <optional>

#include "kiln/tensor.h"

namespace kiln {

/// Options of `scaled_dot_product_attention`.
struct AttentionOptions {
  /// Optional, and broadcast to [..., queries, keys]: bool, true where a query sees a key; or added to the scores.
  Tensor attn_mask = {};
  double dropout_p = 0.0;            ///< Of the attention weights. Give 0 outside training.
  bool is_causal = false;            ///< Query i sees keys 0 to i only.
  std::optional<double> scale = {};  ///< Of the scores: by default 1 / sqrt(head size).
  /// Grouped queries: key and value may have fewer heads (dimension -3) than query, each for a run of query's heads.
  bool enable_gqa = false;
  /// A sliding window: query i sees key j only if |i - j| is less than this.
  std::optional<int64_t> window = {};
};

/// softmax(scale * query key^T) value, for query [..., queries, head size], key [..., keys, head size] and
/// value [..., keys, value size]. A query that sees no key gives a zero row.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

}  // namespace kiln
