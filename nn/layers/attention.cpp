#include "kiln/nn/attention.h"

#include <array>
#include <cmath>

#include "kiln/nn/init.h"
#include "kiln/ops.h"
#include "layers/layer_tools.h"

namespace kiln {
namespace {

constexpr const char* attention_layer = "MultiheadAttention";

void check_attended(const TensorList& inputs, const TensorList& weights, int time) {
  const Tensor &query = inputs[0], &key = inputs[1], &value = inputs[2];
  const auto require_shapes = [&](bool holds, const auto&... rule) {
    require_in(attention_layer, holds, "query is ", query.shape(), ", key ", key.shape(), " and value ", value.shape(),
               ", but ", rule...);
  };
  const int rank = query.rank();
  require_shapes((rank == 2 || rank == 3) && key.rank() == rank && value.rank() == rank,
                 "all must have 3 dimensions, or without a batch 2");
  require_shapes(key.size(time) == value.size(time), "key and value must have one length, in dimension ", time);
  for (size_t i = 0; i < 3; ++i) {
    const int64_t features = weights[i % weights.size()].size(1);
    require_shapes(inputs[i].size(-1) == features, std::array{"query", "key", "value"}[i], " must have ", features,
                   " features");
    require_shapes(rank == 2 || inputs[i].size(1 - time) == query.size(1 - time),
                   "they must have one batch size, in dimension ", 1 - time);
  }
}

/// The projected query, key and value, as [batch, heads, length, size].
TensorList project_heads(const TensorList& inputs, const TensorList& weights, const Tensor& bias, int64_t heads,
                         int time) {
  const auto project = [&](const Tensor& x, const Tensor& weight, const Tensor& offsets, int64_t parts) {
    const Tensor y = linear(x.rank() == 2 ? x.unsqueeze(1) : x, weight, offsets);
    return unbind(
        y.view({y.size(0), y.size(1), parts, heads, y.size(2) / parts / heads}).permute({2, 1 - time, 3, time, 4}));
  };
  if (weights.size() == 1 && inputs[0].is_same(inputs[1]) && inputs[0].is_same(inputs[2]))
    return project(inputs[0], weights[0], bias, 3);
  const TensorList matrices = weights.size() == 1 ? chunk(weights[0], 3) : weights;
  const TensorList biases = bias.defined() ? chunk(bias, 3) : TensorList(3);
  TensorList projected;
  for (size_t i = 0; i < 3; ++i) projected.push_back(project(inputs[i], matrices[i], biases[i], 1)[0]);
  return projected;
}

/// Adds a layer's mask, which hides where it is true, to one as `scaled_dot_product_attention` takes it.
Tensor with_mask(const Tensor& joint, const char* name, const Tensor& mask) {
  const bool hides = mask.dtype() == DType::boolean;
  require_in(attention_layer, hides || is_floating(mask.dtype()), name, " must be bool or floating, but is ",
             mask.dtype());
  if (!joint.defined()) return hides ? ~mask : mask;
  if (joint.dtype() == DType::boolean) return hides ? joint & ~mask : where(joint, mask, -HUGE_VAL);
  return hides ? where(mask, -HUGE_VAL, joint) : joint + mask;
}

/// Both masks as one, for scores [batch, heads, queries, keys]; undefined without any.
Tensor joint_mask(const nn::AttendOptions& options, const Shape& scores, bool has_batch) {
  Tensor joint;
  if (const Tensor& mask = options.key_padding_mask; mask.defined()) {
    const Shape wanted = has_batch ? Shape{scores[0], scores[3]} : Shape{scores[3]};
    require_in(attention_layer, mask.shape() == wanted, "key_padding_mask is ", mask.shape(), " but must be ", wanted);
    joint = with_mask(joint, "key_padding_mask", mask.view({scores[0], 1, 1, scores[3]}));
  }
  if (const Tensor& mask = options.attn_mask; mask.defined()) {
    const Shape shared = scores.slice(2, 4), by_head{scores[0] * scores[1], scores[2], scores[3]};
    require_in(attention_layer, mask.shape() == shared || mask.shape() == by_head, "attn_mask is ", mask.shape(),
               " but must be ", shared, " or ", by_head);
    joint = with_mask(joint, "attn_mask", mask.rank() == 2 ? mask : mask.view(scores));
  }
  return joint;
}

/// As in `scaled_dot_product_attention`, a query that sees no key gets zeros.
Tensor attention_weights(const Tensor& query, const Tensor& key, Tensor mask, bool is_causal) {
  Tensor scores = matmul(query / std::sqrt(static_cast<double>(query.size(-1))), key.transpose(-1, -2));
  if (is_causal) mask = with_mask(mask, "", triu(ones(scores.shape().slice(2, 4), {DType::boolean, key.device()}), 1));
  if (!mask.defined()) return softmax(scores, -1);
  scores = mask.dtype() == DType::boolean ? where(mask, scores, -HUGE_VAL) : scores + mask;
  const Tensor sees_nothing = all(scores == -HUGE_VAL, -1, {.keepdim = true});
  return where(sees_nothing, 0, softmax(where(sees_nothing, 0, scores), -1));
}

bool has_one_projection(int64_t embed_dim, const nn::MultiheadAttentionOptions& options) {
  return options.kdim.value_or(embed_dim) == embed_dim && options.vdim.value_or(embed_dim) == embed_dim;
}

Tensor first_projection(bool wanted, int64_t rows, int64_t columns) {
  require_in(attention_layer, columns > 0, "embed_dim, kdim and vdim must be positive, but one is ", columns);
  return wanted ? nn::init::xavier_uniform_(empty({rows, columns})) : Tensor();
}

}  // namespace

nn::Attended detail::attend(const TensorList& inputs, const TensorList& weights, const Tensor& bias, const Heads& heads,
                            const nn::AttendOptions& options) {
  const bool has_batch = inputs[0].rank() == 3;
  const int time = has_batch && heads.batch_first ? 1 : 0;
  check_attended(inputs, weights, time);
  const TensorList projected = project_heads(inputs, weights, bias, heads.count, time);
  const Tensor &query = projected[0], &key = projected[1], &value = projected[2];
  const Tensor mask = joint_mask(options, {query.size(0), heads.count, query.size(2), key.size(2)}, has_batch);

  Tensor mixed, shares;
  if (options.need_weights) {
    shares = dropout(attention_weights(query, key, mask, options.is_causal), heads.dropout);
    mixed = matmul(shares.to(value.dtype()), value);
    if (options.average_attn_weights) shares = mean(shares, 1);
  } else {
    mixed = scaled_dot_product_attention(
        query, key, value, {.attn_mask = mask, .dropout_p = heads.dropout, .is_causal = options.is_causal});
  }
  const Tensor output = mixed.permute(time == 1 ? Shape{0, 2, 1, 3} : Shape{2, 0, 1, 3}).flatten(2);
  if (has_batch) return {output, shares};
  return {output.squeeze(1), shares.defined() ? shares.squeeze(0) : shares};
}

namespace nn {

MultiheadAttention::MultiheadAttention(int64_t embed_dim, int64_t num_heads, const MultiheadAttentionOptions& options)
    : in_proj_weight(add_parameter("in_proj_weight",
                                   first_projection(has_one_projection(embed_dim, options), 3 * embed_dim, embed_dim))),
      q_proj_weight(add_parameter("q_proj_weight", first_projection(!in_proj_weight.defined(), embed_dim, embed_dim))),
      k_proj_weight(add_parameter(
          "k_proj_weight", first_projection(!in_proj_weight.defined(), embed_dim, options.kdim.value_or(embed_dim)))),
      v_proj_weight(add_parameter(
          "v_proj_weight", first_projection(!in_proj_weight.defined(), embed_dim, options.vdim.value_or(embed_dim)))),
      in_proj_bias(add_parameter("in_proj_bias", options.bias ? zeros({3 * embed_dim}) : Tensor())),
      out_proj(add_module("out_proj", Linear(embed_dim, embed_dim, {.bias = options.bias}))),
      num_heads_(num_heads),
      options_(options) {
  require_in(attention_layer, num_heads > 0 && embed_dim % num_heads == 0, "an embed_dim of ", embed_dim,
             " does not split into ", num_heads, " heads");
  require_in(attention_layer, options.dropout >= 0 && options.dropout <= 1, "dropout must be in [0, 1] but is ",
             options.dropout);
  if (options.bias) init::zeros_(out_proj.bias);
}

Attended MultiheadAttention::operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                                        const AttendOptions& options) const {
  const detail::ErrorScope scope(path());
  const TensorList weights =
      in_proj_weight.defined() ? TensorList{in_proj_weight} : TensorList{q_proj_weight, k_proj_weight, v_proj_weight};
  const detail::Heads heads{num_heads_, is_training() ? options_.dropout : 0, options_.batch_first};
  const Attended attended = detail::attend({query, key, value}, weights, in_proj_bias, heads, options);
  return {out_proj(attended.output), attended.weights};
}

std::string MultiheadAttention::extra_repr() const {
  return detail::concat(out_proj.weight.size(1), ", ", num_heads_, detail::option("dropout", options_.dropout, 0),
                        detail::option("batch_first", options_.batch_first, false));
}

TransformerEncoderLayer::TransformerEncoderLayer(int64_t d_model, int64_t nhead,
                                                 const TransformerEncoderLayerOptions& options)
    : self_attn(add_module(
          "self_attn",
          MultiheadAttention(d_model, nhead,
                             {.dropout = options.dropout, .bias = options.bias, .batch_first = options.batch_first}))),
      linear1(add_module("linear1", Linear(d_model, options.dim_feedforward, {.bias = options.bias}))),
      dropout(add_module("dropout", Dropout(options.dropout))),
      linear2(add_module("linear2", Linear(options.dim_feedforward, d_model, {.bias = options.bias}))),
      norm1(add_module("norm1", LayerNorm(d_model, {.eps = options.layer_norm_eps, .bias = options.bias}))),
      norm2(add_module("norm2", LayerNorm(d_model, {.eps = options.layer_norm_eps, .bias = options.bias}))),
      dropout1(add_module("dropout1", Dropout(options.dropout))),
      dropout2(add_module("dropout2", Dropout(options.dropout))),
      activation_(options.activation),
      norm_first_(options.norm_first) {}

Tensor TransformerEncoderLayer::operator()(const Tensor& src, const EncodeOptions& options) const {
  const detail::ErrorScope scope(path());
  const AttendOptions masks{.key_padding_mask = options.src_key_padding_mask,
                            .need_weights = false,
                            .attn_mask = options.src_mask,
                            .is_causal = options.is_causal};
  const auto attend = [&](const Tensor& x) { return dropout1(self_attn(x, x, x, masks).output); };
  const auto feed_forward = [&](const Tensor& x) {
    const Tensor hidden = linear1(x);
    return dropout2(linear2(dropout(activation_ == Activation::gelu ? gelu(hidden) : relu(hidden))));
  };
  const Tensor x = norm_first_ ? src + attend(norm1(src)) : norm1(src + attend(src));
  return norm_first_ ? x + feed_forward(norm2(x)) : norm2(x + feed_forward(x));
}

std::string TransformerEncoderLayer::extra_repr() const {
  return (activation_ == Activation::gelu ? "activation=gelu" : "activation=relu") +
         detail::option("norm_first", norm_first_, false);
}

}  // namespace nn
}  // namespace kiln
