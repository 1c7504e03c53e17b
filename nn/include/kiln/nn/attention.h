#pragma once

#include <optional>

#include "kiln/nn/linear.h"
#include "kiln/nn/normalization.h"
#include "kiln/nn/utility.h"

namespace kiln::nn {

/// Options of `MultiheadAttention`.
struct MultiheadAttentionOptions {
  double dropout = 0.0;  ///< Of the attention weights, in training mode.
  bool bias = true;
  std::optional<int64_t> kdim = {};  ///< The key's features: by default `embed_dim`.
  std::optional<int64_t> vdim = {};  ///< The value's, likewise.
  bool batch_first = false;          ///< Whether the inputs and the output are [batch, length, features].
};

/// Options of a call of `MultiheadAttention`. A mask is bool and true where a key is hidden, the opposite of one for
/// `scaled_dot_product_attention`; or it is floating, and added to the scores.
struct AttendOptions {
  Tensor key_padding_mask = {};  ///< [batch, keys]
  bool need_weights = true;      ///< Without them, attention takes much less time and memory.
  Tensor attn_mask = {};         ///< [queries, keys] or [batch * heads, queries, keys]
  bool average_attn_weights = true;
  bool is_causal = false;  ///< Query i sees keys 0 to i only. It needs no `attn_mask`.
};

/// The result of `MultiheadAttention`.
struct Attended {
  Tensor output;
  Tensor weights;  ///< [batch, queries, keys]; without the average [batch, heads, queries, keys]; or undefined
};

/// Attention with `num_heads` heads, between projections of its inputs [length, batch, features] or [length, features].
class MultiheadAttention : public Module {
 public:
  MultiheadAttention(int64_t embed_dim, int64_t num_heads, const MultiheadAttentionOptions& options = {});
  Attended operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                      const AttendOptions& options = {}) const;
  std::string extra_repr() const override;

  Tensor& in_proj_weight;  ///< [3 * embed_dim, embed_dim]. With another `kdim` or `vdim`, the next three serve.
  Tensor& q_proj_weight;
  Tensor& k_proj_weight;
  Tensor& v_proj_weight;
  Tensor& in_proj_bias;  ///< [3 * embed_dim], or undefined
  Linear& out_proj;

 private:
  int64_t num_heads_;
  MultiheadAttentionOptions options_;
};

/// What stands between the two products of a `TransformerEncoderLayer`.
enum class Activation : uint8_t { relu, gelu };

/// Options of `TransformerEncoderLayer`.
struct TransformerEncoderLayerOptions {
  int64_t dim_feedforward = 2048;
  double dropout = 0.1;
  Activation activation = Activation::relu;
  double layer_norm_eps = 1e-5;
  bool batch_first = false;
  bool norm_first = false;  ///< Normalise each branch's input, and not its sum with that input.
  bool bias = true;
};

/// Options of a call of `TransformerEncoderLayer`. They mean what those of `AttendOptions` do.
struct EncodeOptions {
  Tensor src_mask = {};
  Tensor src_key_padding_mask = {};
  bool is_causal = false;
};

/// Self-attention and then a network of two layers, each of which is added to its input.
class TransformerEncoderLayer : public Module {
 public:
  TransformerEncoderLayer(int64_t d_model, int64_t nhead, const TransformerEncoderLayerOptions& options = {});
  Tensor operator()(const Tensor& src, const EncodeOptions& options = {}) const;
  std::string extra_repr() const override;

  MultiheadAttention& self_attn;
  Linear& linear1;
  Dropout& dropout;
  Linear& linear2;
  LayerNorm& norm1;
  LayerNorm& norm2;
  Dropout& dropout1;
  Dropout& dropout2;

 private:
  Activation activation_;
  bool norm_first_;
};

}  // namespace kiln::nn

namespace kiln::detail {

struct Heads {
  int64_t count;
  double dropout;
  bool batch_first;
};

/// `MultiheadAttention` up to its last projection. `inputs` are the query, key and value, and `weights` has one matrix
/// for all three or one for each.
nn::Attended attend(const TensorList& inputs, const TensorList& weights, const Tensor& bias, const Heads& heads,
                    const nn::AttendOptions& options);

}  // namespace kiln::detail
