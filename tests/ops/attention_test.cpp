#include <kiln/detail/gpu.h>

#include <array>
#include <cmath>

#include "support/random_cases.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Attention);

/// The output, then the gradients of query, key and value, and of the mask if it requires one.
using Results = TensorList;
constexpr std::array result_names = {"out", "dquery", "dkey", "dvalue", "dmask"};

struct Case {
  Tensor query, key, value, dout;
  AttentionOptions options = {};
};

Tensor attend(const TensorList& x, const AttentionOptions& options = {}) {
  return scaled_dot_product_attention(x[0], x[1], x[2], options);
}

bool has_mask_grad(const Case& c) { return c.options.attn_mask.defined() && c.options.attn_mask.requires_grad(); }

Results by_kiln(const Case& c) {
  TensorList x = {c.query, c.key, c.value};
  for (Tensor& operand : x) operand = operand.detach().requires_grad_();
  const Tensor out = attend(x, c.options);
  if (has_mask_grad(c)) x.push_back(c.options.attn_mask);
  Results results = grad(out, x, {.grad_outputs = {c.dout}});
  results.insert(results.begin(), out.detach());
  return results;
}

Shape with_matrix(const Shape& like, int64_t rows, int64_t columns) {
  Shape shape = like;
  shape[-2] = rows;
  shape[-1] = columns;
  return shape;
}

/// Softmax in place; all zeros if every score is hidden.
void normalise(std::vector<double>& scores) {
  double top = -HUGE_VAL, total = 0;
  for (const double score : scores) top = std::max(top, score);
  for (double& score : scores) total += score = top == -HUGE_VAL ? 0 : std::exp(score - top);
  for (double& score : scores) score = total == 0 ? 0 : score / total;
}

/// Plain loops in f64, over the operands broadcast to the batch of `dout`. The dropout is the next that `dropout`
/// draws.
class Loops {
 public:
  explicit Loops(const Case& c)
      : case_(c),
        queries_(c.query.size(-2)),
        keys_(c.key.size(-2)),
        size_(c.query.size(-1)),
        value_size_(c.value.size(-1)),
        scale_(c.options.scale.value_or(1 / std::sqrt(size_))),
        query_(values(c.query)),
        key_(values(c.key)),
        value_(values(c.value)),
        dout_(values(c.dout)),
        out_(dout_.size()),
        dquery_(query_.size()),
        dkey_(key_.size()),
        dvalue_(value_.size()),
        dropout_(dropout(ones(scores_shape(), {DType::f64}), c.options.dropout_p).to_vector<double>()),
        dscores_(dropout_.size()) {
    if (!c.options.attn_mask.defined()) return;
    bias_ = c.options.attn_mask.expand(scores_shape()).to_vector<double>();
    if (c.options.attn_mask.dtype() != DType::boolean) return;
    for (double& bias : bias_) bias = bias != 0 ? 0 : -HUGE_VAL;
  }

  Results run() {
    for (int64_t row = 0; row < with_matrix(case_.dout.shape(), queries_, 1).numel(); ++row) run_row(row);
    const auto result = [&](const std::vector<double>& all, const Tensor& like) {
      return sum_to_size(tensor(all, by_groups(full_shape(like), like)), with_lone_group(like).shape())
          .view(like.shape());
    };
    Results results{result(out_, case_.dout), result(dquery_, case_.query), result(dkey_, case_.key),
                    result(dvalue_, case_.value)};
    if (has_mask_grad(case_))
      results.push_back(sum_to_size(tensor(dscores_, scores_shape()), case_.options.attn_mask.shape()));
    return results;
  }

 private:
  Shape scores_shape() const { return with_matrix(case_.dout.shape(), queries_, keys_); }
  Shape full_shape(const Tensor& x) const { return with_matrix(case_.dout.shape(), x.size(-2), x.size(-1)); }

  // With grouped queries, the heads are split into those of an operand and the group of each.
  Tensor with_lone_group(const Tensor& x) const { return case_.options.enable_gqa ? x.unsqueeze(-3) : x; }
  Shape by_groups(Shape shape, const Tensor& x) const {
    if (!case_.options.enable_gqa) return shape;
    shape[-3] /= x.size(-3);
    shape.insert(shape.rank() - 3, x.size(-3));
    return shape;
  }

  std::vector<double> values(const Tensor& x) const {
    return with_lone_group(x).expand(by_groups(full_shape(x), x)).to_vector<double>();
  }

  std::vector<double> weights_of(int64_t row, int64_t first_key) const {
    std::vector<double> weights(keys_);
    for (int64_t j = 0; j < keys_; ++j) {
      for (int64_t c = 0; c < size_; ++c) weights[j] += query_[row * size_ + c] * key_[(first_key + j) * size_ + c];
      weights[j] = weights[j] * scale_ + (bias_.empty() ? 0 : bias_[row * keys_ + j]);
      if (case_.options.is_causal && j > row % queries_) weights[j] = -HUGE_VAL;
      if (std::abs(j - row % queries_) >= case_.options.window.value_or(INT64_MAX)) weights[j] = -HUGE_VAL;
    }
    normalise(weights);
    return weights;
  }

