// Generated code has too many forms to list, so these steps each reach one way of sharing out the work.
#include <kiln/kernel.h>
#include <kiln/kiln.h>

#include "cases.h"

namespace kiln::test {
namespace {

using Forward = Tensor (*)(const TensorList&);

KILN_FUNCTOR(PlusProduct, numeric, (T a, T b), { return a + a * b; });

Tensor drawn(const Shape& shape, DType dtype = DType::f32) { return randn(shape).to(dtype).to(Device::cuda()); }

CaseGroup one_case(const std::string& name, const std::function<void()>& run, std::vector<std::string> kernels = {}) {
  return {name, [run](const VisitCase& visit) { visit({"", Case::Kind::generated, run}); }, std::move(kernels)};
}

/// Compiles a function of leaves of these shapes, with its backward pass. Images are channels-last.
CaseGroup both_ways(const std::string& name, DType dtype, const std::vector<Shape>& shapes, Forward forward,
                    std::vector<std::string> kernels = {"fused nvrtc"}) {
  const auto run = [=] {
    TensorList leaves;
    for (const Shape& shape : shapes) {
      const Tensor values = drawn(shape, dtype);
      leaves.push_back((shape.rank() == 4 ? to_channels_last(values) : values).requires_grad_());
    }
    compile(
        [&] {
          const Tensor y = forward(leaves);
          TensorList results =
              grad(y, leaves, {.grad_outputs = {flip(y.detach(), {0})}});  // which fuses with neither pass
          results.push_back(y.detach());
          return results;
        },
        {.regions = false})();
  };
  return one_case(name, run, std::move(kernels));
}

/// Two steps, since the second finds the optimizer's state and the weights' 16-bit copies.
void train_twice(nn::Module& model, std::optional<DType> dtype, const std::function<Tensor()>& find_loss) {
  model.to(Device::cuda());
  optim::AdamW optimizer(model.parameters());
  auto step = compile([&] {
    optimizer.zero_grad();
    const Autocast autocast(dtype);
    const Tensor loss = find_loss();
    loss.backward();
    clip_grad_norm_(model.parameters(), 1);
    optimizer.step();
    return loss.detach();
  });
  step();
  step();
}

void train_mlp() {
  nn::Sequential net(nn::Linear(20, 64), nn::Tanh(), nn::Linear(64, 64), nn::ReLU(), nn::Linear(64, 10));
  const Tensor x = drawn({300, 20}), labels = randint(0, 10, {300}).to(Device::cuda());
  train_twice(net, {}, [&] { return cross_entropy(net(x), labels); });
}

/// Enough rows that a region's blocks take several tiles each.
void train_field() {
  nn::Sequential net(nn::Linear(3, 40), nn::LayerNorm(40), nn::SiLU(), nn::Linear(40, 32), nn::ReLU(),
                     nn::Linear(32, 3));
  const Tensor x = drawn({40001, 3});
  train_twice(net, DType::bf16, [&] { return mse_loss(net(x).to(DType::f32), x); });
}

void train_transformer() {
  nn::Sequential net(nn::Embedding(50, 64), nn::TransformerEncoderLayer(64, 2, {.dim_feedforward = 128}));
  const Tensor tokens = randint(0, 50, {37, 3}).to(Device::cuda());
  train_twice(net, DType::bf16, [&] { return cross_entropy(net(tokens).flatten(0, 1), tokens.flatten()); });
}

void train_lstm() {
  nn::LSTM lstm(12, 32);
  const Tensor x = drawn({3, 9, 12});
  train_twice(lstm, {}, [&] { return mean(lstm(x).output); });
}

void run_users_functor() {
  static const Op& op = define_elementwise<PlusProduct>({.name = "plus_product"});
  const Tensor x = drawn({37, 40});
  for (const Tensor& other : {x, x[0], drawn({40, 37}).transpose(0, 1)}) op({x, other});
}

Tensor residual_norm(const TensorList& x) { return layer_norm(x[0] + dropout(x[0], 0.1), x[1].shape(), x[1], x[2]); }
Tensor middle_softmax(const TensorList& x) { return softmax(x[0] * 0.5, 1); }
Tensor column_totals(const TensorList& x) { return sum(abs(x[0]), 0) + amax(x[0] * 2, 0); }
Tensor transposed_sum(const TensorList& x) { return tanh(x[0] + x[1].transpose(0, 1)); }
Tensor joined(const TensorList& x) { return sigmoid(pad(cat({x[0] * 2, exp(x[1])}, 1), {1, -2, 0, 3})); }
Tensor pooled_norm(const TensorList& x) {
  return max_pool2d(silu(batch_norm(x[0], {}, {}, x[1], x[2], {.training = true})), 2);
}
Tensor dense(const TensorList& x) { return dropout(gelu(linear(tanh(x[0]), x[1], x[2])), 0.1); }
Tensor gated(const TensorList& x) { return glu(linear(x[0], x[1], x[2])); }
Tensor dense_norm(const TensorList& x) { return layer_norm(linear(x[0], x[1], x[2]) + 1, x[2].shape(), x[2], x[2]); }
Tensor norm_dense(const TensorList& x) { return linear(layer_norm(x[0], x[2].shape(), x[2], x[2]), x[1]); }
Tensor woven(const TensorList& x) { return rotary_embedding(x[0], {}, {.interleaved = true}); }
Tensor rotated(const TensorList& x) {
  const TensorList parts = chunk(linear(x[0], x[1]).view({-1, 9, 48}).transpose(0, 1), 3, 0);
  const Tensor query = rotary_embedding(parts[0]), key = rotary_embedding(parts[1]);
  return flip(query, {0}) + flip(key, {0}) + flip(parts[2], {0});
}
Tensor convolved(const TensorList& x) { return relu(conv2d(tanh(x[0]), x[1], x[2], {.padding = 1})); }
Tensor normed(const TensorList& x) { return batch_norm(conv2d(x[0], x[1], x[2]), {}, {}, {}, {}, {.training = true}); }

}  // namespace

std::vector<CaseGroup> step_cases() {
  using enum DType;
  const std::vector<std::string> small = {"fused_linear small", "fused_matmul small"};
  const std::vector<std::string> tiled = {"fused_linear tiled", "fused_matmul tiled"};
  const std::vector<std::string> strips = {"fused_conv2d mma", "fused_conv2d_input_grad mma"};
  const std::vector<std::string> windows = {"fused_conv2d window", "fused_conv2d_input_grad window",
                                            "fused_conv2d_weight_grad window"};
  return {
      both_ways("short rows", f32, {{700, 7}, {7}, {7}}, residual_norm),
      both_ways("a warp's rows", bf16, {{150, 384}, {384}, {384}}, residual_norm),
      both_ways("a block's rows", f32, {{9, 4096}, {4096}, {4096}}, residual_norm),
      both_ways("rows with gaps", f32, {{6, 100, 44}}, middle_softmax),
      both_ways("totals in parts", bf16, {{1999, 136}}, column_totals),
      both_ways("a transposition", f32, {{200, 136}, {136, 200}}, transposed_sum),
      both_ways("pieces", f32, {{3, 1, 40}, {3, 66, 40}}, joined),
      both_ways("a pooled norm", bf16, {{4, 16, 10, 6}, {16}, {16}}, pooled_norm),
      both_ways("a small product", f32, {{37, 20}, {44, 20}, {44}}, dense, small),
      both_ways("a product in 16 bits", bf16, {{300, 136}, {72, 136}, {72}}, dense),  // `pipelined`, on Hopper
      both_ways("a product of odd sizes", f16, {{70, 45}, {77, 45}, {77}}, dense, tiled),
      both_ways("a split product", f32, {{4200, 40}, {24, 40}, {24}}, dense, {"fused_matmul tiled"}),
      // These three are `holding`, on Hopper. The second's blocks form clusters.
      both_ways("a norm after a product", bf16, {{8203, 72}, {168, 72}, {168}}, dense_norm),
      both_ways("a norm before a product", bf16, {{8203, 184}, {392, 184}, {184}}, norm_dense),
      both_ways("a rotation after a product", bf16, {{8203, 72}, {432, 72}}, rotated),
      both_ways("woven arrays", bf16, {{5, 700, 48}}, woven),
      both_ways("small gates", f32, {{7, 16}, {26, 16}, {26}}, gated, {"fused_linear small"}),
      both_ways("gates in 16 bits", bf16, {{70, 128}, {192, 128}, {192}}, gated),
      both_ways("tiled gates", f16, {{70, 45}, {78, 45}, {78}}, gated, {"fused_linear tiled"}),
      both_ways("few channels", f32, {{3, 1, 13, 12}, {32, 1, 3, 3}, {32}}, convolved, {"fused_conv2d few_channels"}),
      both_ways("strips", f32, {{2, 32, 11, 10}, {32, 32, 3, 3}, {32}}, convolved, strips),
      both_ways("windows", bf16, {{2, 16, 19, 10}, {24, 16, 3, 3}, {24}}, convolved, windows),
      both_ways("wide filters", bf16, {{3, 64, 13, 10}, {72, 64, 3, 3}, {72}}, normed),  // `pipelined`, on Hopper
      one_case("an MLP", train_mlp, {"fused_rows nvrtc"}),
      one_case("a field", train_field),
      one_case("a transformer", train_transformer),
      one_case("an LSTM", train_lstm),
      one_case("a user's functor", run_users_functor, {"plus_product nvrtc"}),
  };
}

}  // namespace kiln::test
