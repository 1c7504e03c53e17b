// What happens round a replay: the copies in and out, and the memory that plans share.
#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(CompileReplay);

TEST_P(CompileReplay, CopiesArgumentsAndResultsOfAnySizeAndAlignment) {
  const Tensor bytes = randint(0, 100, {20000}, on_device(DType::i64)).to(DType::u8);
  auto step = compile([](const Tensor& a, const Tensor& b) { return TensorList{a + a, b, b.slice(0, 1, b.numel())}; });
  for (const int64_t size : {1, 15, 4096, 4097, 9001}) {
    for (const int64_t start : {0, 1, 4, 16}) {
      SCOPED_TRACE(testing::Message() << size << " bytes from " << start);
      const Tensor a = bytes.slice(0, start, start + size), b = bytes.slice(0, 2 * start, 2 * start + size + 3);
      const TensorList results = step(a, b);
      EXPECT_TRUE(has_same_bits(results[0], a + a));
      EXPECT_TRUE(has_same_bits(results[1], b));
      EXPECT_TRUE(has_same_bits(results[2], b.slice(0, 1, b.numel())));
    }
  }
}

TEST_P(CompileReplay, CallsThatAreQueuedTogetherKeepTheirOwnAddressesAndDraws) {
  const Tensor rows = randn({200, 64}, on_device());
  const auto work = [](const Tensor& x) { return x + rand({64}, {.device = x.device()}); };
  const auto run = [&](auto step) {
    manual_seed(5);
    TensorList results;
    for (int64_t i = 0; i < rows.size(0); ++i) results.push_back(step(rows[i]));
    return stack(results);
  };
  EXPECT_TRUE(has_same_bits(run(compile(work, {.rewrite = false})), run(work)));
}

TEST_P(CompileReplay, TensorsWithGapsAndEmptyOnesMixWithPlainOnes) {
  auto step = compile([](const Tensor& x, const Tensor& none) {
    x += 1;
    const Tensor twice = x * 2;
    return TensorList{twice.slice(1, 0, 1), twice.transpose(0, 1), none * 2, twice[1].expand({3, 2})};
  });
  for (const bool has_gaps : {false, true, false}) {
    const Tensor whole = floats({1, 2, 9, 3, 4, 9}, {2, 3}).slice(1, 0, 2), x = has_gaps ? whole : whole.clone();
    const TensorList results = step(x, zeros({0}, on_device()));
    EXPECT_TRUE(has_values(x, {2, 3, 4, 5}));
    EXPECT_TRUE(has_values(results[0], {4, 8}));
    EXPECT_TRUE(has_values(results[1], {4, 8, 6, 10}));
    EXPECT_EQ(results[2].numel(), 0);
    EXPECT_TRUE(has_values(results[3], {8, 10, 8, 10, 8, 10}));
  }
  EXPECT_EQ(step.stats().traces, 2);
}

TEST_P(CompileReplay, CopiesMoreTensorsThanOneLaunchTakes) {
  TensorList weights;
  for (int i = 0; i < 70; ++i) weights.push_back(floats({1.0 * i}).requires_grad_());
  auto step = compile([&](const Tensor& x) {
    TensorList products;
    for (const Tensor& weight : weights) sum(products.emplace_back(weight * x)).backward();
    return products;
  });
  step(floats({1}));
  step(floats({2}));
  const TensorList products = step(floats({4}));
  for (int i = 0; i < 70; ++i) {
    EXPECT_TRUE(has_values(products[i], {4.0 * i}));
    EXPECT_TRUE(has_values(weights[i].grad(), {7}));
  }
}

TEST_P(CompileReplay, PlansShareTheMemoryOfTheLargest) {
  const Tensor x = rand({8 << 14}, on_device());
  auto step = compile([](const Tensor& v) { return cumsum(v, 0)[0] + amax(v); });
  const size_t before = memory_stats(device()).allocated_bytes;
  size_t largest = 0;
  for (const int64_t size : {3, 1, 5, 3, 8, 7, 1, 5, 8}) {
    const Tensor part = x.slice(0, 0, size << 14);
    EXPECT_TRUE(is_close(step(part), part[0] + amax(part))) << size;
    largest = std::max(largest, step.stats().planned_bytes);
  }
  EXPECT_EQ(step.stats().traces, 5);
  EXPECT_LT(memory_stats(device()).allocated_bytes - before, largest * 3 / 2);
}

TEST_P(CompileReplay, AGradientOutlivesOtherPlansAndTheArenasGrowth) {
  const Tensor w = floats({1, 2}).requires_grad_();
  auto step = compile([&](const Tensor& x) {
    if (x.rank() == 2) return sum(exp(x));
    w.set_grad({});
    sum(w * x).backward();
    return sum(x);
  });
  const Tensor large = zeros({100, 100}, on_device());
  for (const double value : {3, 4}) {  // the arena grows the first time
    step(floats({value, 7}));
    EXPECT_TRUE(has_values(step(large), {10000}));
    EXPECT_TRUE(has_values(w.grad(), {value, 7}));
  }
}

TEST_P(CompileReplay, APlanMayCaptureAGradientThatAnotherLent) {
  const Tensor w = ones({64}, on_device()).requires_grad_();
  Tensor lent;
  auto step = compile([&](const Tensor& x) {
    if (lent.defined()) return sum(cumsum(x, 0) * lent);
    sum(cumsum(w * x, 0)[63] * 1).backward();
    return sum(x);
  });
  step(full({64}, 2, on_device()));
  lent = w.grad();
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(has_values(step(floats({5})), {640}));
}

TEST_P(CompileReplay, PlansOnDifferentStreamsTakeTurns) {
  const Tensor x = ones({1 << 18}, on_device());
  auto step = compile([](const Tensor& v) { return sum(cumsum(v, 0) - cumsum(v * 2, 0) * 0.5 + v); });
  synchronize();
  TensorList sums;
  for (int64_t i = 0; i < 8; ++i) {
    const StreamScope scope(Stream::create(device()));
    sums.push_back(step(x.slice(0, i % 2, x.numel())));
  }
  synchronize();
  for (int64_t i = 0; i < 8; ++i) EXPECT_TRUE(has_values(sums[i], {static_cast<double>(x.numel() - i % 2)}, 0));
}

}  // namespace
}  // namespace kiln::test
