// The ops that take one entry from each line, or give one to it, fuse with the work on the whole line.
#include <cmath>

#include "compiler/generated.h"
#include "compiler/launches.h"

namespace kiln::test {
namespace {

using Step = std::function<TensorList()>;

class Picking : public OnDevice {
 protected:
  static Tensor leaf(const Shape& shape, DType dtype = DType::f32) {
    return randn(shape, on_device()).to(dtype).requires_grad_();
  }
  static Tensor labels(int64_t classes, const Shape& shape) {
    return randint(0, classes, shape, on_device(DType::i64));
  }

  /// Holds the compiled step to the eager one, and gives its launches.
  static std::string launches_of(const Step& step, double tolerance = 1e-5) {
    const TensorList wanted = step();
    auto compiled = compile(step, {.regions = false});
    const TensorList actual = compiled();
    for (size_t i = 0; i < wanted.size(); ++i) {
      EXPECT_TRUE(is_close(actual[i].detach(), wanted[i].detach(), size_of(wanted[i].dtype()) == 2 ? 0.02 : tolerance))
          << "result " << i << " of\n"
          << compiled.explain();
    }
    return ' ' + Launches::of(compiled) + ' ';
  }

  static bool is_fused(const std::string& launches, const std::string& op) {
    return launches.find(op) != std::string::npos && launches.find(' ' + op + ' ') == std::string::npos;
  }
};
INSTANTIATE_TEST_SUITE_P(, Picking, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

TEST_P(Picking, AMaximumWithItsIndicesJoinsWhatMakesItsInputAndItsGradient) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f64}) {
    for (const int dim : {0, 1, 2}) {
      SCOPED_TRACE(testing::Message() << dtype << " along " << dim);
      const Tensor x = leaf({9, 20, 36}, dtype), scale = randn({36}, on_device()).to(dtype);
      const std::string launches = launches_of([&]() -> TensorList {
        const auto [values, places] = dim == 1 ? min(relu(x * scale), dim) : max(relu(x * scale), dim);
        return {values.detach(), places, grad(values, {x}, {.grad_outputs = {flip(values.detach(), {0})}})[0]};
      });
      EXPECT_TRUE(is_fused(launches, "scatter_add")) << launches;
      if (device().is_cpu()) continue;  // there the search is faster by hand
      EXPECT_TRUE(is_fused(launches, dim == 1 ? "argmin" : "argmax") && is_fused(launches, "gather")) << launches;
    }
  }
}

TEST_P(Picking, TheFirstOfEqualValuesWinsAndSoDoesTheFirstNan) {
  const double nan = NAN, inf = HUGE_VAL;
  const Tensor x = floats(
      {1, 3, 3, 0, 2, /**/ 9, nan, inf, nan, 0, /**/ -inf, -inf, -inf, -inf, -inf, /**/ -1, -0.0, 0, -2, -3}, {4, 5});
  auto step = compile([&] { return max(x * 2, 1); });
  const auto [values, places] = step();
  EXPECT_EQ(step.stats().calls, 1);
  EXPECT_TRUE(has_values(places, {1, 1, 0, 1}));
  EXPECT_TRUE(has_values(values, {6, nan, -inf, 0}));
  EXPECT_TRUE(std::signbit(values[3].item<double>()));
}

TEST_P(Picking, AOneHotIsNeverInMemory) {
  const Tensor x = leaf({3, 19, 8, 10}), y = labels(19, {3, 8, 10}), rows = leaf({50, 33}), picks = labels(33, {50, 1});
  const std::string launches = launches_of([&]() -> TensorList {
    return {x.detach() * one_hot(y, 19).permute({0, 3, 1, 2}).to(DType::f32),
            exp(scatter(tanh(rows.detach()), 1, picks, full({50, 1}, 2, on_device())))};
  });
  EXPECT_TRUE(is_fused(launches, "one_hot") && is_fused(launches, "scatter")) << launches;
}

