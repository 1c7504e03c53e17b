#include "attention_cases.h"

namespace kiln::test::attending {
namespace {

KILN_DEVICE_SUITE(Attention);

TEST_P(Attention, GivesKnownValues) {
  const Tensor key = floats({0, std::log(3)}, {2, 1}), value = floats({4, 8}, {2, 1});
  const TensorList x = {floats({1, 1, 1, 2}, {4, 1}), key, value};
  EXPECT_TRUE(has_values(attend(x), {7, 7, 7, 7.6}));
  EXPECT_TRUE(has_values(attend(x, {.is_causal = true}), {4, 7, 7, 7.6}));
  EXPECT_TRUE(has_values(attend(x, {.window = 2}), {7, 7, 8, 0}));
  EXPECT_TRUE(has_values(attend(x, {.is_causal = true, .window = 1}), {4, 8, 0, 0}));
  EXPECT_TRUE(has_values(attend(x, {.scale = -1}), {5, 5, 5, 4.4}));
  EXPECT_TRUE(has_values(attend(x, {.attn_mask = floats({0, 1}) > 0}), {8, 8, 8, 8}));
  EXPECT_TRUE(has_values(attend(x, {.attn_mask = floats({std::log(3), 0})}), {6, 6, 6, 7}));
}

TEST_P(Attention, MatchesLoopsAtTheSizesOfTheMatrixUnits) {
  RandomCases random(1);
  for (int i = 0; i < case_count(36, 1000); ++i) {
    const int64_t queries = 1 + random.below(i % 5 == 0 ? 200 : 90);
    const int64_t keys = random.below(2) == 0 ? queries : 1 + random.below(200);
    const int64_t batch = queries * keys < 1000 ? 2 : 1;
    const Shape shape{batch, 2 * batch - 1, queries, 32 << i % 3};
    const TensorOptions options = on_device(i % 2 == 0 ? DType::bf16 : DType::f16);
    Case c = keys == queries ? projected_case(shape, options) : normal_case(shape, keys, options);
    c.options.is_causal = i / 6 % 2 == 0;
    if (i / 12 % 3 == 2) c.options.attn_mask = random.layout_of(random_mask(random, c));
    if (random.below(4) == 0) c.key = random.layout_of(c.key), c.dout = random.layout_of(c.dout);
    expect_matches_loops(c);
  }
}

TEST_P(Attention, MatchesLoopsAtTheEdgesOfTiles) {
  for (const int64_t queries : {1, 16, 64, 129}) {
    for (const int64_t keys : {1, 17, 64, 192}) {
      Case c = normal_case({1, 1, queries, 32}, keys, on_device(DType::f16));
      expect_matches_loops(c);
      c.options = {.is_causal = true, .scale = -0.2};
      expect_matches_loops(c);
    }
  }
}

TEST_P(Attention, MatchesLoopsForAnyRankDtypeLayoutAndMask) {
  RandomCases random(2);
  for (int i = 0; i < case_count(80, 3000); ++i) {
    const TensorOptions options = on_device(random.floating_dtype());
    const int64_t queries = 1 + random.below(20), keys = 1 + random.below(20);
    const int64_t size = i % 4 == 0 ? 32 : 1 + random.below(20), value_size = i % 4 == 0 ? 32 : 1 + random.below(20);
    Shape shape{queries, value_size};
    for (int64_t dims = random.below(4); dims > 0; --dims) shape.insert(0, 1 + random.below(2));
    Shape shared = shape;
    if (shared.rank() > 2 && random.below(2) == 0) shared[-3] = 1;
    if (shared.rank() > 2 && random.below(3) == 0) shared.erase(0);
    const auto normal = [&](const Shape& of) { return random.layout_of(randn(of, options)); };
    Case c{normal(with_matrix(shape, queries, size)),
           normal(with_matrix(shared, keys, size)),
           normal(with_matrix(shared, keys, value_size)),
           normal(shape),
           {.is_causal = random.below(2) == 0}};
    if (i % 3 > 0) c.options.attn_mask = random_mask(random, c);
    if (i % 3 == 2)
      c.options.attn_mask = where(c.options.attn_mask, randn(c.options.attn_mask.shape(), options), -HUGE_VAL);
    expect_matches_loops(c, 3);
  }
}

TEST_P(Attention, MatchesLoopsWithGroupsMasksAndDropout) {
  RandomCases random(3);
  constexpr DType dtypes[] = {DType::bf16, DType::f16, DType::f32};
  for (int i = 0; i < case_count(device().is_cuda() ? 48 : 30, 1000); ++i)
    expect_matches_loops(case_with_options(random, i, on_device(dtypes[i % 3])), i % 3 == 2 ? 4 : 3);
}

TEST_P(Attention, MatchesLoopsInASlidingWindow) {
  RandomCases random(6);
  constexpr DType dtypes[] = {DType::bf16, DType::f16, DType::f32, DType::f64};
  for (int i = 0; i < case_count(device().is_cuda() ? 60 : 24, 1000); ++i) {
    Case c = case_with_options(random, i, on_device(dtypes[i / 4 % 4]));
    c.options.window = i % 7 == 6 ? INT64_MAX : 1 + random.below(i % 3 == 0 ? 4 : 70);
    expect_matches_loops(c, 6);  // with few keys, the rounding of `out` is not averaged away in the gradients
  }
}

// These lengths take tiles of 80 rows, which start within a word of dropout's bits.
TEST_P(Attention, MatchesLoopsAtLengthsJustPastATile) {
  RandomCases random(5);
  for (const auto& [queries, keys] : {std::pair{65, 65}, {80, 80}, {66, 150}, {131, 77}}) {
    for (int kind = 0; kind < (device().is_cuda() ? 6 : 1); ++kind) {
      Case c = normal_case({1, 1, queries, 40}, keys, on_device(DType::bf16));
      c.options = {.dropout_p = kind % 2 == 0 ? 0.2 : 0, .is_causal = kind == 5};
      const Tensor triangle = tril(rand({queries, keys}, on_device()), random.below(20) - 10) > 0.2;
      if (kind == 0 || kind == 1) c.options.attn_mask = triangle;
      if (kind == 2 || kind == 3)
        c.options.attn_mask = where(triangle, randn({queries, keys}, c.query.options()), -HUGE_VAL);
      if (kind == 3) c.options.attn_mask = c.options.attn_mask.to(DType::f32).requires_grad_();
      expect_matches_loops(c, 3);
    }
  }
}

TEST_P(Attention, GroupsMayDifferAndLieInAnyRank) {
  const TensorOptions options = on_device(DType::f16);
  for (const int64_t queries : {2, 9}) {
    const Tensor query = randn({2, 1, 6, queries, 8}, options);
    expect_matches_loops({query,
                          randn({3, 7, 8}, options),
                          randn({2, 1, 2, 7, 8}, options),
                          randn_like(query),
                          {.attn_mask = randn({2, 1, 1, 1, 7}, options).requires_grad_(), .enable_gqa = true}});
    expect_matches_loops({query[0][0],
                          randn({2, 7, 8}, options),
                          randn({2, 7, 8}, options),
                          randn_like(query[0][0]),
                          {.dropout_p = 0.5, .enable_gqa = true}});
  }
}

// In f32 such a mask rounds the scores away, so a row that it covers weighs all keys alike.
TEST_P(Attention, AHugeMaskOnAWholeRowKeepsTheGradientsDigits) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const double huge : {-1e10, -3.4e38}) {
      Case c = normal_case({1, 1, 4, 8}, 70, on_device(dtype));
      c.options.attn_mask = full({4, 70}, huge, on_device());
      const Results found = by_kiln(c);
      const Tensor value = c.value.to(DType::f32), dout = c.dout.to(DType::f32);
      EXPECT_TRUE(is_close(found[0], mean(value, 2, {.keepdim = true}).expand(c.dout.shape())));
      EXPECT_TRUE(is_close(found[3], (sum(dout, 2, {.keepdim = true}) / 70).expand(c.value.shape())));
    }
  }
}

