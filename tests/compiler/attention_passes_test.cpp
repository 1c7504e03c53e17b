// Attention that is written out, and the copies round the fused ops.
#include <kiln/detail/gpu.h>

#include <cmath>

#include "support/random_cases.h"

namespace kiln::test {
namespace {

/// What a model does to the dot products before the softmax, or to the weights after it.
using ScoreStep = std::function<Tensor(const Tensor&)>;

class AttentionPasses : public OnDevice {
 protected:
  static constexpr int64_t batch = 2, heads = 2, length = 21, size = 16, width = heads * size;

  void SetUp() override {
    OnDevice::SetUp();
    if (IsSkipped()) return;
    if (device().is_cuda() && detail::gpu::properties(device()).compute_capability < 80) GTEST_SKIP() << "no TF32";
    set_allow_tf32(true);
    qkv_ = leaf({batch, length, 3 * width});
    dout_ = randn({batch, length, width}, on_device());
    triangle_ = tril(ones({1, 1, length, length}, on_device()));
  }

  static Tensor leaf(const Shape& shape) { return randn(shape, on_device()).requires_grad_(); }
  static Tensor unchanged(const Tensor& x) { return x; }
  static Tensor scaled(const Tensor& x) { return x * 0.25; }

  TensorList split_heads() const {
    TensorList parts = split(qkv_, width, 2);
    for (Tensor& part : parts) part = part.view({batch, length, heads, size}).transpose(1, 2);
    return parts;
  }

  static Tensor join_heads(const Tensor& x) { return x.transpose(1, 2).contiguous().view({batch, length, width}); }

  /// The result and the gradients of `qkv_` and `others`.
  TensorList differentiate(const Tensor& out, TensorList others = {}) const {
    others.push_back(qkv_);
    TensorList results = grad({out}, others, {.grad_outputs = {dout_.to(out.dtype())}});
    results.push_back(out.detach());
    return results;
  }

  TensorList train(const ScoreStep& before, const ScoreStep& after = unchanged, const TensorList& others = {}) const {
    const TensorList x = split_heads();
    const Tensor weights = softmax(before(matmul(x[0], x[1].transpose(-1, -2))), -1);
    return differentiate(join_heads(matmul(after(weights), x[2])), others);
  }

  /// Holds the compiled step to the eager one, and tells how often it calls each of `ops`.
  static std::vector<int> counts(const std::function<TensorList()>& step, const std::vector<std::string>& ops,
                                 double tolerance = device().is_cuda() ? 1e-2 : 1e-4) {
    auto compiled = compile(step);
    compiled();
    const RandomState draws = random_state();
    const TensorList wanted = step();
    set_random_state(draws);
    const KernelLog log;
    const TensorList actual = compiled();
    std::vector<int> found;
    found.reserve(ops.size());
    for (const std::string& op : ops) found.push_back(static_cast<int>(log.count(op)));
    for (size_t i = 0; i < wanted.size(); ++i)
      EXPECT_TRUE(is_close(actual[i], wanted[i], tolerance)) << "result " << i << " of\n" << compiled.explain();
    return found;
  }

  static bool is_fused(const std::function<TensorList()>& step, double tolerance = device().is_cuda() ? 1e-2 : 1e-4) {
    return counts(step, {"attention", "attention_grad", "softmax", "matmul"}, tolerance) == std::vector{1, 1, 0, 0};
  }

  static bool stays(const std::function<TensorList()>& step) { return counts(step, {"attention"})[0] == 0; }

