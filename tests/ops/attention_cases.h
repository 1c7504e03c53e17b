#pragma once

#include <array>
#include <cmath>

#include "support/random_cases.h"

/// Cases of attention, and plain loops to hold them to.
namespace kiln::test::attending {

/// The output, then the gradients of query, key and value, and of the mask if it requires one.
using Results = TensorList;
inline constexpr std::array result_names = {"out", "dquery", "dkey", "dvalue", "dmask"};

struct Case {
  Tensor query, key, value, dout;
  AttentionOptions options = {};
};

inline Tensor attend(const TensorList& x, const AttentionOptions& options = {}) {
  return scaled_dot_product_attention(x[0], x[1], x[2], options);
}

inline bool has_mask_grad(const Case& c) {
  return c.options.attn_mask.defined() && c.options.attn_mask.requires_grad();
}

inline Results by_kiln(const Case& c) {
  TensorList x = {c.query, c.key, c.value};
  for (Tensor& operand : x) operand = operand.detach().requires_grad_();
  const Tensor out = attend(x, c.options);
  if (has_mask_grad(c)) x.push_back(c.options.attn_mask);
  Results results = grad(out, x, {.grad_outputs = {c.dout}});
  results.insert(results.begin(), out.detach());
  return results;
}

inline Shape with_matrix(const Shape& like, int64_t rows, int64_t columns) {
  Shape shape = like;
  shape[-2] = rows;
  shape[-1] = columns;
  return shape;
}

/// Softmax in place; all zeros if every score is hidden.
inline void normalise(std::vector<double>& scores) {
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

inline void expect_matches_loops(const Case& c, double tolerance_scale = 2) {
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

inline Case normal_case(const Shape& query, int64_t keys, const TensorOptions& options) {
  const Shape key = with_matrix(query, keys, query[-1]);
  return {randn(query, options), randn(key, options), randn(key, options), randn(query, options)};
}

/// A transformer's views of one projection, [batch, length, 3, heads, size].
inline Case projected_case(const Shape& shape, const TensorOptions& options) {
  const Tensor all = randn({shape[0], shape[2], 3, shape[1], shape[3]}, options).permute({2, 0, 3, 1, 4});
  const Tensor dout = randn({shape[0], shape[2], shape[1], shape[3]}, options).transpose(1, 2);
  return {all[0], all[1], all[2], dout, {.is_causal = true}};
}

/// Of each score, of keys or of queries only, or shared by the heads. It hides some rows whole.
inline Tensor random_mask(RandomCases& random, const Case& c) {
  Shape shape = with_matrix(c.dout.shape(), c.query.size(-2), c.key.size(-2));
  for (int64_t& size : shape) size = random.below(4) == 0 ? 1 : size;
  const TensorOptions options{.device = c.query.device()};
  return rand(shape, options) < rand(with_matrix(shape, shape[-2], 1), options) * 1.3 - 0.1;
}

/// Any mix of groups, masks and dropout, at any head size that the matrix units take.
inline Case case_with_options(RandomCases& random, int i, const TensorOptions& options) {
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

}  // namespace kiln::test::attending
