// What fuses across reductions, slices, joins and changes of layout, and into how many launches.
#include <cmath>
#include <limits>

#include "support/support.h"

namespace kiln::test {
namespace {

class FusedReductions : public OnDevice {
 protected:
  static Tensor normal(const Shape& shape, DType dtype = DType::f32) { return randn(shape, on_device()).to(dtype); }
  static Tensor leaf(const Shape& shape, DType dtype = DType::f32) { return normal(shape, dtype).requires_grad_(); }

  /// Holds the compiled step to the eager one, and tells how many calls it makes.
  static int calls_of(const std::function<TensorList()>& step, double tolerance = 1e-4) {
    manual_seed(5);
    const TensorList wanted = step();
    auto compiled = compile(step);
    manual_seed(5);
    const TensorList actual = compiled();
    for (size_t i = 0; i < wanted.size(); ++i) {
      const double allowed = size_of(wanted[i].dtype()) == 2 ? 0.02 : tolerance;
      EXPECT_TRUE(is_close(actual[i].detach(), wanted[i].detach(), allowed)) << "result " << i << " of\n"
                                                                             << compiled.explain();
    }
    return compiled.stats().calls;
  }

  /// The same for a function and its gradients. A call that cannot fuse stands between the two passes.
  static int calls_with_gradients(const std::function<Tensor()>& forward, const TensorList& leaves,
                                  double tolerance = 1e-4) {
    const auto step = [&] {
      const Tensor y = forward();
      TensorList results = grad({y}, leaves, {.grad_outputs = {flip(y.detach(), {0})}});
      results.push_back(y.detach());
      return results;
    };
    return calls_of(step, tolerance) - 1;
  }
};
INSTANTIATE_TEST_SUITE_P(, FusedReductions, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

TEST_P(FusedReductions, ANormThatIsWrittenOutIsOneLaunchEachWayAsTheBuiltInOneIs) {
  const Tensor x = leaf({2, 3, 40}), branch = leaf({2, 3, 40}, DType::bf16), weight = leaf({40});
  const auto written_out = [&] {
    const Tensor y = x + branch;
    return y * rsqrt(mean(y * y, -1, {.keepdim = true}) + 1e-5) * weight;
  };
  EXPECT_EQ(calls_with_gradients(written_out, {x, branch, weight}), 2);
  EXPECT_EQ(calls_with_gradients([&] { return rms_norm(x + branch, {40}, weight); }, {x, branch, weight}), 2);
}

TEST_P(FusedReductions, NormsOfAnyWidthKeepTheirResults) {
  for (const Shape& shape : {Shape{700, 7}, Shape{300, 384}, Shape{9, 4096}, Shape{3, 8200}}) {
    SCOPED_TRACE(shape);
    const Tensor x = leaf(shape), branch = leaf(shape, DType::f16), weight = leaf({shape[1]}), bias = leaf({shape[1]});
    const auto forward = [&] { return layer_norm(x + dropout(branch, 0.1), {shape[1]}, weight, bias); };
    const int calls = calls_with_gradients(forward, {x, branch, weight, bias}, 1e-3);
    EXPECT_TRUE(device().is_cpu() || shape[1] > 4096 || calls <= 3) << calls;  // the third adds up the parts
  }
}

TEST_P(FusedReductions, ALargeMeanCostsANormNoDigits) {
  const Tensor x = normal({4, 96}), constant = full({4, 96}, 1000.1, on_device());
  auto step = compile([](const Tensor& a) { return layer_norm(a + 1e4, {96}); });
  EXPECT_TRUE(is_close(step(x).to(DType::f64), layer_norm((x + 1e4).to(DType::f64), {96}), 1e-5));
  EXPECT_LE(amax(abs(step(constant))).item<double>(), 1e-6);
  EXPECT_EQ(step.stats().calls, 1);
}

TEST_P(FusedReductions, StatisticsKeepTheirRange) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  const Tensor x = normal({3, 16}) * floats({1e-30, 1, 1e30}, {3, 1});
  auto deviation = compile([](const Tensor& a) { return kiln::std(-a, 1); });
  EXPECT_TRUE(is_close(deviation(x) / kiln::std(x, 1), ones({3}, on_device()), 1e-5));
  EXPECT_EQ(deviation.stats().calls, 1);

  const Tensor extremes = floats({1000, -infinity, infinity}, {3, 1}).expand({3, 8}).contiguous();
  auto total = compile([](const Tensor& a) { return logsumexp(a + 1, 1); });
  EXPECT_TRUE(has_values(total(extremes), {1001 + std::log(8.0), -infinity, infinity}));
  EXPECT_EQ(total.stats().calls, 1);
}

TEST_P(FusedReductions, ASoftmaxIsOneLaunchAlongAnyDimension) {
  const Tensor x = leaf({6, 10, 12}), mask = normal({10, 12}) > 1.5;
  constexpr double infinity = std::numeric_limits<double>::infinity();
  for (const int dim : {1, 2}) {
    const auto written_out = [&] {
      const Tensor powers = exp(x - amax(x.detach(), dim, {.keepdim = true}));
      return powers / sum(powers, dim, {.keepdim = true});
    };
    EXPECT_EQ(calls_with_gradients(written_out, {x}), 2) << dim;
    EXPECT_EQ(calls_with_gradients([&] { return softmax(masked_fill(x * 0.5, mask, -infinity), dim); }, {x}), 2) << dim;
  }
}

TEST_P(FusedReductions, AStatisticDownTheLongColumnsOfALargeTensorTakesInWhatMakesIt) {
  const Tensor x = normal({9, 500, 500}), shift = normal({9, 500, 1});
  EXPECT_LE(calls_of([&] { return TensorList{logsumexp(x + shift, 1)}; }), device().is_cuda() ? 1 : 2);
}

TEST_P(FusedReductions, ASmallOperandInAnotherOrderIsCopiedOnceForALargeFormula) {
  const Tensor x = normal({600, 60, 64}), factors = normal({64, 600, 1}).permute({1, 2, 0});
  const Tensor offsets = normal({64, 61}).slice(1, 1).transpose(0, 1);
  const int calls = calls_of([&] { return TensorList{x * factors + offsets}; });
  EXPECT_TRUE(device().is_cuda() ? calls == 3 : calls <= 2) << calls;
}

TEST_P(FusedReductions, ARotationOfHalvesIsOneLaunchEachWay) {
  const Tensor x = leaf({2, 5, 3, 16}, DType::bf16), cosines = normal({5, 8}), sines = normal({5, 8});
  const auto rotated = [&] {
    const TensorList halves = chunk(x.transpose(1, 2).to(DType::f32), 2, -1);
    const Tensor &a = halves[0], &b = halves[1];
    return cat({a * cosines - b * sines, a * sines + b * cosines}, -1)
        .to(DType::bf16)
        .unsqueeze(2)
        .expand({-1, -1, 2, -1, -1})
        .flatten(1, 2);
  };
  EXPECT_EQ(calls_with_gradients(rotated, {x}), 2);
}

TEST_P(FusedReductions, CatAndPadAreStoresAndLoadsOfTheirNeighbours) {
  const Tensor a = normal({3, 1, 8}), b = normal({3, 6, 8}), places = normal({7, 8});
  EXPECT_EQ(calls_of([&]() -> TensorList { return {tanh(cat({a * 2, exp(b)}, 1) + places)}; }), 1);
  EXPECT_EQ(calls_of([&]() -> TensorList { return {sigmoid(pad(b * 2, {1, -2, 0, 3}, {.value = 0.5}))}; }), 1);
}

TEST_P(FusedReductions, ANormOfAFewStackedTensorsNeedsNoStack) {
  const Tensor a = normal({30, 20}), b = normal({30, 20});
  EXPECT_EQ(calls_of([&] { return TensorList{norm(stack({a * 2, a - b}), 0)}; }), 1);
}

TEST_P(FusedReductions, TheGradientsOfManySlicesAreJoinedAndNotAdded) {
  const Tensor x = leaf({40, 12, 8});
  for (const int64_t dim : {0, 1}) {
    const auto step = [&] {
      Tensor loss = sum(sin(x)) + sum(x.slice(dim, 1, 3)) + sum(exp(x.slice(2, 0, 5))) + sum(x.slice(dim, 0, 6, 2));
      for (int64_t t = 0; t < x.size(dim); ++t) {
        if (t != 4) loss = loss + sum(tanh(x.select(dim, t) * t));
      }
      return grad(loss, {x});
    };
    calls_of(step);
    auto compiled = compile(step);
    compiled();
    const KernelLog log;
    compiled();
    EXPECT_GE(log.count("cat"), 1) << compiled.explain();
  }
}

TEST_P(FusedReductions, ALoopOverSlicesNeedsMemoryInProportionToItsLength) {
  for (const bool reads_all : {false, true}) {
    const Tensor x = leaf({100, 8, 8});
    const auto step = [&] {
      Tensor loss = zeros({}, on_device());
      for (int64_t t = 0; t + 1 < x.size(0); ++t) {
        loss = loss + sum(tanh(x[t + 1] - x[t]));
        if (reads_all) loss = loss + sum(cumsum(x, 0) * t);
      }
      return grad(loss, {x});
    };
    calls_of(step);
    auto compiled = compile(step, {.overlap = false});
    compiled();
    EXPECT_LE(compiled.stats().planned_bytes, 40 * x.nbytes()) << reads_all;
  }
}

TEST_P(FusedReductions, LargeTotalsAreAddedUpInParts) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const Shape& shape : {Shape{1999, 136}, Shape{5, 40008}, Shape{70001, 3}}) {
      SCOPED_TRACE(::testing::Message() << dtype << shape);
      const Tensor x = randint(-2, 3, shape).to(dtype).to(device());
      const auto step = [&](const Dims& dims) {
        const Tensor y = abs(x) - 1;
        return TensorList{y, sum(y, dims).to(DType::f32), amax(y, dims)};
      };
      for (const Dims& dims : {Dims(0), Dims(1), Dims()}) EXPECT_LE(calls_of([&] { return step(dims); }, 0), 2) << dims;
    }
  }
}

