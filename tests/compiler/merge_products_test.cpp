// Products that become one. Operands are small whole numbers, so every order of summing gives the same values.
#include <random>
#include <sstream>

#include "support/support.h"

namespace kiln::test {
namespace {

class MergeProducts : public OnDevice {
 protected:
  using Step = std::function<TensorList()>;

  static Tensor whole(const Shape& shape) { return randint(-1, 2, shape).to(DType::f32).to(device()); }
  static Tensor leaf(const Shape& shape) { return whole(shape).requires_grad_(); }

  static TensorList loss_and_grads(const Tensor& loss, const TensorList& leaves) {
    TensorList results = grad(loss, leaves);
    results.push_back(loss.detach());
    return results;
  }

  /// Holds the compiled step to the eager one, and gives its plan.
  static std::string plan_of(const Step& step, double tolerance = 0) {
    const TensorList wanted = step();
    auto compiled = compile(step, {.regions = false});
    for (int call = 0; call < 2; ++call) {
      const TensorList actual = compiled();
      for (size_t i = 0; i < wanted.size(); ++i)
        EXPECT_TRUE(is_close(actual[i], wanted[i], tolerance)) << "result " << i << " of\n" << compiled.explain();
    }
    return compiled.explain();
  }

  /// The calls whose op's name begins so, and that do something.
  static int count_in(const std::string& plan, std::string_view op) {
    std::istringstream lines(plan);
    int count = 0;
    for (std::string line; std::getline(lines, line);) {
      std::string number, lane, name, kernel;
      std::istringstream(line) >> number >> lane >> name >> kernel;
      count += name.starts_with(op) && kernel != "in_place" ? 1 : 0;
    }
    return count;
  }

