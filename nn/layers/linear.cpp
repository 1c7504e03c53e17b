#include "kiln/nn/linear.h"

#include "kiln/ops/matmul.h"
#include "kiln/ops/random.h"
#include "layers/layer_tools.h"

namespace kiln::nn {
namespace {

Tensor linear_weight(int64_t in_features, int64_t out_features) {
  require_in("Linear", in_features >= 0 && out_features >= 0, "features must not be negative, but got ", in_features,
             " in and ", out_features, " out");
  return detail::initial_weight({out_features, in_features});
}

Tensor embedding_weight(int64_t rows, int64_t width, std::optional<int64_t> padding_idx) {
  require_in("Embedding", rows >= 0 && width >= 0, "sizes must not be negative, but got ", rows, " embeddings of ",
             width);
  require_in("Embedding", !padding_idx || (*padding_idx >= -rows && *padding_idx < rows), "padding_idx ",
             padding_idx.value_or(0), " is out of range for ", rows, " embeddings");
  Tensor weight = randn({rows, width});
  if (padding_idx) weight[*padding_idx].fill_(0);
  return weight;
}

}  // namespace

Linear::Linear(int64_t in_features, int64_t out_features, const LinearOptions& options)
    : weight(add_parameter("weight", linear_weight(in_features, out_features))),
      bias(add_parameter("bias", detail::initial_bias(out_features, weight, options.bias))) {}

Tensor Linear::operator()(const Tensor& x) const { return run_as(*this, linear, x, weight, bias); }

std::string Linear::extra_repr() const {
  return detail::concat(weight.size(1), ", ", weight.size(0), detail::option("bias", bias.defined(), true));
}

Embedding::Embedding(int64_t num_embeddings, int64_t embedding_dim, const EmbeddingOptions& options)
    : weight(add_parameter("weight", embedding_weight(num_embeddings, embedding_dim, options.padding_idx))),
      options_(options) {
  if (options_.padding_idx.value_or(0) < 0) *options_.padding_idx += num_embeddings;
}

Tensor Embedding::operator()(const Tensor& indices) const {
  return run_as(*this, embedding, indices, weight, options_);
}

std::string Embedding::extra_repr() const {
  return detail::concat(weight.size(0), ", ", weight.size(1),
                        detail::option("padding_idx", options_.padding_idx.value_or(-1), -1));
}

}  // namespace kiln::nn
