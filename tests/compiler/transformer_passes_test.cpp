// The passes round attention's gradient, and a whole transformer.
#include "examples/common/gpt.h"
#include "support/support.h"

namespace kiln::test {
namespace {

class TransformerPasses : public OnDevice {
 protected:
  static Tensor normal(const Shape& shape, DType dtype = DType::f32) { return randn(shape, on_device()).to(dtype); }
  static Tensor leaf(const Shape& shape, DType dtype = DType::f32) { return normal(shape, dtype).requires_grad_(); }

  /// Holds the compiled step to the eager one, and tells how many calls it makes. On a GPU, two variants of a kernel
  /// may contract different products.
  static int calls_of(const std::function<TensorList()>& step) {
    const TensorList wanted = step();
    auto compiled = compile(step);
    compiled();
    const TensorList actual = compiled();
    for (size_t i = 0; i < wanted.size(); ++i) {
      EXPECT_TRUE(device().is_cuda() ? is_close(actual[i], wanted[i]) : has_same_bits(actual[i], wanted[i]))
          << "result " << i << " of\n"
          << compiled.explain();
    }
    return compiled.stats().calls;
  }
};
INSTANTIATE_TEST_SUITE_P(, TransformerPasses, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

TEST_P(TransformerPasses, AttentionWritesItsGradientsJoined) {
  if (device().is_cuda() && device().compute_capability() < 80) GTEST_SKIP() << "attention is composed of other ops";
  for (const int64_t batch : {1, 2}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      if (device().is_cuda() && dtype == DType::f32) continue;  // composed of other ops
      SCOPED_TRACE(::testing::Message() << batch << ' ' << dtype);
      const int64_t length = 70, heads = 2, size = 32;
      const Tensor qkv = leaf({batch, length, 3 * heads * size}, dtype);
      const Tensor dout = normal({batch, heads, length, size}, dtype);
      const auto differentiate = [&](TensorList parts, bool keeps_dquery = false) {
        for (Tensor& part : parts) part = part.view({batch, length, heads, size}).transpose(1, 2);
        const Tensor out = scaled_dot_product_attention(parts[0], parts[1], parts[2], {.is_causal = true});
        return grad({out}, keeps_dquery ? TensorList{qkv, parts[0]} : TensorList{qkv}, {.grad_outputs = {dout}});
      };
      EXPECT_EQ(2, calls_of([&] { return differentiate(unbind(qkv.view({batch, length, 3, heads, size}), 2)); }));
      EXPECT_EQ(2, calls_of([&] { return differentiate(unbind(qkv.view({batch, length, heads, 3, size}), 3)); }));
      EXPECT_EQ(2, calls_of([&] { return differentiate(split(qkv, heads * size, 2)); }));
      EXPECT_GT(calls_of([&] { return differentiate(split(qkv, heads * size, 2), true); }), 2);
    }
  }
}

TEST_P(TransformerPasses, AGptKeepsItsGradientsAndHasNoLoneNormOrCat) {
  example::Gpt model({.layers = 2, .width = 64, .heads = 2, .context = 16});
  model.to(device());
  const Tensor tokens = randint(0, 256, {2, 16}, on_device(DType::i64));
  const auto step = [&] {
    const Autocast autocast(DType::bf16);
    return grad(cross_entropy(model(tokens), tokens.flatten()) * 32, model.parameters());
  };
  auto compiled = compile(step);
  const TensorList wanted = step(), actual = compiled();
  for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(is_close(actual[i], wanted[i], 0.1)) << "parameter " << i;
  const KernelLog log;
  compiled();
  EXPECT_EQ(log.count("layer_norm") + log.count("layer_norm_grad"), 0);
  EXPECT_EQ(log.count("cat"), 0);
}

}  // namespace
}  // namespace kiln::test
