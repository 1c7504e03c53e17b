// Random programs of reductions, views, joins, gathers and products, compiled and eager.
#include <random>

#include "compiler/generated.h"

namespace kiln::test {
namespace {

/// A forward and a backward pass over tensors of any shapes, made up from a seed.
class ShapelyProgram {
 public:
  /// Every fourth seed has large tensors, whose totals take several parts. With 16 bits, all values are small integers
  /// that no op rounds, so that the order of a sum does not matter.
  ShapelyProgram(unsigned seed, Device device, DType dtype) : seed_(seed), is_exact_(size_of(dtype) == 2) {
    static const Shape small[] = {{6, 8}, {4, 3, 16}, {2, 8, 4, 4}, {33, 5}, {3, 2, 1, 12}, {64}, {5, 40, 8}};
    static const Shape large[] = {{2100, 72}, {8, 24, 32, 32}, {17, 9000}, {64, 33, 64}, {140001}};
    const Shape shape = seed % 4 == 0 ? large[seed / 4 % 5] : small[seed % 7];
    manual_seed(seed);
    for (int i = 0; i < 2; ++i) leaves_.push_back(draw(shape, dtype, device));
    leaves_.push_back(draw({shape[-1]}, dtype, device));
  }

  TensorList operator()() {
    random_.seed(seed_);
    TensorList values = {leaves_[0], leaves_[1] * leaves_[2]};
    for (int i = 0; i < (is_exact_ ? 5 : 10); ++i) {
      const Tensor& a = values[values.size() - 1 - below(below(4) == 0 ? values.size() : 2)];
      const Tensor& b = values[below(values.size())];
      values.push_back(next(a, b.shape() == a.shape() ? b : a));
    }
    TensorList results = {values.back(), values[below(values.size())] + 1};
    const Tensor loss = sum(results[0] * (is_exact_ ? results[0].detach() > 0 : tanh(results[0])));
    for (const Tensor& gradient : grad({loss + sum(results[1])}, leaves_, {.allow_unused = true})) {
      if (gradient.defined()) results.push_back(gradient);
    }
    for (Tensor& result : results) result = result.detach();
    return results;
  }

 private:
  Tensor draw(const Shape& shape, DType dtype, Device device) const {
    return (is_exact_ ? randint(-1, 2, shape) : randn(shape)).to(dtype).to(device).requires_grad_();
  }

  size_t below(size_t count) { return random_() % count; }

  Tensor next(const Tensor& x, const Tensor& other) {
    const Tensor a = x.rank() > 0 ? x : x.unsqueeze(0),
                 b = other.view(a.shape().rank() == other.rank() ? other.shape() : a.shape());
    const auto dim = static_cast<int>(below(a.rank())), another = static_cast<int>(below(a.rank()));
    const int64_t size = a.size(dim), half = size / 2;
    const bool may_grow = a.numel() < 200000;
    const ReduceOptions keep{.keepdim = true};
    const CrossEntropyOptions each{.reduction = Reduction::none, .label_smoothing = 0.1};
    switch (below(is_exact_ ? 16 : 32)) {
      case 0: return a + b;
      case 1: return relu(a) * b;
      case 2: return a.transpose(dim, another).contiguous() - 1;
      case 3: return a.transpose(dim, another) + b.transpose(dim, another).clone();
      case 4: return half == 0 ? a : cat({a.slice(dim, half) - 1, -a.slice(dim, 0, half)}, dim);
      case 5: return half == 0 ? a : a.slice(dim, 0, half) * b.slice(dim, size - half);
      case 6:
        return may_grow ? pad(a + b, a.rank() > 1 ? std::vector<int64_t>{1, 3, 2, 0} : std::vector<int64_t>{0, 4}) : a;
      case 7: return may_grow && a.rank() < 5 ? stack({a, a * b}, dim) : a;
      case 8: return repeated(a, dim, may_grow ? 2 + static_cast<int64_t>(below(2)) : 1);
      case 9: return a - amax(b.detach(), dim, keep);
      case 10: return dropout(a + b, 0.5);
      case 11: return size % 2 != 0 ? a.flatten() : sum(a.reshape(with_pairs(a.shape(), dim)), dim + 1);
      case 12: return a.to(is_exact_ ? DType::f32 : a.dtype()) * 2 + index_select(b, dim, order(size, a.device()));
      case 13:
        return a.select(dim, size - 1).unsqueeze(dim) + b.slice(dim, 0, size, 1 + static_cast<int64_t>(below(2)));
      case 14: return a - (dim == another ? max(b + 1, dim, keep) : min(relu(b), dim, keep)).values;
      case 15: return scatter_add(a, dim, line_index(a, dim), gather(b - 1, dim, line_index(b, dim)).to(a.dtype())) * 2;
      case 16: return softmax(a + b, dim);
      case 17: return log_softmax(a, dim) * 0.25 + b;
      case 18: return layer_norm(a + b, {a.size(-1)}, like_a_row(a), like_a_row(b), {.eps = 0.5});
      case 19: return rms_norm(a, {a.size(-1)}, like_a_row(b), {.eps = 0.5}) * b;
      case 20: return mean(sigmoid(a) * b, dim) * 2;
      case 21: return a + mean(a * b) + amin(b.detach(), another, keep);
      case 22:
        return a.rank() < 2 || a.numel() == a.size(1)
                   ? a
                   : silu(batch_norm(a, {}, {}, {}, {}, {.training = true, .eps = 0.5}));
      case 23: return a.rank() < 2 ? a : tanh(group_norm(a + b, a.size(1) % 2 == 0 ? 2 : 1, {}, {}, {.eps = 0.5}));
      case 24:
        return (a - mean(a, dim, keep)) / (kiln::std(b, dim, {.correction = 0.5, .keepdim = true}) + 1) +
               var(a, another, {.correction = 0, .keepdim = true}) * 0.1;
      case 25: return tanh(a - logsumexp(b, dim, keep)) / (norm(a + 3, another, {.keepdim = true}) + 1);
      case 26: return a * rsqrt(mean(a * a, dim, keep) + 0.5);
      case 27: return a.rank() > 4 ? a : a * one_hot(line_index(a, -1).squeeze(-1), a.size(-1)) - b;
      case 28: return a.rank() < 2 ? a : b + cross_entropy(tanh(a) * 2, line_index(a, 1).squeeze(1), each).unsqueeze(1);
      case 29:
        return a.rank() < 2 ? a : b * nll_loss(log_softmax(a, 1), line_index(a, 1).squeeze(1), {.ignore_index = 1});
      case 30: return tanh(a) - mean(b, dim == another ? Dims(dim) : Dims{dim, another}, keep);
      default: return a.size(-1) > 100 ? a : tanh(linear(a, like_a_row(b).unsqueeze(1) * like_a_row(a) * 0.1));
    }
  }

