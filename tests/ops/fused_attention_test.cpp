#include <kiln/detail/gpu.h>

#include "attention_cases.h"

namespace kiln::test::attending {
namespace {

/// Tests of the fused ops, which a GPU before compute capability 8.0 does not take.
class FusedAttention : public OnDevice {
 protected:
  void SetUp() override {
    OnDevice::SetUp();
    if (!IsSkipped() && device().is_cuda() && detail::gpu::properties(device()).compute_capability < 80)
      GTEST_SKIP() << "no bf16 matrix units";
  }
};
INSTANTIATE_TEST_SUITE_P(, FusedAttention, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

TEST_P(FusedAttention, TakesViewsAndGivesOneWithALaunchEachWay) {
  for (const int64_t size : {8, 32, 48, 64, 80, 128}) {
    const Case c = projected_case({2, 3, 20, size}, on_device(DType::bf16));
    const KernelLog log;
    const Tensor out = by_kiln(c)[0];
    const char* const kernel = device().is_cuda() ? "mma" : "panels";
    EXPECT_EQ(log.count("attention", kernel), 1);
    EXPECT_EQ(log.count("attention_grad", kernel), 1);
    EXPECT_EQ(log.entries().size(), 2U);
    EXPECT_TRUE(out.transpose(1, 2).is_contiguous());
  }
}

TEST_P(FusedAttention, TakesF32InTf32) {
  set_allow_tf32(true);
  RandomCases random(4);
  for (int i = 0; i < case_count(device().is_cuda() ? 32 : 4, 300); ++i) {
    const Case c = case_with_options(random, i, on_device());
    const KernelLog log;
    expect_matches_loops(c, 3 * tolerance_of(DType::f16) / tolerance_of(DType::f32));
    if (!device().is_cuda()) continue;
    EXPECT_EQ(log.count("attention", "mma"), 1);
    EXPECT_EQ(log.count("attention_grad", "mma"), 1);
  }
}

TEST_P(FusedAttention, RepeatsBitForBitCompiledToo) {
  const Case c = projected_case({device().is_cuda() ? 32 : 1, 6, 200, 64}, on_device(DType::bf16));
  const Results first = by_kiln(c);
  auto step = compile([&] { return by_kiln(c); });
  for (int run = 0; run < 3; ++run) {
    const TensorList again = step();
    for (size_t i = 0; i < first.size(); ++i) EXPECT_TRUE(has_same_bits(again[i], first[i])) << result_names[i];
  }
}

TEST_P(FusedAttention, MemoryIsLinearInLength) {
  const auto peak_bytes = [](int64_t length) {
    Case c = projected_case({1, 1, length, 32}, on_device(DType::bf16));
    c.options.attn_mask = arange(length, on_device()) > 2;
    reset_peak_memory(device());
    const size_t before = memory_stats(device()).allocated_bytes;
    by_kiln(c);
    return memory_stats(device()).peak_allocated_bytes - before;
  };
  EXPECT_LT(peak_bytes(2048), 5 * peak_bytes(512));
  EXPECT_LT(peak_bytes(2048), 2048U * 2048);
}

/// The kernels of compute capability 9.0, forced at every size.
class HopperAttention : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (!IsSkipped() && Device::cuda().compute_capability() != 90) GTEST_SKIP() << "it needs compute capability 9.0";
    if (IsSkipped()) return;
    forward_.emplace("attention", "hopper");
    gradient_.emplace("attention_grad", "hopper");
  }

 private:
  std::optional<ForceKernel> forward_, gradient_;
};

TEST_F(HopperAttention, MatchesLoopsAtAwkwardSizes) {
  RandomCases random(7);
  constexpr std::pair<int64_t, int64_t> sizes[] = {{64, 64}, {128, 128}, {40, 8}, {72, 88}};
  for (int i = 0; i < case_count(48, 1000); ++i) {
    const auto [size, value_size] = sizes[i % 4];
    const TensorOptions options{i % 4 == 2 ? DType::f16 : DType::bf16, Device::cuda()};
    const auto length = [&] {
      return random.below(4) == 0 ? 64 + 64 * random.below(3) : 1 + random.below(i % 5 == 0 ? 700 : 200);
    };
    const int64_t queries = length(), keys = random.below(2) == 0 ? queries : length();
    const int64_t batch = queries * keys < 10'000 ? 2 : 1, heads = batch * (1 + random.below(2));
    Case c{randn({batch, queries, heads, size}, options).transpose(1, 2),
           randn({batch, batch, keys, size}, options),
           randn({keys, batch, batch, value_size}, options).permute({1, 2, 0, 3}),
           randn({batch, heads, queries, value_size}, options),
           {.is_causal = random.below(2) == 0, .enable_gqa = true}};
    if (random.below(2) == 0) c.options.window = 1 + random.below(keys);
    const KernelLog log;
    expect_matches_loops(c, 3);
    EXPECT_EQ(log.count("attention", "hopper") + log.count("attention_grad", "hopper"), 2);
  }
}

TEST_F(HopperAttention, MatchesLoopsInTheTilesOfLongSequences) {
  for (const int64_t size : {48, 128}) {
    Case c = normal_case({1, 1, size == 48 ? 1100 : 1030, size}, 1040, {DType::bf16, Device::cuda()});
    c.options = {.is_causal = size == 48, .window = size == 48 ? 1050 : 600};
    expect_matches_loops(c, 3);
  }
}

// The bands of heads are unequal here.
TEST_F(HopperAttention, GivesEachOfManyHeadsWhatItGetsAlone) {
  const Case c = projected_case({1, 67, 1100, 64}, {DType::bf16, Device::cuda()});
  const Results all = by_kiln(c);
  for (const int64_t head : {0, 22, 23, 34, 66}) {
    const auto own = [&](const Tensor& x) { return x.slice(1, head, head + 1); };
    const Results alone = by_kiln({own(c.query), own(c.key), own(c.value), own(c.dout), c.options});
    for (size_t i = 0; i < all.size(); ++i) EXPECT_TRUE(has_same_bits(own(all[i]), alone[i])) << result_names[i];
  }
}

TEST_F(HopperAttention, LargeScoresDoNotOverflow) {
  Case c = normal_case({1, 2, 200, 40}, 200, {DType::f16, Device::cuda()});
  c.query = c.key = where(c.key > 0, full_like(c.key, 1e4), -1e4);
  c.dout = c.dout * 1e-2;
  const Results found = by_kiln(c);
  EXPECT_TRUE(is_close(found[0], c.value));
  EXPECT_TRUE(is_close(found[3], c.dout, 1e-4));
}

}  // namespace
}  // namespace kiln::test::attending
