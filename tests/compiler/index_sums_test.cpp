// The passes over sums by an index. Operands are small whole numbers, so every order of summing gives the same values.
#include "support/random_cases.h"

namespace kiln::test {
namespace {

class IndexSums : public OnDevice {
 protected:
  struct Counts {
    int sorts, selections, fused;
  };

  static Tensor whole(const Shape& shape, DType dtype = DType::f32) {
    return randint(-1, 2, shape).to(dtype).to(device());
  }
  static Tensor edges() { return randint(0, nodes, {count}, on_device(DType::i64)); }

  static TensorList with_gradients(const Tensor& y, const TensorList& leaves) {
    TensorList results = grad(y, leaves, {.grad_outputs = {clamp(y.detach(), -1, 1)}});
    results.push_back(y.detach());
    return results;
  }

  /// Holds the compiled step to the eager one, and counts its calls.
  static Counts run(const std::function<TensorList()>& step) {
    const TensorList wanted = step();
    auto compiled = compile(step);
    compiled();
    const KernelLog log;
    const TensorList actual = compiled();
    for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(is_close(actual[i], wanted[i], 0)) << "result " << i;
    return {log.count("sort_index"), log.count("index_select") + log.count("embedding"), log.count("fused_index_add")};
  }

  static constexpr int64_t nodes = 90, count = 300;
};
INSTANTIATE_TEST_SUITE_P(, IndexSums, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

TEST_P(IndexSums, MessagePassingSortsEachIndexOnceAndStoresNoMessages) {
  const Tensor first = whole({nodes, 8}).requires_grad_(), weights = whole({count, 1});
  const Tensor sources = edges(), targets = edges();
  const Counts counts = run([&] {
    Tensor x = index_add(first, 0, targets, index(first, {sources}) * weights);
    x = scatter_add(zeros_like(x), 0, targets.unsqueeze(1).expand({count, 8}),
                    weights * embedding(sources.view({-1}), x));
    return with_gradients(index_add(x, 0, targets, index_select(x, 0, sources)), {first});
  });
  EXPECT_EQ(counts.sorts, 3);  // indexing by a key makes an index of its own, with no negative entries
  EXPECT_EQ(counts.selections, 0);
  EXPECT_EQ(counts.fused, 6);
}

TEST_P(IndexSums, ARepeatedIndexIsReadAsAnExpandedOne) {
  const Tensor x = whole({3, nodes, 4}).requires_grad_(), index = randint(0, nodes, {3, 300, 1}, on_device(DType::i64));
  const Counts counts = run([&] {
    const Tensor rows = gather(x, 1, repeat(index, {1, 1, 4}));
    return with_gradients(scatter_add(x, 1, repeat(index, {1, 1, 4}), rows * 2), {x});
  });
  EXPECT_EQ(counts.sorts, 1);
  run([&]() -> TensorList {
    const Tensor own = index * 1, repeated = repeat(own, {1, 1, 4});
    own.fill_(0);
    return {gather(x.detach(), 1, repeated), own};
  });
}

TEST_P(IndexSums, ScoresOfEdgesAndTheirGradientsStoreNoMessages) {
  const Tensor x = whole({nodes, 2, 4}).requires_grad_(), sources = edges(), targets = edges();
  const Counts counts = run([&] {
    const Tensor sent = index_select(x, 0, sources);
    const Tensor scores = sum(sent * index_select(x, 0, targets), 2, {.keepdim = true});
    return with_gradients(index_add(x, 0, targets, index_select(x * 2, 0, sources) * scores), {x});
  });
  EXPECT_EQ(counts.sorts, 2);
  EXPECT_EQ(counts.selections, 0);
}

TEST_P(IndexSums, RandomMessagesAgreeWithEager) {
  RandomCases cases(1);
  const std::vector<Shape> factors = {
      {count, 1, 1}, {count, 2, 1}, {count, 2, 4}, {count, 1, 4}, {2, 4}, {2, count, 1, 1}, {}};
  for (int i = 0; i < case_count(21, 500); ++i) {
    const DType narrow = cases.below(3) == 0 ? DType::bf16 : DType::f32;
    const DType of_factor = cases.below(2) == 0 ? narrow : DType::f32,
                of_sum = cases.below(2) == 0 ? narrow : DType::f32;
    const Shape& shape = factors[i % factors.size()];
    const Shape of_nodes = shape.rank() == 4 || cases.below(2) == 0 ? Shape{2, nodes, 2, 4} : Shape{nodes, 2, 4};
    SCOPED_TRACE(::testing::Message() << of_nodes << narrow << " by " << shape << of_factor << " into " << of_sum);
    const Tensor x = cases.layout_of(whole(of_nodes, narrow)).requires_grad_();
    const Tensor factor = cases.layout_of(whole(shape, of_factor)).requires_grad_();
    const Tensor sources = edges(), targets = cases.below(2) == 0 ? sources : edges();
    const TensorList leaves = cases.below(2) == 0 ? TensorList{x} : TensorList{x, factor};
    run([&] {
      const Tensor messages = (index_select(x, -3, sources) * factor).to(of_sum);
      return with_gradients(index_add(zeros(of_nodes, on_device(of_sum)), -3, targets, messages) + x, leaves);
    });
  }
}

TEST_P(IndexSums, WritesInPlaceAreRespected) {
  const Tensor first = whole({nodes, 4}), sources = edges(), targets = edges();
  const Counts counts = run([&]() -> TensorList {
    const Tensor x = first + 1, index = targets * 1, messages = index_select(x, 0, sources);
    x *= 2;
    const Tensor sums = index_add(x, 0, index, messages);
    index.slice(0, 0, 9).fill_(3);
    return {index_add(sums, 0, index, messages)};
  });
  EXPECT_EQ(counts.sorts, 2);
  EXPECT_EQ(counts.fused, 0);
}

TEST_P(IndexSums, AFusedSumStillReportsBadIndices) {
  auto step = compile([](const Tensor& x, const Tensor& sources, const Tensor& targets) {
    return index_add(x, 0, targets, index_select(x, 0, sources));
  });
  const Tensor x = floats({1, 2, 4, 8}, {2, 2}), good = indices({1, 1, 0}), bad = indices({0, 2, 0});
  EXPECT_TRUE(has_values(step(x, good, good), {2, 4, 12, 24}));
  EXPECT_TRUE(fails_with([&] { step(x, bad, good); }, {"index 2 at position 1 is outside [0, 2)"}));
  EXPECT_TRUE(fails_with([&] { step(x, good, bad); }, {"index 2 at position 1 is outside [0, 2)"}));
}

}  // namespace
}  // namespace kiln::test