TEST_P(Attention, DroppingEverythingGivesZeros) {
  Case c = normal_case({1, 2, 5, 8}, 5, on_device(DType::bf16));
  c.options.dropout_p = 1;
  for (const Tensor& result : by_kiln(c)) EXPECT_TRUE(has_values(result, std::vector<double>(80), 0));
}

TEST_P(Attention, AQueryThatSeesNoKeyGivesZerosAndFiniteGradients) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    Case c = normal_case({1, 2, 5, 32}, 5, on_device(dtype));
    const Tensor seen = floats({0, 0, 1, 1, 1}) > 0;  // padding on the left, which is all that two causal queries see
    for (const Tensor& mask : {seen, where(seen, floats({0}), -HUGE_VAL)}) {
      c.options = {.attn_mask = mask, .is_causal = true};
      for (const Tensor& result : by_kiln(c))
        EXPECT_TRUE(has_values(result.slice(2, 0, 2), std::vector<double>(128), 0));
      expect_matches_loops(c);
    }
  }
}

TEST_P(Attention, TakesEmptyOperands) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    expect_matches_loops(normal_case({2, 2, 5, 32}, 0, on_device(dtype)));
    expect_matches_loops(normal_case({2, 2, 0, 32}, 5, on_device(dtype)));
    expect_matches_loops(normal_case({0, 2, 5, 32}, 5, on_device(dtype)));
  }
}

