// The product for compute capability 9.0. In compiled steps its operands are small whole numbers, so that every order
// of summing gives the same values.
#include <kiln/kernel.h>

#include <random>

#include "matmul/gpu/operands.h"
#include "support/nvrtc.h"
#include "support/plain_plan.h"
#include "support/support.h"

namespace kiln::test {
namespace {

std::optional<detail::EpiloguePlan> product_plan(const Call& call) {
  if (!detail::gemm_of(call)) return {};
  return detail::product::plan_pipelined(call, {.launches = 1, .bytes = 1e15}, 1);
}

class PipelinedSource : public WithNvrtc {};

TEST_F(PipelinedSource, CompilesWithoutAGpu) {
  const auto body = [](const char* arguments, unsigned threads) {
    return detail::KernelBody{detail::concat("product::pipelined::multiply<", arguments, '>'),
                              "product::PipelinedArguments", threads};
  };
  const std::vector bodies = {body("Half, void, product::Pipeline{1, 32, false, false, false, 1}", 384),
                              body("Half, float, product::Pipeline{1, 64, true, true, true, 1}", 160)};
  EXPECT_TRUE(detail::rtc::compile(plain_source("matmul/gpu/pipelined_product.cuh", bodies, DType::f16), 90)
                  .starts_with("\177ELF"));
}

class PipelinedProduct : public OnGpu {
 protected:
  using Step = std::function<TensorList()>;

  void SetUp() override {
    OnGpu::SetUp();
    if (!IsSkipped() && Device::cuda().compute_capability() != 90) GTEST_SKIP() << "it needs compute capability 9.0";
  }

  /// Amid NaNs, with rows that start at multiples of 16 bytes.
  static Tensor matrix(int64_t rows, int64_t columns, DType dtype, bool is_transposed = false) {
    if (is_transposed) return matrix(columns, rows, dtype).transpose(0, 1);
    const Tensor room = full({rows + 1, (columns + 23) / 8 * 8}, NAN, {dtype, Device::cuda()});
    return room.slice(0, 0, rows).slice(1, 8, 8 + columns).copy_(whole({rows, columns}, dtype));
  }

  static Tensor whole(const Shape& shape, DType dtype) {
    return randint(-1, 2, shape, {.device = Device::cuda()}).to(dtype);
  }