  static int products_in(const std::string& plan) {
    int count = 0;
    for (const char* op : {"matmul", "linear", "fused_matmul", "fused_linear"}) count += count_in(plan, op);
    return count;
  }
};
INSTANTIATE_TEST_SUITE_P(, MergeProducts, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

TEST_P(MergeProducts, MakesOneLayerOfQueriesKeysAndValues) {
  for (const bool has_bias : {false, true}) {
    const Tensor x = leaf({4, 64, 64});
    TensorList leaves = {leaf({64, 64}), leaf({64, 64}), leaf({64, 64})};
    for (int i = 0; has_bias && i < 3; ++i) leaves.push_back(leaf({64}));
    leaves.push_back(x);
    const Step step = [&] {
      TensorList heads;
      for (int i = 0; i < 3; ++i)
        heads.push_back(linear(x, leaves[i], has_bias ? leaves[3 + i] : Tensor()).view({4, 64, 2, 32}).transpose(1, 2));
      return loss_and_grads(sum(heads[0] * heads[1] * heads[2]), leaves);
    };
    const std::string plan = plan_of(step);
    EXPECT_EQ(products_in(plan), 3) << plan;
  }
}

TEST_P(MergeProducts, FeedsAttentionAndAGateUnderAutocast) {
  const Tensor x = (randn({4, 128, 64}) / 4).to(device()).requires_grad_();
  TensorList leaves = {x};
  for (int i = 0; i < 5; ++i) leaves.push_back((randn({64, 64}) / 8).to(device()).requires_grad_());
  const Step step = [&] {
    const Autocast autocast(DType::bf16);
    const auto head = [&](int i) { return linear(x, leaves[i]).view({4, 128, 2, 32}).transpose(1, 2); };
    const Tensor q = head(1), k = head(2), v = head(3);
    const Tensor mixed = scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape({4, 128, 64});
    const Tensor gate = silu(linear(mixed, leaves[4]));  // read before the other weight is even cast
    return loss_and_grads(sum(gate * linear(mixed, leaves[5])), leaves);
  };
  const std::string plan = plan_of(step, 0.02);
  const bool is_composed = device().is_cuda() && device().compute_capability() < 80;  // then attention has six too
  EXPECT_EQ(products_in(plan), is_composed ? 12 : 6) << plan;
}

TEST_P(MergeProducts, TakesOneGradientForAWeightThatIsUsedManyTimes) {
  constexpr int length = 12;
  const Tensor xs = randn({length, 8, 16}).to(device());
  TensorList leaves = {randn({32, 16}) / 4, randn({32, 32}) / 6, randn({32})};
  for (Tensor& each : leaves) each = each.to(device()).requires_grad_();
  const Step step = [&] {
    Tensor h = ones({8, 32}, on_device());
    for (const Tensor& x : unbind(xs, 0)) {
      const Tensor input = linear(x, leaves[0]);
      h = tanh(input + linear(h, leaves[1], leaves[2]));
    }
    return grad(sum(h), leaves);
  };
  const std::string plan = plan_of(step, 1e-4);
  // The state goes forward through each step and back through all but the first. The rest is done once.
  EXPECT_EQ(products_in(plan), 2 * length - 1 + 3) << plan;
  EXPECT_LE(count_in(plan, "sum"), 1) << plan;
  EXPECT_LE(count_in(plan, "cat"), 2) << plan;  // of the inputs, which the plan does not own
}

TEST_P(MergeProducts, TrainsAsEagerDoes) {
  const auto train = [](bool compiles) {
    manual_seed(3);
    const Tensor x = randn({256, 64}).to(device());
    TensorList weights;
    for (int i = 0; i < 3; ++i) weights.push_back((randn({64, 64}) / 8).to(device()).requires_grad_());
    optim::SGD optimizer(weights, {.lr = 0.1});
    const auto step = [&] {
      optimizer.zero_grad();
      mean(linear(x, weights[0]) * linear(x, weights[1]) * sin(linear(x, weights[2]))).backward();
      clip_grad_norm_(weights, 0.01);
      optimizer.step();
    };
    auto compiled = compile(step);
    for (int i = 0; i < 3; ++i) compiles ? compiled() : step();
    for (int i = 0; i < 3; ++i) weights.push_back(weights[i].grad());
    return weights;
  };
  const TensorList wanted = train(false), actual = train(true);
  for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(is_close(actual[i], wanted[i], 1e-6)) << i;
}

TEST_P(MergeProducts, LeavesWhatCannotOrShouldNotMerge) {
  const Tensor x = whole({256, 16}), a = whole({16, 16}), b = whole({16, 16}), c = whole({16, 16});
  const auto products = [](const Step& step) { return products_in(plan_of(step)); };
  EXPECT_EQ(products([&] { return TensorList{linear(linear(linear(x, a), a), a)}; }), 3);
  EXPECT_EQ(products([&] {
              const Tensor input = x.clone(), first = linear(input, a);
              input += 1;
              return TensorList{first * linear(input, b)};
            }),
            2);
  const Tensor row = whole({1, 256}), wide = whole({256, 256}), other = whole({256, 256});
  EXPECT_EQ(products([&] { return TensorList{linear(row, wide) * linear(row, other)}; }), 2);
}

TEST_P(MergeProducts, CopiesAPieceThatIsWrittenAfterItsCat) {
  const Tensor x = whole({8, 8}), w = whole({8, 8});
  const auto cats = [&](bool writes) {
    const Step step = [&] {
      const Tensor a = cumsum(x, 0), b = cumsum(x, 1), c = cumsum(w, 0), joined = cat({a, b, c}, 0);
      if (writes) a += 1, b += 1;
      return TensorList{cumsum(joined, 0), a * b};
    };
    return plan_of(step).find("in_place") != std::string::npos;
  };
  EXPECT_TRUE(cats(false));
  EXPECT_FALSE(cats(true));
}

// Square values that are multiplied, added, joined and overwritten at random.
TEST_P(MergeProducts, RandomProgramsAgreeWithEager) {
  for (int seed = 0; seed < case_count(device().is_cpu() ? 150 : 10, 2000); ++seed) {
    SCOPED_TRACE(seed);
    const int64_t side = seed % 3 == 0 ? 4 : 8;
    TensorList leaves;
    for (int i = 0; i < 4; ++i) leaves.push_back(whole({side, side}).to(DType::f64).requires_grad_());
    const Tensor bias = whole({side}).to(DType::f64).requires_grad_();
    const bool is_tracked = seed % 2 == 0;
    const Step step = [&] {
      std::mt19937 random(seed);
      const GradMode mode(is_tracked);
      TensorList values = {leaves[0] * 1, leaves[1] * 1};
      const auto any = [&](const TensorList& list) {
        const Tensor& chosen = list[list.size() - 1 - random() % std::min<size_t>(list.size(), 4)];
        return random() % 6 == 0 ? chosen.transpose(0, 1) : chosen;
      };
      for (int i = 0; i < 8; ++i) {
        const Tensor x = any(values), y = any(values), a = any(leaves), b = any(leaves), c = any(leaves);
        switch (random() % 7) {
          case 0: values.insert(values.end(), {linear(x, a), linear(x, b), linear(x, c)}); break;
          case 1: values.insert(values.end(), {linear(x, a, bias), linear(y, a, bias)}); break;
          case 2: values.push_back(matmul(x, a) + matmul(y, b) + x + matmul(y, c)); break;
          case 3: values.push_back(clamp(x * y, -2, 2)); break;
          case 4: values.push_back(cumsum(cat({x, y}, 0), 0).slice(0, side)); break;
          case 5: values.push_back(matmul(x, a)); break;
          default: is_tracked ? values.push_back(x - y) : void(x.copy_(y + 1));
        }
      }
      TensorList results = {any(values).detach(), any(values).detach()};
      if (!is_tracked) return results;
      Tensor loss = sum(bias);
      for (const Tensor& each : leaves) loss = loss + sum(each);
      for (const Tensor& each : values) loss = loss + sum(each * leaves[3].detach());
      for (const Tensor& each : grad(loss, {leaves[0], leaves[1], leaves[2], leaves[3], bias})) results.push_back(each);
      return results;
    };
    plan_of(step, 1e-12);
  }
}

TEST_P(MergeProducts, FloorIsBelowTheMeasuredTime) {
#ifdef KILN_AS_SMALLER_GPU
  GTEST_SKIP() << "the floor is the smaller GPU's, and the time the real one's";
#endif
  if (device().is_cpu()) GTEST_SKIP() << "a CPU's ceilings are measured, and so depend on its load";
  const Tensor x = ones({2048, 2048}, on_device(DType::bf16));
  auto step = compile([&] { return matmul(x, x); });
  step();
  const std::string text = step.explain({.measure = true});
  const auto number_after = [&](std::string_view words) {
    return std::stod(text.substr(text.find(words) + words.size()));
  };
  EXPECT_LT(number_after("floor: "), number_after("step: ")) << text;
  EXPECT_LT(number_after("hold, "), number_after("step: ")) << text;
  EXPECT_GT(number_after("hold, "), 0) << text;
}

TEST_P(MergeProducts, AGpuWritesOutBatchesOfProductsWithAVector) {
  const std::pair<Shape, Shape> cases[] = {{{40, 1, 37}, {40, 37, 24}},
                                           {{40, 24, 8}, {40, 8, 1}},
                                           {{5, 4, 9, 1}, {5, 1, 1, 11}},
                                           {{17, 1, 9001}, {17, 9001, 1}}};
  for (const auto& [left, right] : cases) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const Tensor a = whole(left).to(dtype).requires_grad_(), b = whole(right).to(dtype).requires_grad_();
      const Tensor upstream = whole(matmul(a, b).shape()).to(dtype);
      const std::string plan = plan_of([&] {
        const Tensor product = matmul(a, b);
        TensorList results = grad(product, {a, b}, {.grad_outputs = {upstream}});
        results.push_back(product.detach());
        return results;
      });
      EXPECT_EQ(products_in(plan) == 0, device().is_cuda()) << plan;
    }
  }
}

}  // namespace
}  // namespace kiln::test