  static Shape with_pairs(Shape shape, int dim) {
    shape[dim] /= 2;
    shape.insert(dim + 1, 2);
    return shape;
  }

  static Tensor repeated(const Tensor& x, int dim, int64_t times) {
    Shape wide = x.shape(), shape = x.shape();
    wide.insert(dim + 1, times);
    shape[dim] *= times;
    return x.unsqueeze(dim + 1).expand(wide).reshape(shape);
  }

  /// An entry of each line along `dim`.
  static Tensor line_index(const Tensor& x, int dim) {
    Shape shape = x.shape();
    shape[dim] = 1;
    return (arange(shape.numel(), {.device = x.device()}) * 7 % x.size(dim)).view(shape);
  }
  static Tensor order(int64_t size, Device device) { return arange(size - 1, -1, -1, {.device = device}); }
  static Tensor like_a_row(const Tensor& x) { return tanh(x.reshape({-1, x.size(-1)}).select(0, 0)); }

  unsigned seed_;
  bool is_exact_;
  std::mt19937 random_;  // NOLINT(bugprone-random-generator-seed): each call seeds it
  TensorList leaves_;
};

KILN_DEVICE_SUITE(RandomFormulas);

/// `tolerance` is a share of the largest value, and of 1 at least.
void expect_as_eager(unsigned seed, Device device, DType dtype, double tolerance) {
  SCOPED_TRACE(testing::Message() << "seed " << seed << ", " << dtype);
  ShapelyProgram program(seed, device, dtype);
  auto compiled = compile([&] { return program(); });
  const auto run = [](auto& step) {
    manual_seed(7);
    return step();
  };
  const TensorList wanted = run(program), actual = run(compiled), again = run(compiled);
  ASSERT_EQ(actual.size(), wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    const Tensor wide = wanted[i].to(DType::f64);
    const auto error = (amax(abs(actual[i].to(DType::f64) - wide)) / (amax(abs(wide)) + 1)).item<double>();
    ASSERT_LE(error, tolerance) << "result " << i << " of\n" << compiled.explain();
    ASSERT_TRUE(has_same_bits(again[i], actual[i])) << "result " << i;
  }
}

TEST_P(RandomFormulas, AgreeWithEagerAndRepeatBitForBit) {
  const unsigned seeds = device().is_cuda() ? case_count(8, 100) : case_count(24, 2000);
  for (unsigned seed = 1; seed <= seeds && !HasFailure(); ++seed) {
    expect_as_eager(seed, device(), DType::f64, 1e-10);
    expect_as_eager(seed, device(), seed % 3 == 0 ? DType::bf16 : DType::f32, seed % 3 == 0 ? 0.01 : 2e-3);
  }
}

// On a GPU, even and odd elements move together where their rows are aligned.
TEST_P(RandomFormulas, TakeEvenAndOddElementsAsEagerDoes) {
  for (const DType dtype : {DType::bf16, DType::f32}) {
    for (const auto& [width, skipped] : {std::pair{64, 0}, {36, 0}, {6, 0}, {64, 1}, {64, 2}}) {
      const int64_t rows = device().is_cuda() ? 9001 : 50;
      const Tensor whole = randint(-3, 4, {rows, width + skipped}).to(dtype).to(device()).requires_grad_();
      const Tensor factors = randint(-3, 4, {width / 2}).to(dtype).to(device());
      const auto body = [&, first = skipped] {
        const Tensor even = whole.slice(1, first, INT64_MAX, 2), odd = whole.slice(1, first + 1, INT64_MAX, 2);
        const Tensor turned = stack({even * factors - odd, even + odd * factors}, -1).flatten(1);
        return TensorList{turned.detach(), grad(turned, {whole}, {.grad_outputs = {flip(turned.detach(), {0})}})[0]};
      };
      const TensorList actual = compile(body)(), wanted = body();
      for (size_t i = 0; i < wanted.size(); ++i)
        EXPECT_TRUE(is_close(actual[i], wanted[i], 0)) << dtype << ' ' << width << ' ' << skipped;
    }
  }
}

class RandomFormulaSources : public WithNvrtc {};

TEST_F(RandomFormulaSources, CompileForAGpu) {
  KernelCompiler compiler({90});
  for (int seed = 1; seed <= case_count(1, 40); ++seed) {
    ShapelyProgram program(seed * 4, Device::cpu(), seed % 3 == 0 ? DType::bf16 : DType::f32);
    compile([&] { return program(); })();
  }
  EXPECT_GT(compiler.count, 0);
}

}  // namespace
}  // namespace kiln::test