TEST_P(Picking, ALookupAloneStaysALookup) {
  const Tensor table = randn({2048, 1024}, on_device()), picks = labels(2048, {1, 1024});
  EXPECT_EQ(launches_of([&]() -> TensorList { return {exp(gather(table, 0, picks))}; }), " gather exp ");
}

TEST_P(Picking, ALossGradientJoinsItsReader) {
  for (const Shape& shape : {Shape{40, 37}, Shape{3, 5, 4, 6}, Shape{12}}) {
    for (const Reduction reduction : {Reduction::mean, Reduction::sum, Reduction::none}) {
      SCOPED_TRACE(shape);
      const int class_dim = shape.rank() > 1 ? 1 : 0;
      Shape places = shape;
      places.erase(class_dim);
      const Tensor x = leaf(shape), y = labels(shape[class_dim], places), weights = rand(places, on_device());
      const auto gradient = [&](const Tensor& loss) {
        return grad(reduction == Reduction::none ? sum(loss * weights) : loss * 3, {x})[0];
      };
      const std::string launches = launches_of([&]() -> TensorList {
        return {gradient(cross_entropy(x * 2, y, {.ignore_index = 2, .reduction = reduction, .label_smoothing = 0.2})),
                gradient(nll_loss(log_softmax(x, class_dim), y, {.ignore_index = 2, .reduction = reduction}))};
      });
      EXPECT_TRUE(is_fused(launches, "nll_loss_grad")) << launches;
      EXPECT_TRUE(is_fused(launches, "cross_entropy_grad") || device().is_cpu()) << launches;
    }
  }
}

TEST_P(Picking, ARowThatDoesNotCountMayHoldAnything) {
  const double inf = HUGE_VAL;
  const Tensor x = floats({NAN, 1, -inf, -inf, 0, 0}, {3, 2}).requires_grad_(), kept = floats({1, 0, 1});
  const Tensor y = indices({-100, 0, 1});
  auto step = compile(
      [&] { return grad(cross_entropy(x * 2, y, {.reduction = Reduction::none}), {x}, {.grad_outputs = {kept}})[0]; });
  EXPECT_TRUE(has_values(step(), {0, 0, 0, 0, 1, -1}));
  EXPECT_TRUE(is_fused(' ' + Launches::of(step) + ' ', "cross_entropy_grad"));
}

TEST_P(Picking, ABadIndexIsReportedAsInEagerCode) {
  const Tensor x = randn({6, 7, 40}, on_device()), index = zeros({6, 1, 40}, on_device(DType::i64));
  const std::pair<const char*, Step> steps[] = {
      {"gather", [&] { return TensorList{gather(exp(x), 1, index)}; }},
      {"scatter_add", [&] { return TensorList{exp(scatter_add(x, 1, index, x.slice(1, 0, 1).clone()))}; }},
      {"one_hot", [&] { return TensorList{one_hot(index, 7) * 0.5}; }}};
  for (const auto& [op, body] : steps) {
    auto step = compile(body);
    index.fill_(6);
    EXPECT_TRUE(is_fused(' ' + Launches::of(step) + ' ', op)) << op;
    for (const int64_t bad : {int64_t{7}, int64_t{-1}, (int64_t{1} << 32) + 2}) {
      index[4][0][33].fill_(bad);
      EXPECT_TRUE(fails_with([&] { step(); }, {op, detail::concat(bad, " at position 193 is outside [0, 7)")}));
    }
  }
}

class PickingSources : public WithNvrtc {};

TEST_F(PickingSources, CompileForAGpu) {
  const KernelCompiler compiler({75, 90});
  const Tensor x = randn({9, 20, 36}).to(DType::bf16).requires_grad_();
  compile([&] { return grad(sum(max(relu(x), 1).values), {x})[0]; })();
  EXPECT_GT(compiler.count, 0);
}

}  // namespace
}  // namespace kiln::test