  /// Holds the compiled step to the eager one, in which cuBLASLt multiplies, and counts its pipelined products.
  static int count_pipelined(const Step& step) {
    manual_seed(3);
    const TensorList wanted = step();
    auto compiled = compile(step);
    compiled();
    manual_seed(3);
    const KernelLog log;
    const TensorList actual = compiled();
    for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(all(actual[i] == wanted[i]).item<bool>()) << "result " << i;
    return log.count("fused_linear", "pipelined") + log.count("fused_matmul", "pipelined");
  }
};

// One ragged tile, many, more than there are blocks, and terms that are split; each in three layouts.
TEST_F(PipelinedProduct, PassesCheckOp) {
  const auto samples = [] {
    const auto normal = [](int64_t rows, int64_t columns) { return randn({rows, columns}, {.dtype = DType::f64}); };
    std::vector<Sample> all;
    for (const Shape& mnk : {Shape{8, 8, 8}, Shape{200, 72, 136}, Shape{2056, 1096, 24}, Shape{40, 136, 5000}}) {
      const int64_t m = mnk[0], n = mnk[1], k = mnk[2];
      all.push_back({{normal(m + 1, k), normal(n + 2, k).transpose(0, 1)}});
      all.push_back({{normal(m + 3, k), normal(k, n)}});
      all.push_back({{normal(k + 1, m).transpose(0, 1), normal(k + 1, n)}});
    }
    return all;
  };
  static const Op& op = define_op({
      .name = "matmul_pipelined",
      .infer = find_op("matmul").record().infer,
      .samples = samples,
      .reference = [](const TensorList& in, const Attrs&) -> TensorList { return {matmul(in[0], in[1])}; },
  });
  add_kernel(op.name(), plain_kernel(product_plan));
  EXPECT_TRUE(check_op(
      op,
      {.device = Device::cuda(), .kernel = "pipelined", .dtypes = {DType::bf16, DType::f16}, .harder_samples = false}));
}

// One ragged tile, whole rows and parts of them, boxes outside b, and clusters whose second block has no rows.
TEST_F(PipelinedProduct, PassesCheckOpWhereItHoldsItsTiles) {
  const auto samples = [] {
    const auto normal = [](int64_t rows, int64_t columns) { return randn({rows, columns}, {.dtype = DType::f64}); };
    std::vector<Sample> all;
    for (const Shape& mnk :
         {Shape{8, 8, 8}, Shape{200, 264, 136}, Shape{2056, 1096, 24}, Shape{9000, 376, 392}, Shape{40, 136, 1000}}) {
      const int64_t m = mnk[0], n = mnk[1], k = mnk[2];
      all.push_back({{normal(m + 1, k), normal(n + 2, k).transpose(0, 1)}});
      all.push_back({{normal(m + 3, k), normal(k, n)}});
    }
    return all;
  };
  static const Op& op = define_op({
      .name = "matmul_holding",
      .infer = find_op("matmul").record().infer,
      .samples = samples,
      .reference = [](const TensorList& in, const Attrs&) -> TensorList { return {matmul(in[0], in[1])}; },
  });
  const auto plan_of = [](const Call& call) {
    const int64_t columns = call.output().size(1);
    return detail::product::plan_holding(call, {columns < 500 ? columns : 8, 1e6, 1e15});
  };
  add_kernel(op.name(), plain_kernel(plan_of, "holding"));
  EXPECT_TRUE(check_op(
      op,
      {.device = Device::cuda(), .kernel = "holding", .dtypes = {DType::bf16, DType::f16}, .harder_samples = false}));
}

TEST_F(PipelinedProduct, AgreesWithEagerAtRandomSizes) {
  std::mt19937 engine(1);
  const auto pick = [&](int64_t most) { return std::uniform_int_distribution<int64_t>(1, most)(engine); };
  const int cases = case_count(8, 160);
  int pipelined = 0;
  for (int i = 0; i < cases && !HasFailure(); ++i) {
    const DType dtype = pick(2) == 1 ? DType::bf16 : DType::f16;
    const bool is_deep = i % 4 == 3;
    const int64_t m = pick(is_deep ? 700 : i % 4 == 0 ? 300 : 20000), k = pick(is_deep ? 20000 : 700);
    const int64_t unit = int64_t{1} << pick(3), n = unit * pick(900 / unit);
    const Tensor a = matrix(m, k, dtype, pick(2) == 1), b = matrix(k, n, dtype, pick(2) == 1);
    if (is_deep) a.copy_(a * (rand({m, k}, {.device = Device::cuda()}) < 0.05));  // so that bf16 holds every sum
    const Tensor bias = whole({n}, dtype), y = whole({m, n}, dtype), residual = whole({m, n}, DType::f32);
    SCOPED_TRACE(::testing::Message() << dtype << ' ' << m << " x " << n << " x " << k << " with strides "
                                      << a.strides() << " and " << b.strides());
    pipelined += count_pipelined([&] {
      const Tensor before = linear(a, b.transpose(0, 1), bias);
      return TensorList{before, residual + dropout(relu(before), 0.5)};
    });
    pipelined += count_pipelined([&] { return TensorList{matmul(a, b) * y, sum(a, 1)}; });
  }
  EXPECT_GE(pipelined, cases);  // the rule leaves some to the library
}

// With 1, 2, 3 and 6 stages of terms, and a ragged end in each direction.
TEST_F(PipelinedProduct, KeepsBFromTileToTile) {
  for (const int64_t k : {40, 128, 136, 384}) {
    const Tensor x = matrix(16300, k, DType::bf16), weight = matrix(1528, k, DType::bf16, k == 136);
    const Tensor bias = whole({1528}, DType::bf16);
    EXPECT_EQ(count_pipelined([&] { return TensorList{relu(linear(x, weight, bias))}; }), 1) << k;
  }
}

TEST_F(PipelinedProduct, TakesTwoGates) {
  for (const auto& [rows, width] : {std::pair{77, 20}, {9001, 328}}) {
    const Tensor x = matrix(rows, 200, DType::bf16), weight = matrix(2 * width, 200, DType::bf16);
    const Tensor bias = whole({2 * width}, DType::bf16);
    const Step step = [&] {
      const Tensor both = linear(x, weight, bias);
      const TensorList gates = chunk(both, 2, 1);
      return TensorList{relu(gates[0]) * gates[1], both};
    };
    EXPECT_EQ(count_pipelined(step), 1) << rows;
  }
}

TEST_F(PipelinedProduct, RepeatsItsBitsWhereTermsAreSplit) {
  const TensorOptions options = {DType::bf16, Device::cuda()};
  const Tensor dy = randn({9000, 200}, options), x = randn({9000, 136}, options);
  auto step = compile([&] { return TensorList{matmul(dy.transpose(0, 1), x), sum(dy, 0)}; });
  const TensorList first = step();
  const KernelLog log;
  for (int i = 0; i < 8; ++i) {
    const TensorList again = step();
    EXPECT_TRUE(has_same_bits(again[0], first[0]));
    EXPECT_TRUE(has_same_bits(again[1], first[1]));
  }
  EXPECT_EQ(log.count("fused_matmul", "pipelined"), 8);
}

}  // namespace
}  // namespace kiln::test