  Tensor qkv_, dout_, triangle_;
};
INSTANTIATE_TEST_SUITE_P(, AttentionPasses, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

TEST_P(AttentionPasses, WrittenOutItIsOneCallEachWayWithNoCopies) {
  const auto step = [&] { return train(scaled); };
  EXPECT_TRUE(is_fused(step));
  EXPECT_EQ(counts(step, {"cat"})[0], 0);
  auto compiled = compile(step);
  compiled();
  EXPECT_LE(compiled.stats().calls, 3) << compiled.explain();  // the result is copied, since the gradient reads it too
}

TEST_P(AttentionPasses, TakesAnyMixOfScalesMasksBiasesAndDropout) {
  const Tensor padding = (arange(length, on_device()) < floats({length, 9}).unsqueeze(1)).view({batch, 1, 1, length});
  const Tensor seen = rand({length, length}, on_device()) > rand({length, 1}, on_device()) * 1.3;  // some rows see none
  const Tensor bias = randn({heads, length, length}, on_device()), temperature = full({}, 4, on_device());
  const std::vector<ScoreStep> scales = {unchanged, scaled, [](const Tensor& s) { return s / 4; },
                                         [&](const Tensor& s) { return s / temperature; },
                                         [](const Tensor& s) { return s / full({}, 4, on_device()); }};
  const std::vector<ScoreStep> masks = {
      unchanged,
      [&](const Tensor& s) { return masked_fill(s, triangle_ == 0, -HUGE_VAL); },
      [&](const Tensor& s) { return masked_fill(masked_fill(s, triangle_ == 0, -1e9), ~padding, -1e9); },
      [&](const Tensor& s) { return where(seen, s, full({}, -1e4, on_device())); },
      [&](const Tensor& s) { return masked_fill(s + bias, ~seen, -3) / 2; },
      [&](const Tensor& s) { return bias + where(triangle_ > 0, s, -3.4e38) + (padding.to(DType::f32) - 1) * 1e4; }};
  for (size_t i = 0; i < scales.size() * masks.size(); ++i) {
    const auto before = [&](const Tensor& s) { return masks[i % masks.size()](scales[i % scales.size()](s)); };
    const auto after = [&](const Tensor& weights) { return dropout(weights, i % 4 < 2 ? 0.2 : 0); };
    const bool is_steep = i % scales.size() == 0 && device().is_cuda();  // TF32 rounds large scores
    EXPECT_TRUE(is_fused([&] { return train(before, after); }, is_steep ? 0.1 : device().is_cuda() ? 1e-2 : 1e-4)) << i;
  }
}

TEST_P(AttentionPasses, TakesAutocastAndCasts) {
  const auto step = [&] {
    const Autocast autocast(DType::bf16);
    return train([&](const Tensor& s) { return masked_fill(s * 0.25, triangle_ == 0, -HUGE_VAL); },
                 [](const Tensor& weights) { return dropout(weights, 0.1); });
  };
  EXPECT_TRUE(is_fused(step, 0.05));
  qkv_ = qkv_.detach().to(DType::f16).requires_grad_();
  const auto widen = [](const Tensor& s) { return (s * 0.25).to(DType::f32); };
  EXPECT_TRUE(is_fused([&] { return train(widen, [](const Tensor& w) { return w.to(DType::f16); }); }, 0.01));
}

TEST_P(AttentionPasses, TakesHeadsInTheBatchAndAScaledQuery) {
  EXPECT_TRUE(is_fused([&] {
    TensorList x = split_heads();
    for (Tensor& part : x) part = part.flatten(0, 1);
    const Tensor dots = matmul(x[0] * 0.25, x[1].transpose(1, 2)).view({batch, heads, length, length});
    const Tensor weights = softmax((dots + log(triangle_)).flatten(0, 1), -1);
    return differentiate(join_heads(matmul(weights, x[2]).view({batch, heads, length, size})));
  }));
}

TEST_P(AttentionPasses, GivesTheGradientsOfABiasAndOfATemperature) {
  const Tensor bias = leaf({heads, length, length}), temperature = full({}, 0.25, on_device()).requires_grad_();
  const auto biased = [&](const Tensor& s) { return masked_fill(s * 0.25 + bias, triangle_ == 0, -2); };
  EXPECT_TRUE(is_fused([&] { return train(biased, unchanged, {bias}); }));
  const auto tempered = [&](const Tensor& s) { return s * temperature; };
  const auto step = [&] { return train(tempered, unchanged, {temperature}); };
  EXPECT_EQ(counts(step, {"attention", "softmax"}, device().is_cuda() ? 0.1 : 1e-3), (std::vector{1, 0}));
}

TEST_P(AttentionPasses, TakesAnyOfTheGradientsOrNone) {
  for (int wanted = 0; wanted < 8; ++wanted) {
    TensorList x, leaves;
    for (int i = 0; i < 3; ++i) {
      x.push_back(randn({batch, size, length}, on_device()).requires_grad_((wanted >> i & 1) != 0));
      if (x.back().requires_grad()) leaves.push_back(x.back());
    }
    const auto step = [&] {
      const Tensor out = matmul(softmax(matmul(x[0].transpose(1, 2), x[1]) / 4, 2), x[2].transpose(1, 2));
      TensorList results = leaves.empty() ? TensorList() : grad(sum(out * out), leaves);
      results.push_back(out.detach());
      return results;
    };
    EXPECT_EQ(counts(step, {"attention", "softmax", "matmul"}), (std::vector{1, 0, 0})) << wanted;
  }
}

TEST_P(AttentionPasses, ARowThatSeesNoKeyIsStillNan) {
  const auto step = [&] {
    const NoGrad no_grad;
    const TensorList x = split_heads();
    const Tensor scores = masked_fill(matmul(x[0], x[1].transpose(-1, -2)) / 4, triangle_ > 0, -HUGE_VAL);
    return TensorList{matmul(softmax(scores, -1), x[2])};
  };
  ASSERT_TRUE(std::isnan(sum(step()[0]).item<double>()));
  EXPECT_EQ(counts(step, {"attention"})[0], 1);
}

TEST_P(AttentionPasses, StaysIfTheWeightsAreUsedOrChanged) {
  for (const bool is_summed : {false, true}) {
    EXPECT_TRUE(stays([&] {
      Tensor seen;
      TensorList results = train(scaled, [&](const Tensor& weights) {
        seen = is_summed ? sum(weights.detach(), 2) : weights.detach();
        return weights;
      });
      results.push_back(seen);
      return results;
    }));
  }
  EXPECT_TRUE(stays([&] { return train(scaled, [&](const Tensor& weights) { return weights * triangle_; }); }));
  EXPECT_TRUE(stays([&] { return train([](const Tensor& s) { return tanh(s / 4); }); }));
  EXPECT_TRUE(stays([&] { return train([](const Tensor& s) { return dropout(s / 4, 0.5); }); }));
  EXPECT_TRUE(stays([&] {
    const TensorList x = split_heads();
    return differentiate(join_heads(matmul(softmax(matmul(x[0], x[1].transpose(-1, -2)) / 4, 2), x[2])));
  }));
}

TEST_P(AttentionPasses, StaysIfAnOperandChangesBeforeTheBackwardPass) {
  const Tensor bias = zeros({length, length}, on_device());
  EXPECT_TRUE(stays([&] {
    bias.copy_(randn_like(bias));
    return train([&](const Tensor& s) { return s / 4 + bias; },
                 [&](const Tensor& weights) {
                   bias.fill_(0);
                   return weights;
                 });
  }));
}

TEST_P(AttentionPasses, KeepsWhatAHookDoesToAGradient) {
  const ScoreStep doubling = [](const Tensor& x) {
    register_hook(x, [](const Tensor& gradient) { return gradient * 2; });
    return x;
  };
  EXPECT_TRUE(stays([&] { return train(scaled, doubling); }));
  EXPECT_EQ(counts([&] { return train([&](const Tensor& s) { return doubling(s / 4); }); }, {"attention"})[0], 1);
}

TEST_P(AttentionPasses, StaysUnderASecondDerivative) {
  EXPECT_TRUE(stays([&] {
    const TensorList x = split_heads();
    const Tensor out = join_heads(matmul(softmax(matmul(x[0], x[1].transpose(-1, -2)) / 4, -1), x[2]));
    return grad(sum(grad(sum(out * dout_), {qkv_}, {.create_graph = true})[0] * qkv_), {qkv_});
  }));
}

TEST_P(AttentionPasses, ReadsRepeatedHeadsInPlace) {
  const Tensor query = leaf({batch, length, 6, size}), key = leaf({batch, length, 2, size}), value = leaf(key.shape());
  for (const bool repeats_first : {false, true}) {
    const auto repeated = [&](const Tensor& x) {
      if (repeats_first) return x.unsqueeze(3).expand({batch, length, 2, 3, size}).flatten(2, 3).transpose(1, 2);
      return x.transpose(1, 2).unsqueeze(2).expand({batch, 2, 3, length, size}).flatten(1, 2);
    };
    const auto step = [&] {
      const Tensor out = scaled_dot_product_attention(query.transpose(1, 2), repeated(key), repeated(value));
      return grad(sum(out * out), {query, key, value});
    };
    EXPECT_EQ(counts(step, {"attention", "attention_grad"}), (std::vector{1, 1}));
    auto compiled = compile(step);
    compiled();
    const std::string plan = compiled.explain();
    const size_t line = plan.find(" attention ");
    EXPECT_LT(plan.find("[2, 2, 21, 16]", line), plan.find('\n', line)) << plan;
  }
}

}  // namespace
}  // namespace kiln::test
