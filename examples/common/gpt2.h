#pragma once

#include <kiln/kiln.h>

#include <string>

/// GPT-2 without dropout, with the parameter names and shapes of its published weights.
namespace example::gpt2 {

namespace nn = kiln::nn;
using kiln::Tensor;

struct Sizes {
  int64_t vocabulary, context, width, layers, heads;
};

/// A linear layer whose weight is [in, out].
struct Projection : nn::Module {
  Projection(int64_t in, int64_t out)
      : weight(add_parameter("weight", kiln::zeros({in, out}))), bias(add_parameter("bias", kiln::zeros({out}))) {}

  Tensor operator()(const Tensor& x) const { return linear(x, weight.transpose(0, 1), bias); }

  Tensor &weight, &bias;
};

struct Block : nn::Module {
  explicit Block(const Sizes& sizes) : width(sizes.width), heads(sizes.heads) {}

  Tensor operator()(Tensor x) const {
    const kiln::TensorList qkv = unbind(c_attn(ln_1(x)).view({x.size(0), x.size(1), 3, heads, width / heads}), 2);
    const Tensor mixed = scaled_dot_product_attention(qkv[0].transpose(1, 2), qkv[1].transpose(1, 2),
                                                      qkv[2].transpose(1, 2), {.is_causal = true});
    x = x + attn_proj(mixed.transpose(1, 2).reshape(x.shape()));
    return x + mlp_proj(gelu(c_fc(ln_2(x)), {.approximate = kiln::Approximation::tanh}));
  }

  int64_t width, heads;
  nn::LayerNorm& ln_1 = add_module("ln_1", nn::LayerNorm(width));
  nn::Module& attn = add_module("attn", nn::Module());
  Projection& c_attn = attn.add_module("c_attn", Projection(width, 3 * width));
  Projection& attn_proj = attn.add_module("c_proj", Projection(width, width));
  nn::LayerNorm& ln_2 = add_module("ln_2", nn::LayerNorm(width));
  nn::Module& mlp = add_module("mlp", nn::Module());
  Projection& c_fc = mlp.add_module("c_fc", Projection(width, 4 * width));
  Projection& mlp_proj = mlp.add_module("c_proj", Projection(4 * width, width));
};

struct Model : nn::Module {
  explicit Model(const Sizes& of_weights) : sizes(of_weights) {}

  /// From tokens [batch, length] to the logits of the token after each, [batch, length, vocabulary].
  Tensor operator()(const Tensor& tokens) const {
    Tensor x = wte(tokens) + wpe.weight.slice(0, 0, tokens.size(1));
    for (const Block& block : h) x = block(x);
    return linear(ln_f(x), wte.weight);  // the head is tied to the embedding
  }

  Sizes sizes;
  nn::Module& body = add_module("transformer", nn::Module());
  nn::Embedding& wte = body.add_module("wte", nn::Embedding(sizes.vocabulary, sizes.width));
  nn::Embedding& wpe = body.add_module("wpe", nn::Embedding(sizes.context, sizes.width));
  nn::ModuleList<Block>& h = body.add_module("h", nn::ModuleList<Block>(sizes.layers, [this] { return Block(sizes); }));
  nn::LayerNorm& ln_f = body.add_module("ln_f", nn::LayerNorm(sizes.width));
};

/// The model of a safetensors file, with the sizes of its weights. Heads have 64 features, as in every size of GPT-2.
inline Model load(const std::string& path) {
  kiln::StateDict weights;
  for (const auto& [name, tensor] : kiln::io::load(path)) {
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias")) continue;  // the causal mask
    weights[name.starts_with("transformer.") ? name : "transformer." + name] = tensor;
  }
  const Tensor tokens = weights["transformer.wte.weight"], places = weights["transformer.wpe.weight"];
  if (!tokens.defined() || !places.defined()) throw kiln::Error(path + " holds no GPT-2: it lacks wte or wpe");
  Sizes sizes{tokens.size(0), places.size(0), tokens.size(1), 0, tokens.size(1) / 64};
  if (sizes.heads == 0 || sizes.width % 64 != 0) throw kiln::Error(path + ": the width is not a multiple of 64");
  while (weights.contains("transformer.h." + std::to_string(sizes.layers) + ".ln_1.weight")) ++sizes.layers;
  Model model(sizes);
  model.load_state_dict(weights);
  return model;
}

}  // namespace example::gpt2