// Scores reach 1e9, far past f16. The keys are of one length, so each query gives all its weight to its own.
TEST_P(Attention, LargeScoresDoNotOverflow) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    for (const int64_t size : {64, 24}) {
      Case c = normal_case({1, 2, 70, size}, 70, on_device(dtype));
      c.query = c.key = where(c.key > 0, full_like(c.key, 1e4), -1e4);
      c.dout = c.dout * 1e-2;
      c.options.is_causal = true;
      const Results found = by_kiln(c);
      EXPECT_TRUE(is_close(found[0], c.value)) << dtype << ", size " << size;
      EXPECT_TRUE(is_close(found[3], c.dout, 1e-4)) << dtype << ", size " << size;
      for (const Tensor& slopes : {found[1], found[2]}) EXPECT_TRUE(is_close(slopes, zeros_like(slopes), 1e-2));
    }
  }
}

TEST_P(Attention, ANanScoreSpoilsOnlyItsRow) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Case c = normal_case({1, 1, 20, 32}, 70, on_device(dtype));
    c.query.select(2, 3).select(2, 7).fill_(NAN);
    const Tensor out = attend({c.query, c.key, c.value});
    std::vector<double> nans(20);
    nans[3] = 32;
    EXPECT_TRUE(has_values(sum(out != out, -1), nans)) << dtype;
  }
}

TEST_P(Attention, OneQueryOverACacheGivesTheCausalRow) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Case c = projected_case({2, 2, 70, 32}, on_device(dtype));
    const Tensor whole = attend({c.query, c.key, c.value}, c.options);
    for (const int64_t i : {0, 33, 69}) {
      const Tensor query = c.query.slice(2, i, i + 1), wanted = whole.slice(2, i, i + 1);
      EXPECT_TRUE(is_close(attend({query, c.key.slice(2, 0, i + 1), c.value.slice(2, 0, i + 1)}), wanted));
      EXPECT_TRUE(is_close(attend({query, c.key, c.value}, {.attn_mask = arange(70, on_device()) <= i}), wanted));
    }
  }
}

TEST_P(Attention, DropoutZeroesWeightsAndScalesTheRest) {
  const Case c = normal_case({4, 30, 8}, 30, on_device());
  const Tensor places = arange(30, on_device()), identity = (places == places.unsqueeze(1)).to(DType::f32);
  const Tensor weights = attend({c.query, c.key, identity});
  const Tensor dropped = attend({c.query, c.key, identity}, {.dropout_p = 0.25});
  EXPECT_TRUE(is_close(dropped, where(dropped == 0, 0, weights / 0.75)));
  EXPECT_NEAR(mean((dropped == 0).to(DType::f32)).item<double>(), 0.25, 0.03);
}

