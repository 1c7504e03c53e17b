// The passes that fold work into matrix products. Operands are small whole numbers, so every order of summing, and
// TF32, gives the same values.
#include <cmath>

#include "support/support.h"

namespace kiln::test {
namespace {

class FoldProducts : public OnDevice {
 protected:
  using Step = std::function<TensorList()>;

  void SetUp() override {
    OnDevice::SetUp();
    set_allow_tf32(true);
  }

  static Tensor whole(const Shape& shape, DType dtype = DType::f32) {
    return randint(-1, 2, shape).to(dtype).to(device());
  }

  /// Holds the compiled step to the eager one, and counts its calls of `op`.
  static int count_in_compiled(std::string_view op, const Step& step) {
    const TensorList wanted = step();
    auto compiled = compile(step);
    compiled();
    const KernelLog log;
    const TensorList actual = compiled();
    for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(is_close(actual[i], wanted[i], 0)) << "result " << i;
    return log.count(op);
  }
};
INSTANTIATE_TEST_SUITE_P(, FoldProducts, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

TEST_P(FoldProducts, LeavesOnlyProductsOfAnMlp) {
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
    EXPECT_EQ(count_in_compiled("linear_relu", step), 1) << batch;
    EXPECT_EQ(count_in_compiled("matmul_relu_grad", step), 1) << batch;
    EXPECT_EQ(count_in_compiled("matmul_row_sums", step), 2) << batch;
  }
}

TEST_P(FoldProducts, KeepsAProductThatSomethingElseReads) {
  const Tensor x = whole({5, 8}), weight = whole({5, 8});
  const auto count = [&](const std::function<TensorList(const Tensor&)>& rest) {
    return count_in_compiled("linear_relu", [&] { return rest(linear(x, weight)); });
  };
  EXPECT_EQ(count([](const Tensor& y) { return TensorList{relu(y)}; }), 1);
  EXPECT_EQ(count([](const Tensor& y) { return TensorList{relu(y), y}; }), 0);
  EXPECT_EQ(count([](const Tensor& y) { return TensorList{relu(y) + y}; }), 0);
  EXPECT_EQ(count([](const Tensor& y) { return TensorList{relu(y.transpose(0, 1))}; }), 0);
  EXPECT_EQ(count([](const Tensor& y) { return TensorList{relu(y.slice(0, 1))}; }), 0);
}

TEST_P(FoldProducts, ReadsAnOperandBeforeItIsOverwritten) {
  const Tensor x = whole({5, 8}), weight = whole({6, 8});
  const Step step = [&] {
    const Tensor copy = x.clone(), y = linear(copy, weight);
    copy.copy_(copy + 1);
    return TensorList{relu(y), copy};
  };
  EXPECT_EQ(count_in_compiled("linear_relu", step), 1);
}

TEST_P(FoldProducts, PassesNanThroughRelu) {
  const Tensor x = floats({NAN, 1, -2, 1, 2, 1}, {3, 2}), weight = floats({1, 1}, {1, 2});
  EXPECT_EQ(count_in_compiled("linear_relu", [&] { return TensorList{relu(linear(x, weight))}; }), 1);
}

TEST_P(FoldProducts, FoldsOnlyTheSumOfTheSameRows) {
  const Tensor dy = whole({6, 6}), x = whole({6, 4});
  const auto count = [&](const std::function<Tensor(const Tensor&)>& total) {
    return count_in_compiled("matmul_row_sums", [&] {
      const Tensor copy = dy.clone();
      return TensorList{matmul(copy.transpose(0, 1), x), total(copy)};
    });
  };
  EXPECT_EQ(count([](const Tensor& t) { return sum(t, 0); }), 1);
  EXPECT_EQ(count([](const Tensor& t) { return sum(t, 1); }), 0);
  EXPECT_EQ(count([](const Tensor& t) { return sum(t); }), 0);
  EXPECT_EQ(count([](const Tensor& t) { return sum(t.transpose(0, 1), 0); }), 0);
  EXPECT_EQ(count([](const Tensor& t) { return sum(t.copy_(t + 1), 0); }), 0);
}

TEST_P(FoldProducts, LeavesLargeProductsOnAGpuToTheLibrary) {
  const Tensor x = whole({2, 2000}), weight = whole({3, 2000});
  EXPECT_EQ(count_in_compiled("linear_relu", [&] { return TensorList{relu(linear(x, weight))}; }),
            device().is_cpu() ? 1 : 0);
}

TEST_P(FoldProducts, WritesAWeightGradientInF32) {
  const Tensor x = whole({24, 16}), weight = whole({9, 16}).requires_grad_();
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Tensor dy = whole({24, 9}, dtype);
    const Step step = [&] {
      const Autocast autocast(dtype);
      return grad(linear(x, weight), {weight}, {.grad_outputs = {dy}});
    };
    EXPECT_EQ(count_in_compiled("matmul_wide", step), dtype == DType::bf16 ? 1 : 0) << dtype;
  }
}

}  // namespace
}  // namespace kiln::test
