// Matrix products with epilogues. Operands are small whole numbers, so every order of summing, and
// TF32, gives the same values.
#include <kiln/kernel.h>

#include <array>
#include <cmath>
#include <random>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_FUNCTOR(Triangle, numeric, (T x), { return x * (x + 1) / 2; });

class Epilogues : public OnDevice {
 protected:
  using Step = std::function<TensorList()>;

  void SetUp() override {
    OnDevice::SetUp();
    if (!IsSkipped() && device().is_cuda() && device().compute_capability() < 80) GTEST_SKIP() << "no TF32";
    set_allow_tf32(true);
  }

  static Tensor whole(const Shape& shape, DType dtype = DType::f32) {
    return randint(-1, 2, shape).to(dtype).to(device());
  }

  /// Holds the compiled step to the eager one, and counts its calls of `op`.
  static int count_in_compiled(std::string_view op, const Step& step) {
    manual_seed(3);
    const TensorList wanted = step();
    auto compiled = compile(step, {.regions = false});
    compiled();
    manual_seed(3);
    const KernelLog log;
    const TensorList actual = compiled();
    for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(is_close(actual[i], wanted[i], 0)) << "result " << i;
    return log.count(op);
  }
};
INSTANTIATE_TEST_SUITE_P(, Epilogues, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

TEST_P(Epilogues, LeavesOnlyProductsOfAnMlp) {
  for (const Shape& batch : {Shape{36, 20}, Shape{3, 11, 20}}) {
    TensorList leaves = {whole({36, 20}), whole({36}), whole({10, 36}), whole({10})};
    for (Tensor& leaf : leaves) leaf.requires_grad_();
    const Tensor x = whole(batch), dy = whole(linear(x, whole({10, 20})).shape());
    const Step step = [&] {
      const Tensor y = linear(relu(linear(x, leaves[0], leaves[1])), leaves[2], leaves[3]);
      TensorList results = grad(y, leaves, {.grad_outputs = {dy}});
      results.push_back(y);
      return results;
    };
    EXPECT_EQ(count_in_compiled("fused_linear", step), 1) << batch;
    EXPECT_EQ(count_in_compiled("fused_matmul", step), 3) << batch;
  }
}

TEST_P(Epilogues, TakeWhatReadsEachElementInItsPlace) {
  const Tensor x = whole({5, 8}), weight = whole({5, 8});
  const auto count = [&](const std::function<TensorList(const Tensor&)>& rest) {
    return count_in_compiled("fused_linear", [&] { return rest(linear(x, weight)); });
  };
  EXPECT_EQ(count([](const Tensor& y) { return TensorList{relu(y)}; }), 1);
  EXPECT_EQ(count([](const Tensor& y) { return TensorList{relu(y), y}; }), 1);
  EXPECT_EQ(count([](const Tensor& y) { return TensorList{relu(y) + y}; }), 1);
  EXPECT_EQ(count([](const Tensor& y) { return TensorList{relu(y.transpose(0, 1))}; }), 1);
  EXPECT_EQ(count([](const Tensor& y) { return TensorList{y + y.transpose(0, 1)}; }), 0);
  EXPECT_EQ(count([](const Tensor& y) { return TensorList{relu(y.slice(0, 1))}; }), 0);
}

TEST_P(Epilogues, ReadsAnOperandBeforeItIsOverwritten) {
  const Tensor x = whole({5, 8}), weight = whole({6, 8});
  const Step step = [&] {
    const Tensor copy = x.clone(), y = linear(copy, weight);
    copy.copy_(copy + 1);
    return TensorList{relu(y), copy};
  };
  EXPECT_EQ(count_in_compiled("fused_linear", step), 1);
}

TEST_P(Epilogues, PassesNanThroughRelu) {
  const Tensor x = floats({NAN, 1, -2, 1, 2, 1}, {3, 2}), weight = floats({1, 1, 1, -1}, {2, 2});
  EXPECT_EQ(count_in_compiled("fused_linear", [&] { return TensorList{relu(linear(x, weight))}; }), 1);
}

TEST_P(Epilogues, FoldsOnlyTheSumOfTheSameRows) {
  const Tensor dy = whole({6, 6}), x = whole({6, 4});
  const auto count = [&](const std::function<Tensor(const Tensor&)>& total) {
    return count_in_compiled("fused_matmul", [&] {
      const Tensor copy = dy.clone();
      return TensorList{matmul(copy.transpose(0, 1), x), total(copy)};
    });
  };
  EXPECT_EQ(count([](const Tensor& t) { return sum(t, 0); }), 1);
  EXPECT_EQ(count([](const Tensor& t) { return sum(t, 1); }), 0);
  EXPECT_EQ(count([](const Tensor& t) { return sum(t); }), 0);
  EXPECT_EQ(count([](const Tensor& t) { return sum(t.transpose(0, 1), 0); }), 0);
  EXPECT_EQ(count([](const Tensor& t) { return sum(t.copy_(t + 1), 0); }), 0);
  EXPECT_EQ(count([](const Tensor& t) { return sum(t.slice(0, 1), 0); }), 0);
}

TEST_P(Epilogues, LeaveLargeProductsOnAGpuToTheLibrary) {
  if (device().is_cpu()) GTEST_SKIP() << "the CPU has one kernel";
  const Tensor x = whole({4096, 4096}, DType::bf16);
  EXPECT_EQ(count_in_compiled("linear", [&] { return TensorList{relu(linear(x, x))}; }), 1);
}

TEST_P(Epilogues, TakeAUsersFunctorDropoutAndSeveralStores) {
  static const Op& triangle = define_elementwise<Triangle>({.name = "triangle_in_epilogue"});
  const Tensor x = whole({37, 8}), weight = whole({21, 8}), scale = whole({37, 1});
  const Step step = [&] {
    const Tensor y = triangle({linear(x, weight)});
    return TensorList{dropout(y * scale, 0.5), y > 0, y.to(DType::bf16)};
  };
  EXPECT_EQ(count_in_compiled("fused_linear", step), 1);
  EXPECT_EQ(count_in_compiled("triangle_in_epilogue", step), 0);
}

TEST_P(Epilogues, TakeTheGatesOfACell) {
  for (const int64_t gates : {2, 3, 4}) {
    for (const auto& [rows, dtype] : {std::pair{7, DType::f32}, {9000, DType::f32}, {300, DType::bf16}}) {
      const int64_t width = rows == 7 ? 13 : 24;
      const Tensor x = whole({rows, 16}, dtype), weight = whole({gates * width, 16}, dtype);
      const Tensor bias = whole({gates * width}, dtype), state = whole({rows, width}, dtype);
      const Step step = [&] {
        const Tensor all = linear(x, weight, bias);
        Tensor next = state;
        for (const Tensor& gate : chunk(all, gates, 1)) next = 2 * next - gate;
        return TensorList{next, gates == 3 ? all : state};
      };
      EXPECT_EQ(count_in_compiled("fused_linear", step), device().is_cuda() ? 1 : 0) << gates << " gates of " << rows;
    }
  }
}

// Other tiles would still be reading it.
TEST_P(Epilogues, DoNotOverwriteAnOperand) {
  const Tensor x = whole({200, 200}), weight = whole({200, 200});
  const Step step = [&] {
    const Tensor copy = matmul(x, weight);
    return TensorList{copy.copy_(linear(copy, weight) + copy)};
  };
  EXPECT_EQ(count_in_compiled("linear", step), 1);
}

TEST_P(Epilogues, AddToATensorInPlace) {
  const Tensor x = whole({40, 12}), weight = whole({24, 12}), total = zeros({40, 24}, on_device());
  auto step = compile([&] { total.copy_(total + linear(x, weight)); });
  step();
  const KernelLog log;
  step();
  EXPECT_EQ(log.count("fused_linear"), 1);
  EXPECT_TRUE(is_close(total, 2 * linear(x, weight), 0));
}

// On a GPU: short, tall, and with terms that are split among blocks.
TEST_P(Epilogues, AgreeWithEagerOnRandomProducts) {
  std::mt19937 engine(1);
  const auto pick = [&](int64_t count) { return std::uniform_int_distribution<int64_t>(0, count - 1)(engine); };
  const auto operand = [&](int64_t rows, int64_t columns, DType dtype) {
    if (pick(5) == 0) return whole({rows, columns + 3}, dtype).slice(1, 1, columns + 1);
    return pick(2) == 0 ? whole({rows, columns}, dtype) : whole({columns, rows}, dtype).transpose(0, 1);
  };
  int fused = 0;
  for (int i = 0; i < case_count(9, 180) && !HasFailure(); ++i) {
    const DType dtype = std::array{DType::f32, DType::bf16, DType::f16}[i % 3];
    const int64_t unit = pick(3) == 0 ? 1 : 8, shape = i / 3 % 3;
    const auto size = [&](bool is_long) { return unit * (2 + pick(96 / unit)) + (is_long ? 4096 : 0); };
    const int64_t m = size(shape == 1), n = size(false), k = size(shape == 2);
    const Tensor a = operand(m, k, dtype), b = operand(k, n, dtype), bias = whole({n}, dtype), y = whole({m, n}, dtype);
    SCOPED_TRACE(::testing::Message() << dtype << ' ' << m << " x " << n << " x " << k << " with strides "
                                      << a.strides() << " and " << b.strides());
    const Step layer = [&] { return TensorList{dropout(linear(a, b.transpose(0, 1), bias), 0.5) * y}; };
    const Step gradients = [&] { return TensorList{matmul(a, b) + y, sum(a, 1)}; };
    fused += count_in_compiled("fused_linear", layer) + count_in_compiled("fused_matmul", gradients);
  }
  EXPECT_GE(fused, 6);  // the CPU's are those in f32, and a GPU's rule declines a few
}

TEST_P(Epilogues, LeaveALargeTranspositionToAKernelOfItsOwn) {
  const Tensor x = whole({256, 8}), weight = whole({256, 8});
  const Step step = [&] { return TensorList{dropout(linear(x, weight).transpose(0, 1), 0.5)}; };
  EXPECT_EQ(count_in_compiled("fused_linear", step), 0);
}

// As in the backward pass of a recurrence.
TEST_P(Epilogues, FollowASmallProductOfManyTerms) {
  const Tensor a = whole({40, 1000}), b = whole({1000, 200}), y = whole({40, 200});
  EXPECT_EQ(count_in_compiled("fused_matmul", [&] { return TensorList{matmul(a, b) * y}; }), 1);
}

TEST_P(Epilogues, WritesAWeightGradientInF32) {
  const int64_t size = device().is_cuda() ? 2048 : 24;  // too large for an epilogue
  const Tensor x = whole({size, size}), weight = whole({size, size}).requires_grad_();
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Tensor dy = whole({size, size}, dtype);
    const Step step = [&] {
      const Autocast autocast(dtype);
      return grad(linear(x, weight), {weight}, {.grad_outputs = {dy}});
    };
    EXPECT_EQ(count_in_compiled("matmul_wide", step), dtype == DType::bf16 ? 1 : 0) << dtype;
  }
}

}  // namespace
}  // namespace kiln::test