TEST_P(FusedReductions, BatchAndGroupNormsTakeInAnyActivation) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Tensor images = normal({4, 16, 4, 6}, dtype), weight = leaf({16}), bias = leaf({16});
    const Tensor average = normal({16}), variance = exp(normal({16}));
    for (const Tensor& layout : {images, to_channels_last(images), normal({9, 16}, dtype)}) {
      SCOPED_TRACE(::testing::Message() << dtype << layout.strides());
      const Tensor x = layout.detach().requires_grad_();
      const auto trained = [&] { return silu(batch_norm(x, {}, {}, weight, bias, {.training = true})); };
      const auto frozen = [&] { return relu(batch_norm(x, average, variance, weight, bias)); };
      const double tolerance = dtype == DType::f32 ? 1e-3 : 0.1;
      EXPECT_LE(calls_with_gradients(trained, {x, weight, bias}, tolerance), 4);
      EXPECT_LE(calls_with_gradients(frozen, {x, weight, bias}, tolerance), 3);
      // Two passes over the images each way, and five calls that see only a value for each channel.
      const auto grouped = [&] { return gelu(group_norm(x, 4, weight, bias)); };
      EXPECT_LE(calls_with_gradients(grouped, {x, weight, bias}, tolerance), 9);
    }
  }
}