  void run_row(int64_t row) {
    const int64_t first_key = row / queries_ * keys_;
    const std::vector<double> weights = weights_of(row, first_key);
    std::vector<double> dweights(keys_);
    double mean = 0;
    for (int64_t j = 0; j < keys_; ++j) {
      const double kept = dropout_[row * keys_ + j];
      for (int64_t c = 0; c < value_size_; ++c) {
        const int64_t here = row * value_size_ + c, there = (first_key + j) * value_size_ + c;
        out_[here] += kept * weights[j] * value_[there];
        dvalue_[there] += kept * weights[j] * dout_[here];
        dweights[j] += kept * dout_[here] * value_[there];
      }
      mean += weights[j] * dweights[j];
    }
    for (int64_t j = 0; j < keys_; ++j) {
      dscores_[row * keys_ + j] = weights[j] * (dweights[j] - mean);
      const double slope = scale_ * dscores_[row * keys_ + j];
      for (int64_t c = 0; c < size_; ++c) {
        dquery_[row * size_ + c] += slope * key_[(first_key + j) * size_ + c];
        dkey_[(first_key + j) * size_ + c] += slope * query_[row * size_ + c];
      }
    }
  }

  const Case& case_;
  int64_t queries_, keys_, size_, value_size_;
  double scale_;
  std::vector<double> query_, key_, value_, dout_, bias_, out_, dquery_, dkey_, dvalue_, dropout_, dscores_;
};

void expect_matches_loops(const Case& c, double tolerance_scale = 2) {
  const Tensor& mask = c.options.attn_mask;
  const KernelLog log;
  const RandomState draws = random_state();
  const Results found = by_kiln(c);
  ::testing::Message about;
  about << c.query.dtype() << " query " << c.query.shape() << " strides " << c.query.strides() << ", key "
        << c.key.shape() << " strides " << c.key.strides() << ", causal " << c.options.is_causal << ", fused "
        << log.count("attention") << ", by mma " << log.count("attention", "mma");
  if (mask.defined()) about << ", mask " << mask.dtype() << ' ' << mask.shape();
  about << ", dropout " << c.options.dropout_p << ", value " << c.value.shape() << ", window "
        << c.options.window.value_or(0);
  set_random_state(draws);
  const Results wanted = Loops(c).run();
  for (size_t i = 0; i < found.size(); ++i) {
    EXPECT_EQ(found[i].dtype(), (i < 4 ? c.query : mask).dtype());
    EXPECT_TRUE(is_close(found[i], wanted[i], tolerance_scale * tolerance_of(c.query.dtype())))
        << result_names[i] << ", " << about;
  }
}

Case normal_case(const Shape& query, int64_t keys, const TensorOptions& options) {
  const Shape key = with_matrix(query, keys, query[-1]);
  return {randn(query, options), randn(key, options), randn(key, options), randn(query, options)};
}

/// A transformer's views of one projection, [batch, length, 3, heads, size].
Case projected_case(const Shape& shape, const TensorOptions& options) {
  const Tensor all = randn({shape[0], shape[2], 3, shape[1], shape[3]}, options).permute({2, 0, 3, 1, 4});
  const Tensor dout = randn({shape[0], shape[2], shape[1], shape[3]}, options).transpose(1, 2);
  return {all[0], all[1], all[2], dout, {.is_causal = true}};
}

/// Of each score, of keys or of queries only, or shared by the heads. It hides some rows whole.
Tensor random_mask(RandomCases& random, const Case& c) {
  Shape shape = with_matrix(c.dout.shape(), c.query.size(-2), c.key.size(-2));
  for (int64_t& size : shape) size = random.below(4) == 0 ? 1 : size;
  const TensorOptions options{.device = c.query.device()};
  return rand(shape, options) < rand(with_matrix(shape, shape[-2], 1), options) * 1.3 - 0.1;
}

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

/// Any mix of groups, masks and dropout, at any head size that the matrix units take.
Case case_with_options(RandomCases& random, int i, const TensorOptions& options) {
  const int64_t queries = 1 + random.below(i % 4 == 0 ? 140 : 40), keys = 1 + random.below(i % 4 < 2 ? 140 : 40);
  const int64_t size = 8 + 8 * (i * 7 % 16), value_size = random.below(4) == 0 ? 8 + 8 * random.below(16) : size;
  const int64_t batch = queries * keys < 500 ? 2 : 1, key_heads = batch, heads = key_heads * (1 + random.below(2));
  Case c{randn({batch, queries, heads, size}, options).transpose(1, 2),
         randn({batch, key_heads, keys, size}, options),
         randn({batch, key_heads, keys, value_size}, options),
         randn({batch, heads, queries, value_size}, options),
         {.dropout_p = random.below(3) == 0 ? 0.2 : 0, .is_causal = random.below(2) == 0, .enable_gqa = true}};
  const int64_t kind = random.below(5);
  if (kind < 2) return c;
  Tensor mask = random_mask(random, c);
  if (kind > 2) mask = where(mask, randn(mask.shape(), options), -HUGE_VAL);
  if (kind > 2 && random.below(2) == 0) mask = mask.to(DType::f32);
  c.options.attn_mask = random.layout_of(mask).requires_grad_(kind == 4);
  return c;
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

TEST_F(HopperAttention, LargeScoresDoNotOverflow) {
  Case c = normal_case({1, 2, 200, 40}, 200, {DType::f16, Device::cuda()});
  c.query = c.key = where(c.key > 0, full_like(c.key, 1e4), -1e4);
  c.dout = c.dout * 1e-2;
  const Results found = by_kiln(c);
  EXPECT_TRUE(is_close(found[0], c.value));
  EXPECT_TRUE(is_close(found[3], c.dout, 1e-4));
}

}  // namespace
}  // namespace kiln::test
