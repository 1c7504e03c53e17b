#include <thread>

#include "support/support.h"
#include "test_job.h"

namespace kiln::test {
namespace {

/// 1 + 2 + ... over the ranks.
double triangle() { return job().size() * (job().size() + 1) / 2.0; }

TEST(Job, SumsEachDtypeAndLayout) {
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16, DType::f16, DType::i64, DType::i32, DType::u8}) {
    const Tensor values = tensor<int64_t>({1, 2, 3, 4, 5, 6}).view({2, 3}).to(job().device());
    const Tensor total = job().sum(scattered((values * (job().rank() + 1)).to(dtype)));
    EXPECT_EQ(total.dtype(), is_floating(dtype) ? dtype : DType::i64);
    EXPECT_EQ(total.device(), job().device());
    EXPECT_TRUE(is_close(total, values * triangle(), 0)) << dtype;
  }
  EXPECT_EQ(job().sum(zeros({0, 3}, {.device = job().device()})).shape(), (Shape{0, 3}));
  EXPECT_TRUE(has_values(job().sum(full({}, job().is_root(), {DType::boolean})), {1}));
}

TEST(Job, SumsIntoANewTensorWithoutAGradient) {
  const Tensor x = ones({2}, {.device = job().device()}).requires_grad_();
  const Tensor total = job().sum(x);
  EXPECT_FALSE(total.requires_grad());
  total.fill_(7);
  EXPECT_TRUE(has_values(x, {1, 1}));
}

TEST(Job, ACompiledStepKeepsASumThatOnlyOneRankReads) {
  auto step = compile([](const Tensor& x) {
    const Tensor first = job().sum(x), second = job().sum(x.slice(0, 1) * 2);
    return job().is_root() ? first[0] + second[0] : second[0];
  });
  for (const double scale : {1.0, 3.0}) {
    const Tensor x = full({2}, scale * (job().rank() + 1), {DType::f32, job().device()});
    EXPECT_TRUE(has_values(step(x), {scale * triangle() * (job().is_root() ? 3 : 2)}));
  }
}

TEST(Job, AnyHearsTheLastRank) {
  EXPECT_TRUE(job().any(job().rank() == job().size() - 1));
  EXPECT_FALSE(job().any(false));
}

TEST(Job, OnRootRunsOnceAndSharesItsError) {
  int64_t runs = 0;
  job().on_root([&] { ++runs; });
  EXPECT_EQ(runs, job().is_root() ? 1 : 0);
  EXPECT_TRUE(fails_with([] { job().on_root([] { throw Error("no room"); }); }, {"no room"}));
  EXPECT_TRUE(job().any(true));
}

TEST(Job, RefusesMisuse) {
  EXPECT_TRUE(fails_with([] { const distributed::Job second; }, {"made a Job already"}));
  EXPECT_TRUE(fails_with([] { const distributed::Job second({.timeout_seconds = 0}); }, {"timeout_seconds", "0"}));
  EXPECT_TRUE(fails_with([] { job().sum({}); }, {"Job::sum", "undefined"}));
  EXPECT_TRUE(fails_with([] { compile([] { job().any(true); })(); }, {"Job::any"}));
  std::thread([] { EXPECT_TRUE(fails_with([] { job().any(true); }, {"thread that made it"})); }).join();
}

}  // namespace
}  // namespace kiln::test