TEST_P(FusedReductions, DropoutDropsTheSameElementsInAnyLayout) {
  for (const Shape& shape : {Shape{3, 12, 4, 10}, Shape{2, 7, 3, 3}}) {
    const Tensor x = to_channels_last(normal(shape)).requires_grad_();
    const int calls = calls_with_gradients([&] { return dropout(relu(x), 0.3).flatten(1); }, {x}, 0);
    EXPECT_TRUE(device().is_cpu() || calls == 2) << calls;
  }
}

TEST_P(FusedReductions, NormsBesideOtherLayoutsAndWritesKeepTheirResults) {
  const Tensor x = normal({8, 8}), other = normal({8, 8}), row = normal({8});
  const std::vector<std::function<TensorList()>> steps = {
      [&]() -> TensorList { return {layer_norm(x + row, {8}).transpose(0, 1).to(DType::bf16)}; },
      [&]() -> TensorList { return {layer_norm(x + other.transpose(0, 1), {8}).slice(0, 1, 3).to(DType::bf16)}; },
      [&]() -> TensorList {
        return {layer_norm((x + other).slice(0, 2, 6), {8}), layer_norm(x + 2, {8})};
      },
      [&]() -> TensorList {
        const Tensor sum = x + other;
        return {layer_norm(sum, {8}, sum.select(0, 1))};
      },
      [&]() -> TensorList {
        const Tensor first = x.clone(), weight = row.clone(), sum = first + other;
        first.fill_(1);
        weight.copy_(sum.select(0, 0));
        return {layer_norm(sum, {8}, weight), first};
      },
      [&]() -> TensorList {
        const Tensor sum = x.clone();
        sum += other;
        const Tensor y = rms_norm(sum, {8});
        y.select(0, 3).fill_(2);
        return {y.to(DType::f16), sum};
      },
      [&]() -> TensorList {
        const Tensor branch = other.to(DType::bf16), y = layer_norm(x + branch, {8});
        return {branch.copy_(y), y * 2};
      },
  };
  for (size_t i = 0; i < steps.size(); ++i) {
    SCOPED_TRACE(i);
    calls_of(steps[i]);
  }
}

}  // namespace
}  // namespace kiln::test