TEST_P(Attention, DifferentiatesTwice) {
  const Case c = normal_case({2, 4, 2}, 3, on_device(DType::f64));
  TensorList x = {c.query, c.key, c.value};
  const Tensor seen = floats({0, 1, 1}) > 0;
  const auto masked = [&](const TensorList& t) { return attend(t, {.attn_mask = seen, .is_causal = true}); };
  const auto biased = [&](const TensorList& t) { return attend(t, {.attn_mask = t[3], .dropout_p = 0.2}); };
  for (const Tensor& operand : x) operand.requires_grad_();
  EXPECT_TRUE(gradgradcheck(masked, x, {.fast_mode = true}));
  x.push_back(randn({4, 3}, on_device(DType::f64)).requires_grad_());
  EXPECT_TRUE(gradcheck(biased, x, {.fast_mode = true}));
  EXPECT_TRUE(gradgradcheck(biased, x, {.fast_mode = true}));
}

TEST_P(Attention, AGradientThatIsRecordedIsTheSameIn16Bits) {
  const Case c = projected_case({1, 2, 20, 32}, on_device(DType::f16));
  const Tensor query = c.query.detach().requires_grad_();
  const Tensor out = attend({query, c.key, c.value}, c.options);
  const Tensor recorded = grad(out, {query}, {.grad_outputs = {c.dout}, .create_graph = true})[0];
  EXPECT_TRUE(recorded.requires_grad());
  EXPECT_TRUE(is_close(recorded, by_kiln(c)[1], 4e-3));
}

TEST_P(Attention, ARecordedGradientHasTheSameDropoutCompiledToo) {
  const Case c = projected_case({1, 2, 37, 8}, on_device(DType::f16));
  const Tensor query = c.query.detach().requires_grad_();
  const auto both = [&] {
    const Tensor out = attend({query, c.key, c.value}, {.dropout_p = 0.3});
    const Tensor recorded = grad(out, {query}, {.grad_outputs = {c.dout}, .create_graph = true})[0];
    return TensorList{recorded.detach(), grad(out, {query}, {.grad_outputs = {c.dout}})[0]};
  };
  auto step = compile(both);
  const TensorList runs[] = {both(), step(), step()};
  for (const TensorList& run : runs) EXPECT_TRUE(is_close(run[0], run[1], 4e-3));
  EXPECT_FALSE(is_close(runs[1][1], runs[2][1], 0.1));
}

TEST_P(Attention, FollowsAutocast) {
  const Case c = normal_case({1, 2, 9, 32}, 9, on_device());
  const Tensor wanted = attend({c.query, c.key, c.value});
  const Autocast autocast(DType::bf16);
  for (const Tensor& mask : {Tensor(), floats({0})}) {
    const Tensor out = attend({c.query, c.key.to(DType::bf16), c.value}, {.attn_mask = mask});
    EXPECT_EQ(out.dtype(), DType::bf16);
    EXPECT_TRUE(is_close(out, wanted));
  }
}

TEST_P(Attention, RefusesBadOperands) {
  const Tensor x = zeros({2, 3, 4}, on_device());
  const auto refuses = [](const TensorList& t, const AttentionOptions& options, std::string_view words) {
    return fails_with([&] { attend(t, options); }, {"scaled_dot_product_attention", words});
  };
  EXPECT_TRUE(refuses({x[0][0], x, x}, {}, "[..., length, size]"));
  EXPECT_TRUE(refuses({x, x.slice(2, 1), x}, {}, "key [2, 3, 3]"));
  EXPECT_TRUE(refuses({x, x, x.slice(1, 1)}, {}, "the same length"));
  EXPECT_TRUE(refuses({x, x, zeros({3, 3, 4}, on_device())}, {}, "must broadcast"));
  EXPECT_TRUE(refuses({x, x, zeros({3, 3, 4}, on_device())}, {.enable_gqa = true}, "must divide"));
  EXPECT_TRUE(refuses({x, x[0], x}, {.enable_gqa = true}, "[..., heads, length, size]"));
  EXPECT_TRUE(refuses({x, x.to(DType::f16), x}, {}, "f32, f16 and f32"));
  EXPECT_TRUE(refuses({x, x, x}, {.attn_mask = x}, "the scores' [2, 3, 3]"));
  EXPECT_TRUE(refuses({x, x, x}, {.attn_mask = indices({1})}, "is i64"));
  EXPECT_TRUE(refuses({x, x, x}, {.dropout_p = 1.5}, "1.5"));
  EXPECT_TRUE(refuses({x, x, x}, {.window = 0}, "window must be positive but is 0"));
}

}  // namespace
}  // namespace kiln::test::attending
